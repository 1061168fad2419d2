"""Memory formats: the one that is fastest inside a block, and the caller's for its result."""

import torch
from torch import Tensor

from attnzoo import compat
from attnzoo.ops.dispatch import operation
from attnzoo.ops.safety import may_rewrite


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
    channels_last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
    y = y.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    return y.clone() if not torch.compiler.is_compiling() and compat.is_view(y) else y


@operation(lambda x, a, b: (a.shape, a.dtype) == (b.shape, b.dtype) and a.shape == x.shape)
def sum_laid_out_like(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a + b` in the memory format of `x`."""
    return laid_out_like(x, a + b)
