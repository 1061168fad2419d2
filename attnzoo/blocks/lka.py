"""Large-kernel attention."""

from typing import Any

import torch
from torch import Tensor

from attnzoo.blocks.base import Block, Device
from attnzoo.blocks.layers import Reported, conv
from attnzoo.blocks.starts import start_at_zero
from attnzoo.ops.convolution import convolve, convolve_dilated

_LARGEST_HALF = torch.finfo(torch.float16).max


class LKA(Block):
    """x · conv 1(dilated depthwise conv 7(depthwise conv 5(x))), which sees 23 × 23 pixels."""

    paper = "Guo et al. 2022, Visual Attention Network"

    def __init__(
        self, channels: int, *, identity: bool = False, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(channels, identity, device)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.near = conv(channels, channels, 5, groups=channels, **factory)
        self.far = conv(channels, channels, 7, 3, groups=channels, **factory)
        self.mix = conv(channels, channels, 1, **factory)
        self.attention = Reported()
        if identity:
            start_at_zero(self.mix, bias=1.0)

    def forward(self, x: Tensor) -> Tensor:
        wide = convolve_dilated(convolve(self.check(x), self.near), self.far)
        y = x * self.attention(convolve(wide, self.mix))
        if isinstance(y, Tensor) and y.dtype == torch.float16:  # a square, which overflows from inputs of a few hundred
            y = y.clamp(-_LARGEST_HALF, _LARGEST_HALF)
        return y
