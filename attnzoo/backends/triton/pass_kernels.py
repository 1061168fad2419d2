"""The two passes of pooling and gating.

A program takes a tile of rows × columns, which are the two innermost loops, through several steps. A step moves
along the next loop out, or if `FOLDED`, on to the next rows. Every tensor is dense, so four bits that say which
loops it varies in give its offsets. Programs never share a result: each writes a partial statistic of its own.
"""

# ruff: noqa: SIM102  Triton must not see the second condition
# mypy: ignore-errors

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

LOOP_BITS = (8, 4, 2, 1)
"""From the outermost loop."""
OUTER, STEP, ROW, COLUMN = map(tl.constexpr, LOOP_BITS)

SIZES = ["samples", "outers", "steps", "rows", "length", "runs", "row_blocks", "column_blocks"]
"""Arguments whose values must not lead to other machine code than was checked. That of `columns` may."""


class Tiling(NamedTuple):
    rows: int
    columns: int
    folded: bool


Slot = Tensor | int | None
"""A tensor, or in an upper-case argument the bits of its loops. None if the call has no such tensor."""


class Statistics(NamedTuple):
    first: Slot
    second: Slot
    peak: Slot
    ties: Slot


class Factors(NamedTuple):
    first: Slot
    second: Slot


@triton.jit
def _locate(outers: tl.tensor, runs: tl.tensor, row_blocks: tl.tensor, column_blocks: tl.tensor) -> tl.tuple:
    """This program's sample, and its number in each of the four loops."""
    program = tl.program_id(0)
    column_block, program = program % column_blocks, program // column_blocks
    row_block, program = program % row_blocks, program // row_blocks
    run, program = program % runs, program // runs
    sample, outer = (program // outers).to(tl.int64), (program % outers).to(tl.int64)
    return sample, (outer, run.to(tl.int64), row_block.to(tl.int64), column_block.to(tl.int64))


@triton.jit
def _tile_of(value: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = TILING.rows  # Triton 3.6 takes no field in a shape
    COLUMNS: tl.constexpr = TILING.columns
    return tl.full((ROWS, COLUMNS), value, tl.float32)


@triton.jit
def _indices(numbers: tl.tuple, step: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    row = (step if TILING.folded else numbers[2]) * TILING.rows + tl.arange(0, TILING.rows)[:, None]
    return numbers[0], step, row, numbers[3] * TILING.columns + tl.arange(0, TILING.columns)[None, :]


@triton.jit
def _offsets(sample: tl.tensor, indices: tl.tuple, extents: tl.tuple, LOOPS: tl.constexpr) -> tl.tensor:
    """A tile of offsets, one row high or one column wide where the tensor does not vary."""
    offsets = sample + tl.zeros((1, 1), tl.int64)
    for loop in tl.static_range(4):
        if (OUTER >> loop) & LOOPS:
            offsets = offsets * extents[loop] + indices[loop]
    return offsets


@triton.jit
def _inside(indices: tl.tuple, extents: tl.tuple, LOOPS: tl.constexpr) -> tl.tensor:
    inside = tl.full((1, 1), True, tl.int1)
    if ROW & LOOPS:
        inside = inside & (indices[2] < extents[2])
    if COLUMN & LOOPS:
        inside = inside & (indices[3] < extents[3])
    return inside


@triton.jit
def _read(tensor: tl.tensor, at: tl.tuple, LOOPS: tl.constexpr) -> tl.tensor:
    sample, indices, extents = at
    return tl.load(tensor + _offsets(sample, indices, extents, LOOPS), _inside(indices, extents, LOOPS), 0.0).to(
        tl.float32
    )


@triton.jit
def _times(value: tl.tensor, factor: tl.tensor, at: tl.tuple, LOOPS: tl.constexpr) -> tl.tensor:
    if LOOPS is not None:
        value = value * _read(factor, at, LOOPS)
    return value


@triton.jit
def _incoming(term: tl.tuple, x: tl.tensor, at: tl.tuple, LOOPS: tl.constexpr) -> tl.tensor:
    value = _read(term.source, at, LOOPS.source)
    if LOOPS.peak is not None:
        is_peak = _times(x, term.gate, at, LOOPS.gate) == _read(term.peak, at, LOOPS.peak)
        value = value + tl.where(is_peak, _read(term.tie, at, LOOPS.tie), 0.0)
    return value


@triton.jit
def _plus(total: tl.tensor, term: tl.tuple, x: tl.tensor, at: tl.tuple, LOOPS: tl.constexpr) -> tl.tensor:
    if LOOPS is not None:
        total += _times(_times(_incoming(term, x, at, LOOPS), term.gate, at, LOOPS.gate), term.other, at, LOOPS.other)
    return total


@triton.jit(do_not_specialize=SIZES)
def spread(
    out: tl.tensor,
    x: tl.tensor,
    first: tl.tuple,
    second: tl.tuple,
    third: tl.tuple,
    samples: tl.tensor,
    outers: tl.tensor,
    steps: tl.int64,
    rows: tl.int64,
    columns: tl.int64,
    length: tl.tensor,
    runs: tl.tensor,
    row_blocks: tl.tensor,
    column_blocks: tl.tensor,
    TILING: tl.constexpr,
    MAP: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
) -> None:
    """The sum of three terms. Arguments in capitals hold the loops of the tensors with the same names."""
    extents = (outers, steps, rows, columns)
    sample, numbers = _locate(outers, runs, row_blocks, column_blocks)
    step = numbers[1] * length
    stop = tl.minimum(step + length, steps)
    while step < stop:
        indices = _indices(numbers, step, TILING)
        at = (sample, indices, extents)
        values = _tile_of(0.0, TILING)
        if x is not None:
            values += _read(x, at, MAP)
        total = _plus(_tile_of(-0.0, TILING), first, values, at, FIRST)
        total = _plus(_plus(total, second, values, at, SECOND), third, values, at, THIRD)
        tl.store(out + _offsets(sample, indices, extents, MAP), total, _inside(indices, extents, MAP))
        step += 1


@triton.jit
def _write(
    out: tl.tensor, values: tl.tensor, at: tl.tuple, place: tl.tuple, LOOPS: tl.constexpr, SHARED: tl.constexpr
) -> None:
    """Store a partial statistic, in the copy that belongs to this program's numbers in the `SHARED` loops."""
    sample, indices, extents = at
    numbers, counts, samples = place
    copy = tl.zeros((), tl.int64)
    for loop in tl.static_range(4):
        if (OUTER >> loop) & SHARED:
            copy = copy * counts[loop] + numbers[loop]
    tl.store(out + _offsets(copy * samples + sample, indices, extents, LOOPS), values, _inside(indices, extents, LOOPS))


@triton.jit
def _total(values: tl.tensor, LOOPS: tl.constexpr) -> tl.tensor:
    if not COLUMN & LOOPS:
        values = tl.sum(values, 1, keep_dims=True)
    if not ROW & LOOPS:
        values = tl.sum(values, 0, keep_dims=True)
    return values


@triton.jit
def _write_peak(
    out: tl.tuple,
    peaks: tl.tensor,
    ties: tl.tensor,
    at: tl.tuple,
    place: tl.tuple,
    LOOPS: tl.constexpr,
    SHARED: tl.constexpr,
) -> None:
    peak = peaks
    if not COLUMN & LOOPS:
        peak = tl.max(peak, 1, keep_dims=True)
    if not ROW & LOOPS:
        peak = tl.max(peak, 0, keep_dims=True)
    peak += _total(tl.where(peaks == peaks, 0.0, peaks), LOOPS)  # `tl.max` passes over NaN
    _write(out.peak, peak, at, place, LOOPS, SHARED)
    if out.ties is not None:
        _write(out.ties, _total(tl.where(peaks == peak, ties, 0.0), LOOPS), at, place, LOOPS, SHARED)


@triton.jit
def _gather(
    out: tl.tensor,
    sums: tl.tensor,
    values: tl.tensor,
    at: tl.tuple,
    place: tl.tuple,
    LOOPS: tl.constexpr,
    SHARED: tl.constexpr,
    EACH_STEP: tl.constexpr,
) -> tl.tensor:
    if LOOPS is not None:
        if EACH_STEP & LOOPS:
            _write(out, _total(values, LOOPS), at, place, LOOPS, SHARED)
        else:
            sums += values
    return sums


@triton.jit(do_not_specialize=SIZES)
def reduce(
    out: tl.tuple,
    x: tl.tensor,
    term: tl.tuple,
    factors: tl.tuple,
    first_scale: tl.tensor,
    second_scale: tl.tensor,
    samples: tl.tensor,
    outers: tl.tensor,
    steps: tl.int64,
    rows: tl.int64,
    columns: tl.int64,
    length: tl.tensor,
    runs: tl.tensor,
    row_blocks: tl.tensor,
    column_blocks: tl.tensor,
    TILING: tl.constexpr,
    MAP: tl.constexpr,
    OUT: tl.constexpr,
    SHARED: tl.constexpr,
    TERM: tl.constexpr,
    FACTORS: tl.constexpr,
) -> None:
    """Two sums, a peak and its count. A statistic is written at each step if it moves with them, else at the end."""
    EACH_STEP: tl.constexpr = ROW if TILING.folded else STEP
    extents = (outers, steps, rows, columns)
    sample, numbers = _locate(outers, runs, row_blocks, column_blocks)
    place = (numbers, (outers, runs, row_blocks, column_blocks), samples)
    one = _tile_of(0.0, TILING)
    two, ties, peaks = one, one, one - float("inf")
    step = numbers[1] * length
    stop = tl.minimum(step + length, steps)
    while step < stop:
        indices = _indices(numbers, step, TILING)
        at, inside = (sample, indices, extents), _inside(indices, extents, ROW | COLUMN)
        values = _read(x, at, MAP) + _tile_of(0.0, TILING)
        if TERM is not None:
            values *= _incoming(term, values, at, TERM)
        addend = tl.where(inside, _times(values, factors.first, at, FACTORS.first) * first_scale, 0.0)
        one = _gather(out.first, one, addend, at, place, OUT.first, SHARED.first, EACH_STEP)
        addend = tl.where(inside, _times(values, factors.second, at, FACTORS.second) * second_scale, 0.0)
        two = _gather(out.second, two, addend, at, place, OUT.second, SHARED.second, EACH_STEP)
        if OUT.peak is not None:
            values = tl.where(inside, values, -float("inf"))
            if EACH_STEP & OUT.peak:
                _write_peak(out, values, inside.to(tl.float32), at, place, OUT.peak, SHARED.peak)
            else:
                ties = tl.where(values > peaks, 1.0, tl.where(inside & (values == peaks), ties + 1.0, ties))
                peaks = tl.where((values > peaks) | (values != values), values, peaks)
        step += 1
    end = (sample, _indices(numbers, stop - 1, TILING), extents)
    if not EACH_STEP & OUT.first:
        _write(out.first, _total(one, OUT.first), end, place, OUT.first, SHARED.first)
    if OUT.second is not None:
        if not EACH_STEP & OUT.second:
            _write(out.second, _total(two, OUT.second), end, place, OUT.second, SHARED.second)
    if OUT.peak is not None:
        if not EACH_STEP & OUT.peak:
            _write_peak(out, peaks, ties, end, place, OUT.peak, SHARED.peak)
