"""Efficient channel attention."""

import math

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block, Device, positive_int
from attnzoo.blocks.layers import Gate, zero_if
from attnzoo.ops.gating import SPACE, mean, scale, shared


class ECA(Block):
    """x · σ(1-D convolution across the channels' spatial means).

    `kernel` is that convolution's odd size. By default it grows with log₂ C, as in the paper.
    """

    paper = "Wang et al. 2020, ECA-Net: Efficient Channel Attention"
    needs_grid = False

    def __init__(
        self,
        channels: int,
        *,
        kernel: int | None = None,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device)
        kernel = int((math.log2(channels) + 1) / 2) | 1 if kernel is None else positive_int("kernel", kernel)
        if kernel % 2 == 0:
            raise ValueError(f"kernel must be odd, got {kernel}.")
        layer = nn.Conv1d(1, 1, kernel, padding=kernel // 2, bias=False, device=device, dtype=dtype)
        self.conv = zero_if(identity, layer)
        self.channel_gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        y = shared(self.check(x))
        means = mean(y, SPACE)
        return scale(y, self.channel_gate(self.conv(means.view(-1, 1, self.channels)).view(means.shape)))
