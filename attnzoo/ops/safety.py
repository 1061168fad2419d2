"""What must hold before any operation leaves its reference form."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from attnzoo import compat

Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)

_PLAIN_TYPES = (Tensor, nn.Parameter)
_INERT = (int, tuple)


def may_rewrite(x: Tensor) -> bool:
    """False wherever the equations themselves are wanted: tracing, export, counting, torch.func."""
    return (
        compat.COMPLETE
        and type(x) in _PLAIN_TYPES
        and not x.is_nested
        and not (torch.jit.is_tracing() or compat.is_exporting() or compat.is_intercepted())
    )


def is_stock(layer: nn.Module) -> bool:
    """Whether reading a convolution's weights equals calling it: not pruned, wrapped, patched or hooked."""
    return type(layer) in CONVOLUTIONS and not (compat.is_hooked(layer) or compat.is_patched(layer))


def tensors_of(layer: Conv) -> tuple[Tensor, Tensor | None]:
    """A layer's weight and bias, several times as fast as by attribute."""
    own: dict[str, Any] = layer._parameters
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (layer.weight, layer.bias)


def are_readable(values: Iterable[Any], device: torch.device) -> bool:
    """Whether a kernel on `device` may read every tensor among `values`, their tuples and their layers.

    Named tuples, which are what back ends return, are taken as checked.
    """
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is nn.Parameter:
            readable = _is_readable(value, device)
        elif kind is tuple or kind is list:
            readable = are_readable(value, device)
        elif kind in CONVOLUTIONS:
            readable = is_stock(value) and are_readable(tensors_of(value), device)
        else:
            readable = value is None or isinstance(value, _INERT)
        if not readable:
            return False
    return True


def _is_readable(tensor: Tensor, device: torch.device) -> bool:
    if tensor.device != device or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    if torch.compiler.is_compiling():
        return tensor.numel() > 0
    return compat.has_storage(tensor) and not tensor.is_neg() and _is_backed(tensor)


def _is_backed(tensor: Tensor) -> bool:
    """Sharding and offloading free a weight's memory and keep its shape."""
    try:
        if not tensor.data_ptr():  # as with no elements
            return False
    except RuntimeError:  # torch's symbolic zeros have no address
        return False
    extent = tensor.numel()
    if not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)):
        extent = 1 + sum([(size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)])
    return tensor.untyped_storage().nbytes() >= (tensor.storage_offset() + extent) * tensor.itemsize
