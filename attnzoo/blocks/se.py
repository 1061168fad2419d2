"""Squeeze-and-excitation."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from attnzoo.blocks.base import Block, Device
from attnzoo.blocks.layers import MLP, Gate, activation
from attnzoo.blocks.options import flag
from attnzoo.blocks.widths import gate_width
from attnzoo.ops.gating import mean, scale, shared
from attnzoo.ops.layout import space_of


class SE(Block):
    """x · σ(MLP(spatial mean)). `R` sets the MLP's width, `act` its activation and `bias` whether it has biases.

    MobileNetV3 has `gate="hard_sigmoid"`, and EfficientNet `act="silu"`.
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
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.mlp = MLP(channels, gate_width(channels, R), identity, activation(act), bias=flag("bias", bias), **factory)
        self.channel_gate = Gate(identity, gate)
        self.choose(act=act, gate=gate)

    def forward(self, x: Tensor) -> Tensor:
        y = shared(self.check(x))
        return scale(y, self.channel_gate(self.mlp(mean(y, space_of(x)))))
