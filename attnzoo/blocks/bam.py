"""Balanced attention, the BAM that the REMA paper compares with."""

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import MLP, Gate, conv, zero_if
from attnzoo.blocks.options import odd
from attnzoo.blocks.placement import Device, Placement
from attnzoo.blocks.widths import gate_width
from attnzoo.ops.convolution import convolve
from attnzoo.ops.gating import CHANNELS, gated, mean_and_max, scale, shared
from attnzoo.ops.layout import space_of


class BAM(Block):
    """Balanced attention: a channel gate from spatial means beside a spatial gate from channel maxima.

    For Park et al.'s BAM, see `BottleneckAM`.

    Args:
        channels: The input's channels.
        R: The MLP's hidden width, as a fraction of `channels`.
        kernel: The odd size of the spatial gate's convolution.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Wang et al. 2021, BAM: A Balanced Attention Mechanism for Single Image Super Resolution"

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 16,
        kernel: int = 7,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        factory = Placement(device=device, dtype=dtype)
        hidden = gate_width(channels, R)
        self.mlp = MLP(channels, hidden, identity, nn.PReLU(hidden, **factory), bias=False, **factory)
        self.channel_gate = Gate(identity)
        self.conv = zero_if(identity, conv(1, 1, odd("kernel", kernel), bias=False, dims=spatial_dims, **factory))
        self.spatial_gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        y = shared(self.check(x))
        mean, peak = mean_and_max(y, space_of(x), CHANNELS)
        y = gated(y, self.channel_gate(self.mlp(mean)))
        return scale(y, self.spatial_gate(convolve(peak, self.conv)))
