"""How the enlarged path cuts a batch: as one tall image, into bands of rows and strips of columns."""

from typing import NamedTuple

from numba.extending import register_jitable

from attnzoo.backends.numba.compiler import helper, never_inline, routine
from attnzoo.backends.numba.launch import Pointer
from attnzoo.backends.numba.matmul import ROWS, divide_up, share_of
from attnzoo.backends.numba.simd import LANES, load, store

STRIP = 62
"""The most columns of a piece, which has a neighbour on each side besides."""


class Geometry(NamedTuple):
    samples: int
    channels: int
    height: int
    width: int
    hidden: int
    scale: int
    bands: int
    strips: int
    row_blends: Pointer
    column_blends: Pointer
    centre: Pointer


class Piece(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int


@register_jitable
def pitch_of(geometry: Geometry) -> int:
    """An odd number of cache lines for each pixel of scratch space, so that pixels fall into different sets."""
    return (divide_up(geometry.channels, LANES) | 1) * LANES


@register_jitable
def pixels_of(geometry: Geometry) -> int:
    """A bound on a piece's pixels, with its neighbours and the rows that a product rounds up to."""
    rows = divide_up(geometry.samples * geometry.height, geometry.bands)
    return (rows + 2) * (divide_up(geometry.width, geometry.strips) + 2) + ROWS


@helper
def piece_of(geometry: Geometry, number: int) -> Piece:
    top, bottom = share_of(geometry.samples * geometry.height, number // geometry.strips, geometry.bands)
    left, right = share_of(geometry.width, number % geometry.strips, geometry.strips)
    return Piece(top, bottom, left, right)


@helper
def with_neighbours(geometry: Geometry, piece: Piece) -> Piece:
    above, below = piece.top % geometry.height > 0, piece.bottom % geometry.height > 0
    return Piece(piece.top - above, piece.bottom + below, max(piece.left - 1, 0), min(piece.right + 1, geometry.width))


@helper
def rows_around(geometry: Geometry, row: int) -> tuple[int, int, int]:
    """A row and its neighbours. At a sample's border it stands in for the missing one, whose blends are zero."""
    i = row % geometry.height
    return row - (i > 0), row, row + (i < geometry.height - 1)


@routine
def copy_pixels(geometry: Geometry, x: Pointer, piece: Piece, out: Pointer, pitch: int) -> None:
    """Fill out[pixel, channel] with a piece of `x`."""
    never_inline()
    channels, at = geometry.channels, 0
    for row in range(piece.top, piece.bottom):
        for pixel in range(row * geometry.width + piece.left, row * geometry.width + piece.right):
            for channel in range(0, channels, LANES):
                store(out, at + channel, LANES, load(x, pixel * channels + channel, channels - channel))
            at += pitch
