"""Sum the gradients of a map that several operations read, in one pass over it.

Autograd would have each reader write a whole map, and then add those. Here the readers leave terms with
the node of the map's alias, which autograd runs after all of them.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from attnzoo import compat
from attnzoo.backends.autograd import Context, Gradients
from attnzoo.backends.passes import MOST_TERMS, Like, Passes, Term
from attnzoo.ops.dispatch import Deferred
from attnzoo.ops.safety import are_readable


class Ledger(Context, Protocol):
    """The alias's autograd node."""

    passes: Passes
    like: Like
    entries: dict[int, list[tuple[Term, Tensor | None]]]
    """For each backward pass that is running, the terms so far, each with the map that its peak refers to."""


def share(passes: Passes, x: Tensor) -> Deferred:
    """An alias of `x` whose state is the ledger."""
    alias = _Ledger.apply(x, passes)
    return Deferred(alias, None, alias.grad_fn)


def settle(
    passes: Passes, ledger: Ledger | None, like: Like, terms: Sequence[Term], x: Tensor | None = None
) -> Tensor | None:
    """The gradient that `terms` add up to, or None if the map's ledger takes them."""
    if ledger is None:
        return _total(passes, like, terms, x)
    if compat.will_run_in_this_pass(ledger):
        # Detached, or a pass that fails would leave a cycle through the graph that Python cannot collect.
        entries = ledger.entries.setdefault(compat.backward_pass_id(), [])
        entries += [(Term._make(map(_detached, term)), _detached(x)) for term in terms]
    return None


def _detached(tensor: Tensor | None) -> Tensor | None:
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def _total(passes: Passes, like: Like, terms: Sequence[Term], x: Tensor | None) -> Tensor:
    total = passes.spread(like, terms[:MOST_TERMS], x if any(t.peak is not None for t in terms[:MOST_TERMS]) else None)
    return _total(passes, like, [Term(total), *terms[MOST_TERMS:]], x) if terms[MOST_TERMS:] else total


class _Ledger(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ledger, x: Tensor, passes: Passes) -> Tensor:
        ctx.passes, ctx.like, ctx.entries = passes, Like.of(x), {}
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Ledger, grad: Tensor | None) -> Gradients:
        entries = ctx.entries.pop(compat.backward_pass_id(), None)
        if not entries:
            return grad, None
        terms = [term for term, _ in entries]
        x = next((x for term, x in entries if term.peak is not None), None)
        if grad is None or not are_readable((grad,), terms[0].source.device):
            total = _total(ctx.passes, ctx.like, terms, x)
            return total if grad is None else total + grad, None
        return _total(ctx.passes, ctx.like, [*terms, Term(grad)], x), None
