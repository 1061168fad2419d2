"""Large-kernel attention."""

from typing import Any

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block, Device
from attnzoo.blocks.layers import Reported, conv, zero_if
from attnzoo.primitives.pointwise import pointwise
from attnzoo.primitives.stencil import thin_conv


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
        self.mix = zero_if(identity, conv(channels, channels, 1, **factory))
        self.attention = Reported()
        if identity:
            nn.init.ones_(self.mix.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.attention(pointwise(self.mix, _dilated(self.far, thin_conv(self.near, self.check(x)))))


def _dilated(layer: nn.Module, x: Tensor) -> Tensor:
    # In half precision, torch's CPU library gets this layer's weight gradient wrong, or crashes.
    if isinstance(x, Tensor) and x.is_cpu and x.dtype.itemsize == 2 and torch.is_grad_enabled():
        weights = {name: weight.float() for name, weight in layer.named_parameters()}
        with torch.autocast("cpu", enabled=False):
            return torch.func.functional_call(layer, weights, x.float()).to(x.dtype)
    return layer(x)
