"""Efficient multi-scale attention."""

from typing import Any

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block, Device, positive_int
from attnzoo.blocks.layers import Gate, conv, zero_if
from attnzoo.ops.convolution import convolve
from attnzoo.ops.gating import COLUMNS, ROWS, SPACE, gated, means, scale, shared
from attnzoo.ops.layout import laid_out_like


class EMA(Block):
    """A spatial gate for each group of channels, from a 1 × 1 and a 3 × 3 branch that weight each other.

    `groups` must divide C. The default is the paper's 32, or the largest divisor below it.
    """

    paper = "Ouyang et al. 2023, Efficient Multi-Scale Attention Module with Cross-Spatial Learning"

    def __init__(
        self,
        channels: int,
        *,
        groups: int | None = None,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        if groups is None:
            groups = next(count for count in range(32, 0, -1) if channels % count == 0)
        if channels % positive_int("groups", groups):
            raise ValueError(f"groups must divide the {channels} channels, got {groups}.")
        self.groups, self.width = groups, channels // groups
        self.conv1 = conv(self.width, self.width, 1, **factory)
        self.norm = zero_if(identity, nn.GroupNorm(self.width, self.width, **factory))
        self.conv3 = zero_if(identity, conv(self.width, self.width, 3, **factory))
        self.gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        samples, height, width = self.check(x).shape[0], x.shape[2], x.shape[3]
        grouped = x.reshape(-1, self.width, height, width).contiguous()
        y = shared(grouped)
        rows, columns = means(y, COLUMNS, ROWS)
        strips = convolve(torch.cat([rows.transpose(2, 3), columns], 3), self.conv1).sigmoid()
        rows, columns = strips.split([height, width], 3)
        narrow = scale(gated(y, rows.transpose(2, 3)), columns)
        # Not the layer's forward, which refuses a lone pixel.
        narrow = torch.group_norm(narrow, self.width, self.norm.weight, self.norm.bias, self.norm.eps)
        wide = convolve(grouped, self.conv3)
        logits = _weighted_by(narrow, wide) + _weighted_by(wide, narrow)
        gate = self.gate(logits.view(samples, self.groups, height, width))
        return laid_out_like(x, scale(y, gate.view(-1, 1, height, width)).view(x.shape))


def _weighted_by(source: Tensor, features: Tensor) -> Tensor:
    """The channels of `features`, summed with the softmax of those of `source`."""
    return source.mean(SPACE).softmax(1).unsqueeze(1).to(features.dtype) @ features.flatten(2)
