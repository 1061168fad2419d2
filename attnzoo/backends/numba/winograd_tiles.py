"""Winograd's F(4 × 4, 3 × 3) transforms, between images or weights and their 6 × 6 positions.

The points 0, ±0.625, ±1.5 and ∞ keep float32 errors within about twice those of a direct sum.
"""

import math
from typing import NamedTuple

import numpy as np

from attnzoo.backends.numba.compiler import helper, never_inline, routine
from attnzoo.backends.numba.launch import Pointer
from attnzoo.backends.numba.matmul import Matrix
from attnzoo.backends.numba.simd import LANES, Lanes, Registers, load, registers, shift, store, where, widen, zeros

SIDE, POSITIONS = 6, 36

_A, _B = 0.625, 1.5
_POINTS = (0.0, _A, -_A, _B, -_B)
_TAP_WEIGHTS = np.array(
    [*([p**tap / math.prod(p - q for q in _POINTS if q != p) for tap in range(3)] for p in _POINTS), [0, 0, 1]]
)
"""[position, tap], along one axis."""


class Image(NamedTuple):
    """A channels-last batch. If `masked`, values count as zero where `mask` is zero."""

    data: Pointer
    channels: int
    height: int
    width: int
    mask: Pointer
    masked: int


class Tiles(NamedTuple):
    """Transformed tiles from number `first` on, as data[position, tile, channel]."""

    data: Pointer
    position: int
    tile: int
    first: int
    length: int


@routine
def transform_input(image: Image, tiles: Tiles) -> None:
    """Fill `tiles` with every channel of their 6 × 6 pixels."""
    never_inline()
    for tile in range(tiles.length):
        corner, top, left = _locate(image, tiles.first + tile)
        for channel in range(0, image.channels, LANES):
            v, out = registers(POSITIONS, zeros(tiles.data)), shift(tiles.data, tile * tiles.tile + channel)
            for i in range(SIDE):
                for j in range(SIDE):
                    inside = 0 < top + i <= image.height and 0 < left + j <= image.width
                    at = corner + ((i - 1) * image.width + j - 1) * image.channels + channel
                    v[i * SIDE + j] = _pixel(image, at, image.channels - channel if inside else 0)
                _input_1d(v, i * SIDE, 1)
            for j in range(SIDE):
                _input_1d(v, j, SIDE)
                for i in range(SIDE):
                    store(out, (i * SIDE + j) * tiles.position, LANES, v[i * SIDE + j])


@routine
def transform_output(image: Image, tiles: Tiles, start: int, stop: int, bias: Pointer, relu: int) -> None:
    """Write the 4 × 4 pixels of `tiles`, which hold the vectors of channels from `start` to `stop`."""
    never_inline()
    for tile in range(tiles.length):
        corner, top, left = _locate(image, tiles.first + tile)
        for vector in range(start, stop):
            v, source = (
                registers(POSITIONS, zeros(tiles.data)),
                shift(tiles.data, tile * tiles.tile + (vector - start) * LANES),
            )
            lanes = image.channels - vector * LANES
            offset, floor = load(bias, vector * LANES, lanes), 0.0 if relu else -math.inf
            for j in range(SIDE):
                for i in range(SIDE):
                    v[i * SIDE + j] = load(source, (i * SIDE + j) * tiles.position, LANES)
                _output_1d(v, j, SIDE)
            for i in range(4):
                _output_1d(v, i * SIDE, 1)
                for j in range(4):
                    if top + i < image.height and left + j < image.width:
                        value, at = v[i * SIDE + j] + offset, corner + (i * image.width + j) * image.channels
                        store(image.data, at + vector * LANES, lanes, where(value < floor, floor, value))


@routine
def transform_grad(image: Image, tiles: Tiles, start: int, stop: int, sums: Pointer) -> None:
    """The transpose of `transform_output`. Also adds each channel's total to `sums`."""
    never_inline()
    for tile in range(tiles.length):
        corner, top, left = _locate(image, tiles.first + tile)
        for vector in range(start, stop):
            v, out = (
                registers(POSITIONS, zeros(tiles.data)),
                shift(tiles.data, tile * tiles.tile + (vector - start) * LANES),
            )
            running, lanes = zeros(tiles.data), image.channels - vector * LANES
            for i in range(4):
                for j in range(4):
                    inside = top + i < image.height and left + j < image.width
                    at = corner + (i * image.width + j) * image.channels + vector * LANES
                    v[i * SIDE + j] = _pixel(image, at, lanes if inside else 0)
                    running += v[i * SIDE + j]
                _grad_1d(v, i * SIDE, 1)
            for j in range(SIDE):
                _grad_1d(v, j, SIDE)
                for i in range(SIDE):
                    store(out, (i * SIDE + j) * tiles.position, LANES, v[i * SIDE + j])
            store(sums, vector * LANES, lanes, load(sums, vector * LANES, lanes) + widen(running))


@routine
def transform_weights(taps: Matrix, count: int, i: int, out: Matrix) -> None:
    """out[k, j] = position (i, j) of the nine vectors taps[k], for `count` values of k."""
    never_inline()
    for k in range(count):
        source, target, v = shift(taps.data, k * taps.row), shift(out.data, k * out.row), registers(3, zeros(out.data))
        for kx in range(3):
            v[kx] = _TAP_WEIGHTS[i, 0] * load(source, kx * taps.column, LANES)
            for ky in range(1, 3):
                v[kx] += _TAP_WEIGHTS[i, ky] * load(source, (ky * 3 + kx) * taps.column, LANES)
        store(target, 0, LANES, _TAP_WEIGHTS[0, 0] * v[0])
        for j in (1, 3):
            even = _TAP_WEIGHTS[j, 0] * v[0] + _TAP_WEIGHTS[j, 2] * v[2]
            store(target, j * out.column, LANES, even + _TAP_WEIGHTS[j, 1] * v[1])
            store(target, (j + 1) * out.column, LANES, even - _TAP_WEIGHTS[j, 1] * v[1])
        store(target, 5 * out.column, LANES, v[2])


@routine
def add_weight_gradients(taps: Matrix, count: int, i: int, grads: Matrix) -> None:
    """The transpose of `transform_weights`. The first row of positions sets `taps`, and the others add to them."""
    never_inline()
    for k in range(count):
        target, source, v = (
            shift(taps.data, k * taps.row),
            shift(grads.data, k * grads.row),
            registers(3, zeros(taps.data)),
        )
        v[0], v[2] = _TAP_WEIGHTS[0, 0] * load(source, 0, LANES), load(source, 5 * grads.column, LANES)
        for j in (1, 3):
            plus, minus = load(source, j * grads.column, LANES), load(source, (j + 1) * grads.column, LANES)
            v[0] += _TAP_WEIGHTS[j, 0] * (plus + minus)
            v[1] += _TAP_WEIGHTS[j, 1] * (plus - minus)
            v[2] += _TAP_WEIGHTS[j, 2] * (plus + minus)
        for ky in range(3):
            for kx in range(3):
                at = (ky * 3 + kx) * taps.column
                store(
                    target, at, LANES, (load(target, at, LANES) if i else zeros(target)) + _TAP_WEIGHTS[i, ky] * v[kx]
                )


@helper
def _locate(image: Image, tile: int) -> tuple[int, int, int]:
    """The offset, row and column of a tile's first pixel of output."""
    across, down = (image.width + 3) // 4, (image.height + 3) // 4
    sample, top, left = tile // across // down, tile // across % down * 4, tile % across * 4
    return ((sample * image.height + top) * image.width + left) * image.channels, top, left


@helper
def _pixel(image: Image, at: int, lanes: int) -> Lanes:
    value = load(image.data, at, lanes)
    # Not `> 0`: torch's ReLU passes the gradient where its result is NaN.
    return where(load(image.mask, at, lanes) == 0.0, 0.0, value) if image.masked else value


@helper
def _input_1d(v: Registers, at: int, step: int) -> None:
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
def _output_1d(v: Registers, at: int, step: int) -> None:
    sum_a, difference_a = v[at + step] + v[at + 2 * step], v[at + step] - v[at + 2 * step]
    sum_b, difference_b = v[at + 3 * step] + v[at + 4 * step], v[at + 3 * step] - v[at + 4 * step]
    v[at] += sum_a + sum_b
    v[at + step] = _A * difference_a + _B * difference_b
    v[at + 2 * step] = _A * _A * sum_a + _B * _B * sum_b
    v[at + 3 * step] = _A * _A * _A * difference_a + _B * _B * _B * difference_b + v[at + 5 * step]


@helper
def _grad_1d(v: Registers, at: int, step: int) -> None:
    """The transpose of `_output_1d`."""
    g0, g1, g2, g3 = v[at], v[at + step], v[at + 2 * step], v[at + 3 * step]
    even_a, odd_a = g0 + _A * _A * g2, _A * (g1 + _A * _A * g3)
    even_b, odd_b = g0 + _B * _B * g2, _B * (g1 + _B * _B * g3)
    v[at + step], v[at + 2 * step] = even_a + odd_a, even_a - odd_a
    v[at + 3 * step], v[at + 4 * step], v[at + 5 * step] = even_b + odd_b, even_b - odd_b, g3
