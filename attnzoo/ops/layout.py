"""A map's axes and memory formats: the one that is fastest inside a block, and the caller's for its result."""

import torch
from torch import Tensor

from attnzoo import compat
from attnzoo.ops.dispatch import operation
from attnzoo.ops.safety import may_rewrite

Axes = tuple[int, ...]

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
"""By a tensor's number of axes. Torch has no name for the format of tokens that are viewed as N × C × L."""


def space_of(x: Tensor) -> Axes:
    """The axes after the channels."""
    return (2, 3) if type(x) is Tensor and x.ndim == 4 else _axes_from_2(x.ndim)


def _axes_from_2(ndim: int) -> Axes:
    return tuple(range(2, ndim))


torch.fx.wrap("_axes_from_2")  # torch.fx learns a rank only when its graph runs


def is_channels_last(x: Tensor) -> bool:
    """Whether `x` is dense, with each position's channels side by side."""
    if x.ndim in CHANNELS_LAST:
        return x.is_contiguous(memory_format=CHANNELS_LAST[x.ndim])
    return x.movedim(1, -1).is_contiguous()


def dense(x: Tensor, channels_last: bool) -> Tensor:
    """`x` in the one format or the other."""
    if not channels_last:
        return x.contiguous()
    if x.ndim in CHANNELS_LAST:
        return x.contiguous(memory_format=CHANNELS_LAST[x.ndim])
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@operation()
def for_convolutions(x: Tensor) -> Tensor:
    """`x`, in any memory format, for a chain of convolutions to read."""
    return x


@operation()
def broadcast_sum(like: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a + b`, which broadcast to the shape of `like` and will be multiplied with it."""
    return a + b


def laid_out_like(x: Tensor, y: Tensor) -> Tensor:
    """`y` in the memory format of `x`. Hosts call `.view` on it, and their results depend on the format.

    It is no view either, since after a checkpoint a host could not add to one.
    """
    if not may_rewrite(x):
        return y
    y = dense(y, not x.is_contiguous() and is_channels_last(x))
    return y.clone() if not torch.compiler.is_compiling() and compat.is_view(y) else y


@operation(lambda x, a, b: (a.shape, a.dtype) == (b.shape, b.dtype) and a.shape == x.shape)
def sum_laid_out_like(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a + b` in the memory format of `x`."""
    return laid_out_like(x, a + b)
