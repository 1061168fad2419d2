"""Enhanced spatial attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import Gate, conv, zero_if
from attnzoo.blocks.placement import Device, MapPlacement
from attnzoo.blocks.widths import gate_width
from attnzoo.ops.convolution import call, convolve
from attnzoo.ops.resampling import pad_to, resize

_MAX_POOLS = (F.max_pool1d, F.max_pool2d, F.max_pool3d)


class ESA(Block):
    """Enhanced spatial attention: a gate with a wide view, computed at about a sixth of the resolution.

    A side under 15 is padded with zeros to that size before the strided convolution.

    Args:
        channels: The input's channels.
        R: The gate's inner width, as a fraction of `channels`.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Liu et al. 2020, Residual Feature Distillation Network"

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1 / 4,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        layer = MapPlacement(dims=spatial_dims, device=device, dtype=dtype)
        hidden = gate_width(channels, R)
        self.reduce = conv(channels, hidden, 1, **layer)
        self.strided = conv(hidden, hidden, 3, stride=2, padding=0, **layer)
        self.coarse = nn.ModuleList(conv(hidden, hidden, 3, **layer) for _ in range(3))
        self.fine = conv(hidden, hidden, 1, **layer)
        self.restore = zero_if(identity, conv(hidden, channels, 1, **layer))
        self.gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        reduced, (first, second, third) = convolve(self.check(x), self.reduce), self.coarse
        coarse = _MAX_POOLS[self.spatial_dims - 1](self.strided(pad_to(reduced, 15)), 7, stride=3)
        coarse = call(call(call(coarse, first).relu(), second).relu(), third)
        features = convolve(reduced, self.fine) + resize(coarse, x.shape[2:])
        return x * self.gate(convolve(features, self.restore))
