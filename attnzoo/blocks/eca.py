"""Efficient channel attention."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import Gate, conv, zero_if
from attnzoo.blocks.options import odd
from attnzoo.blocks.placement import Device
from attnzoo.ops.convolution import convolve
from attnzoo.ops.gating import mean, scale, shared
from attnzoo.ops.layout import space_of


class ECA(Block):
    """Efficient channel attention: x · σ(1-D convolution across the channels' spatial means).

    Args:
        channels: The input's channels.
        kernel: The convolution's odd size. By default it grows with log₂ `channels`, as in the paper.
        gate: "sigmoid" or "hard_sigmoid".
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Wang et al. 2020, ECA-Net: Efficient Channel Attention"
    needs_grid = False
    usual: ClassVar = {"gate": "sigmoid"}

    def __init__(
        self,
        channels: int,
        *,
        kernel: int | None = None,
        gate: str = "sigmoid",
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        kernel = int((math.log2(channels) + 1) / 2) | 1 if kernel is None else odd("kernel", kernel)
        self.conv = zero_if(identity, conv(1, 1, kernel, bias=False, dims=1, device=device, dtype=dtype))
        self.channel_gate = Gate(identity, gate)
        self.choose(gate=gate)

    def forward(self, x: Tensor) -> Tensor:
        y = shared(self.check(x))
        means = mean(y, space_of(x))
        return scale(y, self.channel_gate(convolve(means.view(-1, 1, self.channels), self.conv).view(means.shape)))
