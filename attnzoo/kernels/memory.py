"""Allocate large results."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def allocate(like: Tensor, shape: Sequence[int], format: torch.memory_format = torch.contiguous_format) -> Tensor:
    """An uninitialised tensor, on huge pages if it is large, as NumPy's are.

    Faulting in a fresh map 4 KiB at a time takes several times as long as a kernel's pass over it.
    """
    tensor = torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=format)
    if _ADVICE is not None and (size := tensor.nbytes) >= 2 * _HUGE_PAGE:
        start = tensor.data_ptr()
        _madvise(start - start % mmap.PAGESIZE, size, _ADVICE)
    return tensor
