"""Coordinate attention."""

from typing import Any

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block, Device, elastic_width
from attnzoo.blocks.layers import Gate, conv, normalize, zero_if
from attnzoo.ops.convolution import convolve
from attnzoo.ops.gating import COLUMNS, ROWS, gated, means, scale, shared


class CA(Block):
    """Gates each channel by row and by column. `R` sets the shared layer's width, at least 8."""

    paper = "Hou et al. 2021, Coordinate Attention for Efficient Mobile Network Design"

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 32,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        hidden = elastic_width(channels, R, minimum=8)
        self.reduce = conv(channels, hidden, 1, **factory)
        self.norm = nn.BatchNorm2d(hidden, **factory)
        self.act = nn.Hardswish()
        self.to_rows = zero_if(identity, conv(hidden, channels, 1, **factory))
        self.to_columns = zero_if(identity, conv(hidden, channels, 1, **factory))
        self.row_gate = Gate(identity)
        self.column_gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        y = shared(self.check(x))
        rows, columns = means(y, COLUMNS, ROWS)
        strips = convolve(torch.cat([rows, columns.transpose(2, 3)], 2), self.reduce)
        rows, columns = self.act(normalize(self.norm, strips)).split([x.shape[2], x.shape[3]], 2)
        y = gated(y, self.row_gate(convolve(rows, self.to_rows)))
        return scale(y, self.column_gate(convolve(columns.transpose(2, 3), self.to_columns)))
