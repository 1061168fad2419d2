"""Convolutions with few output channels a group: a spatial gate's, and depthwise ones.

General convolution libraries vectorise over output channels, and waste most lanes on these. Here a
vector is 16 neighbouring pixels of a plane or, in a channels-last map, 16 channels of a pixel. Each
tile is first copied with its zero padding, after which the two cases differ in one step size.

A volume is a stack of planes, each of which adds up its neighbours' results. A batch of signals is one
plane with a signal in each row, under a kernel one row tall.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from attnzoo.backends.autograd import Gradients
from attnzoo.backends.convolutions import Options, Wanted
from attnzoo.backends.loops import Shape, dense_strides
from attnzoo.backends.numba.compiler import Kernel, helper
from attnzoo.backends.numba.launch import Fixed, Launcher, Pointer
from attnzoo.backends.numba.matmul import divide_up
from attnzoo.backends.numba.memory import allocate_strided
from attnzoo.backends.numba.simd import (
    LANES,
    Lanes,
    broadcast,
    load,
    registers,
    shift,
    stack_space,
    store,
    zeros,
)
from attnzoo.backends.passes import converted, exact_dtype
from attnzoo.ops.layout import dense, space_of

_LARGEST_KERNEL = 7
_ROWS, _VECTORS, _ROWS_AT_ONCE = 16, 16, 4
_PITCH = (_VECTORS + _LARGEST_KERNEL - 1) * LANES
_TILE = (_ROWS + _LARGEST_KERNEL - 1) * _PITCH


class _Map(NamedTuple):
    """A tensor with its steps, as if it had three spatial axes."""

    data: Pointer
    sample: int
    channel: int
    plane: int
    row: int
    column: int


class _Grid(NamedTuple):
    """A task is a band of rows in one plane of one output channel, or if `by_channel`, of a vector of them."""

    outputs: int
    depth: int
    height: int
    width: int
    groups: int
    bands: int
    fan_in: int
    fan_out: int
    deep: int
    tall: Fixed
    wide: Fixed
    """With the two before it, the kernel's size."""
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
    weight = converted(weight.transpose(0, -1).contiguous().transpose(0, -1) if by_channel else weight, exact)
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
        groups = x.shape[1] // weight.shape[1]
        flipped = rearrange(weight.flip(space_of(weight)), "(g o) i ... -> (g i) o ...", g=groups)
        (grad_x,) = forward(grads[0], flipped, None, options, False)
    return grad_x, *(_weight_gradients(x, grads[0], weight.shape) if wanted.weight else (None, None))


def _weight_gradients(x: Tensor, grad: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    exact, (x, by_channel) = exact_dtype(x.dtype), _laid_out(x, shape)
    grad = converted(grad if grad.stride(1 if by_channel else -1) == 1 else dense(grad, by_channel), x.dtype)
    samples, _, depth, height, _ = _as_volumes(x.shape, 1)
    bands, groups = samples * depth * divide_up(height, _ROWS), divide_up(shape[0], LANES if by_channel else 1)
    sums = x.new_zeros(bands, groups, shape[1:].numel() + 1, LANES, dtype=exact)
    weight = (shape, (0,) * len(shape), exact)
    launcher, _, _ = _plan(_correlate, _layout(x), grad.stride(), weight, by_channel, False, torch.get_num_threads())
    launcher((x, grad, sums, sums))
    sums = sums.sum(0).transpose(1, 2).flatten(0, 1)[: shape[0]] if by_channel else sums.sum((0, 3))
    return sums[:, :-1].reshape(shape), sums[:, -1].contiguous()


def _laid_out(x: Tensor, shape: torch.Size) -> tuple[Tensor, bool]:
    """Half precision is widened where partial sums go through the result: over a group's inputs, or over planes."""
    if shape[0] == x.shape[1] > 1 and shape[1] == 1 and x.stride(1) == 1:
        return converted(x, exact_dtype(x.dtype)) if x.ndim == 5 else x, True
    return converted(x if x.stride(-1) == 1 else x.contiguous(), exact_dtype(x.dtype)), False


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
    (samples, channels, depth, height, width), (outputs, fan_in, *sides) = _as_volumes(x[0], 1), weight[0]
    groups, bands = divide_up(outputs, LANES if by_channel else 1), divide_up(height, _ROWS)
    deep, tall, wide = (1, 1, *sides)[-3:]
    fan_out = outputs * fan_in // channels
    grid = _Grid(
        outputs, depth, height, width, groups, bands, fan_in, fan_out, deep, Fixed(tall), Fixed(wide), by_channel
    )
    shape = (x[0][0], outputs, *x[0][2:])
    strides = out_strides or dense_strides(shape, by_channel)
    taps = _Map(weight[2], *weight[1][:2], *(0, 0, *weight[1][2:])[-3:])
    maps = _Map(x[2], *_as_volumes(x[1], 0)), _Map(x[2], *_as_volumes(strides, 0))
    job = _Job(grid, *maps, taps, weight[2], int(has_bias))
    return Launcher(kernel, samples * depth * bands * groups, job), shape, strides


def _as_volumes(values: Shape, missing: int) -> Shape:
    """A map's shape or strides by sample, channel, plane, row and column."""
    if len(values) == 3:
        return missing, values[1], missing, values[0], values[2]
    return (*values[:2], *(missing, *values[2:])[-3:])


@helper
def _locate(grid: _Grid, task: int) -> tuple[int, int, int, int, int]:
    """A task's sample, first output channel, plane, top row and number of rows."""
    channel, top = task % grid.groups * (LANES if grid.by_channel != 0 else 1), task // grid.groups % grid.bands * _ROWS
    plane = task // grid.groups // grid.bands
    return plane // grid.depth, channel, plane % grid.depth, top, min(_ROWS, grid.height - top)


@helper
def _layers_inside(grid: _Grid, plane: int) -> tuple[int, int]:
    """The range of the kernel's layers that meet the volume, and not its padding."""
    return max(grid.deep // 2 - plane, 0), min(grid.depth - plane + grid.deep // 2, grid.deep)


@helper
def _line(image: _Map, sample: int, channel: int, plane: int, row: int) -> Pointer:
    return shift(image.data, sample * image.sample + channel * image.channel + plane * image.plane + row * image.row)


@helper
def _copy_padded(job: _Job, tile: Pointer, task: int, source: int, layer: int, left: int) -> None:
    """Fill `tile` with what one layer of the kernel reads of a group's input `source`."""
    grid = job.grid
    sample, channel, plane, top, rows = _locate(grid, task)
    channel, plane = channel // grid.fan_out * grid.fan_in + source, plane + layer - grid.deep // 2
    start = left - grid.wide // 2
    span = min(_VECTORS if grid.by_channel != 0 else _VECTORS * LANES, grid.width - left) + grid.wide - 1
    for row in range(divide_up(rows, _ROWS_AT_ONCE) * _ROWS_AT_ONCE + grid.tall - 1):
        y = top + row - grid.tall // 2
        line, out = _line(job.x, sample, channel, plane, y), shift(tile, row * _PITCH)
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
def _of_outputs(grid: _Grid, values: Pointer, channel: int) -> Lanes:
    """The weight or bias at `values` of a task's output, or of each of its outputs."""
    return load(values, 0, grid.outputs - channel) if grid.by_channel != 0 else broadcast(values, 0)


def _convolve(job: _Job, task: int, worker: int) -> None:
    grid = job.grid
    tile, (sample, channel, plane, top, rows) = stack_space(_TILE, job.weight.data), _locate(grid, task)
    first, last = _layers_inside(grid, plane)
    step, pixels = (LANES, 1) if grid.by_channel != 0 else (1, LANES)
    bias = _of_outputs(grid, shift(job.bias, channel), channel) if job.has_bias else zeros(tile)
    for left in range(0, grid.width, _VECTORS * pixels):
        for part in range(grid.fan_in * (last - first)):
            source, layer = part // (last - first), first + part % (last - first)
            _copy_padded(job, tile, task, source, layer, left)
            for row in range(0, rows, _ROWS_AT_ONCE):
                for column in range(left, min(left + _VECTORS * pixels, grid.width), pixels):
                    lanes = grid.outputs - channel if grid.by_channel != 0 else grid.width - column
                    sums = registers(_ROWS_AT_ONCE, zeros(tile))
                    for ky in range(grid.tall):
                        for kx in range(grid.wide):
                            weights = shift(_line(job.weight, channel, source, layer, ky), kx * job.weight.column)
                            tap = _of_outputs(grid, weights, channel)
                            at = (row + ky) * _PITCH + (column - left + kx) * step
                            for r in range(_ROWS_AT_ONCE):
                                sums[r] += tap * load(tile, at + r * _PITCH, LANES)
                    for r in range(_ROWS_AT_ONCE):
                        if row + r < rows:
                            out = shift(_line(job.out, sample, channel, plane, top + row + r), column * job.out.column)
                            store(out, 0, lanes, (load(out, 0, lanes) if part else bias) + sums[r])


def _correlate(job: _Job, task: int, worker: int) -> None:
    grid = job.grid
    tile, grads, area = stack_space(_TILE, job.weight.data), stack_space(_TILE, job.weight.data), grid.tall * grid.wide
    sample, channel, plane, top, rows = _locate(grid, task)
    (first, last), taps = _layers_inside(grid, plane), grid.fan_in * grid.deep * area
    step, pixels = (LANES, 1) if grid.by_channel != 0 else (1, LANES)
    sums, bias_sum = shift(job.weight.data, task * (taps + 1) * LANES), zeros(tile)
    for left in range(0, grid.width, _VECTORS * pixels):
        columns = range(0, min(_VECTORS * pixels, grid.width - left), pixels)
        for row in range(divide_up(rows, _ROWS_AT_ONCE) * _ROWS_AT_ONCE):
            line, running = _line(job.out, sample, channel, plane, top + row), zeros(tile)
            for column in columns:
                lanes = grid.outputs - channel if grid.by_channel != 0 else grid.width - left - column
                value = load(line, (left + column) * job.out.column, lanes if row < rows else 0)
                store(grads, row * _PITCH + column * step, LANES, value)
                running += value
            bias_sum += running
        for part in range(grid.fan_in * (last - first)):
            source, layer = part // (last - first), first + part % (last - first)
            _copy_padded(job, tile, task, source, layer, left)
            for tap in range(area):
                partial, moved = (
                    registers(_ROWS_AT_ONCE, zeros(tile)),
                    tap // grid.wide * _PITCH + tap % grid.wide * step,
                )
                for row in range(0, rows, _ROWS_AT_ONCE):
                    for column in columns:
                        for r in range(_ROWS_AT_ONCE):
                            at = (row + r) * _PITCH + column * step
                            partial[r] += load(grads, at, LANES) * load(tile, at + moved, LANES)
                at = ((source * grid.deep + layer) * area + tap) * LANES
                store(sums, at, LANES, load(sums, at, LANES) + (partial[0] + partial[1]) + (partial[2] + partial[3]))
    store(sums, taps * LANES, LANES, bias_sum)
