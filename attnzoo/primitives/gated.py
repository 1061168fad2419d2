"""A feature map times its gates: pooled and multiplied without temporaries."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnzoo.primitives.resampling import resize
from attnzoo.primitives.routing import kernels, needs_plain_backward, plain_backward, suits_kernels

Dims = tuple[int, ...]

CHANNELS, SPACE = (1,), (2, 3)


class Gated:
    """An N × C × H × W map with up to two gates, which broadcast against it.

    On large CPU maps the product is put off until `tensor()`. Pooling reads through the pending
    gate, and backward keeps only the original map. Elsewhere every method is the plain operator.

    >>> y = Gated(torch.ones(1, 2, 4, 4))
    >>> y = y.times(3 * y.mean(SPACE))
    >>> y.tensor().mean().item()
    3.0
    """

    def __init__(self, x: Tensor, pending: tuple[Tensor, ...] = ()) -> None:
        self._fused = bool(pending) or suits_kernels(x)
        self._source = x
        self._x = x  # what `_Pool` last handed on, which must not leave this module
        self._pending = pending

    def times(self, gate: Tensor) -> "Gated":
        """This map with one more gate."""
        x = self._x
        if self._fused and len(self._pending) < 2 and _broadcasts(gate, x):
            return Gated(x, (*self._pending, gate))
        return Gated(self.tensor() * gate)

    def mean(self, dims: Dims) -> Tensor:
        """The mean over `dims`, which stay as axes of length 1."""
        return self._pool((dims,), with_max=False)[0]

    def mean_and_max(self, dims: Dims) -> tuple[Tensor, Tensor]:
        """The mean and the maximum over `dims`, in one pass."""
        mean, peak = self._pool((dims,), with_max=True)
        return mean, peak

    def row_and_column_means(self) -> tuple[Tensor, Tensor]:
        """The mean of each row and of each column, in one pass."""
        rows, columns = self._pool(((3,), (2,)), with_max=False)
        return rows, columns

    def spatial_mean_and_channel_max(self) -> tuple[Tensor, Tensor]:
        """The mean of each channel and the maximum at each pixel, in one pass."""
        if not self._fused:
            return self._x.mean(SPACE, keepdim=True), self._x.amax(CHANNELS, keepdim=True)
        _, mean, peak = self._pool((CHANNELS, SPACE), with_max=True)
        return mean, peak

    def tensor(self) -> Tensor:
        """The product."""
        if not self._pending:
            return self._source
        term = (self._x, *self._pending, None)[:3]
        return _GatedSum.apply(None, *term) if torch.is_grad_enabled() else kernels("gating").rescale(*term, None)

    def _pool(self, over: tuple[Dims, ...], with_max: bool) -> Sequence[Tensor]:
        if not self._fused or len(self._pending) > 1:
            return _plain_pool(self.tensor(), None, over, with_max)[1:]
        gate = self._pending[0] if self._pending else None
        if not torch.is_grad_enabled():
            return kernels("gating").pool(self._x, gate, over, with_max, with_ties=False)
        self._x, *statistics = _Pool.apply(self._x, gate, over, with_max)
        return statistics


def gated_sum(terms: Sequence[tuple[Gated, Tensor]]) -> Tensor:
    """Σ gate · resize(map), at the size of the first map. Backward keeps no resized map."""
    first = terms[0][0]._x
    size = first.shape[2:]
    maps = [features.tensor() if features._pending else features._x for features, _ in terms]
    if suits_kernels(first) and all(
        x.dtype == first.dtype and _broadcasts(gate, first) for x, (_, gate) in zip(maps, terms, strict=True)
    ):
        flat = [value for x, (_, gate) in zip(maps, terms, strict=True) for value in (x, gate, None)]
        return _GatedSum.apply(size, *flat)
    total = maps[0] * terms[0][1]
    for x, (_, gate) in zip(maps[1:], terms[1:], strict=True):
        total = total + gate * resize(x, size)
    return total


def _broadcasts(gate: Tensor, x: Tensor) -> bool:
    """Kernels read raw memory, so they take only gates that they can index."""
    return (
        type(gate) is Tensor
        and gate.is_cpu
        and gate.dtype == x.dtype
        and gate.ndim == 4
        and gate.shape[0] == x.shape[0]
        and all(size in (1, full) for size, full in zip(gate.shape, x.shape, strict=True))
    )


def _plain_pool(x: Tensor, gate: Tensor | None, over: tuple[Dims, ...], with_max: bool) -> tuple[Tensor, ...]:
    y = x if gate is None else x * gate
    means = [y.mean(dims, keepdim=True) for dims in over]
    return (x, *means, y.amax(over[0], keepdim=True)) if with_max else (x, *means)


class _Pool(torch.autograd.Function):
    """Pools `x * gate`, and hands `x` on.

    Later primitives use the handed-on `x`, so their gradient arrives here in a buffer that nobody
    else holds. Backward adds to it in place, where autograd would allocate a map and sum two.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor | None, over: tuple[Dims, ...], with_max: bool) -> Any:
        results = kernels("gating").pool(x, gate, over, with_max, with_ties=with_max)
        ctx.over, ctx.with_max = over, with_max
        ctx.save_for_backward(x, gate, *results[len(over) :])
        return x.detach(), *results[: len(over) + with_max]  # a view would lose a lone sample's strides

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, gate, *maxima = ctx.saved_tensors
        if needs_plain_backward(*grads):
            return plain_backward(_plain_pool, (x, gate, ctx.over, ctx.with_max), grads)
        peak, grad_tie = (maxima[0], grads[-1] / maxima[1]) if maxima else (None, None)
        grad_means = grads[1 : 1 + len(ctx.over)]
        return *kernels("gating").pool_backward(x, gate, grads[0], grad_means, peak, grad_tie), None, None


def _sized(x: Tensor, size: Sequence[int] | None) -> Tensor:
    return x if size is None or x.shape[2:] == size else resize(x, size)


def _triples(flat: Sequence[Any]) -> list[Sequence[Any]]:
    return [flat[start : start + 3] for start in range(0, len(flat), 3)]


def _plain_sum(size: Sequence[int] | None, *flat: Any) -> tuple[Any]:
    return (sum(_sized(x, size) * a * (1 if b is None else b) for x, a, b in _triples(flat)),)


class _GatedSum(torch.autograd.Function):
    """Σ resize(x) · a · b over (x, a, b) triples, where b may be None."""

    @staticmethod
    def forward(ctx: Any, size: Sequence[int] | None, *flat: Any) -> Any:
        ctx.size = size
        ctx.save_for_backward(*flat)
        total = None
        for x, a, b in _triples(flat):
            total = kernels("gating").rescale(_sized(x, size), a, b, onto=total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        flat = ctx.saved_tensors
        if needs_plain_backward(grad):
            return plain_backward(_plain_sum, (ctx.size, *flat), (grad,))
        grads: list[Tensor | None] = []
        for x, a, b in _triples(flat):
            grad_x, grad_a, grad_b = kernels("gating").rescale_backward(_sized(x, ctx.size), a, b, grad)
            if grad_x.shape != x.shape:
                grad_x = torch.ops.aten.upsample_bilinear2d_backward(grad_x, ctx.size, x.shape, False)
            grads += grad_x, grad_a, grad_b
        return None, *grads
