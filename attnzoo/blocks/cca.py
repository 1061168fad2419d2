"""Contrast-aware channel attention."""

from typing import ClassVar

import torch
from torch import Tensor

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import MLP, Gate, activation
from attnzoo.blocks.placement import Device
from attnzoo.blocks.widths import gate_width
from attnzoo.ops.gating import mean, scale, shared
from attnzoo.ops.layout import space_of
from attnzoo.ops.moments import squarable, squared_difference


class CCA(Block):
    """Contrast-aware channel attention: x · σ(MLP(spatial mean + spatial standard deviation)).

    Args:
        channels: The input's channels.
        R: The MLP's hidden width, as a fraction of `channels`.
        act: The MLP's activation, by timm's name for it, such as "relu" or "silu".
        spatial_dims, identity, device, dtype: See `Block`.
    """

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
