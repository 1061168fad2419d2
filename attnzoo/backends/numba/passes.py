"""Plan the two passes of pooling and gating: cut each sample into parts, and give every tensor its steps."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnzoo.backends.loops import DEPTH, Shape, dense_strides, fold, steps_of
from attnzoo.backends.numba import pass_kernels as kernels
from attnzoo.backends.numba.launch import Launcher, workers_for
from attnzoo.backends.numba.matmul import divide_up
from attnzoo.backends.numba.memory import allocate_strided, scratch
from attnzoo.backends.numba.simd import LANES
from attnzoo.backends.passes import (
    MOST_SUMS,
    MOST_TERMS,
    Kind,
    Kinds,
    Like,
    Peak,
    Sum,
    Term,
    exact_dtype,
    filled,
    kinds_of,
    merge_parts,
)

_SMALLEST_TASK = 1 << 15
_MOST_ACCUMULATORS = {True: 2048, False: 1 << 15}
"""Of one statistic in one part. If rows are cut, every row visits them, so they must fit the first-level cache."""
_INNER = DEPTH - 1


def spread(like: Like, terms: Sequence[Term], x: Tensor | None) -> Tensor:
    """See `Passes`."""
    tensors = [x, *[tensor for term in terms for tensor in term]]
    launcher, strides = _plan_spread(like, kinds_of(tensors), torch.get_num_threads())
    out = allocate_strided(like.shape, strides, like.dtype)
    launcher([out, *like.conform_all(tensors)])
    return out


def reduce(like: Like, x: Tensor, term: Term | None, sums: Sequence[Sum], peak: Peak | None) -> list[Tensor]:
    """See `Passes`."""
    tensors = [*(term or ()), *[total.factor for total in sums]]
    scales = tuple([(total.shape, total.scale) for total in sums])
    plan = _plan_reduce(like, kinds_of(tensors), scales, peak, torch.get_num_threads())
    results = [torch.empty_strided(*layout, dtype=plan.dtype, device="cpu") for layout in plan.layouts]
    space = scratch(plan.scratch, torch.float64)
    plan.launcher([*like.conform_all([x, *tensors]), *[tensor for result in results for tensor in (result, space)]])
    return merge_parts(results[: len(sums)], results[len(sums) :], len(like.shape)) if plan.has_parts else results


class _Cut:
    """The loops over a map, with one of them cut into parts."""

    def __init__(self, like: Like, kinds: Sequence[Kind], statistics: Sequence[Shape], threads: int) -> None:
        self.like = like
        self.loops = fold(like.shape, [*(kind[0] for kind in kinds if kind), *statistics], like.channels_last)
        extents, samples = self.loops.extents, like.shape[0]
        is_long = extents[_INNER] >= 1024 or math.prod(extents[:_INNER]) == 1
        self.loop = _INNER if is_long else max(range(_INNER), key=extents.__getitem__)
        parts = min(threads // math.gcd(samples, threads), math.prod(extents) // _SMALLEST_TASK)
        if samples >= 4 * threads:
            parts = 1
        for kept in map(self.loops.extents_of, statistics):
            if kept[self.loop] > 1:
                parts = max(parts, divide_up(math.prod(kept), _MOST_ACCUMULATORS[self.loop == _INNER]))
        self.length = divide_up(extents[self.loop], max(parts, 1))
        if self.loop == _INNER:
            self.length += -self.length % LANES
        self.parts = divide_up(extents[self.loop], self.length)
        self.tasks = workers_for(samples * self.parts)
        # A tile's rows go to neighbouring accumulators, unless a statistic is also reduced across them.
        tile_rows = 1 if any(self.loops.extents_of(shape)[-2:] == (1, 1) for shape in statistics) else LANES
        self.grid = kernels.Grid(extents, self.loop, self.length, self.parts, tile_rows, samples, self.tasks)

    def operand(self, kind: Kind) -> Any:
        if kind is None:
            return None
        steps = self.loops.steps(kind[0])
        part = steps[self.loop] * self.length
        return kernels.Operand(kind[1], math.prod(kind[0][1:]), part, steps[:_INNER], steps[_INNER] == 1)

    def terms(self, kinds: Kinds) -> list[Any]:
        size = len(Term._fields)
        return [Term(*map(self.operand, kinds[start : start + size])) for start in range(0, len(kinds), size)]


@functools.lru_cache(maxsize=1024)
def _plan_spread(like: Like, kinds: Kinds, threads: int) -> tuple[Launcher, Shape]:
    cut = _Cut(like, kinds, (), threads)
    out, terms = cut.operand((like.shape, like.dtype)), filled(cut.terms(kinds[1:]), MOST_TERMS)
    job = kernels.Spread(cut.grid, out, cut.operand(kinds[0]), *terms)
    return Launcher(kernels.spread, cut.tasks, job), dense_strides(like.shape, like.channels_last)


class _Reduction(NamedTuple):
    launcher: Launcher
    layouts: list[tuple[Shape, Shape]]
    """Each result's shape and strides. One that parts must share has a leading axis with a copy for each."""
    dtype: torch.dtype
    has_parts: bool
    scratch: int


@functools.lru_cache(maxsize=1024)
def _plan_reduce(
    like: Like, kinds: Kinds, sums: tuple[tuple[Shape, float], ...], peak: Peak | None, threads: int
) -> _Reduction:
    exact, term, factors = exact_dtype(like.dtype), kinds[: -len(sums)], kinds[-len(sums) :]
    wanted = [(shape, scale, torch.float64) for shape, scale in sums]
    if peak is not None:
        wanted += [(peak.shape, 1.0, exact)] * (1 + peak.counted)
    cut = _Cut(like, kinds, [shape for shape, _, _ in wanted], threads)
    statistics, layouts, used = [], [], 0
    for shape, scale, dtype in wanted:
        out, strides = cut.operand((shape, exact)), dense_strides(shape, like.channels_last and shape[1] > 1)
        extents = list(cut.loops.extents_of(shape))
        if extents[cut.loop] == 1 and cut.parts > 1:
            out = out._replace(part=math.prod(shape))
            shape, strides = (cut.parts, *shape), (out.part, *strides)
        extents[cut.loop] = min(extents[cut.loop], cut.length)
        if out.along:
            extents[_INNER] += -extents[_INNER] % LANES
        size = math.prod(extents) + -math.prod(extents) % LANES
        room = 2 * size if out.along and extents[_INNER - 1] > 1 else size
        accumulators = kernels.Operand(dtype, room, 0, steps_of(extents)[:_INNER], out.along)
        statistics.append(kernels.Statistic(out, accumulators, used * 8 // dtype.itemsize, size, scale))
        layouts.append((shape, strides))
        used += room * cut.tasks
    job = kernels.Reduce(
        cut.grid,
        cut.operand((like.shape, like.dtype)),
        *filled(cut.terms(term), 1),
        *filled(list(map(cut.operand, factors)), MOST_SUMS),
        *filled(statistics[: len(sums)], MOST_SUMS),
        *filled(statistics[len(sums) :], 2),
    )
    return _Reduction(Launcher(kernels.reduce, cut.tasks, job), layouts, exact, cut.parts > 1, used)
