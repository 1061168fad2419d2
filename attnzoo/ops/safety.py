"""What must hold before any operation leaves its reference form."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from attnzoo import compat

_PLAIN_TYPES = (Tensor, nn.Parameter)


def may_rewrite(x: object) -> bool:
    """False wherever the equations themselves are wanted: tracing, export, counting, torch.func."""
    return (
        compat.COMPLETE
        and type(x) in _PLAIN_TYPES
        and not (torch.jit.is_tracing() or compat.is_exporting() or compat.is_intercepted())
    )


def is_stock(layer: object) -> bool:
    """Whether reading a convolution's weights equals calling it: not pruned, wrapped, patched or hooked."""
    return type(layer) is nn.Conv2d and not (compat.is_hooked(layer) or compat.is_patched(layer))


def are_readable(values: Iterable[object], device: torch.device) -> bool:
    """Whether a kernel on `device` may read every tensor among `values`, their tuples and their layers."""
    for value in values:
        if isinstance(value, Tensor):
            readable = _is_readable(value, device)
        elif isinstance(value, nn.Module):
            readable = is_stock(value) and are_readable((value.weight, value.bias), device)
        else:
            readable = not isinstance(value, tuple | list) or are_readable(value, device)
        if not readable:
            return False
    return True


def _is_readable(tensor: Tensor, device: torch.device) -> bool:
    if type(tensor) not in _PLAIN_TYPES or tensor.device != device or tensor.layout is not torch.strided:
        return False
    if tensor.is_nested or tensor.is_meta or tensor.is_complex() or tensor.is_quantized or tensor.numel() == 0:
        return False
    return torch.compiler.is_compiling() or (compat.has_storage(tensor) and not tensor.is_neg() and _is_backed(tensor))


def _is_backed(tensor: Tensor) -> bool:
    """Sharding and offloading free a weight's memory and keep its shape."""
    storage = tensor.untyped_storage()
    try:
        spare = storage.nbytes() - (tensor.data_ptr() - storage.data_ptr())
    except RuntimeError:  # torch's symbolic zeros have no address
        return False
    if tensor.is_contiguous():
        return spare >= tensor.nbytes and storage.data_ptr() != 0
    last = sum([(size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)])
    return spare > last * tensor.itemsize and storage.data_ptr() != 0
