"""GRAN's channel and spatial attention."""

import torch
from torch import Tensor

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import MLP, Gate, conv, zero_if
from attnzoo.blocks.options import flag, odd, refuse_unused
from attnzoo.blocks.placement import Device, Placement
from attnzoo.blocks.widths import gate_width
from attnzoo.ops.convolution import convolve
from attnzoo.ops.gating import CHANNELS, gated, mean, mean_and_max, scale, shared
from attnzoo.ops.layout import space_of


class CSAM(Block):
    """GRAN's channel and spatial attention: SE, then a spatial gate from channel means and maxima.

    Args:
        channels: The input's channels.
        R: The MLP's hidden width, as a fraction of `channels`.
        kernel: The odd size of the spatial gate's convolution.
        channel: False drops the channel gate and keeps only the spatial gate, as in GRAN's ablation.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "GRAN: Ghost Residual Attention Network for Single Image Super Resolution"

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 16,
        kernel: int = 7,
        channel: bool = True,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        factory = Placement(device=device, dtype=dtype)
        self.mlp: MLP | None = None
        if flag("channel", channel):
            self.mlp = MLP(channels, gate_width(channels, R), identity, **factory)
            self.channel_gate = Gate(identity)
        else:
            refuse_unused("channel=False", R=(R, 1 / 16))
        self.conv = zero_if(identity, conv(2, 1, odd("kernel", kernel), dims=spatial_dims, **factory))
        self.spatial_gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        y = shared(self.check(x))
        if self.mlp is not None:
            y = gated(y, self.channel_gate(self.mlp(mean(y, space_of(x)))))
        return scale(y, self.spatial_gate(convolve(torch.cat(mean_and_max(y, CHANNELS), 1), self.conv)))
