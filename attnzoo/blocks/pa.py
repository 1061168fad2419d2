"""Pixel attention."""

import torch
from torch import Tensor

from attnzoo.blocks.base import Block, Device
from attnzoo.blocks.layers import Gate, conv, zero_if
from attnzoo.ops.convolution import convolve


class PA(Block):
    """x · σ(1 × 1 convolution of x)."""

    paper = "Zhao et al. 2020, Efficient Image Super-Resolution Using Pixel Attention"
    needs_grid = False

    def __init__(
        self, channels: int, *, identity: bool = False, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(channels, identity, device)
        self.conv = zero_if(identity, conv(channels, channels, 1, device=device, dtype=dtype))
        self.gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(convolve(self.check(x), self.conv))
