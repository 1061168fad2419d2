"""Room for results, and for what a kernel's threads work on."""

import ctypes
import mmap
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from attnzoo.backends.loops import dense_strides

_HUGE_PAGE = 2 << 20
_MOST_BYTES_KEPT = 64 << 20
_MOST_BYTES_OF_COPIES = 256 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.views: dict[torch.dtype, Tensor] = {}


_scratch = _Scratch()


def allocate_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised tensor, on huge pages if it is large, as NumPy's are.

    Faulting in a fresh map 4 KiB at a time takes several times as long as a kernel's pass over it.
    """
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if _ADVICE is not None and (size := tensor.nbytes) >= 2 * _HUGE_PAGE:
        start = tensor.data_ptr()
        _madvise(start - start % mmap.PAGESIZE, size, _ADVICE)
    return tensor


def allocate(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """`allocate_strided` for a dense tensor."""
    return allocate_strided(shape, dense_strides(shape, channels_last), dtype)


def allocate_like(x: Tensor, channels: int) -> Tensor:
    """A channels-last map with the samples, size and dtype of `x`, which may be the compiler's stand-in."""
    shape = (x.shape[0], channels, *x.shape[2:])
    if type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu:
        return allocate(shape, x.dtype, channels_last=True)
    return x.new_empty_strided(shape, dense_strides(shape, channels_last=True))


def scratch(count: int, dtype: torch.dtype) -> Tensor:
    """Room for `count` values, until this thread asks again. Fresh pages would cost more than a small kernel."""
    views = _scratch.views
    if dtype in views and views[dtype].numel() >= count:
        return views[dtype]
    size, space = count * dtype.itemsize, views.get(torch.uint8)
    if space is None or len(space) < size:
        space = allocate((size + -size % 64,), torch.uint8).zero_()
        if size > _MOST_BYTES_KEPT:
            return space.view(dtype)
        views.clear()
    views.update({torch.uint8: space, dtype: space.view(dtype)})
    return views[dtype]


def most_copies(tensor: Tensor) -> int:
    """How many threads may each add up a gradient of their own for `tensor`."""
    return max(1, min(torch.get_num_threads(), _MOST_BYTES_OF_COPIES // (4 * tensor.numel())))
