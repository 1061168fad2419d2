"""Enhanced spatial attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.blocks.base import Block, Device, gate_width
from attnzoo.blocks.layers import Gate, conv, zero_if
from attnzoo.ops.convolution import convolve
from attnzoo.ops.resampling import pad_to, resize


class ESA(Block):
    """A gate with a wide view, computed at about a sixth of the resolution. `R` sets its width.

    A map under 15 × 15 is padded with zeros to that size before the strided convolution.
    """

    paper = "Liu et al. 2020, Residual Feature Distillation Network"

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 4,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        hidden = gate_width(channels, R)
        self.reduce = conv(channels, hidden, 1, **factory)
        self.strided = nn.Conv2d(hidden, hidden, 3, stride=2, **factory)
        self.coarse = nn.ModuleList(conv(hidden, hidden, 3, **factory) for _ in range(3))
        self.fine = conv(hidden, hidden, 1, **factory)
        self.restore = zero_if(identity, conv(hidden, channels, 1, **factory))
        self.gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        reduced = convolve(self.check(x), self.reduce)
        coarse = F.max_pool2d(self.strided(pad_to(reduced, 15)), 7, stride=3)
        coarse = self.coarse[2](self.coarse[1](self.coarse[0](coarse).relu()).relu())
        features = convolve(reduced, self.fine) + resize(coarse, x.shape[2:])
        return x * self.gate(convolve(features, self.restore))
