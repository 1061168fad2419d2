"""Squeeze-and-excitation."""

from typing import ClassVar

import torch
from torch import Tensor

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import MLP, Gate, activation
from attnzoo.blocks.options import flag
from attnzoo.blocks.placement import Device, Placement
from attnzoo.blocks.widths import gate_width
from attnzoo.ops.gating import mean, scale, shared
from attnzoo.ops.layout import space_of


class SE(Block):
    """Squeeze-and-excitation: x · σ(MLP(spatial mean)).

    MobileNetV3 has `gate="hard_sigmoid"`, and EfficientNet `act="silu"`.

    Args:
        channels: The input's channels.
        R: The MLP's hidden width, as a fraction of `channels`.
        act: The MLP's activation, by timm's name for it, such as "relu" or "silu".
        gate: "sigmoid" or "hard_sigmoid".
        bias: Whether the MLP's layers have biases.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Hu et al. 2018, Squeeze-and-Excitation Networks"
    needs_grid = False
    usual: ClassVar = {"act": "relu", "gate": "sigmoid"}

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 16,
        act: str = "relu",
        gate: str = "sigmoid",
        bias: bool = True,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        factory = Placement(device=device, dtype=dtype)
        self.mlp = MLP(channels, gate_width(channels, R), identity, activation(act), bias=flag("bias", bias), **factory)
        self.channel_gate = Gate(identity, gate)
        self.choose(act=act, gate=gate)

    def forward(self, x: Tensor) -> Tensor:
        y = shared(self.check(x))
        return scale(y, self.channel_gate(self.mlp(mean(y, space_of(x)))))
