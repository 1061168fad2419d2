"""Convolutional block attention."""

from typing import Any

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block, Device, gate_width
from attnzoo.blocks.layers import MLP, Gate, conv, normalize, zero_if
from attnzoo.ops.convolution import convolve
from attnzoo.ops.gating import CHANNELS, SPACE, gated, mean_and_max, scale, shared


class CBAM(Block):
    """A channel gate from spatial means and maxima, then a spatial gate. `R` sets the MLP's width."""

    paper = "Woo et al. 2018, CBAM: Convolutional Block Attention Module"

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 16,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.mlp = MLP(channels, gate_width(channels, R), identity, **factory)
        self.channel_gate = Gate(identity)
        self.conv = conv(2, 1, 7, bias=False, **factory)
        # Not the convolution: the norm would blow its first small update up to unit variance.
        self.norm = zero_if(identity, nn.BatchNorm2d(1, **factory))
        self.spatial_gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        y = shared(self.check(x))
        mean, peak = mean_and_max(y, SPACE)
        y = gated(y, self.channel_gate(self.mlp(mean) + self.mlp(peak)))
        mean, peak = mean_and_max(y, CHANNELS)
        return scale(y, self.spatial_gate(normalize(self.norm, convolve(torch.cat([peak, mean], 1), self.conv))))
