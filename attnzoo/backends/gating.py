"""Pooling and gating, with their gradients, from any back end's two passes."""

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from attnzoo.backends import ledger
from attnzoo.backends.autograd import Context, Gradients, is_training, plain_backward, suits_kernels
from attnzoo.backends.lazy import kernel_module
from attnzoo.backends.ledger import Ledger
from attnzoo.backends.loops import DEPTH, Shape, is_dense
from attnzoo.backends.passes import (
    MOST_SUMS,
    MOST_TERMS,
    Kinds,
    Like,
    Passes,
    Peak,
    Sum,
    Term,
    converted,
    exact_dtype,
    kinds_of,
)
from attnzoo.ops import gating
from attnzoo.ops.dispatch import Deferred, Form, Map, Op
from attnzoo.ops.gating import Axes, base_of
from attnzoo.ops.resampling import resize


def forms(backend: str, dtypes: Container[torch.dtype]) -> list[tuple[Op[..., Any], Form]]:
    """The forms that the module `backend`.passes makes possible for maps of `dtypes`."""

    module = f"{backend}.passes"

    def takes_map(x: Map, *gates: Tensor) -> bool:
        base = base_of(x)
        dtype = base.dtype
        if dtype not in dtypes or (base is x and not (2 < base.ndim <= DEPTH + 1 and is_dense(base))):
            return False
        for gate in gates:  # under autocast, a float32 map meets gates in half precision
            if gate.dtype != dtype and not (dtype == torch.float32 and gate.itemsize == 2 and gate.dtype in dtypes):
                return False
        return True

    def takes_axes(x: Map, *sets: Axes) -> bool:
        return len(sets) > 0 and takes_map(x)

    def takes_sum(maps: tuple[Map, ...], gates: tuple[Tensor, ...]) -> bool:
        first = base_of(maps[0])
        alike = all(base_of(x).shape == first.shape for x in maps[:-1])
        plain = all(base_of(x).dtype == first.dtype and _parts(x)[1] is None and takes_map(x) for x in maps)
        return 1 < len(maps) <= MOST_TERMS and alike and plain and takes_map(first, *gates)

    def form(name: str, run: Callable[..., object], takes: Callable[..., bool]) -> Form:
        def with_passes(*args: object, **options: object) -> object:
            return run(kernel_module(module), *args, **options)

        return Form(backend, name, with_passes, takes=takes)

    return [
        (gating.shared, form("share", ledger.share, lambda x: is_training(x) and takes_map(x))),
        (gating.gated, form("defer", _defer, lambda x, gate: _parts(x)[1] is None and takes_map(x, gate))),
        (gating.scale, form("scale", _scale, takes_map)),
        (gating.mean, form("mean", lambda passes, x, axes: _pool(passes, x, (axes,))[0], takes_axes)),
        (gating.means, form("means", lambda passes, x, *sets: _pool(passes, x, sets), takes_axes)),
        (gating.mean_and_max, form("mean_and_max", _mean_and_max, takes_axes)),
        (
            gating.mean_and_max_along,
            form("mean_and_max", lambda passes, x, axis: _mean_and_max(passes, x, (axis,)), takes_axes),
        ),
        (gating.gated_sum, form("gated_sum", _gated_sum, takes_sum)),
    ]


def _parts(x: Map) -> tuple[Tensor, Tensor | None, object]:
    return x if isinstance(x, Deferred) else (x, None, None)


def _defer(passes: Passes, x: Map, gate: Tensor) -> Deferred:
    base, _, state = _parts(x)
    return Deferred(base, gate, state)


class _Context(Context, Protocol):
    passes: Passes
    like: Like
    kinds: Kinds
    ledger: Ledger | None


class _PoolContext(_Context, Protocol):
    means: tuple[Axes, ...]
    maximum: Axes | None


class _SumContext(_Context, Protocol):
    ledgers: Sequence[Ledger | None]


def _save(ctx: _Context, passes: Passes, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.passes, ctx.like, ctx.kinds = passes, Like.of(cast(Tensor, tensors[0])), kinds_of(tensors)


def _may_launch(ctx: _Context, saved: Sequence[Tensor | None], grads: Sequence[Tensor]) -> bool:
    return not torch.compiler.is_compiling() and suits_kernels(saved, ctx.kinds, grads)


def _product(x: Tensor, *gates: Tensor | None) -> Tensor:
    return functools.reduce(torch.mul, [gate for gate in gates if gate is not None], x)


def _scale(passes: Passes, x: Map, gate: Tensor) -> Tensor:
    base, earlier, state = _parts(x)
    if is_training(base, gate, earlier):
        return _Scale.apply(base, gate, earlier, passes, state)
    return passes.spread(Like.of(base), [Term(base, gate, earlier)], None)


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, x: Tensor, gate: Tensor, other: Tensor | None, passes: Passes, state: Ledger | None
    ) -> Tensor:
        _save(ctx, passes, x, gate, other)
        ctx.ledger = state
        return passes.spread(ctx.like, [Term(x, gate, other)], None)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> Gradients:
        x, gate, other = saved = ctx.saved_tensors
        if not _may_launch(ctx, saved, (grad,)):
            return *plain_backward(lambda *inputs: (_product(*inputs),), saved, (grad,)), None, None
        needs, grad = ctx.needs_input_grad, ctx.like.conform(grad)
        grad_gates: list[Tensor | None] = [None, None]
        if needs[1] or needs[2]:
            sums = [Sum(gate.shape)] if other is None else [Sum(gate.shape, other), Sum(other.shape, gate)]
            grad_gates[: len(sums)] = ctx.passes.reduce(ctx.like, x, Term(grad), sums, None)
        grad_x = ledger.settle(ctx.passes, ctx.ledger, ctx.like, [Term(grad, gate, other)]) if needs[0] else None
        return grad_x, *grad_gates, None, None


def _mean_and_max(passes: Passes, x: Map, axes: Axes, max_axes: Axes | None = None) -> list[Tensor]:
    return _pool(passes, x, (axes,), max_axes or axes)


def _pool(passes: Passes, x: Map, means: tuple[Axes, ...], maximum: Axes | None = None) -> list[Tensor]:
    base, gate, state = _parts(x)
    if is_training(base, gate):
        return list(_Pool.apply(base, gate, passes, state, means, maximum))
    return [converted(value, base.dtype) for value in _statistics(passes, base, gate, means, maximum, False)]


@functools.lru_cache(maxsize=1024)
def _mean_over(shape: Shape, axes: Axes) -> Sum:
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return Sum(kept, None, math.prod(kept) / math.prod(shape))


def _statistics(
    passes: Passes, x: Tensor, gate: Tensor | None, means: tuple[Axes, ...], maximum: Axes | None, counted: bool
) -> list[Tensor]:
    if len(means) > MOST_SUMS:
        first = _statistics(passes, x, gate, means[:MOST_SUMS], None, False)
        return first + _statistics(passes, x, gate, means[MOST_SUMS:], maximum, counted)
    like = Like.of(x)
    peak = None if maximum is None else Peak(_mean_over(like.shape, maximum).shape, counted)
    sums = [_mean_over(like.shape, axes) for axes in means]
    return passes.reduce(like, x, None if gate is None else Term(gate), sums, peak)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _PoolContext,
        x: Tensor,
        gate: Tensor | None,
        passes: Passes,
        state: Ledger | None,
        means: tuple[Axes, ...],
        maximum: Axes | None,
    ) -> tuple[Tensor, ...]:
        statistics = _statistics(passes, x, gate, means, maximum, True)
        _save(ctx, passes, x, gate, *statistics[len(means) :])
        ctx.ledger, ctx.means, ctx.maximum = state, means, maximum
        return tuple(converted(statistic, x.dtype) for statistic in statistics[: len(means) + (maximum is not None)])

    @staticmethod
    def backward(ctx: _PoolContext, *grads: Tensor) -> Gradients:
        x, gate, *peaks = saved = ctx.saved_tensors
        if not _may_launch(ctx, saved, grads):

            def plain(x: Tensor, gate: Tensor | None) -> list[Tensor]:
                y = _product(x, gate)
                return [
                    *gating.means.reference(y, *ctx.means),
                    *([] if ctx.maximum is None else [y.amax(ctx.maximum, keepdim=True)]),
                ]

            return *plain_backward(plain, (x, gate), grads), None, None, None, None
        like, exact = ctx.like, exact_dtype(x.dtype)
        pairs = zip(grads, ctx.means, strict=False)
        terms = [Term(converted(grad, exact) * _mean_over(like.shape, axes).scale, gate) for grad, axes in pairs]
        if peaks:  # as in torch, equal maxima share the gradient
            terms[0] = terms[0]._replace(peak=peaks[0], tie=grads[-1] / peaks[1])
        grad_x = grad_gate = None
        if ctx.needs_input_grad[1]:
            partial = [ctx.passes.reduce(like, x, term, [Sum(gate.shape)], None)[0] for term in terms]
            grad_gate = functools.reduce(torch.add, partial)
        if ctx.needs_input_grad[0]:
            grad_x = ledger.settle(ctx.passes, ctx.ledger, like, terms, x)
        return grad_x, grad_gate, None, None, None, None


def _gated_sum(passes: Passes, maps: tuple[Map, ...], gates: tuple[Tensor, ...]) -> Tensor:
    bases, _, states = zip(*map(_parts, maps), strict=True)
    return _GatedSum.apply(passes, states, *bases, *gates)


class _GatedSum(torch.autograd.Function):
    """Keeps the last map at its own size, and resizes it again in the backward pass."""

    @staticmethod
    def forward(ctx: _SumContext, passes: Passes, states: Sequence[Ledger | None], *tensors: Tensor) -> Tensor:
        _save(ctx, passes, *tensors)
        ctx.ledgers = states
        (*maps, last), gates = tensors[: len(states)], tensors[len(states) :]
        maps.append(resize(last, ctx.like.shape[2:]))
        return passes.spread(ctx.like, [Term(x, gate) for x, gate in zip(maps, gates, strict=True)], None)

    @staticmethod
    def backward(ctx: _SumContext, grad: Tensor) -> Gradients:
        saved, count = ctx.saved_tensors, len(ctx.ledgers)
        if not _may_launch(ctx, saved, (grad,)):

            def plain(*inputs: Tensor) -> tuple[Tensor]:
                return (gating.gated_sum.reference(inputs[:count], inputs[count:]),)

            return None, None, *plain_backward(plain, saved, (grad,))
        passes, like, needs = ctx.passes, ctx.like, ctx.needs_input_grad[2:]
        (*maps, last), gates, grad = saved[:count], saved[count:], like.conform(grad)
        with torch.enable_grad():
            last = last.detach().requires_grad_()
            maps.append(resize(last, like.shape[2:]))
        grad_gates = [
            passes.reduce(like, x, Term(grad), [Sum(gate.shape)], None)[0] if needed else None
            for x, gate, needed in zip(maps, gates, needs[count:], strict=True)
        ]
        grad_maps = [
            ledger.settle(passes, state, like, [Term(grad, gate)]) if needed else None
            for state, gate, needed in zip((*ctx.ledgers[:-1], None), gates, needs, strict=False)
        ]
        if grad_maps[-1] is not None:
            (grad_maps[-1],) = torch.autograd.grad(maps[-1], last, grad_maps[-1])
        return None, None, *grad_maps, *grad_gates
