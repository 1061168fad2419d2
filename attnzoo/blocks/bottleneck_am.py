"""Bottleneck attention, the other "BAM"."""

from typing import Any

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block, Device, gate_width, positive_int
from attnzoo.blocks.layers import Gate, conv, normalize, zero_if
from attnzoo.blocks.records import Recorded
from attnzoo.ops.convolution import convolve
from attnzoo.ops.gating import SPACE
from attnzoo.ops.layout import broadcast_sum


class BottleneckAM(Block, Recorded):
    """x · (1 + σ(channel branch + spatial branch)).

    The branches are added, as in the paper; the authors' code multiplies them. `R` sets both
    branches' width, and `dilation` that of the spatial branch's two 3 × 3 convolutions.
    """

    paper = "Park et al. 2018, BAM: Bottleneck Attention Module"

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 16,
        dilation: int = 4,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        hidden, dilation = gate_width(channels, R), positive_int("dilation", dilation)
        self.fc1 = nn.Linear(channels, hidden, **factory)
        self.channel_norm = nn.BatchNorm1d(hidden, **factory)
        self.fc2 = zero_if(identity, nn.Linear(hidden, channels, **factory))
        dilated = (conv(hidden, hidden, 3, dilation, **factory) for _ in range(2))
        self.convs = nn.ModuleList([conv(channels, hidden, 1, **factory), *dilated])
        self.norms = nn.ModuleList(nn.BatchNorm2d(hidden, **factory) for _ in self.convs)
        self.to_map = zero_if(identity, conv(hidden, 1, 1, **factory))
        self.gate = Gate(identity)

    def record(self) -> dict[str, Any]:
        return {"dilation": self.convs[1].dilation[0]}  # type: ignore[index]

    def forward(self, x: Tensor) -> Tensor:
        channel = self.fc2(normalize(self.channel_norm, self.fc1(self.check(x).mean(SPACE))).relu())
        spatial = x
        for layer, norm in zip(self.convs, self.norms, strict=True):
            spatial = normalize(norm, convolve(spatial, layer)).relu()
        y = x * (1 + self.gate(broadcast_sum(x, channel[:, :, None, None], self.to_map(spatial))))
        return y / 2 if self.identity else y
