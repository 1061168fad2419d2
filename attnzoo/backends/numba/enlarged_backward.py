"""The backward kernel of the enlarged path: gather the gradient of each pixel's taps, then two products."""

from typing import NamedTuple

from numba.extending import register_jitable

from attnzoo.backends.numba.compiler import helper, merged, never_inline, routine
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
from attnzoo.backends.numba.matmul import VECTORS, Matrix, divide_up, multiply, share_of
from attnzoo.backends.numba.simd import (
    LANES,
    broadcast,
    lane_numbers,
    load,
    registers,
    shift,
    store,
    unpack,
    where,
    widen,
    zeros,
)
from attnzoo.backends.numba.weights import BLOCK, RUN, TAPS, Weights, copy_of, read_along_inputs, write_along_outputs

MOST_PIXELS = 400

_TRIPLE = 3 * LANES


class Job(NamedTuple):
    """A task takes one of `splits` of the hidden channels through the pieces of one of `copies`."""

    geometry: Geometry
    x: Pointer
    weights: Weights
    signs: Pointer
    argmax: Pointer
    grad_features: Pointer
    grad_statistics: Pointer
    splits: int
    copies: int
    wants_x: int
    wants_weight: int
    grad_x: Pointer
    grad_weights: Weights
    grad_biases: Pointer
    scratch: Pointer
    room: int


class _Space(NamedTuple):
    lines: Pointer
    """Three rows, in turns, after the horizontal gather: [column, vertical phase, horizontal tap, lane]."""
    weights: Pointer
    taps: Pointer
    x: Pointer
    grad_x: Pointer


@register_jitable
def _line_size(geometry: Geometry) -> int:
    return STRIP * geometry.scale * _TRIPLE


@register_jitable
def _sizes(geometry: Geometry) -> tuple[int, int, int, int, int]:
    pixels = pixels_of(geometry)
    return (
        3 * _line_size(geometry),
        VECTORS * BLOCK,
        pixels * RUN,
        pixels * pitch_of(geometry),
        pixels * pitch_of(geometry),
    )


def room(geometry: Geometry) -> int:
    """The scratch space of one worker."""
    return sum(_sizes(geometry))


def kernel(job: Job, task: int, worker: int) -> None:
    geometry, start, copy, split = (
        job.geometry,
        shift(job.scratch, worker * job.room),
        task // job.splits,
        task % job.splits,
    )
    a, b, c, d, _ = _sizes(geometry)
    space = _Space(start, shift(start, a), shift(start, a + b), shift(start, a + b + c), shift(start, a + b + c + d))
    first_piece, last_piece = share_of(geometry.bands * geometry.strips, copy, job.copies)
    first_vector, last_vector = share_of(divide_up(geometry.hidden, LANES), split, job.splits)
    for number in range(first_piece, last_piece):
        piece = piece_of(geometry, number)
        count = (piece.bottom - piece.top) * (piece.right - piece.left)
        if job.wants_weight:
            copy_pixels(geometry, job.x, piece, space.x, pitch_of(geometry))
        for vector in range(first_vector, last_vector):
            _gather_taps(job, space, piece, vector)
            if job.wants_weight:
                _add_to_weights(job, space, count, vector, copy, number > first_piece)
            if job.wants_x:
                _add_to_pixels(job, space, count, vector, vector > first_vector)
        if job.wants_x:
            _write_pixels(job, space, piece, split)


@merged
def _gather_taps(job: Job, space: _Space, piece: Piece, vector: int) -> None:
    geometry, size = job.geometry, _line_size(job.geometry)
    ready, columns = with_neighbours(geometry, piece).top, piece.right - piece.left
    for row in range(piece.top, piece.bottom):
        above, _, below = rows_around(geometry, row)
        while ready <= below:
            _gather_columns(job, piece, ready, vector, shift(space.lines, ready % 3 * size))
            ready += 1
        # This row is neighbour 0 of the row below, and neighbour 2 of the row above.
        lines = (
            shift(space.lines, below % 3 * size),
            shift(space.lines, row % 3 * size),
            shift(space.lines, above % 3 * size),
        )
        _gather_rows(geometry, lines, row, columns, shift(space.taps, (row - piece.top) * columns * RUN))


@routine
def _gather_columns(job: Job, piece: Piece, row: int, vector: int, line: Pointer) -> None:
    """The transpose of the horizontal blend. Each pixel adds to three columns, and completes the one on its left."""
    never_inline()
    geometry, zero, channel = job.geometry, zeros(line), vector * LANES
    scale, hidden, lanes = geometry.scale, geometry.hidden, lane_numbers(line) + channel
    plane, share = geometry.height * geometry.width, zero + 1.0 / (hidden * scale * scale)
    statistics = shift(job.grad_statistics, row // geometry.height * plane)
    for py in range(scale):
        sums = registers(9, zero)  # [horizontal tap, neighbour]
        for j in range(max(piece.left - 1, 0), piece.right + 1):
            if j < geometry.width:
                pixel = row * geometry.width + j
                from_mean, from_peak = share * broadcast(statistics, pixel), broadcast(statistics, pixel + plane)
                from_features = geometry.centre[py] * load(
                    job.grad_features, pixel * hidden + channel, hidden - channel
                )
                signs = shift(job.signs, ((vector * geometry.samples * plane + pixel) * scale + py) * scale)
                for px in range(scale):
                    grad = from_mean + geometry.centre[px] * from_features
                    grad = where(lanes == job.argmax[pixel] - (py * scale + px) * hidden, grad + from_peak, grad)
                    grad = where(unpack(signs[px]), grad, 0.0)
                    for k in range(9):
                        sums[k] += geometry.column_blends[(j * scale + px) * 9 + k] * grad
            for kx in range(3):
                if j > piece.left:
                    store(line, ((j - 1 - piece.left) * scale + py) * _TRIPLE + kx * LANES, LANES, sums[kx * 3])
                sums[kx * 3], sums[kx * 3 + 1], sums[kx * 3 + 2] = sums[kx * 3 + 1], sums[kx * 3 + 2], zero


@routine
def _gather_rows(geometry: Geometry, lines: tuple[Pointer, ...], row: int, columns: int, taps: Pointer) -> None:
    """The transpose of the vertical blend."""
    never_inline()
    scale, i = geometry.scale, row % geometry.height
    for column in range(columns):
        sums = registers(9, zeros(taps))
        for dy in range(1 if i == geometry.height - 1 else 0, 2 if i == 0 else 3):
            line = shift(lines[dy], column * scale * _TRIPLE)
            for py in range(scale):
                blends = shift(geometry.row_blends, ((i + 1 - dy) * scale + py) * 9 + dy)
                for kx in range(3):
                    value = load(line, py * _TRIPLE + kx * LANES, LANES)
                    for ky in range(3):
                        sums[ky * 3 + kx] += blends[ky * 3] * value
        for tap in range(TAPS):
            store(taps, column * RUN + tap * LANES, LANES, sums[tap])


@merged
def _add_to_weights(job: Job, space: _Space, count: int, vector: int, copy: int, add: bool) -> None:
    geometry = job.geometry
    for channel in range(0, geometry.channels, LANES):
        x, rows = Matrix(shift(space.x, channel), 1, pitch_of(geometry)), min(geometry.channels - channel, LANES)
        multiply(Matrix(space.weights, RUN, LANES), x, Matrix(space.taps, RUN, LANES), rows, TAPS, count, False)
        write_along_outputs(copy_of(job.grad_weights, copy), vector * LANES, channel, space.weights, add)
    # The centre tap never meets the padding and its blends sum to one, as the bias's would.
    biases = shift(job.grad_biases, copy * (geometry.hidden + LANES) + vector * LANES)
    running = load(biases, 0, LANES)
    for pixel in range(count):
        running += widen(load(space.taps, pixel * RUN + 4 * LANES, LANES))
    store(biases, 0, LANES, running)


@merged
def _add_to_pixels(job: Job, space: _Space, count: int, vector: int, add: bool) -> None:
    vectors = divide_up(job.geometry.channels, LANES)
    groups = divide_up(vectors, VECTORS)
    for group in range(groups):
        start, stop = share_of(vectors, group, groups)
        for source in range(start, stop):
            read_along_inputs(
                job.weights, vector * LANES, source * LANES, shift(space.weights, (source - start) * BLOCK)
            )
        out = Matrix(shift(space.grad_x, start * LANES), pitch_of(job.geometry), LANES)
        multiply(out, Matrix(space.taps, RUN, 1), Matrix(space.weights, LANES, BLOCK), count, stop - start, RUN, add)


@helper
def _write_pixels(job: Job, space: _Space, piece: Piece, split: int) -> None:
    geometry, channels, at = job.geometry, job.geometry.channels, 0
    out = shift(job.grad_x, split * geometry.samples * geometry.height * geometry.width * channels)
    for row in range(piece.top, piece.bottom):
        for pixel in range(row * geometry.width + piece.left, row * geometry.width + piece.right):
            for channel in range(0, channels, LANES):
                store(out, pixel * channels + channel, channels - channel, load(space.grad_x, at + channel, LANES))
            at += pitch_of(geometry)
