"""GRAN's channel and spatial attention."""

from typing import Any

import torch
from torch import Tensor

from attnzoo.blocks.base import Block, Device, flag, gate_width
from attnzoo.blocks.layers import MLP, Gate, conv, zero_if
from attnzoo.ops.convolution import convolve
from attnzoo.ops.gating import CHANNELS, SPACE, gated, mean, mean_and_max, scale, shared


class CSAM(Block):
    """SE, then a spatial gate from channel means and maxima.

    `R` sets the MLP's width. `channel=False` leaves the spatial gate alone, as in GRAN's ablation.
    """

    paper = "GRAN: Ghost Residual Attention Network for Single Image Super Resolution"

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 16,
        channel: bool = True,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.mlp: MLP | None = None
        if flag("channel", channel):
            self.mlp = MLP(channels, gate_width(channels, R), identity, **factory)
            self.channel_gate = Gate(identity)
        elif R != 1 / 16:
            raise ValueError(f"R={R!r} sets the width of the channel gate, which channel=False drops. Omit one.")
        self.conv = zero_if(identity, conv(2, 1, 7, **factory))
        self.spatial_gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        y = shared(self.check(x))
        if self.mlp is not None:
            y = gated(y, self.channel_gate(self.mlp(mean(y, SPACE))))
        return scale(y, self.spatial_gate(convolve(torch.cat(mean_and_max(y, CHANNELS), 1), self.conv)))
