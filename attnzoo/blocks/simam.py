"""SimAM, attention without parameters."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import Blend, Gate
from attnzoo.blocks.options import positive_number
from attnzoo.blocks.placement import Device
from attnzoo.blocks.records import Record, Recorded
from attnzoo.ops.layout import space_of
from attnzoo.ops.moments import squarable, squared_difference
from attnzoo.ops.resampling import at_least


class SimAM(Block, Recorded):
    """Attention without parameters: x · σ((x − μ)² / (4(s² + λ)) + ½).

    μ and s² are each channel's mean and variance over space.

    Args:
        channels: The input's channels.
        regulariser: λ, which keeps the gate finite on a constant channel.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Yang et al. 2021, SimAM: A Simple, Parameter-Free Attention Module"
    needs_grid = False

    def __init__(
        self,
        channels: int,
        *,
        regulariser: float = 1e-4,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        self.regulariser = positive_number("regulariser", regulariser)
        self.gate = Gate(identity=False)
        self.blend = Blend(device=device, dtype=dtype) if identity else None

    def record(self) -> Record:
        return {"regulariser": self.regulariser}

    def forward(self, x: Tensor) -> Tensor:
        wide, space = squarable(self.check(x)), space_of(x)
        squares = squared_difference(wide, wide.mean(space, keepdim=True))
        variance = squares.sum(space, keepdim=True) / _other_positions(x.shape)
        energy = (squares * (variance + self.regulariser).mul_(4).reciprocal()).add_(0.5)
        y = x * self.gate(energy).type_as(x)
        return y if self.blend is None else self.blend(x, y)


def _other_positions(shape: Sequence[int]) -> int:
    return at_least(math.prod(shape[2:]) - 1, 1)


torch.fx.wrap("_other_positions")
