"""The two passes of pooling and gating. A row is the innermost loop over a part of a sample.

Statistics are gathered a tile of rows at a time. Each tile's sums are then added in float64, since float32
would drift by 1% over a megapixel.
"""

import math
from typing import NamedTuple, Protocol

from attnzoo.backends.numba.compiler import helper, merged, never_inline, routine
from attnzoo.backends.numba.launch import Pointer
from attnzoo.backends.numba.matmul import share_of
from attnzoo.backends.numba.simd import (
    LANES,
    Lanes,
    Registers,
    broadcast,
    first,
    load,
    opaque,
    registers,
    reinterpret,
    shift,
    stack_space,
    store,
    transpose,
    where,
    widen,
    zeros,
)

_TILE_COLUMNS = 512


class Grid(NamedTuple):
    """Four nested loops, of which number `cut` is cut into `parts` of `length` each."""

    extents: tuple[int, ...]
    cut: int
    length: int
    parts: int
    tile_rows: int
    samples: int
    tasks: int
    """Each takes a run of parts, as torch's threads do, and so finds some of them still in its core's cache."""


class Operand(NamedTuple):
    """A tensor, with its steps."""

    data: Pointer
    sample: int
    part: int
    steps: tuple[int, ...]
    along: bool
    """Whether it varies along a row."""


class TermOperands(Protocol):
    """A `Term` that holds operands in place of tensors."""

    source: Operand
    gate: Operand | None
    other: Operand | None
    peak: Operand | None
    tie: Operand | None


class Statistic(NamedTuple):
    """A result, and the accumulators from `start` on, in which each worker takes the place of a sample."""

    out: Operand
    accumulators: Operand
    start: int
    size: int
    """Of one worker's accumulators. A sum's are followed by as many for its `_recent` part."""
    scale: float


class Spread(NamedTuple):
    grid: Grid
    out: Operand
    x: Operand | None
    first: TermOperands
    second: TermOperands | None
    third: TermOperands | None


class Reduce(NamedTuple):
    grid: Grid
    x: Operand
    term: TermOperands | None
    first_factor: Operand | None
    second_factor: Operand | None
    first: Statistic
    second: Statistic | None
    peak: Statistic | None
    ties: Statistic | None


class _Place(NamedTuple):
    sample: int
    part: int
    worker: int
    row: tuple[int, int, int]
    column: int
    lanes: int


class _Tile(NamedTuple):
    """A tile's partial statistics: a vector for each of its rows, or for each 16 of its columns."""

    first: Pointer
    second: Pointer
    peak: Pointer
    ties: Pointer


def spread(job: Spread, task: int, worker: int) -> None:
    start, stop = share_of(job.grid.samples * job.grid.parts, task, job.grid.tasks)
    for piece in range(start, stop):
        _spread_part(job, piece, worker)


def reduce(job: Reduce, task: int, worker: int) -> None:
    start, stop = share_of(job.grid.samples * job.grid.parts, task, job.grid.tasks)
    for piece in range(start, stop):
        _reduce_part(job, piece, worker)


@merged
def _spread_part(job: Spread, piece: int, worker: int) -> None:
    sample, part, extents = _locate(job.grid, piece)
    whole = extents[3] // LANES * LANES
    for i in range(extents[0]):
        for j in range(extents[1]):
            for k in range(extents[2]):
                column = 0
                while column < whole:
                    _spread_vector(job, _Place(sample, part, worker, (i, j, k), column, LANES))
                    column = opaque(column + LANES)
                if whole < extents[3]:
                    _spread_vector(job, _Place(sample, part, worker, (i, j, k), whole, extents[3] - whole))


@merged
def _reduce_part(job: Reduce, piece: int, worker: int) -> None:
    sample, part, extents = _locate(job.grid, piece)
    like = job.first.out.data
    tile = _Tile(
        stack_space(_TILE_COLUMNS, like),
        stack_space(_TILE_COLUMNS, like),
        stack_space(_TILE_COLUMNS, like),
        stack_space(_TILE_COLUMNS, like),
    )
    _clear(job.first, worker, 0.0)
    _clear(job.second, worker, 0.0)
    _clear(job.peak, worker, -math.inf)
    _clear(job.ties, worker, 0.0)
    for i in range(extents[0]):
        for j in range(extents[1]):
            for top in range(0, extents[2], job.grid.tile_rows):
                rows = min(job.grid.tile_rows, extents[2] - top)
                for left in range(0, extents[3], _TILE_COLUMNS):
                    corner = _Place(sample, part, worker, (i, j, top), left, min(_TILE_COLUMNS, extents[3] - left))
                    for row in range(rows):
                        _reduce_row(job, tile, corner, row)
                    _end_sum(job.first, tile.first, corner, rows)
                    _end_sum(job.second, tile.second, corner, rows)
                    _end_peak(job.peak, job.ties, tile, corner, rows)
            if j % LANES == LANES - 1 or j == extents[1] - 1:
                _flush(job.first, worker)
                _flush(job.second, worker)
    _write(job.first, sample, part, worker, extents)
    _write(job.second, sample, part, worker, extents)
    _write(job.peak, sample, part, worker, extents)
    _write(job.ties, sample, part, worker, extents)


@helper
def _spread_vector(job: Spread, at: _Place) -> None:
    value = _plus(_plus(_product(job.first, job.x, at), job.second, job.x, at), job.third, job.x, at)
    store(_row(job.out, at), at.column, at.lanes, value)


@merged
def _reduce_row(job: Reduce, tile: _Tile, corner: _Place, row: int) -> None:
    zero, whole = zeros(tile.first), corner.lanes // LANES * LANES
    running, indices = (zero, zero, zero - math.inf, zero), (corner.row[0], corner.row[1], corner.row[2] + row)
    offset = 0
    while offset < whole:
        at = _Place(corner.sample, corner.part, corner.worker, indices, corner.column + offset, LANES)
        running = _reduce_vector(job, tile, running, at, row, offset)
        offset = opaque(offset + LANES)
    if whole < corner.lanes:
        at = _Place(corner.sample, corner.part, corner.worker, indices, corner.column + whole, corner.lanes - whole)
        running = _reduce_vector(job, tile, running, at, row, whole)
    _keep(job.first, tile.first, row, running[0])
    _keep(job.second, tile.second, row, running[1])
    _keep(job.peak, tile.peak, row, running[2])
    _keep(job.ties, tile.ties, row, running[3])


@helper
def _reduce_vector(
    job: Reduce, tile: _Tile, running: tuple[Lanes, ...], at: _Place, row: int, offset: int
) -> tuple[Lanes, ...]:
    value = _times_incoming(job.x, job.term, at)
    one = _add(job.first, shift(tile.first, offset), running[0], _times(value, job.first_factor, at), at, row)
    two = _add(job.second, shift(tile.second, offset), running[1], _times(value, job.second_factor, at), at, row)
    peak, ties = _compare(job.peak, job.ties, running[2], running[3], value, at)
    return one, two, peak, ties


@helper
def _keep(statistic: Statistic | None, partial: Pointer, row: int, running: Lanes) -> None:
    if statistic is None:
        return
    if statistic.out.along == 0:
        store(partial, row * LANES, LANES, running)


@helper
def _locate(grid: Grid, piece: int) -> tuple[int, int, tuple[int, ...]]:
    part, (a, b, c, d), cut = piece % grid.parts, grid.extents, grid.cut
    n = min(grid.length, grid.extents[cut] - part * grid.length)
    return (
        piece // grid.parts,
        part,
        (n if cut == 0 else a, n if cut == 1 else b, n if cut == 2 else c, n if cut == 3 else d),
    )


@helper
def _within(operand: Operand, at: _Place) -> int:
    return at.row[0] * operand.steps[0] + at.row[1] * operand.steps[1] + at.row[2] * operand.steps[2]


@helper
def _row(operand: Operand, at: _Place) -> Pointer:
    return shift(operand.data, at.sample * operand.sample + at.part * operand.part + _within(operand, at))


@helper
def _own_row(statistic: Statistic, at: _Place) -> Pointer:
    return shift(_row(statistic.accumulators, _Place(at.worker, 0, 0, at.row, 0, 0)), statistic.start)


@helper
def _read(operand: Operand, at: _Place) -> Lanes:
    if operand.along != 0:
        return load(_row(operand, at), at.column, at.lanes)
    return broadcast(_row(operand, at), 0)


@helper
def _times(value: Lanes, factor: Operand | None, at: _Place) -> Lanes:
    if factor is None:
        return value
    return value * _read(factor, at)


@helper
def _incoming(term: TermOperands, peak: Operand | None, x: Operand | None, at: _Place) -> Lanes:
    if peak is None:
        return _read(term.source, at)
    return _read(term.source, at) + where(
        _times(_read(x, at), term.gate, at) == _read(peak, at), _read(term.tie, at), 0.0
    )


@helper
def _product(term: TermOperands, x: Operand | None, at: _Place) -> Lanes:
    return _times(_times(_incoming(term, term.peak, x, at), term.gate, at), term.other, at)


@helper
def _plus(value: Lanes, term: TermOperands | None, x: Operand | None, at: _Place) -> Lanes:
    if term is None:
        return value
    return value + _product(term, x, at)


@helper
def _times_incoming(x: Operand, term: TermOperands | None, at: _Place) -> Lanes:
    if term is None:
        return _read(x, at)
    return _read(x, at) * _incoming(term, term.peak, x, at)


@helper
def _clear(statistic: Statistic | None, worker: int, value: float) -> None:
    if statistic is not None:
        data, room = statistic.accumulators.data, statistic.accumulators.sample
        for offset in range(0, room, LANES):
            store(data, statistic.start + worker * room + offset, LANES, zeros(data) + value)


@helper
def _add(statistic: Statistic | None, partial: Pointer, running: Lanes, value: Lanes, at: _Place, row: int) -> Lanes:
    if statistic is None:
        return running
    if statistic.out.along == 0:
        return running + where(first(at.lanes), value, 0.0)
    if statistic.out.steps[2]:
        recent = shift(_recent(statistic, at.worker), _within(statistic.accumulators, at) + at.column)
        store(recent, 0, LANES, load(recent, 0, LANES) + value)
    else:
        store(partial, 0, LANES, load(partial, 0, LANES) + value if row else value)
    return running


@helper
def _recent(statistic: Statistic, worker: int) -> Pointer:
    """Where a sum that keeps both of a tile's axes is gathered over several tiles."""
    sums = shift(statistic.accumulators.data, statistic.start + worker * statistic.accumulators.sample)
    return reinterpret(shift(sums, statistic.size), statistic.out.data)


@helper
def _flush(statistic: Statistic | None, worker: int) -> None:
    if statistic is None:
        return
    if statistic.out.along != 0 and statistic.out.steps[2]:
        sums, recent = _own_row(statistic, _Place(0, 0, worker, (0, 0, 0), 0, 0)), _recent(statistic, worker)
        for offset in range(0, statistic.size, LANES):
            _accumulate(shift(sums, offset), LANES, load(recent, offset, LANES))
            store(recent, offset, LANES, zeros(recent))


@helper
def _accumulate(sums: Pointer, lanes: int, value: Lanes) -> None:
    store(sums, 0, lanes, load(sums, 0, lanes) + widen(value))


@helper
def _end_sum(statistic: Statistic | None, partial: Pointer, corner: _Place, rows: int) -> None:
    if statistic is None:
        return
    if statistic.out.along == 0:
        _add_rows(_own_row(statistic, corner), partial, rows)
    elif not statistic.out.steps[2]:
        for offset in range(0, corner.lanes, LANES):
            _accumulate(shift(_own_row(statistic, corner), corner.column + offset), LANES, load(partial, offset, LANES))


@helper
def _load_columns(partial: Pointer, square: Registers) -> None:
    """Turn a vector for each row into 16 vectors with a lane for each row, which are quicker to reduce."""
    for row in range(LANES):
        square[row] = load(partial, row * LANES, LANES)
    transpose(square)


@routine
def _add_rows(sums: Pointer, partial: Pointer, rows: int) -> None:
    never_inline()
    square = registers(LANES, zeros(partial))
    _load_columns(partial, square)
    for lane in range(4):
        square[lane] = (square[lane] + square[lane + 4]) + (square[lane + 8] + square[lane + 12])
    _accumulate(sums, rows, (square[0] + square[1]) + (square[2] + square[3]))


@helper
def _greater(peak: Lanes, value: Lanes) -> Lanes:
    return where(value == value, where(value > peak, value, peak), value)


@helper
def _counted(peak: Lanes, ties: Lanes, value: Lanes) -> Lanes:
    return where(value > peak, 1.0, where(value == peak, ties + 1.0, ties))


@helper
def _compare(
    peaks: Statistic | None, counts: Statistic | None, peak: Lanes, ties: Lanes, value: Lanes, at: _Place
) -> tuple[Lanes, Lanes]:
    if peaks is None:
        return peak, ties
    if peaks.out.along != 0:
        earlier = load(_own_row(peaks, at), at.column, LANES)
        store(_own_row(peaks, at), at.column, LANES, _greater(earlier, value))
        if counts is not None:
            row = _own_row(counts, at)
            store(row, at.column, LANES, _counted(earlier, load(row, at.column, LANES), value))
        return peak, ties
    value = where(first(at.lanes), value, -math.inf)
    return _greater(peak, value), _counted(peak, ties, value)


@helper
def _end_peak(peaks: Statistic | None, counts: Statistic | None, tile: _Tile, corner: _Place, rows: int) -> None:
    if peaks is None:
        return
    if peaks.out.along == 0:
        if counts is None:
            _compare_rows(_own_row(peaks, corner), None, tile, rows)
        else:
            _compare_rows(_own_row(peaks, corner), _own_row(counts, corner), tile, rows)


@routine
def _compare_rows(peaks: Pointer, counts: Pointer | None, tile: _Tile, rows: int) -> None:
    never_inline()
    values, earlier = registers(LANES, zeros(peaks)), load(peaks, 0, rows)
    _load_columns(tile.peak, values)
    peak = earlier
    for lane in range(0, LANES, 2):
        peak = _greater(peak, _greater(values[lane], values[lane + 1]))
    store(peaks, 0, rows, peak)
    if counts is not None:
        numbers, ties = registers(LANES, zeros(peaks)), where(earlier == peak, load(counts, 0, rows), 0.0)
        _load_columns(tile.ties, numbers)
        for lane in range(LANES):
            ties += where(values[lane] == peak, numbers[lane], 0.0)
        store(counts, 0, rows, ties)


@helper
def _write(statistic: Statistic | None, sample: int, part: int, worker: int, extents: tuple[int, ...]) -> None:
    if statistic is None:
        return
    steps, along = statistic.out.steps, statistic.out.along != 0
    rows = extents[2] if steps[2] else 1
    length = extents[3] if along else rows
    for i in range(extents[0] if steps[0] else 1):
        for j in range(extents[1] if steps[1] else 1):
            for k in range(rows if along else 1):
                at = _Place(sample, part, worker, (i, j, k), 0, 0)
                for offset in range(0, length, LANES):
                    value = load(_own_row(statistic, at), offset, length - offset) * statistic.scale
                    store(_row(statistic.out, at), offset, length - offset, value)
