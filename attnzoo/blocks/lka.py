"""Large-kernel attention."""

from typing import ClassVar

import torch
from torch import Tensor

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import Reported, conv
from attnzoo.blocks.options import odd, positive_int
from attnzoo.blocks.placement import Device, MapPlacement
from attnzoo.blocks.starts import start_at_zero
from attnzoo.ops.convolution import convolve, convolve_dilated

_LARGEST_HALF = torch.finfo(torch.float16).max


class LKA(Block):
    """Large-kernel attention: x · pointwise conv(dilated depthwise conv(depthwise conv(x))).

    By default it sees 23 pixels along each axis.

    Args:
        channels: The input's channels.
        kernel: The odd size of the first depthwise convolution.
        dilated_kernel: The odd size of the second.
        dilation: The dilation of the second.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Guo et al. 2022, Visual Attention Network"
    usual: ClassVar = {"dilation": 3}

    def __init__(
        self,
        channels: int,
        *,
        kernel: int = 5,
        dilated_kernel: int = 7,
        dilation: int = 3,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        layer = MapPlacement(dims=spatial_dims, device=device, dtype=dtype)
        dilation = positive_int("dilation", dilation)
        self.near = conv(channels, channels, odd("kernel", kernel), groups=channels, **layer)
        self.far = conv(channels, channels, odd("dilated_kernel", dilated_kernel), dilation, groups=channels, **layer)
        self.mix = conv(channels, channels, 1, **layer)
        self.attention = Reported()
        self.choose(dilation=dilation)
        if identity:
            start_at_zero(self.mix, bias=1.0)

    def forward(self, x: Tensor) -> Tensor:
        wide = convolve_dilated(convolve(self.check(x), self.near), self.far)
        y = x * self.attention(convolve(wide, self.mix))
        if isinstance(y, Tensor) and y.dtype == torch.float16:  # a square, which overflows from inputs of a few hundred
            y = y.clamp(-_LARGEST_HALF, _LARGEST_HALF)
        return y
