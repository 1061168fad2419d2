"""Global context."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import MLP, Gate, Reported
from attnzoo.blocks.options import one_of
from attnzoo.blocks.placement import Device, Placement
from attnzoo.blocks.widths import gate_width


class GC(Block):
    """Global context: x + MLP(attention-pooled x), with LayerNorm inside the MLP.

    Args:
        channels: The input's channels.
        R: The MLP's hidden width, as a fraction of `channels`.
        fusion: "add" adds the MLP's result to x. "scale" multiplies x by its sigmoid.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Cao et al. 2019, GCNet: Non-local Networks Meet Squeeze-Excitation Networks and Beyond"
    needs_grid = False
    usual: ClassVar = {"fusion": "add"}
    scales = False

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 16,
        fusion: str = "add",
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        factory = Placement(device=device, dtype=dtype)
        hidden = gate_width(channels, R)
        self.score = nn.Linear(channels, 1, **factory)
        self.pooling = Reported()
        self.mlp = MLP(channels, hidden, identity, nn.Sequential(nn.LayerNorm(hidden, **factory), nn.ReLU()), **factory)
        self.scales = one_of("fusion", fusion, ("add", "scale")) == "scale"
        if self.scales:
            self.channel_gate = Gate(identity)
        self.choose(fusion=fusion)

    def forward(self, x: Tensor) -> Tensor:
        positions = self.check(x).flatten(2).transpose(1, 2)
        weights = self.score(positions).flatten(1).softmax(1)
        self.pooling(weights.view(_with_channels(x.shape, 1)))
        # As a row: with a column of weights, torch's batched product is ten times as slow on the CPU.
        context = self.mlp(torch.bmm(weights.to(x.dtype).unsqueeze(1), positions).view(_pooled(x.shape)))
        return x * self.channel_gate(context) if self.scales else x + context


def _with_channels(shape: Sequence[int], channels: int) -> tuple[int, ...]:
    return (shape[0], channels, *shape[2:])


def _pooled(shape: Sequence[int]) -> tuple[int, ...]:
    return (shape[0], shape[1], *(1,) * (len(shape) - 2))


# torch.fx learns a rank only when its graph runs.
torch.fx.wrap("_with_channels")
torch.fx.wrap("_pooled")
