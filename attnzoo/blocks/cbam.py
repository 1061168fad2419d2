"""Convolutional block attention."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import MLP, Gate, activation, batch_norm, conv, normalize, zero_if
from attnzoo.blocks.options import flag, odd, refuse_unused
from attnzoo.blocks.placement import Device, MapPlacement, Placement
from attnzoo.blocks.widths import gate_width
from attnzoo.ops.convolution import convolve
from attnzoo.ops.gating import CHANNELS, gated, mean_and_max, scale, shared
from attnzoo.ops.layout import space_of


class CBAM(Block):
    """Convolutional block attention: a channel gate from spatial means and maxima, then a spatial gate.

    Args:
        channels: The input's channels.
        R: The MLP's hidden width, as a fraction of `channels`.
        kernel: The odd size of the spatial gate's convolution.
        act: The MLP's activation, by timm's name for it, such as "relu" or "silu".
        gate: "sigmoid" or "hard_sigmoid", for both gates.
        bias: Whether the MLP's layers have biases.
        norm: Whether a BatchNorm follows the spatial gate's convolution.
        momentum: That BatchNorm's momentum.
        spatial: False drops the spatial gate and keeps only the channel gate.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Woo et al. 2018, CBAM: Convolutional Block Attention Module"
    usual: ClassVar = {"act": "relu", "gate": "sigmoid"}

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 16,
        kernel: int = 7,
        act: str = "relu",
        gate: str = "sigmoid",
        bias: bool = True,
        norm: bool = True,
        momentum: float = 0.1,
        spatial: bool = True,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        factory = Placement(device=device, dtype=dtype)
        layer = MapPlacement(dims=spatial_dims, **factory)
        self.mlp = MLP(channels, gate_width(channels, R), identity, activation(act), bias=flag("bias", bias), **factory)
        self.channel_gate = Gate(identity, gate)
        self.choose(act=act, gate=gate)
        self.conv: nn.Module | None = None
        self.norm: nn.Module | None = None
        if not flag("spatial", spatial):
            refuse_unused("spatial=False", kernel=(kernel, 7), norm=(norm, True), momentum=(momentum, 0.1))
            return
        # With a norm, only that starts at zero: it would blow the convolution's first update up to unit variance.
        self.conv = zero_if(identity and not norm, conv(2, 1, odd("kernel", kernel), bias=False, **layer))
        if flag("norm", norm):
            self.norm = zero_if(identity, batch_norm(1, momentum, **layer))
        else:
            refuse_unused("norm=False", momentum=(momentum, 0.1))
        self.spatial_gate = Gate(identity, gate)

    def forward(self, x: Tensor) -> Tensor:
        y = shared(self.check(x))
        mean, peak = mean_and_max(y, space_of(x))
        by_channel = self.channel_gate(self.mlp(mean) + self.mlp(peak))
        spatial, norm = self.conv, self.norm
        if spatial is None:
            return scale(y, by_channel)
        y = gated(y, by_channel)
        mean, peak = mean_and_max(y, CHANNELS)
        logits = convolve(torch.cat([peak, mean], 1), spatial)
        return scale(y, self.spatial_gate(logits if norm is None else normalize(norm, logits)))
