"""Bilinear resizing, as every block here means it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear, with `align_corners=False` and no antialiasing."""
    return F.interpolate(x, size=(size[0], size[1]), mode="bilinear", align_corners=False)


def shrink(x: Tensor, factor: int) -> Tensor:
    """Resize to ⌈H / factor⌉ × ⌈W / factor⌉."""
    # Not -(-H // factor), which exports to ONNX wrongly.
    return resize(x, ((x.shape[2] + factor - 1) // factor, (x.shape[3] + factor - 1) // factor))


def mean_of_resized(x: Tensor, size: Sequence[int]) -> Tensor:
    """`resize(x, size).mean((2, 3), keepdim=True)` without the resized map."""
    if size[0] == 2 * x.shape[2] and size[1] == 2 * x.shape[3]:
        return x.mean((2, 3), keepdim=True)
    weights = _mean_weights(x, x.shape[2], size[0])[:, None] * _mean_weights(x, x.shape[3], size[1])
    return (x * weights.to(x.dtype)).mean((2, 3), keepdim=True)


def _mean_weights(like: Tensor, old: int, new: int) -> Tensor:
    """How much each of `old` pixels counts in the mean of `new` interpolated ones; 1 on average."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    pixel = torch.arange(old, device=like.device, dtype=dtype)[:, None]
    # When enlarging by at most two, a pixel reaches no more than these six outputs.
    output = ((pixel - 0.5) * (new / old) - 0.5).floor() + torch.arange(6, device=like.device)
    source = ((output + 0.5) * (old / new) - 0.5).clamp(0, old - 1)
    weights = (1 - (source - pixel).abs()).clamp(min=0) * ((output >= 0) & (output < new))
    return weights.sum(1) * (old / new)
