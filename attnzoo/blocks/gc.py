"""Global context."""

from typing import Any

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block, Device, gate_width
from attnzoo.blocks.layers import MLP, Reported


class GC(Block):
    """x + MLP(attention-pooled x), with LayerNorm inside the MLP. `R` sets the MLP's width."""

    paper = "Cao et al. 2019, GCNet: Non-local Networks Meet Squeeze-Excitation Networks and Beyond"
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
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        hidden = gate_width(channels, R)
        self.score = nn.Linear(channels, 1, **factory)
        self.pooling = Reported()
        self.mlp = MLP(channels, hidden, identity, nn.Sequential(nn.LayerNorm(hidden, **factory), nn.ReLU()), **factory)

    def forward(self, x: Tensor) -> Tensor:
        weights = self.score(self.check(x).permute(0, 2, 3, 1)).flatten(1).softmax(1)
        self.pooling(weights.view(-1, 1, x.shape[2], x.shape[3]))
        return x + self.mlp((x.flatten(2) @ weights.to(x.dtype).unsqueeze(2)).unsqueeze(3))
