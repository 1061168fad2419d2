"""RSAM's up path, `relu(conv3(resize(x)))` and its reductions, without the enlarged map.

Mixing channels commutes with resizing. So the convolution's nine taps are applied at low
resolution, a row at a time, and each of a pixel's scale² phases is a blend of the taps of its
3 × 3 neighbours. Phases are reduced while still in registers. Backward needs only their signs, kept
as one bit each, and the place of the maximum.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attnzoo.kernels.launch import helper, launch, next_task
from attnzoo.kernels.matmul import HELD_8_BY_3, HELD_24, multiply, vectors_in, workers_for_sums
from attnzoo.kernels.memory import allocate
from attnzoo.kernels.simd import LANES, lane_numbers, largest, load, pack, registers, store, total, unpack, where, zeros

# Taps are laid out as [tap, vector of channels, pixel, lane], for this many pixels.
_PIXELS = 72
_PANEL = (_PIXELS + 1) * LANES


def forward(x: Tensor, weight: Tensor, bias: Tensor, scale: int, results: list[Tensor]) -> None:
    """Fill `results`: features, mean, maximum, and (unless empty) signs and argmax."""
    samples, channels, height, width = x.shape
    vectors, threads = vectors_in(len(weight)), torch.get_num_threads()
    kernel = _padded(weight).view(vectors, LANES, -1, 9).permute(3, 0, 2, 1).contiguous()
    strips = (width + _PIXELS - 3) // (_PIXELS - 2)
    bands = min(threads // math.gcd(samples * strips, threads), (height + 3) // 4)
    workers = min(threads, samples * strips * bands)
    scratch = allocate(x, (workers, 3 * 9 * vectors * _PANEL + _PIXELS * vectors_in(channels) * LANES))
    rest = (strips, bands, bias.contiguous(), *results, results[3].numel() > 0)
    _run(_forward, x, len(weight), scale, kernel, scratch, *rest)


def backward(
    x: Tensor, weight: Tensor, scale: int, saved: list[Tensor], grads: list[Tensor], results: list[Tensor]
) -> None:
    """Fill `results`, the gradients of x, weight and bias, from (signs, argmax) and the incoming ones."""
    hidden, channels = weight.shape[:2]
    vectors, sources = vectors_in(hidden), vectors_in(channels)
    kernel = _padded(weight).view(-1, sources, LANES, 9).permute(1, 3, 0, 2).contiguous()
    workers = workers_for_sums(kernel.nbytes)
    sums = allocate(x, (workers, 9, vectors, sources * LANES, LANES))
    bias_sums = x.new_zeros(workers, vectors * LANES)
    scratch = allocate(x, (workers, 9 * vectors * _PANEL + _PIXELS * sources * LANES))
    saved = [tensor.contiguous() for tensor in saved]
    grads = [grad.contiguous(memory_format=torch.channels_last) for grad in grads]
    _run(_backward, x, hidden, scale, kernel, scratch, *saved, *grads, results[0], sums, bias_sums)
    results[1].copy_(sums.sum(0).permute(1, 3, 2, 0).reshape(vectors * LANES, -1, 3, 3)[:hidden, :channels])
    results[2].copy_(bias_sums.sum(0)[:hidden])


def _padded(weight: Tensor) -> Tensor:
    padding = (0, 0, 0, 0, 0, -weight.shape[1] % LANES, 0, -weight.shape[0] % LANES)
    return (F.pad(weight, padding) if any(padding) else weight).contiguous()


def _run(function: Any, x: Tensor, hidden: int, scale: int, kernel: Tensor, scratch: Tensor, *rest: Any) -> None:
    x = x.contiguous(memory_format=torch.channels_last)
    tables = (_blends(x.shape[2], scale, x.dtype), _blends(x.shape[3], scale, x.dtype), _centre(scale, x.dtype))
    launch(function, len(scratch), x, *x.shape, hidden, scale, *tables, kernel, scratch, scratch.shape[1], *rest)


@functools.lru_cache(maxsize=64)
def _blends(size: int, scale: int, dtype: torch.dtype) -> Tensor:
    """Along one axis, [pixel, phase, tap, neighbour]: how much of that neighbour's tap the phase takes."""
    pixel, phase, tap, neighbour = np.ogrid[:size, :scale, -1:2, -1:2]
    enlarged = pixel * scale + phase + tap
    # Resizing clamps at the border, while the convolution pads with zeros.
    source = np.clip((enlarged + 0.5) / scale - 0.5, 0, size - 1)
    inside = (enlarged >= 0) & (enlarged < size * scale)
    return torch.from_numpy(np.maximum(0, 1 - abs(source - pixel - neighbour)) * inside).to(dtype)


@functools.lru_cache(maxsize=64)
def _centre(scale: int, dtype: torch.dtype) -> Tensor:
    """Along one axis, each phase's weight when the enlarged map is resized back."""
    return torch.from_numpy(np.maximum(0, 1 - abs(np.arange(scale) - (scale - 1) / 2))).to(dtype)


@helper
def _copy_pixels(job: Any, first: int, count: int, at: int) -> None:
    """Copy pixels of x to the scratch space, padded with zeros to whole vectors and blocks."""
    x, channels, scratch = job[0][1], job[0][3], job[0][12]
    pitch = (channels + LANES - 1) // LANES * LANES
    for pixel in range((count + 7) // 8 * 8):
        for channel in range(0, channels, LANES):
            value = load(x, (first + pixel) * channels + channel, channels - channel) if pixel < count else zeros(x)
            store(scratch, at + pixel * pitch + channel, LANES, value)


def _forward(job: Any) -> None:
    workers, _, samples, channels, height, width, hidden = job[0][:7]
    kernel, scratch, share, strips, bands = job[0][11:16]
    pitch, panels = (channels + LANES - 1) // LANES * LANES, 9 * ((hidden + LANES - 1) // LANES)
    while True:
        worker = next_task(job)
        if worker >= workers:
            return
        ring, line = worker * share, panels * _PANEL  # three rows of taps
        for piece in range(worker, samples * bands * strips, workers):
            sample, band, strip = piece // strips // bands, piece // strips % bands, piece % strips
            top, bottom = height * band // bands, height * (band + 1) // bands
            left, right = width * strip // strips, width * (strip + 1) // strips
            first = max(left - 1, 0)
            count = min(right + 1, width) - first
            for i in range(max(top - 1, 0), bottom + 1):
                if i < height:
                    _copy_pixels(job, (sample * height + i) * width + first, count, ring + 3 * line)
                    multiply(
                        (scratch, ring + i % 3 * line, LANES, _PANEL),
                        (scratch, ring + 3 * line, pitch, 0, 1),
                        (kernel, 0, pitch * LANES, 0, LANES),
                        (count, panels, 1, channels),
                        HELD_8_BY_3,
                        False,
                    )
                if i > top:
                    start = ring - first * LANES
                    above, below = max(i - 2, 0) % 3, min(i, height - 1) % 3
                    lines = (start + above * line, start + (i - 1) % 3 * line, start + below * line)
                    for j in range(left, right):
                        _reduce_phases(job, lines, (sample * height + i - 1) * width + j, i - 1, j)


@helper
def _reduce_phases(job: Any, lines: tuple[int, int, int], pixel: int, i: int, j: int) -> None:
    hidden, scale, row_blends, column_blends, centre = job[0][6:11]
    taps, (bias, features, means, peaks, signs, argmax, training) = job[0][12], job[0][16:]
    zero, vectors = zeros(taps), (hidden + LANES - 1) // LANES
    running, peak, peak_at = zero, zero, zero - 1.0
    for vector in range(vectors):
        channel = vector * LANES
        n, resized, lanes = hidden - channel, zero, lane_numbers(taps) + channel
        for px in range(scale):
            across = registers(9, zero)  # [vertical tap, neighbouring row]
            for kx in range(3):
                for dx in range(3):
                    blend = column_blends[(j * scale + px) * 9 + kx * 3 + dx]
                    if blend != 0:
                        for ky in range(3):
                            at = ((ky * 3 + kx) * vectors + vector) * _PANEL + (j + dx - 1) * LANES
                            across[ky * 3] += blend * load(taps, lines[0] + at, LANES)
                            across[ky * 3 + 1] += blend * load(taps, lines[1] + at, LANES)
                            across[ky * 3 + 2] += blend * load(taps, lines[2] + at, LANES)
            for py in range(scale):
                value = load(bias, channel, n)
                for k in range(9):
                    value += row_blends[(i * scale + py) * 9 + k] * across[k]
                value = where(value < 0.0, 0.0, value)
                running += value
                resized += centre[py] * centre[px] * value
                if training != 0:
                    phase = py * scale + px
                    signs[(pixel * vectors + vector) * scale * scale + phase] = pack(value > 0.0)
                    peak_at = where(value > peak, lanes + phase * hidden, peak_at)
                peak = where(value > peak, value, peak)
        store(features, pixel * hidden + channel, n, resized)
    means[pixel] = total(running) / (hidden * scale * scale)
    peaks[pixel] = largest(peak)
    if training != 0:
        argmax[pixel] = largest(where(peak == peaks[pixel], peak_at, -1.0))


def _backward(job: Any) -> None:
    workers, _, samples, channels, height, width, hidden = job[0][:7]
    (kernel, scratch, share), (grad_x, sums) = job[0][11:14], job[0][19:21]
    sources, vectors = (channels + LANES - 1) // LANES, (hidden + LANES - 1) // LANES
    pitch, panels, pixels = sources * LANES, 9 * vectors, samples * height * width
    while True:
        worker = next_task(job)
        if worker >= workers:
            return
        begin, end = pixels * worker // workers, pixels * (worker + 1) // workers
        taps_at, x_at = worker * share, worker * share + panels * _PANEL
        for first in range(begin, max(end, begin + 1), _PIXELS):
            count = min(_PIXELS, end - first)
            for k in range(count):
                _gather_taps(job, first + k, taps_at + k * LANES, worker * vectors * LANES)
            _copy_pixels(job, first, count, x_at)
            multiply(
                (sums, worker * panels * pitch * LANES, LANES, pitch * LANES),
                (scratch, x_at, 1, 0, pitch),
                (scratch, taps_at, _PANEL, 0, LANES),
                (pitch, panels, 1, count),
                HELD_8_BY_3,
                first > begin,
            )
            multiply(
                (scratch, x_at, pitch, LANES),
                (scratch, taps_at, LANES, _PANEL, 1),
                (kernel, 0, panels * LANES * LANES, LANES * LANES, LANES),
                (count, sources, panels, LANES),
                HELD_24,
                False,
            )
            for k in range(count):
                for channel in range(0, channels, LANES):
                    value = load(scratch, x_at + k * pitch + channel, LANES)
                    store(grad_x, (first + k) * channels + channel, channels - channel, value)


@helper
def _gather_taps(job: Any, target: int, out: int, bias_at: int) -> None:
    """The gradient of one pixel's nine taps, from every phase that blended them."""
    height, width, hidden, scale, row_blends, column_blends, centre = job[0][4:11]
    taps, (signs, argmax, grad_features, grad_means, grad_peaks), bias_sums = (job[0][12], job[0][14:19], job[0][21])
    zero, vectors = zeros(taps), (hidden + LANES - 1) // LANES
    share = zero + 1.0 / (hidden * scale * scale)
    # The target is neighbour (dy, dx) of the pixel at (i + 1 - dy, j + 1 - dx).
    i, j = target // width % height, target % width
    dys = range(1 if i == height - 1 else 0, 2 if i == 0 else 3)
    dxs = range(1 if j == width - 1 else 0, 2 if j == 0 else 3)
    reach = min(scale // 2 + 1, scale)  # only a neighbour's nearest phases use its taps
    for vector in range(vectors):
        channel = vector * LANES
        gathered, lanes = registers(9, zero), lane_numbers(taps) + channel
        for dy in dys:
            for py in range(scale - reach if dy == 2 else 0, reach if dy == 0 else scale):
                across = registers(3, zero)
                for dx in dxs:
                    pixel = target + (1 - dy) * width + 1 - dx
                    from_mean = share * grad_means[pixel]
                    from_features = centre[py] * load(grad_features, pixel * hidden + channel, hidden - channel)
                    signs_at = ((pixel * vectors + vector) * scale + py) * scale
                    for px in range(scale - reach if dx == 2 else 0, reach if dx == 0 else scale):
                        grad = from_mean + centre[px] * from_features
                        grad = where(
                            lanes == argmax[pixel] - (py * scale + px) * hidden, grad + grad_peaks[pixel], grad
                        )
                        grad = where(unpack(signs[signs_at + px]), grad, 0.0)
                        for kx in range(3):
                            across[kx] += column_blends[((j + 1 - dx) * scale + px) * 9 + kx * 3 + dx] * grad
                for ky in range(3):
                    blend = row_blends[((i + 1 - dy) * scale + py) * 9 + ky * 3 + dy]
                    for kx in range(3):
                        gathered[ky * 3 + kx] += blend * across[kx]
        for tap in range(9):
            store(taps, out + (tap * vectors + vector) * _PANEL, LANES, gathered[tap])
        # The centre tap never meets the padding and its blends sum to one, as the bias's would.
        store(bias_sums, bias_at + channel, LANES, load(bias_sums, bias_at + channel, LANES) + gathered[4])
