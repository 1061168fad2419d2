"""Small layers that several blocks are built from."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.blocks.starts import start_at_zero


class Reported(nn.Module):
    """Passes a block's attention weights on. `attnzoo.attention_maps` reports what these modules return."""

    def forward(self, weights: Tensor) -> Tensor:
        return weights


class Gate(Reported):
    """σ, or 2σ in an identity-started block so that zero logits pass the input unchanged."""

    def __init__(self, identity: bool) -> None:
        super().__init__()
        self.doubled = identity

    def forward(self, logits: Tensor) -> Tensor:
        return 2 * logits.sigmoid() if self.doubled else logits.sigmoid()

    def extra_repr(self) -> str:
        return "2σ" if self.doubled else "σ"


class MLP(nn.Module):
    """FC, activation, FC on pooled N × C × 1 × 1 statistics. With `identity` it starts at zero."""

    def __init__(self, channels: int, hidden: int, identity: bool, act: nn.Module | None = None, **layer: Any) -> None:
        super().__init__()
        self.fc1 = nn.Linear(channels, hidden, **layer)
        self.act = torch.relu if act is None else act
        self.fc2 = zero_if(identity, nn.Linear(hidden, channels, **layer))

    def forward(self, pooled: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(pooled.flatten(1)))).view(pooled.shape)


class Blend(nn.Module):
    """x + α(y − x) from α = 0: the identity start of a block that has no better one."""

    def __init__(self, **factory: Any) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(1, **factory))  # FSDP2 rejects 0-d parameters
        start_at_zero(self)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x + self.alpha.to(x.dtype) * (y - x)


def conv(in_channels: int, out_channels: int, size: int, dilation: int = 1, **layer: Any) -> nn.Conv2d:
    """A convolution that keeps the size."""
    return nn.Conv2d(in_channels, out_channels, size, padding=size // 2 * dilation, dilation=dilation, **layer)


def normalize(norm: nn.Module, x: Tensor) -> Tensor:
    """`norm(x)`. Given one value a channel, BatchNorm uses its running statistics and leaves them alone."""
    if isinstance(norm, compat.BatchNorm) and norm.training and isinstance(x, Tensor):
        synchronised = isinstance(norm, nn.SyncBatchNorm) and torch.distributed.is_initialized()
        if x.numel() == x.shape[1] and not synchronised:
            return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
    return norm(x)


def zero_if(identity: bool, layer: Any) -> Any:
    """`layer`, with its parameters zeroed for an identity start."""
    return start_at_zero(layer) if identity else layer
