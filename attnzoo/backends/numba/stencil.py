"""Convolutions with few output channels a group: a spatial gate's, and depthwise ones.

General convolution libraries vectorise over output channels, and waste most lanes on these. Here a
vector is 16 neighbouring pixels of a plane or, in a channels-last map, 16 channels of a pixel. Each
tile is first copied with its zero padding, after which the two cases differ in one step size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnzoo.backends.autograd import Gradients
from attnzoo.backends.convolutions import Options, Wanted
from attnzoo.backends.loops import dense
from attnzoo.backends.numba.compiler import helper
from attnzoo.backends.numba.launch import Fixed, Pointer, launch
from attnzoo.backends.numba.matmul import divide_up
from attnzoo.backends.numba.memory import allocate
from attnzoo.backends.numba.simd import LANES, broadcast, load, registers, shift, stack_space, store, zeros
from attnzoo.backends.passes import exact_dtype

_LARGEST_KERNEL = 7
_ROWS, _VECTORS, _ROWS_AT_ONCE = 16, 16, 4
_PITCH = (_VECTORS + _LARGEST_KERNEL - 1) * LANES
_TILE = (_ROWS + _LARGEST_KERNEL - 1) * _PITCH


class _Map(NamedTuple):
    """A batch, with its steps."""

    data: Pointer
    sample: int
    channel: int
    row: int
    column: int


class _Job(NamedTuple):
    """A task is a band of rows of one output channel, or if `by_channel`, of a vector of them."""

    x: _Map
    out: _Map
    outputs: int
    height: int
    width: int
    taps: Pointer
    """Each output's weights and then its bias, or their gradients for each task and lane."""
    groups: int
    bands: int
    fan_in: int
    fan_out: int
    size: Fixed
    by_channel: bool


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options, training: bool) -> list[Tensor]:
    """See `Kernels`."""
    outputs, (source, by_channel) = len(weight), _laid_out(x, weight.shape)
    # Partial sums over a group's inputs go through the result.
    out = allocate((len(x), outputs, *x.shape[2:]), source.dtype, by_channel)
    taps = torch.cat([weight.flatten(1), weight.new_zeros(outputs, 1) if bias is None else bias[:, None]], 1)
    taps = (taps.T if by_channel else taps).to(exact_dtype(x.dtype)).contiguous()
    _run(_convolve, source, out, by_channel, weight.shape, taps)
    return [out.to(x.dtype)]


def backward(
    x: Tensor, weight: Tensor, options: Options, kept: Sequence[Tensor], grads: Sequence[Tensor], wanted: Wanted
) -> Gradients:
    """See `Kernels`."""
    grad_x = None
    if wanted.x:
        flipped = weight.flip(2, 3).unflatten(0, (x.shape[1] // weight.shape[1], -1)).transpose(1, 2).flatten(0, 1)
        (grad_x,) = forward(grads[0], flipped, None, options, False)
    return grad_x, *(_weight_gradients(x, grads[0], weight.shape) if wanted.weight else (None, None))


def _weight_gradients(x: Tensor, grad: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    x, by_channel = _laid_out(x, shape)
    grad = (grad if grad.stride(1 if by_channel else 3) == 1 else dense(grad, by_channel)).to(x.dtype)
    bands, groups = len(x) * divide_up(x.shape[2], _ROWS), divide_up(shape[0], LANES if by_channel else 1)
    sums = x.new_zeros(bands, groups, shape[1:].numel() + 1, LANES, dtype=exact_dtype(x.dtype))
    _run(_correlate, x, grad, by_channel, shape, sums)
    sums = sums.sum(0).transpose(1, 2).flatten(0, 1)[: shape[0]] if by_channel else sums.sum((0, 3))
    return sums[:, :-1].reshape(shape), sums[:, -1].contiguous()


def _laid_out(x: Tensor, shape: torch.Size) -> tuple[Tensor, bool]:
    if shape[:2] == (x.shape[1], 1) and x.shape[1] > 1 and x.stride(1) == 1:
        return x, True
    return (x if x.stride(3) == 1 else x.contiguous()).to(exact_dtype(x.dtype)), False


def _run(kernel: Any, x: Tensor, out: Tensor, by_channel: bool, shape: torch.Size, taps: Tensor) -> None:
    groups, bands = divide_up(shape[0], LANES if by_channel else 1), divide_up(x.shape[2], _ROWS)
    fans = (shape[1], shape[0] * shape[1] // x.shape[1])
    maps = (_Map(x, *x.stride()), _Map(out, *out.stride()))
    job = _Job(*maps, shape[0], x.shape[2], x.shape[3], taps, groups, bands, *fans, Fixed(shape[2]), by_channel)
    launch(kernel, len(x) * bands * groups, job)


@helper
def _locate(job: _Job, task: int) -> tuple[int, int, int, int]:
    """A task's sample, first output channel, top row and number of rows."""
    channel, top = task % job.groups * (LANES if job.by_channel != 0 else 1), task // job.groups % job.bands * _ROWS
    return task // job.groups // job.bands, channel, top, min(_ROWS, job.height - top)


@helper
def _line(image: _Map, sample: int, channel: int, row: int) -> Pointer:
    return shift(image.data, sample * image.sample + channel * image.channel + row * image.row)


@helper
def _copy_padded(job: _Job, tile: Pointer, sample: int, channel: int, top: int, rows: int, left: int) -> None:
    start = left - job.size // 2
    span = min(_VECTORS if job.by_channel != 0 else _VECTORS * LANES, job.width - left) + job.size - 1
    for row in range(divide_up(rows, _ROWS_AT_ONCE) * _ROWS_AT_ONCE + job.size - 1):
        y = top + row - job.size // 2
        line, out = _line(job.x, sample, channel, y), shift(tile, row * _PITCH)
        begin, end = max(start, 0), min(start + span, job.width) if 0 <= y < job.height else 0
        if job.by_channel != 0:
            for column in range(start, start + span):
                lanes = job.outputs - channel if begin <= column < end else 0
                store(out, (column - start) * LANES, LANES, load(line, column * job.x.column, lanes))
        else:
            for column in range(0, span + LANES, LANES):
                store(out, column, LANES, zeros(tile))
            for column in range(begin, end, LANES):
                store(out, column - start, LANES, load(line, column, end - column))


@helper
def _tap(job: _Job, channel: int, index: int) -> Any:
    if job.by_channel != 0:
        return load(job.taps, index * job.outputs + channel, job.outputs - channel)
    return broadcast(job.taps, channel * (job.fan_in * job.size * job.size + 1) + index)


def _convolve(job: _Job, task: int, worker: int) -> None:
    tile, (sample, channel, top, rows) = stack_space(_TILE, job.taps), _locate(job, task)
    step, pixels = (LANES, 1) if job.by_channel != 0 else (1, LANES)
    bias = _tap(job, channel, job.fan_in * job.size * job.size)
    for left in range(0, job.width, _VECTORS * pixels):
        for source in range(job.fan_in):
            _copy_padded(job, tile, sample, channel // job.fan_out * job.fan_in + source, top, rows, left)
            for row in range(0, rows, _ROWS_AT_ONCE):
                for column in range(left, min(left + _VECTORS * pixels, job.width), pixels):
                    lanes = job.outputs - channel if job.by_channel != 0 else job.width - column
                    sums = registers(_ROWS_AT_ONCE, zeros(tile))
                    for ky in range(job.size):
                        for kx in range(job.size):
                            tap = _tap(job, channel, (source * job.size + ky) * job.size + kx)
                            at = (row + ky) * _PITCH + (column - left + kx) * step
                            for r in range(_ROWS_AT_ONCE):
                                sums[r] += tap * load(tile, at + r * _PITCH, LANES)
                    for r in range(_ROWS_AT_ONCE):
                        if row + r < rows:
                            out = shift(_line(job.out, sample, channel, top + row + r), column * job.out.column)
                            store(out, 0, lanes, (load(out, 0, lanes) if source else bias) + sums[r])


def _correlate(job: _Job, task: int, worker: int) -> None:
    tile, grads, area = stack_space(_TILE, job.taps), stack_space(_TILE, job.taps), job.size * job.size
    sample, channel, top, rows = _locate(job, task)
    step, pixels = (LANES, 1) if job.by_channel != 0 else (1, LANES)
    sums, bias_sum = shift(job.taps, task * (job.fan_in * area + 1) * LANES), zeros(tile)
    for left in range(0, job.width, _VECTORS * pixels):
        columns = range(0, min(_VECTORS * pixels, job.width - left), pixels)
        for row in range(_ROWS):
            line, running = _line(job.out, sample, channel, top + row), zeros(tile)
            for column in columns:
                lanes = job.outputs - channel if job.by_channel != 0 else job.width - left - column
                value = load(line, (left + column) * job.out.column, lanes if row < rows else 0)
                store(grads, row * _PITCH + column * step, LANES, value)
                running += value
            bias_sum += running
        for source in range(job.fan_in):
            _copy_padded(job, tile, sample, channel // job.fan_out * job.fan_in + source, top, rows, left)
            for tap in range(area):
                partial, moved = registers(_ROWS_AT_ONCE, zeros(tile)), tap // job.size * _PITCH + tap % job.size * step
                for row in range(0, rows, _ROWS_AT_ONCE):
                    for column in columns:
                        for r in range(_ROWS_AT_ONCE):
                            at = (row + r) * _PITCH + column * step
                            partial[r] += load(grads, at, LANES) * load(tile, at + moved, LANES)
                at = (source * area + tap) * LANES
                store(sums, at, LANES, load(sums, at, LANES) + (partial[0] + partial[1]) + (partial[2] + partial[3]))
    store(sums, job.fan_in * area * LANES, LANES, bias_sum)
