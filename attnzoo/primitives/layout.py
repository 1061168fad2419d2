"""Run convolutions in the memory format that is fastest, and hand back the caller's."""

import torch
from torch import Tensor

from attnzoo.primitives.routing import may_rewrite


def for_convolutions(x: Tensor) -> Tensor:
    """`x` as channels last on the CPU, where any other format is reordered at every layer."""
    if may_rewrite(x) and x.is_cpu and _pays(x):
        return x.contiguous(memory_format=torch.channels_last)
    return x


def _pays(x: Tensor) -> bool:
    """With few pixels, reordering the weights to match would cost more."""
    return x.shape[0] * x.shape[2] * x.shape[3] >= x.shape[1]


def laid_out_like(x: Tensor, y: Tensor) -> Tensor:
    """`y` in the memory format of `x`. Hosts call `.view` on it, and their results depend on the format."""
    if not may_rewrite(x):
        return y
    channels_last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
    return y.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def broadcast_sum(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a + b` in the memory format of `x`. Torch would make it contiguous, and slow its product with `x`."""
    if may_rewrite(x) and x.stride(1) == 1:
        return (a.permute(0, 2, 3, 1).contiguous() + b.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    return a + b
