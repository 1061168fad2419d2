"""Plan, check and launch the two passes of pooling and gating."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnzoo.backends import plain_passes
from attnzoo.backends.loops import Shape, dense_strides, divide_up, fold
from attnzoo.backends.passes import MOST_TERMS, Kinds, Like, Peak, Sum, Term, filled, kinds_of, merge_parts
from attnzoo.backends.triton import checks
from attnzoo.backends.triton import pass_kernels as kernels
from attnzoo.backends.triton.launch import block_for, launch

_TILE = 1024
"""Elements: 16 bytes of half precision for each thread of four warps."""
_MOST_COLUMNS = 256
_LONGEST_RUN = 64
_ENOUGH_PROGRAMS = 1024
_OUTER, _STEP, _ROW, _COLUMN = _BITS = kernels.LOOP_BITS


class _Plan(NamedTuple):
    programs: int
    arguments: dict[str, Any]
    """The sizes, the tiling and the map's loops."""
    loops: tuple[int | None, ...]
    """Those of each tensor, and then of each statistic."""
    shared: tuple[int, ...]
    """For each statistic, the loops in which programs need copies of their own."""
    layouts: tuple[tuple[Shape, Shape], ...]
    variant: object
    """All that decides which machine code runs."""


def spread(like: Like, terms: Sequence[Term], x: Tensor | None) -> Tensor:
    """See `Passes`."""
    plan = _plan_spread(like, terms, x)
    device = terms[0].source.device
    if checks.passes("spread", device, plan.variant, lambda: _check_spread(like, terms, x)):
        return _spread(like, terms, x, plan)
    return plain_passes.spread(like, terms, x)


def reduce(like: Like, x: Tensor, term: Term | None, sums: Sequence[Sum], peak: Peak | None) -> list[Tensor]:
    """See `Passes`."""
    plan = _plan_reduce(like, term, sums, peak)
    if checks.passes("reduce", x.device, (plan.variant, len(sums)), lambda: _check_reduce(like, x, term, sums, peak)):
        return _reduce(like, x, term, sums, plan)
    return plain_passes.reduce(like, x, term, sums, peak)


def _spread(like: Like, terms: Sequence[Term], x: Tensor | None, plan: _Plan) -> Tensor:
    device, size = terms[0].source.device, len(Term._fields)
    out = torch.empty_strided(
        like.shape, dense_strides(like.shape, like.channels_last), dtype=like.dtype, device=device
    )
    slots: dict[str, Any] = {}
    for index, name in enumerate(("first", "second", "third")[:MOST_TERMS]):
        present = index < len(terms)
        slots[name] = _conformed(like, terms[index]) if present else None
        slots[name.upper()] = Term._make(plan.loops[1 + index * size :][:size]) if present else None
    launch(kernels.spread, plan.programs, device, out=out, x=_aligned(like, x), **slots, **plan.arguments)
    return out


def _reduce(like: Like, x: Tensor, term: Term | None, sums: Sequence[Sum], plan: _Plan) -> list[Tensor]:
    results = [torch.empty_strided(*layout, dtype=torch.float32, device=x.device) for layout in plan.layouts]
    count, inputs = len(sums), len(plan.loops) - len(results)

    def statistics(values: Sequence[kernels.Slot]) -> kernels.Statistics:
        return kernels.Statistics(*filled(values[:count], 2), *filled(values[count:], 2))

    launch(
        kernels.reduce,
        plan.programs,
        x.device,
        out=statistics(results),
        x=_aligned(like, x),
        term=term and _conformed(like, term),
        factors=kernels.Factors(*filled([_aligned(like, total.factor) for total in sums], 2)),
        first_scale=sums[0].scale,
        second_scale=sums[-1].scale,
        OUT=statistics(plan.loops[inputs:]),
        SHARED=statistics(plan.shared),
        TERM=term and Term._make(plan.loops[: inputs - count]),
        FACTORS=kernels.Factors(*filled(plan.loops[inputs - count : inputs], 2)),
        **plan.arguments,
    )
    return merge_parts(results[:count], results[count:], len(like.shape))


def _aligned(like: Like, tensor: Tensor | None) -> Tensor | None:
    """At another address, other machine code would run than was checked."""
    if tensor is None:
        return None
    tensor = like.conform(tensor)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _conformed(like: Like, term: Term) -> Term:
    return Term._make([_aligned(like, tensor) for tensor in term])


def _plan_spread(like: Like, terms: Sequence[Term], x: Tensor | None) -> _Plan:
    return _plan(like, kinds_of([x, *[tensor for term in terms for tensor in term]]), ())


def _plan_reduce(like: Like, term: Term | None, sums: Sequence[Sum], peak: Peak | None) -> _Plan:
    statistics = (*[total.shape for total in sums], *([peak.shape] * (1 + peak.counted) if peak else ()))
    return _plan(like, kinds_of([*(term or ()), *[total.factor for total in sums]]), statistics)


@functools.lru_cache(maxsize=1024)
def _plan(like: Like, kinds: Kinds, statistics: tuple[Shape, ...]) -> _Plan:
    shapes = [kind and kind[0] for kind in kinds] + list(statistics)
    loops = fold(like.shape, filter(None, shapes), like.channels_last)
    (outers, steps, rows, columns), samples = loops.extents, like.shape[0]
    folded = steps == 1
    # Where a statistic keeps the steps' loop, tall tiles leave fewer copies of it.
    tile_columns = block_for(columns, _MOST_COLUMNS if folded else _MOST_COLUMNS // 4)
    tiling = kernels.Tiling(block_for(rows, _TILE // tile_columns), tile_columns, folded)
    row_blocks, column_blocks = divide_up(rows, tiling.rows), divide_up(columns, tiling.columns)
    steps, row_blocks = (row_blocks, 1) if folded else (steps, row_blocks)
    others = samples * outers * row_blocks * column_blocks
    length = max(min(_LONGEST_RUN, steps * others // _ENOUGH_PROGRAMS), 16) if statistics else 4
    counts = (outers, divide_up(steps, length), row_blocks, column_blocks)

    def loops_of(shape: Shape) -> int:
        # A loop of one counts as kept, so that the map always fills a tile. Folded steps only number the rows.
        pairs = zip(
            loops.extents, loops.extents_of(shape), (_OUTER, 0 if folded else _STEP, _ROW, _COLUMN), strict=True
        )
        return sum(bit for extent, own, bit in pairs if own == extent)

    shared, layouts = [], []
    for shape in statistics:
        kept = loops_of(shape)
        shared.append(sum(_BITS) & ~(kept | (_STEP if folded and kept & _ROW else 0)))
        copies = math.prod(count for count, bit in zip(counts, _BITS, strict=True) if shared[-1] & bit)
        strides = dense_strides(shape, like.channels_last and shape[1] > 1)
        layouts.append((shape, strides) if copies == 1 else ((copies, *shape), (math.prod(shape), *strides)))
    sizes = (samples, outers, steps, rows, length, *counts[1:])
    arguments = {
        **dict(zip(kernels.SIZES, sizes, strict=True)),
        "columns": columns,
        "TILING": tiling,
        "MAP": loops_of(like.shape),
    }
    every = tuple(shape and loops_of(shape) for shape in shapes)
    variant = (like.dtype, tuple(kind and kind[1] for kind in kinds), every, tiling, columns % 16 == 0)
    return _Plan(others * counts[1], arguments, every, tuple(shared), tuple(layouts), variant)  # type: ignore[arg-type]


class _StandIns:
    """Made-up tensors like a call's own, cropped as far as its machine code stays the same."""

    def __init__(self, like: Like, device: torch.device) -> None:
        self._generator, self.like = (
            torch.Generator(device).manual_seed(0),
            like._replace(shape=self.cropped(like.shape)),
        )

    @staticmethod
    def cropped(shape: Shape) -> Shape:
        return (min(shape[0], 2), shape[1], *(min(size, _TILE // 4 + size % 16) for size in shape[2:]))

    def tensor(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        return self.like.conform(checks.made_up(self.cropped(tensor.shape), tensor.dtype, self._generator))

    def term(self, term: Term) -> Term:
        return Term._make(map(self.tensor, term))


def _check_spread(like: Like, terms: Sequence[Term], x: Tensor | None) -> None:
    made = _StandIns(like, terms[0].source.device)
    terms, x = list(map(made.term, terms)), made.tensor(x)
    plan = _plan_spread(made.like, terms, x)
    checks.compare([_spread(made.like, terms, x, plan)], [plain_passes.spread(made.like, terms, x)], 0)


def _check_reduce(like: Like, x: Tensor, term: Term | None, sums: Sequence[Sum], peak: Peak | None) -> None:
    made = _StandIns(like, x.device)
    x, term = made.tensor(x), term and made.term(term)
    sums = [Sum(made.cropped(total.shape), made.tensor(total.factor), 0.5 + index) for index, total in enumerate(sums)]
    peak = peak and Peak(made.cropped(peak.shape), peak.counted)
    found = _reduce(made.like, x, term, sums, _plan_reduce(made.like, term, sums, peak))
    checks.compare(found, plain_passes.reduce(made.like, x, term, sums, peak), 1e-6)


def check_simplest(device: torch.device) -> None:
    """Raise unless a map can be copied."""
    x = torch.empty(1, 2, 3, 5, dtype=torch.float32, device=device)
    _check_spread(Like.of(x), [Term(x)], None)
