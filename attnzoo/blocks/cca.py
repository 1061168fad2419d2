"""Contrast-aware channel attention."""

import torch
from torch import Tensor

from attnzoo.blocks.base import Block, Device, gate_width
from attnzoo.blocks.layers import MLP, Gate
from attnzoo.ops.gating import SPACE, mean, scale, shared
from attnzoo.ops.moments import squarable, squared_difference


class CCA(Block):
    """x · σ(MLP(spatial mean + spatial standard deviation)). `R` sets the MLP's width."""

    paper = "Hui et al. 2019, Lightweight Image Super-Resolution with Information Multi-distillation Network"
    needs_grid = False

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 16,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device)
        self.mlp = MLP(channels, gate_width(channels, R), identity, device=device, dtype=dtype)
        self.channel_gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        y = shared(self.check(x))
        centre = mean(y, SPACE)
        squares = squared_difference(squarable(x), centre)
        # The root has no derivative at zero, where a constant channel would put it.
        deviation = squares.mean(SPACE, keepdim=True).clamp(min=1e-30).sqrt()
        return scale(y, self.channel_gate(self.mlp(centre + deviation.type_as(x))))
