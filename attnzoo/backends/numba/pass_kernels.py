"""The two passes of pooling and gating. A task is one part of one sample, and a row is its innermost loop.

Sums are kept in float64: float32 would drift by 1% over a megapixel.
"""

import math
from typing import Any, NamedTuple

from attnzoo.backends.numba.compiler import helper
from attnzoo.backends.numba.launch import Pointer
from attnzoo.backends.numba.simd import LANES, broadcast, first, largest, load, shift, store, total, where, widen, zeros


class Grid(NamedTuple):
    """Four nested loops, of which number `cut` is shared among `parts` tasks of `length` each."""

    extents: tuple[int, ...]
    cut: int
    length: int
    parts: int


class Operand(NamedTuple):
    """A tensor, with its steps."""

    data: Pointer
    sample: int
    part: int
    steps: tuple[int, ...]
    along: bool
    """Whether it varies along a row."""


class Statistic(NamedTuple):
    """A result, and the accumulators from `start` on, in which each worker takes the place of a sample."""

    out: Operand
    accumulators: Operand
    start: int
    scale: float


class Spread(NamedTuple):
    grid: Grid
    out: Operand
    x: Operand | None
    first: Any
    second: Any
    third: Any


class Reduce(NamedTuple):
    grid: Grid
    x: Operand
    term: Any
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


def spread(job: Spread, task: int, worker: int) -> None:
    sample, part, extents = _locate(job.grid, task)
    for i in range(extents[0]):
        for j in range(extents[1]):
            for k in range(extents[2]):
                for column in range(0, extents[3], LANES):
                    at = _Place(sample, part, worker, (i, j, k), column, extents[3] - column)
                    value = _plus(_plus(_product(job.first, job.x, at), job.second, job.x, at), job.third, job.x, at)
                    store(_row(job.out, at), column, at.lanes, value)


def reduce(job: Reduce, task: int, worker: int) -> None:
    sample, part, extents = _locate(job.grid, task)
    _clear(job.first, worker, 0.0)
    _clear(job.second, worker, 0.0)
    _clear(job.peak, worker, -math.inf)
    _clear(job.ties, worker, 0.0)
    zero = zeros(job.x.data)
    for i in range(extents[0]):
        for j in range(extents[1]):
            for k in range(extents[2]):
                one, two, peak, ties = widen(zero), widen(zero), zero - math.inf, zero
                for column in range(0, extents[3], LANES):
                    at = _Place(sample, part, worker, (i, j, k), column, extents[3] - column)
                    value = _times_incoming(job.x, job.term, at)
                    one = _add(job.first, one, _times(value, job.first_factor, at), at)
                    two = _add(job.second, two, _times(value, job.second_factor, at), at)
                    peak, ties = _compare(job.peak, job.ties, peak, ties, value, at)
                at = _Place(sample, part, worker, (i, j, k), 0, 0)
                _end_sum(job.first, one, at)
                _end_sum(job.second, two, at)
                _end_peak(job.peak, job.ties, peak, ties, at)
    _write(job.first, sample, part, worker, extents)
    _write(job.second, sample, part, worker, extents)
    _write(job.peak, sample, part, worker, extents)
    _write(job.ties, sample, part, worker, extents)


@helper
def _locate(grid: Grid, task: int) -> tuple[int, int, tuple[int, ...]]:
    part, (a, b, c, d), cut = task % grid.parts, grid.extents, grid.cut
    n = min(grid.length, grid.extents[cut] - part * grid.length)
    return (
        task // grid.parts,
        part,
        (n if cut == 0 else a, n if cut == 1 else b, n if cut == 2 else c, n if cut == 3 else d),
    )


@helper
def _row(operand: Operand, at: _Place) -> Pointer:
    within = at.row[0] * operand.steps[0] + at.row[1] * operand.steps[1] + at.row[2] * operand.steps[2]
    return shift(operand.data, at.sample * operand.sample + at.part * operand.part + within)


@helper
def _own_row(statistic: Statistic, at: _Place) -> Pointer:
    return shift(_row(statistic.accumulators, _Place(at.worker, 0, 0, at.row, 0, 0)), statistic.start)


@helper
def _read(operand: Operand, at: _Place) -> Any:
    if operand.along != 0:
        return load(_row(operand, at), at.column, at.lanes)
    return broadcast(_row(operand, at), 0)


@helper
def _times(value: Any, factor: Operand | None, at: _Place) -> Any:
    if factor is None:
        return value
    return value * _read(factor, at)


@helper
def _incoming(term: Any, peak: Operand | None, x: Operand | None, at: _Place) -> Any:
    if peak is None:
        return _read(term.source, at)
    return _read(term.source, at) + where(
        _times(_read(x, at), term.gate, at) == _read(peak, at), _read(term.tie, at), 0.0
    )


@helper
def _product(term: Any, x: Operand | None, at: _Place) -> Any:
    return _times(_times(_incoming(term, term.peak, x, at), term.gate, at), term.other, at)


@helper
def _plus(value: Any, term: Any, x: Operand | None, at: _Place) -> Any:
    if term is None:
        return value
    return value + _product(term, x, at)


@helper
def _times_incoming(x: Operand, term: Any, at: _Place) -> Any:
    if term is None:
        return _read(x, at)
    return _read(x, at) * _incoming(term, term.peak, x, at)


@helper
def _clear(statistic: Statistic | None, worker: int, value: float) -> None:
    if statistic is not None:
        data, size = statistic.accumulators.data, statistic.accumulators.sample
        for offset in range(0, size, LANES):
            store(data, statistic.start + worker * size + offset, LANES, zeros(data) + value)


@helper
def _add(statistic: Statistic | None, running: Any, value: Any, at: _Place) -> Any:
    if statistic is None:
        return running
    if statistic.out.along != 0:
        sums = _own_row(statistic, at)
        store(sums, at.column, LANES, load(sums, at.column, LANES) + widen(value))
        return running
    return running + widen(where(first(at.lanes), value, 0.0))


@helper
def _end_sum(statistic: Statistic | None, running: Any, at: _Place) -> None:
    if statistic is not None:  # noqa: SIM102  numba drops only a branch with this one condition
        if statistic.out.along == 0:
            _own_row(statistic, at)[0] += total(running)


@helper
def _greater(peak: Any, value: Any) -> Any:
    return where(value == value, where(value > peak, value, peak), value)


@helper
def _counted(peak: Any, ties: Any, value: Any) -> Any:
    return where(value > peak, 1.0, where(value == peak, ties + 1.0, ties))


@helper
def _compare(peaks: Statistic | None, counts: Statistic | None, peak: Any, ties: Any, value: Any, at: _Place) -> Any:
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
def _end_peak(peaks: Statistic | None, counts: Statistic | None, peak: Any, ties: Any, at: _Place) -> None:
    if peaks is None:
        return
    if peaks.out.along == 0:
        earlier, greatest = _own_row(peaks, at)[0], largest(peak)
        if counts is not None:
            row, count = _own_row(counts, at), total(where(peak == greatest, ties, 0.0))
            row[0] = count if greatest > earlier else row[0] + count if greatest == earlier else row[0]
        _own_row(peaks, at)[0] = greatest if greatest > earlier or greatest != greatest else earlier


@helper
def _write(statistic: Statistic | None, sample: int, part: int, worker: int, extents: tuple[int, ...]) -> None:
    if statistic is None:
        return
    steps = statistic.out.steps
    for i in range(extents[0] if steps[0] else 1):
        for j in range(extents[1] if steps[1] else 1):
            for k in range(extents[2] if steps[2] else 1):
                at = _Place(sample, part, worker, (i, j, k), 0, 0)
                out, sums = _row(statistic.out, at), _own_row(statistic, at)
                if statistic.out.along == 0:
                    out[0] = sums[0] * statistic.scale
                else:
                    for column in range(0, extents[3], LANES):
                        store(out, column, extents[3] - column, load(sums, column, LANES) * statistic.scale)
