"""Convolutions with few output channels a group: a spatial gate's, and depthwise ones.

General convolution libraries vectorise over output channels, and waste most lanes on these. Here a
vector is 16 neighbouring pixels of a plane or, in a channels-last map, 16 channels of a pixel. Each
tile is first copied with its zero padding, after which the two cases differ in one step size.
"""

from typing import Any

import torch
from torch import Tensor

from attnzoo.kernels.launch import Fixed, helper, launch, next_task
from attnzoo.kernels.memory import allocate
from attnzoo.kernels.simd import LANES, load, registers, scratch, splat, store, zeros

LARGEST_KERNEL = 7

_ROWS, _VECTORS, _ROWS_AT_ONCE = 16, 16, 4
_PITCH = (_VECTORS + LARGEST_KERNEL - 1) * LANES
_TILE = (_ROWS + LARGEST_KERNEL - 1) * _PITCH


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A grouped convolution that keeps the size."""
    outputs = len(weight)
    x, by_channel = _laid_out(x, weight.shape)
    format = torch.channels_last if by_channel else torch.contiguous_format
    out = allocate(x, (x.shape[0], outputs, *x.shape[2:]), format)
    taps = torch.cat([weight.flatten(1), weight.new_zeros(outputs, 1) if bias is None else bias[:, None]], 1)
    taps = taps.T.contiguous() if by_channel else taps.contiguous()
    _run(_convolve, x, out, by_channel, weight.shape, taps)
    return out


def weight_gradients(x: Tensor, grad: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """The gradients of a weight of `shape` and of the bias."""
    x, by_channel = _laid_out(x, shape)
    if grad.stride(1 if by_channel else 3) != 1:
        grad = grad.contiguous(memory_format=torch.channels_last if by_channel else torch.contiguous_format)
    sums = x.new_zeros(x.shape[0] * _bands(x), _groups(shape[0], by_channel), shape[1:].numel() + 1, LANES)
    _run(_correlate, x, grad, by_channel, shape, sums)
    sums = sums.sum(0)
    sums = sums.transpose(1, 2).flatten(0, 1)[: shape[0]] if by_channel else sums.sum(2)
    return sums[:, :-1].reshape(shape), sums[:, -1].contiguous()


def _laid_out(x: Tensor, shape: torch.Size) -> tuple[Tensor, bool]:
    if shape[:2] == (x.shape[1], 1) and x.shape[1] > 1 and x.stride(1) == 1:
        return x, True
    return x if x.stride(3) == 1 else x.contiguous(), False


def _groups(outputs: int, by_channel: bool) -> int:
    return (outputs + LANES - 1) // LANES if by_channel else outputs


def _bands(x: Tensor) -> int:
    return (x.shape[2] + _ROWS - 1) // _ROWS


def _run(kernel: Any, x: Tensor, out: Tensor, by_channel: bool, shape: torch.Size, taps: Tensor) -> None:
    groups, bands = _groups(shape[0], by_channel), _bands(x)
    fan_out = shape[0] * shape[1] // x.shape[1]
    geometry = (groups, bands, *out.shape[1:], shape[1], fan_out, Fixed(shape[2]), by_channel)
    launch(kernel, x.shape[0] * bands * groups, *geometry, x, *x.stride(), out, *out.stride(), taps)


@helper
def _locate(job: Any, task: int) -> tuple[int, int, int, int]:
    """A task's sample, first output channel, top row and number of rows."""
    groups, bands, height, by_channel = job[0][1], job[0][2], job[0][4], job[0][9]
    top = task // groups % bands * _ROWS
    return (task // groups // bands, task % groups * (LANES if by_channel != 0 else 1), top, min(_ROWS, height - top))


@helper
def _copy_padded(job: Any, tile: Any, sample: int, channel: int, top: int, rows: int, left: int) -> None:
    channels, height, width = job[0][3:6]
    size, by_channel, x, sample_step, channel_step, row_step, column_step = job[0][8:15]
    pixels = _VECTORS if by_channel != 0 else _VECTORS * LANES
    start = left - size // 2
    span = min(pixels, width - left) + size - 1
    for row in range((rows + _ROWS_AT_ONCE - 1) // _ROWS_AT_ONCE * _ROWS_AT_ONCE + size - 1):
        y = top + row - size // 2
        line = sample * sample_step + channel * channel_step + y * row_step
        begin, end = max(start, 0), min(start + span, width) if 0 <= y < height else 0
        if by_channel != 0:
            for column in range(start, start + span):
                value = load(x, line + column * column_step, channels - channel) if begin <= column < end else zeros(x)
                store(tile, row * _PITCH + (column - start) * LANES, LANES, value)
        else:
            for column in range(0, span + LANES, LANES):
                store(tile, row * _PITCH + column, LANES, zeros(x))
            for column in range(begin, end, LANES):
                store(tile, row * _PITCH + column - start, LANES, load(x, line + column, end - column))


def _convolve(job: Any) -> None:
    channels, _, width, fan_in, fan_out, size, by_channel = job[0][3:10]
    out, sample_step, channel_step, row_step, column_step = job[0][15:20]
    tile, count = scratch(_TILE, out), fan_in * size * size
    shift, pixels = (LANES, 1) if by_channel != 0 else (1, LANES)
    while True:
        task = next_task(job)
        if task >= job[0][0]:
            return
        sample, channel, top, rows = _locate(job, task)
        for left in range(0, width, _VECTORS * pixels):
            for source in range(fan_in):
                _copy_padded(job, tile, sample, channel // fan_out * fan_in + source, top, rows, left)
                for row in range(0, rows, _ROWS_AT_ONCE):
                    for column in range(left, min(left + _VECTORS * pixels, width), pixels):
                        n = channels - channel if by_channel != 0 else width - column
                        sums = registers(_ROWS_AT_ONCE, zeros(out))
                        for ky in range(size):
                            for kx in range(size):
                                tap = _tap(job, channel, (source * size + ky) * size + kx, count)
                                at = (row + ky) * _PITCH + (column - left + kx) * shift
                                for r in range(_ROWS_AT_ONCE):
                                    sums[r] += tap * load(tile, at + r * _PITCH, LANES)
                        at = (
                            sample * sample_step
                            + channel * channel_step
                            + (top + row) * row_step
                            + column * column_step
                        )
                        for r in range(_ROWS_AT_ONCE):
                            if row + r < rows:
                                earlier = (
                                    load(out, at + r * row_step, n) if source else _tap(job, channel, count, count)
                                )
                                store(out, at + r * row_step, n, earlier + sums[r])


@helper
def _tap(job: Any, channel: int, index: int, count: int) -> Any:
    """One of a channel's `count` weights, or the bias that follows them."""
    channels, by_channel, taps = job[0][3], job[0][9], job[0][20]
    if by_channel != 0:
        return load(taps, index * channels + channel, channels - channel)
    return splat(taps[channel * (count + 1) + index])


def _correlate(job: Any) -> None:
    channels, _, width, fan_in, fan_out, size, by_channel = job[0][3:10]
    grad, sample_step, channel_step, row_step, column_step, sums = job[0][15:]
    tile, grads, count = scratch(_TILE, grad), scratch(_TILE, grad), fan_in * size * size
    shift, pixels = (LANES, 1) if by_channel != 0 else (1, LANES)
    while True:
        task = next_task(job)
        if task >= job[0][0]:
            return
        sample, channel, top, rows = _locate(job, task)
        for left in range(0, width, _VECTORS * pixels):
            columns = range(0, min(_VECTORS * pixels, width - left), pixels)
            running = load(sums, (task * (count + 1) + count) * LANES, LANES)
            for row in range(_ROWS):
                line = sample * sample_step + channel * channel_step + (top + row) * row_step
                for column in columns:
                    n = channels - channel if by_channel != 0 else width - left - column
                    value = load(grad, line + (left + column) * column_step, n) if row < rows else zeros(grad)
                    store(grads, row * _PITCH + column * shift, LANES, value)
                    running += value
            store(sums, (task * (count + 1) + count) * LANES, LANES, running)
            for source in range(fan_in):
                _copy_padded(job, tile, sample, channel // fan_out * fan_in + source, top, rows, left)
                for tap in range(size * size):
                    partial, moved = (registers(_ROWS_AT_ONCE, zeros(grad)), tap // size * _PITCH + tap % size * shift)
                    for row in range(0, rows, _ROWS_AT_ONCE):
                        for column in columns:
                            for r in range(_ROWS_AT_ONCE):
                                at = (row + r) * _PITCH + column * shift
                                partial[r] += load(grads, at, LANES) * load(tile, at + moved, LANES)
                    at = (task * (count + 1) + source * size * size + tap) * LANES
                    store(
                        sums, at, LANES, load(sums, at, LANES) + (partial[0] + partial[1]) + (partial[2] + partial[3])
                    )
