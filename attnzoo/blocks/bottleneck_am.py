"""Bottleneck attention, the other "BAM"."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import Gate, batch_norm, conv, normalize, zero_if
from attnzoo.blocks.options import one_of, positive_int
from attnzoo.blocks.placement import Device, MapPlacement, Placement
from attnzoo.blocks.records import Record, Recorded
from attnzoo.blocks.widths import gate_width
from attnzoo.ops.convolution import convolve
from attnzoo.ops.layout import broadcast_sum, space_of


class BottleneckAM(Block, Recorded):
    """Bottleneck attention: x · (1 + σ(channel branch + spatial branch)).

    Args:
        channels: The input's channels.
        R: Both branches' width, as a fraction of `channels`.
        dilation: The dilation of the spatial branch's convolutions of size 3.
        depth: The number of those convolutions.
        combine: "sum" adds the branches, as in the paper. "product" multiplies them, as the authors' code does.
        momentum: The momentum of every BatchNorm.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Park et al. 2018, BAM: Bottleneck Attention Module"
    usual: ClassVar = {"combine": "sum"}
    multiplies = False

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 16,
        dilation: int = 4,
        depth: int = 2,
        combine: str = "sum",
        momentum: float = 0.1,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        factory = Placement(device=device, dtype=dtype)
        layer = MapPlacement(dims=spatial_dims, **factory)
        hidden, dilation = gate_width(channels, R), positive_int("dilation", dilation)
        self.multiplies = one_of("combine", combine, ("sum", "product")) == "product"
        self.fc1 = nn.Linear(channels, hidden, **factory)
        self.channel_norm = batch_norm(hidden, momentum, dims=1, **factory)
        # Two factors at zero would give each other no gradient.
        self.fc2 = zero_if(identity and not self.multiplies, nn.Linear(hidden, channels, **factory))
        dilated = (conv(hidden, hidden, 3, dilation, **layer) for _ in range(positive_int("depth", depth)))
        self.convs = nn.ModuleList([conv(channels, hidden, 1, **layer), *dilated])
        self.norms = nn.ModuleList(batch_norm(hidden, momentum, **layer) for _ in self.convs)
        self.to_map = zero_if(identity, conv(hidden, 1, 1, **layer))
        self.gate = Gate(identity)
        self.choose(combine=combine)

    def record(self) -> Record:
        return {"dilation": self.convs[1].dilation[0]}  # type: ignore[index]

    def forward(self, x: Tensor) -> Tensor:
        channel = self.fc2(normalize(self.channel_norm, self.fc1(self.check(x).mean(space_of(x)))).relu())
        channel, spatial = channel[(..., *(None,) * self.spatial_dims)], x
        for layer, norm in zip(self.convs, self.norms, strict=True):
            spatial = normalize(norm, convolve(spatial, layer)).relu()
        spatial = self.to_map(spatial)
        y = x * (1 + self.gate(channel * spatial if self.multiplies else broadcast_sum(x, channel, spatial)))
        return y / 2 if self.identity else y
