"""Winograd's F(4 × 4, 3 × 3) transforms, between a channels-last image and a block of tiles.

The points 0, ±0.625, ±1.5 and ∞ keep float32 errors within about twice those of a direct sum.
A block is laid out as [position, vector of channels, tile, lane].
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from numba.extending import register_jitable

from attnzoo.kernels.launch import helper
from attnzoo.kernels.simd import LANES, load, registers, store, where, zeros

POSITIONS = 36
TILES = 24
PANEL = TILES * LANES

_A, _B = 0.625, 1.5


class Image(NamedTuple):
    """A channels-last batch. If `masked`, values count as zero where `mask` is not positive."""

    data: Any
    channels: int
    height: int
    width: int
    mask: Any
    masked: int


@register_jitable
def position_step(vectors: int) -> int:
    """An odd number of cache lines, so that a tile's 36 positions fall into different cache sets."""
    return vectors * PANEL + LANES


@functools.cache
def weight_transform(dtype: torch.dtype) -> torch.Tensor:
    """The 36 × 9 matrix that takes a kernel to its positions."""
    points = (0.0, _A, -_A, _B, -_B)
    rows = [[p**power / math.prod(p - q for q in points if q != p) for power in range(3)] for p in points]
    along_one_axis = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64, device="cpu")
    return torch.kron(along_one_axis, along_one_axis).to(dtype)


@helper
def transform_input(image: Image, first: int, count: int, block: Any, start: int) -> None:
    """Fill the block at `start` from `count` tiles of 6 × 6 pixels, and the rest of it with zeros."""
    step = position_step((image.channels + LANES - 1) // LANES)
    for tile in range(TILES):
        sample, top, left = _locate(image, first + tile)
        for channel in range(0, image.channels, LANES):
            v = registers(36, zeros(block))
            for i in range(6):
                for j in range(6):
                    v[i * 6 + j] = _pixel(image, tile < count, sample, top + i - 1, left + j - 1, channel)
                _input_1d(v, i * 6, 1)
            for j in range(6):
                _input_1d(v, j, 6)
                for i in range(6):
                    store(block, start + channel * TILES + tile * LANES + (i * 6 + j) * step, LANES, v[i * 6 + j])


@helper
def transform_grad(image: Image, first: int, count: int, block: Any, start: int, sums: Any, sums_at: int) -> None:
    """The transpose of `transform_output`. Also adds each channel's total to `sums`."""
    step = position_step((image.channels + LANES - 1) // LANES)
    for tile in range(TILES):
        sample, top, left = _locate(image, first + tile)
        for channel in range(0, image.channels, LANES):
            v, running = registers(36, zeros(block)), zeros(block)
            for i in range(4):
                for j in range(4):
                    v[i * 6 + j] = _pixel(image, tile < count, sample, top + i, left + j, channel)
                    running += v[i * 6 + j]
                _grad_1d(v, i * 6, 1)
            for j in range(6):
                _grad_1d(v, j, 6)
                for i in range(6):
                    store(block, start + channel * TILES + tile * LANES + (i * 6 + j) * step, LANES, v[i * 6 + j])
            store(sums, sums_at + channel, LANES, load(sums, sums_at + channel, LANES) + running)


@helper
def transform_output(image: Image, first: int, count: int, block: Any, start: int, bias: Any, relu: int) -> None:
    """Write `count` tiles of 4 × 4 pixels from the block at `start`."""
    step = position_step((image.channels + LANES - 1) // LANES)
    for tile in range(count):
        sample, top, left = _locate(image, first + tile)
        for channel in range(0, image.channels, LANES):
            v, n = registers(36, zeros(block)), image.channels - channel
            for j in range(6):
                for i in range(6):
                    v[i * 6 + j] = load(block, start + channel * TILES + tile * LANES + (i * 6 + j) * step, LANES)
                _output_1d(v, j, 6)
            for i in range(4):
                _output_1d(v, i * 6, 1)
                for j in range(4):
                    if top + i < image.height and left + j < image.width:
                        value = v[i * 6 + j] + load(bias, channel, n)
                        value = where(value < 0.0, 0.0, value) if relu != 0 else value
                        store(image.data, _address(image, sample, top + i, left + j) + channel, n, value)


@helper
def _locate(image: Image, tile: int) -> tuple[int, int, int]:
    across, down = (image.width + 3) // 4, (image.height + 3) // 4
    return tile // across // down, tile // across % down * 4, tile % across * 4


@helper
def _address(image: Image, sample: int, y: int, x: int) -> int:
    return ((sample * image.height + y) * image.width + x) * image.channels


@helper
def _pixel(image: Image, exists: bool, sample: int, y: int, x: int, channel: int) -> Any:
    if not (exists and 0 <= y < image.height and 0 <= x < image.width):
        return zeros(image.data)
    at, n = _address(image, sample, y, x) + channel, image.channels - channel
    value = load(image.data, at, n)
    return where(load(image.mask, at, n) > 0.0, value, 0.0) if image.masked != 0 else value


@helper
def _input_1d(v: Any, at: int, step: int) -> None:
    d0, d1, d2, d3, d4, d5 = (
        v[at],
        v[at + step],
        v[at + 2 * step],
        v[at + 3 * step],
        v[at + 4 * step],
        v[at + 5 * step],
    )
    even_a, odd_a = d4 - _B * _B * d2, _A * (d3 - _B * _B * d1)
    even_b, odd_b = d4 - _A * _A * d2, _B * (d3 - _A * _A * d1)
    v[at] = even_a - _A * _A * (d2 - _B * _B * d0)
    v[at + step], v[at + 2 * step] = even_a + odd_a, even_a - odd_a
    v[at + 3 * step], v[at + 4 * step] = even_b + odd_b, even_b - odd_b
    v[at + 5 * step] = d5 - _B * _B * d3 - _A * odd_a


@helper
def _output_1d(v: Any, at: int, step: int) -> None:
    sum_a, difference_a = v[at + step] + v[at + 2 * step], v[at + step] - v[at + 2 * step]
    sum_b, difference_b = v[at + 3 * step] + v[at + 4 * step], v[at + 3 * step] - v[at + 4 * step]
    v[at] += sum_a + sum_b
    v[at + step] = _A * difference_a + _B * difference_b
    v[at + 2 * step] = _A * _A * sum_a + _B * _B * sum_b
    v[at + 3 * step] = _A * _A * _A * difference_a + _B * _B * _B * difference_b + v[at + 5 * step]


@helper
def _grad_1d(v: Any, at: int, step: int) -> None:
    """The transpose of `_output_1d`."""
    g0, g1, g2, g3 = v[at], v[at + step], v[at + 2 * step], v[at + 3 * step]
    even_a, odd_a = g0 + _A * _A * g2, _A * (g1 + _A * _A * g3)
    even_b, odd_b = g0 + _B * _B * g2, _B * (g1 + _B * _B * g3)
    v[at + step], v[at + 2 * step] = even_a + odd_a, even_a - odd_a
    v[at + 3 * step], v[at + 4 * step], v[at + 5 * step] = even_b + odd_b, even_b - odd_b, g3
