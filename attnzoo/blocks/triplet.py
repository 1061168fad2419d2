"""Triplet attention."""

from typing import Any

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block, Device
from attnzoo.blocks.layers import Gate, conv, normalize, zero_if
from attnzoo.ops.convolution import convolve
from attnzoo.ops.gating import mean_and_max, shared
from attnzoo.ops.layout import broadcast_sum


class _PlaneGate(nn.Module):
    """σ(BatchNorm(conv 7 of the maximum and mean over one axis))."""

    def __init__(self, axis: int, identity: bool, **factory: Any) -> None:
        super().__init__()
        self.axis = axis
        self.conv = conv(2, 1, 7, bias=False, **factory)
        self.norm = zero_if(identity, nn.BatchNorm2d(1, **factory))
        self.gate = Gate(identity)

    def forward(self, mean: Tensor, peak: Tensor) -> Tensor:
        planes = torch.cat([peak.transpose(1, self.axis), mean.transpose(1, self.axis)], 1)
        return self.gate(normalize(self.norm, convolve(planes, self.conv)).transpose(1, self.axis))


class Triplet(Block):
    """x times the mean of three gates, over the planes H × W, C × W and H × C."""

    paper = "Misra et al. 2021, Rotate to Attend: Convolutional Triplet Attention Module"

    def __init__(
        self, channels: int, *, identity: bool = False, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(channels, identity, device)
        self.spatial, self.channel_width, self.height_channel = (
            _PlaneGate(axis, identity, device=device, dtype=dtype) for axis in (1, 2, 3)
        )

    def forward(self, x: Tensor) -> Tensor:
        y, planes = shared(self.check(x)), (self.channel_width, self.height_channel, self.spatial)
        first, second, third = (plane(*mean_and_max(y, (plane.axis,))) for plane in planes)
        return x * broadcast_sum(x, first, second).add_(third).div_(3)
