"""Plan the two passes of pooling and gating: cut each sample into parts, and give every tensor its steps."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnzoo.backends.loops import DEPTH, Shape, dense, dense_strides, fold, steps_of
from attnzoo.backends.numba import pass_kernels as kernels
from attnzoo.backends.numba.launch import Launcher, workers_for
from attnzoo.backends.numba.memory import allocate_strided, scratch
from attnzoo.backends.numba.simd import LANES
from attnzoo.backends.passes import MOST_SUMS, MOST_TERMS, Like, Peak, Sum, Term, exact_dtype, merge_parts

Kind = tuple[Shape, torch.dtype] | None
TermKind = tuple[Kind, ...]

_SMALLEST_TASK = 1 << 15
_MOST_ACCUMULATORS = 2048
"""Of one statistic in one task, so that they stay in the first-level cache."""
_INNER = DEPTH - 1
import os

ALONG = int if os.environ.get("RT") else bool


def spread(like: Like, terms: Sequence[Term], x: Tensor | None) -> Tensor:
    """See `Passes`."""
    x = x if any(term.peak is not None for term in terms) else None
    kinds = tuple([tuple(map(_kind, term)) for term in terms])
    launcher, strides = _plan_spread(like, _kind(x), kinds, torch.get_num_threads())
    out = allocate_strided(like.shape, strides, like.dtype)
    launcher([out, *_present(like, x, *[tensor for term in terms for tensor in term])])
    return out


def reduce(like: Like, x: Tensor, term: Term | None, sums: Sequence[Sum], peak: Peak | None) -> list[Tensor]:
    """See `Passes`."""
    kinds = tuple([(total.shape, _kind(total.factor), total.scale) for total in sums])
    plan = _plan_reduce(like, term and tuple(map(_kind, term)), kinds, peak, torch.get_num_threads())
    results = [torch.empty_strided(*layout, dtype=exact_dtype(like.dtype), device="cpu") for layout in plan.layouts]
    space = scratch(plan.scratch, torch.float64)
    inputs = _present(like, x, *(term or ()), *[total.factor for total in sums])
    plan.launcher([*inputs, *[tensor for result in results for tensor in (result, space)]])
    return merge_parts(results[: len(sums)], results[len(sums) :], len(like.shape))


def _kind(tensor: Tensor | None) -> Kind:
    return None if tensor is None else (tensor.shape, tensor.dtype)


def _present(like: Like, *tensors: Tensor | None) -> list[Tensor]:
    return [dense(tensor, like.channels_last) for tensor in tensors if tensor is not None]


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
                parts = max(parts, -(-math.prod(kept) // _MOST_ACCUMULATORS))
        self.length = -(-extents[self.loop] // max(parts, 1))
        if self.loop == _INNER:
            self.length += -self.length % LANES
        self.parts = -(-extents[self.loop] // self.length)
        self.tasks = samples * self.parts
        self.grid = kernels.Grid(extents, self.loop, self.length, self.parts)

    def operand(self, kind: Kind) -> Any:
        if kind is None:
            return None
        steps = self.loops.steps(kind[0])
        part = steps[self.loop] * self.length
        return kernels.Operand(kind[1], math.prod(kind[0][1:]), part, steps[:_INNER], ALONG(steps[_INNER] == 1))

    def term(self, kinds: TermKind | None) -> Any:
        return kinds and Term(*map(self.operand, kinds))


@functools.lru_cache(maxsize=1024)
def _plan_spread(like: Like, x: Kind, terms: tuple[TermKind, ...], threads: int) -> tuple[Launcher, Shape]:
    cut = _Cut(like, [kind for term in terms for kind in term], (), threads)
    slots = _filled(list(map(cut.term, terms)), MOST_TERMS)
    job = kernels.Spread(cut.grid, cut.operand((like.shape, like.dtype)), cut.operand(x), *slots)
    return Launcher(kernels.spread, cut.tasks, job), dense_strides(like.shape, like.channels_last)


class _Reduction(NamedTuple):
    launcher: Launcher
    layouts: list[tuple[Shape, Shape]]
    """Each result's shape and strides. One that parts must share has a leading axis with a copy for each."""
    scratch: int


@functools.lru_cache(maxsize=1024)
def _plan_reduce(
    like: Like, term: TermKind | None, sums: tuple[tuple[Shape, Kind, float], ...], peak: Peak | None, threads: int
) -> _Reduction:
    exact, factors = exact_dtype(like.dtype), [factor for _, factor, _ in sums]
    wanted = [(shape, scale, torch.float64) for shape, _, scale in sums]
    if peak is not None:
        wanted += [(peak.shape, 1.0, exact)] * (1 + peak.counted)
    cut = _Cut(like, [*(term or ()), *factors], [shape for shape, _, _ in wanted], threads)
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
        accumulators = kernels.Operand(dtype, size, 0, steps_of(extents)[:_INNER], out.along)
        statistics.append(kernels.Statistic(out, accumulators, used * 8 // dtype.itemsize, scale))
        layouts.append((shape, strides))
        used += size * workers_for(cut.tasks)
    job = kernels.Reduce(
        cut.grid,
        cut.operand((like.shape, like.dtype)),
        cut.term(term),
        *_filled(list(map(cut.operand, factors)), MOST_SUMS),
        *_filled(statistics[: len(sums)], MOST_SUMS),
        *_filled(statistics[len(sums) :], 2),
    )
    return _Reduction(Launcher(kernels.reduce, cut.tasks, job), layouts, used)


def _filled(items: list[Any], count: int) -> list[Any]:
    return [*items, *[None] * (count - len(items))]
