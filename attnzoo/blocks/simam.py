"""SimAM, attention without parameters."""

from typing import Any

import torch
from torch import Tensor

from attnzoo.blocks.base import Block, Device, positive_number
from attnzoo.blocks.layers import Blend, Gate
from attnzoo.blocks.records import Recorded
from attnzoo.ops.gating import SPACE
from attnzoo.ops.moments import squarable, squared_difference
from attnzoo.ops.resampling import at_least


class SimAM(Block, Recorded):
    """x · σ((x − μ)² / (4(s² + `regulariser`)) + ½), with each channel's mean μ and variance s²."""

    paper = "Yang et al. 2021, SimAM: A Simple, Parameter-Free Attention Module"
    needs_grid = False

    def __init__(
        self,
        channels: int,
        *,
        regulariser: float = 1e-4,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device)
        self.regulariser = positive_number("regulariser", regulariser)
        self.gate = Gate(identity=False)
        self.blend = Blend(device=device, dtype=dtype) if identity else None

    def record(self) -> dict[str, Any]:
        return {"regulariser": self.regulariser}

    def forward(self, x: Tensor) -> Tensor:
        wide = squarable(self.check(x))
        squares = squared_difference(wide, wide.mean(SPACE, keepdim=True))
        others = at_least(x.shape[2] * x.shape[3] - 1, 1)
        variance = squares.sum(SPACE, keepdim=True) / others
        energy = (squares * (variance + self.regulariser).mul_(4).reciprocal()).add_(0.5)
        y = x * self.gate(energy).type_as(x)
        return y if self.blend is None else self.blend(x, y)
