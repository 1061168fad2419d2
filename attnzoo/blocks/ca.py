"""Coordinate attention."""

from typing import ClassVar

import torch
from torch import Tensor

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import Gate, activation, batch_norm, conv, normalize, zero_if
from attnzoo.blocks.placement import Device, MapPlacement
from attnzoo.blocks.strips import gate_by_strips, pool_strips, split_strips, turned
from attnzoo.blocks.widths import elastic_width
from attnzoo.ops.convolution import convolve
from attnzoo.ops.gating import shared

_NAMES = (("to_slices", "slice_gate"), ("to_rows", "row_gate"), ("to_columns", "column_gate"))
"""Of each axis's last layer and gate. A map with fewer axes has the last ones."""


class CA(Block):
    """Coordinate attention: gates each channel by row, by column and, in a volume, by slice.

    Args:
        channels: The input's channels.
        R: The width of the layer that the axes share, as a fraction of `channels`. The width is at least 8.
        act: That layer's activation, by timm's name for it.
        gate: "sigmoid" or "hard_sigmoid".
        momentum: The momentum of that layer's BatchNorm.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Hou et al. 2021, Coordinate Attention for Efficient Mobile Network Design"
    usual: ClassVar = {"act": "hard_swish", "gate": "sigmoid"}

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 32,
        act: str = "hard_swish",
        gate: str = "sigmoid",
        momentum: float = 0.1,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        layer = MapPlacement(dims=spatial_dims, device=device, dtype=dtype)
        hidden = elastic_width(channels, R, minimum=8)
        self.reduce = conv(channels, hidden, 1, **layer)
        self.norm = batch_norm(hidden, momentum, **layer)
        self.act = activation(act)
        for head, _ in _NAMES[-spatial_dims:]:
            self.add_module(head, zero_if(identity, conv(hidden, channels, 1, **layer)))
        for _, name in _NAMES[-spatial_dims:]:
            self.add_module(name, Gate(identity, gate))
        self.choose(act=act, gate=gate)

    def forward(self, x: Tensor) -> Tensor:
        y, dims = shared(self.check(x)), self.spatial_dims
        strips = self.act(normalize(self.norm, convolve(pool_strips(x, y, dims, along=2), self.reduce)))
        gates = []
        for index, strip in enumerate(split_strips(x, strips, dims, along=2)):
            head, gate = _NAMES[index - dims]
            gates.append(getattr(self, gate)(convolve(turned(strip, 2, 2 + index), getattr(self, head))))
        return gate_by_strips(y, gates)
