"""Contrast-aware channel attention."""

from typing import ClassVar

import torch
from torch import Tensor

from attnzoo.blocks.base import Block, Device
from attnzoo.blocks.layers import MLP, Gate, activation
from attnzoo.blocks.widths import gate_width
from attnzoo.ops.gating import mean, scale, shared
from attnzoo.ops.layout import space_of
from attnzoo.ops.moments import squarable, squared_difference


class CCA(Block):
    """x · σ(MLP(spatial mean + spatial standard deviation)). `R` sets the MLP's width, and `act` its activation."""

    paper = "Hui et al. 2019, Lightweight Image Super-Resolution with Information Multi-distillation Network"
    needs_grid = False
    usual: ClassVar = {"act": "relu"}

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 16,
        act: str = "relu",
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        self.mlp = MLP(channels, gate_width(channels, R), identity, activation(act), device=device, dtype=dtype)
        self.channel_gate = Gate(identity)
        self.choose(act=act)

    def forward(self, x: Tensor) -> Tensor:
        y, space = shared(self.check(x)), space_of(x)
        centre = mean(y, space)
        squares = squared_difference(squarable(x), centre)
        # The root has no derivative at zero, where a constant channel would put it.
        deviation = squares.mean(space, keepdim=True).clamp(min=1e-30).sqrt()
        return scale(y, self.channel_gate(self.mlp(centre + deviation.type_as(x))))
