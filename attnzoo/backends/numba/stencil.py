"""Convolutions with few output channels a group: a spatial gate's, and depthwise ones.

General convolution libraries vectorise over output channels, and waste most lanes on these. Here a
vector is 16 neighbouring pixels of a plane or, in a channels-last map, 16 channels of a pixel. Each
tile is first copied with its zero padding, after which the two cases differ in one step size.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnzoo.backends.autograd import Gradients
from attnzoo.backends.convolutions import Options, Wanted
from attnzoo.backends.loops import Shape, dense, dense_strides
from attnzoo.backends.numba.compiler import Kernel, helper
from attnzoo.backends.numba.launch import Fixed, Launcher, Pointer
from attnzoo.backends.numba.matmul import divide_up
from attnzoo.backends.numba.memory import allocate_strided
from attnzoo.backends.numba.simd import LANES, broadcast, load, registers, shift, stack_space, store, zeros
from attnzoo.backends.passes import converted, exact_dtype

_LARGEST_KERNEL = 7
_ROWS, _VECTORS, _ROWS_AT_ONCE = 16, 16, 4
_PITCH = (_VECTORS + _LARGEST_KERNEL - 1) * LANES
_TILE = (_ROWS + _LARGEST_KERNEL - 1) * _PITCH


class _Map(NamedTuple):
    """A tensor of rank 4, with its steps."""

    data: Pointer
    sample: int
    channel: int
    row: int
    column: int


class _Grid(NamedTuple):
    """A task is a band of rows of one output channel, or if `by_channel`, of a vector of them."""

    outputs: int
    height: int
    width: int
    groups: int
    bands: int
    fan_in: int
    fan_out: int
    size: Fixed
    by_channel: bool


class _Job(NamedTuple):
    grid: _Grid
    x: _Map
    out: _Map
    weight: _Map
    """For `_correlate`, the sums of each task, tap and lane, with the bias's after the taps."""
    bias: Pointer
    has_bias: int


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options, training: bool) -> list[Tensor]:
    """See `Kernels`."""
    exact, (source, by_channel) = exact_dtype(x.dtype), _laid_out(x, weight.shape)
    weight = converted(weight.transpose(0, 3).contiguous().transpose(0, 3) if by_channel else weight, exact)
    launcher, shape, strides = _plan(
        _convolve, _layout(source), None, _layout(weight), by_channel, bias is not None, torch.get_num_threads()
    )
    out = allocate_strided(shape, strides, source.dtype)
    launcher((source, out, weight, weight if bias is None else converted(bias, exact).contiguous()))
    return [converted(out, x.dtype)]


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
    exact, (x, by_channel) = exact_dtype(x.dtype), _laid_out(x, shape)
    grad = converted(grad if grad.stride(1 if by_channel else 3) == 1 else dense(grad, by_channel), x.dtype)
    bands, groups = len(x) * divide_up(x.shape[2], _ROWS), divide_up(shape[0], LANES if by_channel else 1)
    sums = x.new_zeros(bands, groups, shape[1:].numel() + 1, LANES, dtype=exact)
    weight = (shape, (0, 0, 0, 0), exact)
    launcher, _, _ = _plan(_correlate, _layout(x), grad.stride(), weight, by_channel, False, torch.get_num_threads())
    launcher((x, grad, sums, sums))
    sums = sums.sum(0).transpose(1, 2).flatten(0, 1)[: shape[0]] if by_channel else sums.sum((0, 3))
    return sums[:, :-1].reshape(shape), sums[:, -1].contiguous()


def _laid_out(x: Tensor, shape: torch.Size) -> tuple[Tensor, bool]:
    """Planes are widened, since partial sums over a group's inputs go through the result."""
    if shape[0] == x.shape[1] > 1 and shape[1] == 1 and x.stride(1) == 1:
        return x, True
    return converted(x if x.stride(3) == 1 else x.contiguous(), exact_dtype(x.dtype)), False


_Layout = tuple[Shape, Shape, torch.dtype]


def _layout(x: Tensor) -> _Layout:
    return x.shape, x.stride(), x.dtype


@functools.lru_cache(maxsize=256)
def _plan(
    kernel: Kernel,
    x: _Layout,
    out_strides: Shape | None,
    weight: _Layout,
    by_channel: bool,
    has_bias: bool,
    threads: int,
) -> tuple[Launcher, Shape, Shape]:
    (samples, channels, height, width), (outputs, fan_in, size, _) = x[0], weight[0]
    groups, bands = divide_up(outputs, LANES if by_channel else 1), divide_up(height, _ROWS)
    grid = _Grid(outputs, height, width, groups, bands, fan_in, outputs * fan_in // channels, Fixed(size), by_channel)
    shape = (samples, outputs, height, width)
    strides = out_strides or dense_strides(shape, by_channel)
    job = _Job(grid, _Map(x[2], *x[1]), _Map(x[2], *strides), _Map(weight[2], *weight[1]), weight[2], int(has_bias))
    return Launcher(kernel, samples * bands * groups, job), shape, strides


@helper
def _locate(grid: _Grid, task: int) -> tuple[int, int, int, int]:
    """A task's sample, first output channel, top row and number of rows."""
    channel, top = task % grid.groups * (LANES if grid.by_channel != 0 else 1), task // grid.groups % grid.bands * _ROWS
    return task // grid.groups // grid.bands, channel, top, min(_ROWS, grid.height - top)


@helper
def _line(image: _Map, sample: int, channel: int, row: int) -> Pointer:
    return shift(image.data, sample * image.sample + channel * image.channel + row * image.row)


@helper
def _copy_padded(job: _Job, tile: Pointer, sample: int, channel: int, top: int, rows: int, left: int) -> None:
    grid = job.grid
    start = left - grid.size // 2
    span = min(_VECTORS if grid.by_channel != 0 else _VECTORS * LANES, grid.width - left) + grid.size - 1
    for row in range(divide_up(rows, _ROWS_AT_ONCE) * _ROWS_AT_ONCE + grid.size - 1):
        y = top + row - grid.size // 2
        line, out = _line(job.x, sample, channel, y), shift(tile, row * _PITCH)
        begin, end = max(start, 0), min(start + span, grid.width) if 0 <= y < grid.height else 0
        if grid.by_channel != 0:
            for column in range(start, start + span):
                lanes = grid.outputs - channel if begin <= column < end else 0
                store(out, (column - start) * LANES, LANES, load(line, column * job.x.column, lanes))
        else:
            for column in range(0, span + LANES, LANES):
                store(out, column, LANES, zeros(tile))
            for column in range(begin, end, LANES):
                store(out, column - start, LANES, load(line, column, end - column))


@helper
def _of_outputs(grid: _Grid, values: Pointer, channel: int) -> Any:
    """The weight or bias at `values` of a task's output, or of each of its outputs."""
    return load(values, 0, grid.outputs - channel) if grid.by_channel != 0 else broadcast(values, 0)


def _convolve(job: _Job, task: int, worker: int) -> None:
    grid = job.grid
    tile, (sample, channel, top, rows) = stack_space(_TILE, job.weight.data), _locate(grid, task)
    step, pixels = (LANES, 1) if grid.by_channel != 0 else (1, LANES)
    bias = _of_outputs(grid, shift(job.bias, channel), channel) if job.has_bias else zeros(tile)
    for left in range(0, grid.width, _VECTORS * pixels):
        for source in range(grid.fan_in):
            _copy_padded(job, tile, sample, channel // grid.fan_out * grid.fan_in + source, top, rows, left)
            for row in range(0, rows, _ROWS_AT_ONCE):
                for column in range(left, min(left + _VECTORS * pixels, grid.width), pixels):
                    lanes = grid.outputs - channel if grid.by_channel != 0 else grid.width - column
                    sums = registers(_ROWS_AT_ONCE, zeros(tile))
                    for ky in range(grid.size):
                        for kx in range(grid.size):
                            weights = shift(_line(job.weight, channel, source, ky), kx * job.weight.column)
                            tap = _of_outputs(grid, weights, channel)
                            at = (row + ky) * _PITCH + (column - left + kx) * step
                            for r in range(_ROWS_AT_ONCE):
                                sums[r] += tap * load(tile, at + r * _PITCH, LANES)
                    for r in range(_ROWS_AT_ONCE):
                        if row + r < rows:
                            out = shift(_line(job.out, sample, channel, top + row + r), column * job.out.column)
                            store(out, 0, lanes, (load(out, 0, lanes) if source else bias) + sums[r])


def _correlate(job: _Job, task: int, worker: int) -> None:
    grid = job.grid
    tile, grads, area = stack_space(_TILE, job.weight.data), stack_space(_TILE, job.weight.data), grid.size * grid.size
    sample, channel, top, rows = _locate(grid, task)
    step, pixels = (LANES, 1) if grid.by_channel != 0 else (1, LANES)
    sums, bias_sum = shift(job.weight.data, task * (grid.fan_in * area + 1) * LANES), zeros(tile)
    for left in range(0, grid.width, _VECTORS * pixels):
        columns = range(0, min(_VECTORS * pixels, grid.width - left), pixels)
        for row in range(_ROWS):
            line, running = _line(job.out, sample, channel, top + row), zeros(tile)
            for column in columns:
                lanes = grid.outputs - channel if grid.by_channel != 0 else grid.width - left - column
                value = load(line, (left + column) * job.out.column, lanes if row < rows else 0)
                store(grads, row * _PITCH + column * step, LANES, value)
                running += value
            bias_sum += running
        for source in range(grid.fan_in):
            _copy_padded(job, tile, sample, channel // grid.fan_out * grid.fan_in + source, top, rows, left)
            for tap in range(area):
                partial, moved = (
                    registers(_ROWS_AT_ONCE, zeros(tile)),
                    tap // grid.size * _PITCH + tap % grid.size * step,
                )
                for row in range(0, rows, _ROWS_AT_ONCE):
                    for column in columns:
                        for r in range(_ROWS_AT_ONCE):
                            at = (row + r) * _PITCH + column * step
                            partial[r] += load(grads, at, LANES) * load(tile, at + moved, LANES)
                at = (source * area + tap) * LANES
                store(sums, at, LANES, load(sums, at, LANES) + (partial[0] + partial[1]) + (partial[2] + partial[3]))
    store(sums, grid.fan_in * area * LANES, LANES, bias_sum)
