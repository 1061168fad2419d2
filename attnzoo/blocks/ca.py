"""Coordinate attention."""

from typing import Any

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block, Device, elastic_width
from attnzoo.blocks.layers import Gate, conv, normalize, zero_if
from attnzoo.primitives.gated import Gated
from attnzoo.primitives.pointwise import pointwise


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
        y = Gated(self.check(x))
        rows, columns = y.row_and_column_means()
        strips = self.act(normalize(self.norm, pointwise(self.reduce, torch.cat([rows, columns.transpose(2, 3)], 2))))
        rows, columns = strips.split([x.shape[2], x.shape[3]], 2)
        y = y.times(self.row_gate(pointwise(self.to_rows, rows)))
        return y.times(self.column_gate(pointwise(self.to_columns, columns.transpose(2, 3)))).tensor()
