"""The way back from a kernel to autograd's own formulas."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from attnzoo.backends.passes import Kinds, kinds_of
from attnzoo.ops.safety import are_readable, may_rewrite

Gradients = tuple[Tensor | None, ...]


class Context(Protocol):
    """What torch hands to an autograd function. Each function extends this with what it keeps there."""

    saved_tensors: tuple[Any, ...]
    """Tensors, and None wherever None was saved."""
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


def is_training(*tensors: Tensor | None) -> bool:
    """Whether autograd records a call on `tensors`."""
    return torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors])  # noqa: C419


def suits_kernels(saved: Sequence[Tensor | None], expected: Kinds, grads: Sequence[Tensor]) -> bool:
    """False in a backward pass that is itself differentiated or vectorised.

    Saved tensors are checked again, since hooks and sharding can replace or free them after the forward pass.
    """
    if torch.is_grad_enabled() or not may_rewrite(grads[0]):
        return False
    return are_readable((saved, grads), grads[0].device) and kinds_of(saved) == expected


def plain_backward(
    plain: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor]
) -> Gradients:
    """One gradient for each of `inputs`, from autograd on `plain(*inputs)`."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases cut the paths between inputs: a gate is itself computed from the map it scales.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
        found = iter(torch.autograd.grad(plain(*inputs), wanted, grads, create_graph=differentiable, allow_unused=True))
    return tuple(next(found) if tensor is not None and tensor.requires_grad else None for tensor in inputs)
