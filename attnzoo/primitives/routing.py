"""When a primitive may leave its plain form, and how it gets back for higher derivatives."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Below this many elements, launching a kernel from Python costs more than it saves.
SMALLEST_MAP = 3 << 16


_library = torch.library.Library("attnzoo", "FRAGMENT")


@functools.cache
def kernels(name: str) -> Any:
    """A module of `attnzoo.kernels`. Importing numba waits until a kernel is needed."""
    return importlib.import_module(f"attnzoo.kernels.{name}")


def define_operator(schema: str, on_cpu: Callable[..., Any], allocate: Callable[..., Any]) -> None:
    """Make a kernel `torch.ops.attnzoo.NAME`, so that torch.compile keeps it.

    `torch.library.custom_op` would import the whole compiler on the first eager call.
    """
    name = _library.define(schema)
    _library.impl(name, on_cpu, "CPU")
    _library.impl(name, allocate, "Meta")


def may_rewrite(x: Tensor) -> bool:
    """False wherever the equations themselves are wanted: tracing, export, counting, torch.func."""
    if torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active():
        return False
    if type(x) is not Tensor or x.is_meta or torch.jit.is_tracing() or x.numel() == 0:
        return False
    return torch.compiler.is_compiling() or not (
        torch._C._len_torch_dispatch_stack() or torch.autograd.forward_ad._current_level >= 0
    )


def suits_kernels(x: Tensor) -> bool:
    """Whether a memory-bound kernel should take `x`. Compiled graphs fuse those passes themselves."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return False
    return not torch.jit.is_tracing() and x.numel() >= SMALLEST_MAP and is_full_precision_cpu(x)


def is_full_precision_cpu(x: Tensor) -> bool:
    """Whether `x` is what the kernels are built for."""
    return (
        may_rewrite(x)
        and x.is_cpu
        and x.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("cpu")
    )


def is_stock(layer: nn.Module) -> bool:
    """Whether reading a convolution's weights equals calling it: not pruned, wrapped or hooked."""
    return type(layer) is nn.Conv2d and not (
        layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    )


def needs_plain_backward(*grads: Tensor | None) -> bool:
    """True inside a backward pass that is itself differentiated or vectorised."""
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() or any(grad is not None and not torch._C._has_storage(grad) for grad in grads)


def plain_backward(
    plain: Callable[..., Sequence[Tensor]], inputs: Sequence[Any], grads: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """One gradient for each of `inputs`, from autograd on `plain(*inputs)`."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases cut the paths between inputs: a gate is itself computed from the map it scales.
        inputs = [value.view_as(value) if isinstance(value, Tensor) else value for value in inputs]
        wanted = [isinstance(value, Tensor) and value.requires_grad for value in inputs]
        pairs = zip(plain(*inputs), grads, strict=True)
        used = [(output, grad) for output, grad in pairs if grad is not None and output.requires_grad]
        found = iter(
            torch.autograd.grad(
                [output for output, _ in used],
                [value for value, want in zip(inputs, wanted, strict=True) if want],
                [grad for _, grad in used],
                create_graph=differentiable,
                allow_unused=True,
            )
        )
    return tuple(next(found) if want else None for want in wanted)
