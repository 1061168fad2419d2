"""The forward kernel of the enlarged path. A task takes a piece through one vector of hidden channels at a time."""

from typing import NamedTuple

from numba.core import types
from numba.extending import register_jitable

from attnzoo.backends.numba.compiler import helper, never_inline, routine
from attnzoo.backends.numba.enlarged_pieces import (
    STRIP,
    Geometry,
    Piece,
    copy_pixels,
    piece_of,
    pitch_of,
    pixels_of,
    rows_around,
    with_neighbours,
)
from attnzoo.backends.numba.launch import Pointer
from attnzoo.backends.numba.matmul import ROWS, Matrix, divide_up, multiply
from attnzoo.backends.numba.simd import (
    LANES,
    Lanes,
    Registers,
    lane_numbers,
    largest,
    load,
    pack,
    paired,
    prefetch,
    registers,
    reinterpret,
    shift,
    store,
    total,
    where,
    zeros,
)
from attnzoo.backends.numba.weights import BLOCK, RUN, TAPS, Weights, read_along_outputs

MOST_PIXELS = 1600

_PANEL = (STRIP + 2 + ROWS) * RUN
"""The taps of as many rows as fit, as [pixel, tap, lane]. Three panels take turns."""
_TRIPLE = 3 * LANES


class Job(NamedTuple):
    geometry: Geometry
    x: Pointer
    weights: Weights
    bias: Pointer
    features: Pointer
    statistics: Pointer
    signs: Pointer
    argmax: Pointer
    training: int
    in_pairs: bool | None
    """True to multiply in bfloat16, and otherwise None."""
    scratch: Pointer
    room: int


class _Space(NamedTuple):
    panels: Pointer
    line: Pointer
    """One row's taps after the vertical blend, as [column, vertical phase, horizontal tap, lane]."""
    weights: Pointer
    running: Pointer
    """For each pixel and lane, the sum, the maximum and its place so far."""
    x: Pointer


@register_jitable
def _sizes(geometry: Geometry) -> tuple[int, int, int, int, int]:
    line, weights = (STRIP + 2) * geometry.scale * _TRIPLE, divide_up(geometry.channels, LANES) * BLOCK
    return 3 * _PANEL, line, weights, pixels_of(geometry) * _TRIPLE, pixels_of(geometry) * pitch_of(geometry)


def room(geometry: Geometry) -> int:
    """The scratch space of one worker."""
    return sum(_sizes(geometry))


def kernel(job: Job, task: int, worker: int) -> None:
    geometry, start = job.geometry, shift(job.scratch, worker * job.room)
    a, b, c, d, _ = _sizes(geometry)
    space = _Space(start, shift(start, a), shift(start, a + b), shift(start, a + b + c), shift(start, a + b + c + d))
    piece = piece_of(geometry, task)
    outer = with_neighbours(geometry, piece)
    columns, pitch = outer.right - outer.left, pitch_of(geometry)
    rows_a_panel = (STRIP + 2) // columns
    _copy_inputs(job, job.in_pairs, outer, space.x)
    for vector in range(divide_up(geometry.hidden, LANES)):
        for channel in range(0, geometry.channels, LANES):
            read_along_outputs(job.weights, vector * LANES, channel, shift(space.weights, channel * RUN))
            _pair_up(job.in_pairs, space.weights, channel)
        ready, fetched = outer.top, 0
        for row in range(piece.top, piece.bottom):
            above, _, below = rows_around(geometry, row)
            while ready <= below:
                count = min(rows_a_panel, outer.bottom - ready)
                out = _taps_of(space, ready - outer.top, rows_a_panel, columns)
                x, pixels = shift(space.x, (ready - outer.top) * columns * pitch), count * columns
                for pixel in range(0, pixels, 2 * ROWS):
                    fetched = _prefetch_next(job.weights, vector, fetched, (outer.bottom - outer.top) * columns)
                    _apply_taps(
                        geometry,
                        job.in_pairs,
                        shift(out, pixel * RUN),
                        shift(x, pixel * pitch),
                        space.weights,
                        min(pixels - pixel, 2 * ROWS),
                    )
                ready += count
            taps = (
                _taps_of(space, above - outer.top, rows_a_panel, columns),
                _taps_of(space, row - outer.top, rows_a_panel, columns),
                _taps_of(space, below - outer.top, rows_a_panel, columns),
            )
            _blend_rows(geometry, taps, row, columns, space.line)
            _reduce_phases(job, space, piece, outer.left, row, vector)
    _write_statistics(job, space, piece)


@helper
def _copy_inputs(job: Job, in_pairs: bool | None, piece: Piece, out: Pointer) -> None:
    if in_pairs is None:
        copy_pixels(job.geometry, job.x, piece, out, pitch_of(job.geometry))
    else:
        copy_pixels(job.geometry, job.x, piece, reinterpret(out, types.uint16), 2 * pitch_of(job.geometry))


@helper
def _pair_up(in_pairs: bool | None, weights: Pointer, channel: int) -> None:
    """Move the block of weights that was just read to half its offset, with two inputs in each row."""
    if in_pairs is not None:
        for row in range(channel, channel + LANES, 2):
            for at in range(0, RUN, LANES):
                even, odd = load(weights, row * RUN + at, LANES), load(weights, (row + 1) * RUN + at, LANES)
                store(reinterpret(weights, types.int32), row // 2 * RUN + at, LANES, paired(even, odd))


@helper
def _apply_taps(
    geometry: Geometry, in_pairs: bool | None, out: Pointer, x: Pointer, weights: Pointer, pixels: int
) -> None:
    taps, pitch = Matrix(out, RUN, LANES), pitch_of(geometry)
    if in_pairs is None:
        multiply(taps, Matrix(x, pitch, 1), Matrix(weights, RUN, LANES), pixels, TAPS, geometry.channels, False)
    else:
        a, b = Matrix(reinterpret(x, types.int32), pitch, 1), Matrix(reinterpret(weights, types.int32), RUN, LANES)
        multiply(taps, a, b, pixels, TAPS, divide_up(geometry.channels, 2), False)


@helper
def _prefetch_next(weights: Weights, vector: int, fetched: int, pixels: int) -> int:
    """Ask for a share of the next vector's weights, so that all have come after products with `pixels` pixels."""
    size = min(weights.outputs - (vector + 1) * LANES, LANES) * weights.inputs * TAPS
    stop = min(fetched + size * 2 * ROWS // pixels, size)
    for offset in range(fetched, stop, LANES):
        prefetch(weights.data, (vector + 1) * LANES * weights.inputs * TAPS + offset)
    return max(stop, 0)


@helper
def _taps_of(space: _Space, row: int, rows_a_panel: int, columns: int) -> Pointer:
    return shift(space.panels, row // rows_a_panel % 3 * _PANEL + row % rows_a_panel * columns * RUN)


@helper
def _blend(values: Registers, blends: Pointer) -> Lanes:
    """Σ blends[tap, neighbour] · values[tap, neighbour], in three chains so that they overlap."""
    chains = registers(3, values[0])
    for tap in range(3):
        at = tap * 3
        chains[tap] = blends[at] * values[at] + blends[at + 1] * values[at + 1] + blends[at + 2] * values[at + 2]
    return chains[0] + chains[1] + chains[2]


@routine
def _blend_rows(geometry: Geometry, taps: tuple[Pointer, ...], row: int, columns: int, line: Pointer) -> None:
    never_inline()
    scale = geometry.scale
    for py in range(scale):
        blends = registers(9, zeros(line))
        for k in range(9):
            blends[k] += geometry.row_blends[(row % geometry.height * scale + py) * 9 + k]
        for column in range(columns):
            for kx in range(3):
                values = registers(9, zeros(line))
                for ky in range(3):
                    for dy in range(3):
                        values[ky * 3 + dy] = load(taps[dy], column * RUN + (ky * 3 + kx) * LANES, LANES)
                store(line, (column * scale + py) * _TRIPLE + kx * LANES, LANES, _blend(values, blends))


@routine
def _reduce_phases(job: Job, space: _Space, piece: Piece, first_column: int, row: int, vector: int) -> None:
    never_inline()
    geometry, zero, channel = job.geometry, zeros(space.line), vector * LANES
    scale, hidden, lanes = geometry.scale, geometry.hidden, lane_numbers(space.line) + channel
    bias, pixels = load(job.bias, channel, hidden - channel), geometry.samples * geometry.height * geometry.width
    for j in range(piece.left, piece.right):
        pixel, columns = row * geometry.width + j, (max(j - 1, 0), j, min(j + 1, geometry.width - 1))
        running = shift(space.running, ((row - piece.top) * (piece.right - piece.left) + j - piece.left) * _TRIPLE)
        summed, peak, peak_at, resized = zero, zero, zero - 1.0, zero
        if vector:
            summed, peak, peak_at = (
                load(running, 0, LANES),
                load(running, LANES, LANES),
                load(running, 2 * LANES, LANES),
            )
        for py in range(scale):
            values = registers(9, zero)
            for dx in range(3):
                for kx in range(3):
                    at = ((columns[dx] - first_column) * scale + py) * _TRIPLE + kx * LANES
                    values[kx * 3 + dx] = load(space.line, at, LANES)
            for px in range(scale):
                value = bias + _blend(values, shift(geometry.column_blends, (j * scale + px) * 9))
                value = where(value < 0.0, 0.0, value)
                summed += value
                resized += geometry.centre[py] * geometry.centre[px] * value
                if job.training:
                    phase = py * scale + px
                    job.signs[(vector * pixels + pixel) * scale * scale + phase] = pack(value > 0.0)
                    peak_at = where(value > peak, lanes + phase * hidden, peak_at)
                peak = where(value > peak, value, peak)
        store(job.features, pixel * hidden + channel, hidden - channel, resized)
        store(running, 0, LANES, summed)
        store(running, LANES, LANES, peak)
        store(running, 2 * LANES, LANES, peak_at)


@helper
def _write_statistics(job: Job, space: _Space, piece: Piece) -> None:
    geometry, running, zero = job.geometry, space.running, zeros(space.running)
    plane = geometry.height * geometry.width
    for row in range(piece.top, piece.bottom):
        for pixel in range(row * geometry.width + piece.left, row * geometry.width + piece.right):
            at, peaks = pixel + row // geometry.height * plane, load(running, LANES, LANES)
            mean, peak = total(load(running, 0, LANES)) / (geometry.hidden * geometry.scale**2), largest(peaks)
            store(job.statistics, at, 1, zero + mean)
            store(job.statistics, at + plane, 1, zero + (peak if mean == mean else mean))
            if job.training:
                job.argmax[pixel] = largest(where(peaks == peak, load(running, 2 * LANES, LANES), -1.0))
            running = shift(running, _TRIPLE)
