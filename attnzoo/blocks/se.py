"""Squeeze-and-excitation."""

import torch
from torch import Tensor

from attnzoo.blocks.base import Block, Device, gate_width
from attnzoo.blocks.layers import MLP, Gate
from attnzoo.ops.gating import SPACE, mean, scale, shared


class SE(Block):
    """x · σ(MLP(spatial mean)). `R` sets the MLP's width."""

    paper = "Hu et al. 2018, Squeeze-and-Excitation Networks"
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
        return scale(y, self.channel_gate(self.mlp(mean(y, SPACE))))
