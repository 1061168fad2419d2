"""3 × 3 convolution by Winograd's algorithm, on channels-last maps.

Each 4 × 4 tile of output takes 36 products a pair of channels in place of 144. A task transforms a block of
tiles into its own scratch space, multiplies them at each position, and transforms back. Transformed weights
are four times as large as the weights, so they are made as they are needed and never leave the cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from numba.extending import register_jitable
from torch import Tensor

from attnzoo.backends.autograd import Gradients
from attnzoo.backends.convolutions import Options, Wanted
from attnzoo.backends.numba.compiler import helper, merged
from attnzoo.backends.numba.launch import Pointer, launch, workers_for
from attnzoo.backends.numba.matmul import ROWS, VECTORS, Matrix, divide_up, multiply, share_of
from attnzoo.backends.numba.memory import allocate_like, most_copies, scratch
from attnzoo.backends.numba.simd import LANES, shift
from attnzoo.backends.numba.weights import (
    BLOCK,
    RUN,
    TAPS,
    Weights,
    copy_of,
    gradients_for,
    prefetch_row,
    read_along_inputs,
    read_along_outputs,
    sum_of_copies,
    weights_of,
    write_along_outputs,
)
from attnzoo.backends.numba.winograd_tiles import (
    POSITIONS,
    SIDE,
    Image,
    Tiles,
    add_weight_gradients,
    transform_grad,
    transform_input,
    transform_output,
    transform_weights,
)
from attnzoo.backends.passes import exact_dtype
from attnzoo.ops.layout import dense

_CHUNK = 64
"""Input channels whose weights are transformed at once."""
_GROUP = VECTORS * LANES
_PANEL = _CHUNK * _GROUP + LANES
_STAGED = VECTORS * _CHUNK * RUN
_MOST_TILES = 64
_MOST_CACHED_WEIGHTS = 1 << 17


class _Plan(NamedTuple):
    """Tiles go in `blocks`, and the vectors of output channels in `splits`."""

    tiles: int
    blocks: int
    splits: int
    scratch: Pointer
    room: int
    """Of scratch space, for each worker."""
    rows: int
    """The most tiles in a block."""
    pitch: int
    """An input tile's step from one position to the next."""


class _Convolve(NamedTuple):
    plan: _Plan
    x: Image
    out: Image
    weights: Weights
    transposed: int
    bias: Pointer
    relu: int


class _Correlate(NamedTuple):
    plan: _Plan
    x: Image
    grad: Image
    copies: int
    grad_weights: Weights
    grad_biases: Pointer


def allocate(x: Tensor, weight: Tensor, options: Options, training: bool) -> list[Tensor]:
    """See `Kernels`."""
    return [allocate_like(x, weight.shape[0])]


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options, training: bool) -> list[Tensor]:
    """See `Kernels`."""
    return [_apply(_image(x), weights_of(weight), False, bias, options.relu)]


def backward(
    x: Tensor, weight: Tensor, options: Options, kept: Sequence[Tensor], grads: Sequence[Tensor], wanted: Wanted
) -> Gradients:
    """See `Kernels`."""
    grad, weights = _image(grads[0], *kept), weights_of(weight)
    grad_x = _apply(grad, weights, True, None, False) if wanted.x else None
    return grad_x, *(_weight_gradients(_image(x), grad, weights) if wanted.weight else (None, None))


def _image(x: Tensor, mask: Tensor | None = None) -> Image:
    x = dense(x, True)
    _, channels, height, width = x.shape
    return Image(x, channels, height, width, x if mask is None else dense(mask, True), int(mask is not None))


def _apply(x: Image, weights: Weights, transposed: bool, bias: Tensor | None, relu: bool) -> Tensor:
    outputs, exact = weights.inputs if transposed else weights.outputs, exact_dtype(x.data.dtype)
    out = allocate_like(x.data, outputs)
    bias = out.new_zeros(outputs, dtype=exact) if bias is None else bias.to(exact).contiguous()
    plan = _plan(x, outputs, torch.get_num_threads())
    job = _Convolve(plan, x, _image(out), weights, int(transposed), bias, int(relu))
    launch(_convolve, plan.blocks * plan.splits, job)
    return out


def _weight_gradients(x: Image, grad: Image, weights: Weights) -> tuple[Tensor, Tensor]:
    exact, threads = exact_dtype(x.data.dtype), torch.get_num_threads()
    # A copy of a large gradient costs more than transforming the same input on several threads.
    copies = 1 if weights.data.numel() > x.data.numel() // 2 else most_copies(weights.data)
    plan = _plan(x, weights.outputs, copies)
    copies = min(plan.blocks, threads // plan.splits, copies)
    grad_weights = gradients_for(weights, copies, exact)
    grad_biases = x.data.new_zeros(copies, weights.outputs + LANES, dtype=torch.float64)
    launch(_correlate, copies * plan.splits, _Correlate(plan, x, grad, copies, grad_weights, grad_biases))
    return sum_of_copies(grad_weights.data, copies), grad_biases.sum(0)[: weights.outputs].to(exact)


def _plan(x: Image, outputs: int, most_parts: int) -> _Plan:
    """Blocks for up to `most_parts` threads at a time, and splits for the others."""
    tiles, threads = len(x.data) * divide_up(x.height, 4) * divide_up(x.width, 4), torch.get_num_threads()
    blocks = divide_up(tiles, _MOST_TILES)
    parts = min(blocks, most_parts)
    splits = min(threads // parts, divide_up(outputs, LANES))
    parts = min(threads // splits, most_parts)
    blocks = min(divide_up(blocks, parts) * parts, divide_up(tiles, ROWS))
    rows = ROWS * divide_up(divide_up(tiles, ROWS), blocks)
    pitch = (divide_up(x.channels, LANES) | 1) * LANES
    room = rows * (_tile_step(pitch) + _tile_step(_GROUP)) + SIDE * _PANEL + _STAGED
    space = scratch(workers_for(blocks * splits) * room, exact_dtype(x.data.dtype))
    return _Plan(tiles, blocks, splits, space, room, rows, pitch)


@register_jitable
def _tile_step(pitch: int) -> int:
    """An odd number of cache lines, as `pitch` is, so that tiles and positions fall into different cache sets."""
    return POSITIONS * pitch + LANES


@helper
def _workspace(plan: _Plan, block: int, worker: int) -> tuple[Tiles, Tiles, Pointer, Pointer]:
    """A block's inputs and one group of its outputs, a row of transformed weights, and weights as they are read."""
    start, stop = share_of(divide_up(plan.tiles, ROWS), block, plan.blocks)
    first, count = start * ROWS, min(stop * ROWS, plan.tiles) - start * ROWS
    inputs = Tiles(shift(plan.scratch, worker * plan.room), plan.pitch, _tile_step(plan.pitch), first, count)
    outputs = Tiles(shift(inputs.data, plan.rows * inputs.tile), _GROUP, _tile_step(_GROUP), first, count)
    panels = shift(outputs.data, plan.rows * outputs.tile)
    return inputs, outputs, panels, shift(panels, SIDE * _PANEL)


@helper
def _group(channels: int, split: int, splits: int, group: int) -> tuple[int, int]:
    """The range of a split's vectors that are multiplied together. It is empty after the last group."""
    first, last = share_of(divide_up(channels, LANES), split, splits)
    groups = divide_up(last - first, VECTORS)
    start, stop = share_of(last - first, min(group, groups), groups)
    return first + start, min(first + stop, last)


def _convolve(job: _Convolve, task: int, worker: int) -> None:
    inputs, outputs, panels, staged = _workspace(job.plan, task // job.plan.splits, worker)
    transform_input(job.x, inputs)
    for group in range(job.out.channels):
        start, stop = _group(job.out.channels, task % job.plan.splits, job.plan.splits, group)
        if start == stop:
            break
        chunks = divide_up(job.x.channels, _CHUNK)
        for chunk in range(chunks):
            first, last = share_of(divide_up(job.x.channels, LANES), chunk, chunks)
            channel, depth = first * LANES, min(last * LANES, job.x.channels) - first * LANES
            _stage(job, start, stop, first, last, staged)
            for i in range(SIDE):
                _transform_staged(staged, job.transposed, stop - start, depth, i, panels)
                for j in range(SIDE):
                    if job.x.channels * job.out.channels * TAPS > _MOST_CACHED_WEIGHTS:
                        _prefetch_next(job, start, stop, last, i * SIDE + j)
                    multiply(
                        Matrix(shift(outputs.data, (i * SIDE + j) * outputs.position), outputs.tile, LANES),
                        Matrix(shift(inputs.data, (i * SIDE + j) * inputs.position + channel), inputs.tile, 1),
                        Matrix(shift(panels, j * _PANEL), _GROUP, LANES),
                        inputs.length,
                        stop - start,
                        depth,
                        chunk > 0,
                    )
        transform_output(job.out, outputs, start, stop, job.bias, job.relu)


@helper
def _prefetch_next(job: _Convolve, start: int, stop: int, last: int, position: int) -> None:
    """Ask for one position's share of the weights that `_stage` reads next."""
    if last * LANES >= job.x.channels:
        start, stop, last = stop, stop + VECTORS, 0
    targets, sources = (start * LANES, (stop - start) * LANES), (last * LANES, _CHUNK)
    (output, outputs), (channel, channels) = (sources, targets) if job.transposed else (targets, sources)
    begin, end = share_of(outputs, position, POSITIONS)
    for row in range(output + begin, output + end):
        prefetch_row(job.weights, row, channel, channels)


@merged
def _stage(job: _Convolve, start: int, stop: int, first: int, last: int, staged: Pointer) -> None:
    """Read the blocks of weights between two ranges of vectors."""
    for target in range(start, stop):
        for source in range(first, last):
            block = shift(staged, ((source - first) * VECTORS + target - start) * BLOCK)
            if job.transposed:
                read_along_inputs(job.weights, source * LANES, target * LANES, block)
            else:
                read_along_outputs(job.weights, target * LANES, source * LANES, block)


@merged
def _transform_staged(staged: Pointer, transposed: int, vectors: int, depth: int, i: int, panels: Pointer) -> None:
    for channel in range(0, depth, LANES):
        for vector in range(vectors):
            block = shift(staged, (channel // LANES * VECTORS + vector) * BLOCK)
            # The transposed convolution takes the taps from the last to the first.
            flipped = Matrix(shift(block, BLOCK - LANES * LANES), LANES, -LANES * LANES)
            out = Matrix(shift(panels, channel * _GROUP + vector * LANES), _GROUP, _PANEL)
            transform_weights(flipped if transposed else Matrix(block, RUN, LANES), min(depth - channel, LANES), i, out)


def _correlate(job: _Correlate, task: int, worker: int) -> None:
    plan, copy = job.plan, task // job.plan.splits
    first, last = share_of(plan.blocks, copy, job.copies)
    for block in range(first, last):
        inputs, grads, panels, staged = _workspace(plan, block, worker)
        transform_input(job.x, inputs)
        for group in range(job.grad.channels):
            start, stop = _group(job.grad.channels, task % plan.splits, plan.splits, group)
            if start == stop:
                break
            transform_grad(job.grad, grads, start, stop, shift(job.grad_biases, copy * (job.grad.channels + LANES)))
            chunks = divide_up(job.x.channels, _CHUNK)
            for chunk in range(chunks):
                begin, end = share_of(divide_up(job.x.channels, LANES), chunk, chunks)
                channel, rows = begin * LANES, min(end * LANES, job.x.channels) - begin * LANES
                for i in range(SIDE):
                    for j in range(SIDE):
                        multiply(
                            Matrix(shift(panels, j * _PANEL), _GROUP, LANES),
                            Matrix(shift(inputs.data, (i * SIDE + j) * inputs.position + channel), 1, inputs.tile),
                            Matrix(shift(grads.data, (i * SIDE + j) * grads.position), grads.tile, LANES),
                            rows,
                            stop - start,
                            inputs.length,
                            False,
                        )
                    for vector in range(stop - start):
                        taps = Matrix(shift(staged, vector * _CHUNK * RUN), RUN, LANES)
                        add_weight_gradients(taps, rows, i, Matrix(shift(panels, vector * LANES), _GROUP, _PANEL))
                for vector in range(start, stop):
                    for row in range(0, rows, LANES):
                        taps_at = shift(staged, ((vector - start) * _CHUNK + row) * RUN)
                        write_along_outputs(
                            copy_of(job.grad_weights, copy), vector * LANES, channel + row, taps_at, block > first
                        )
