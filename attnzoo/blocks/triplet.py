"""Triplet attention."""

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import Gate, batch_norm, conv, normalize, zero_if
from attnzoo.blocks.options import flag, odd
from attnzoo.blocks.placement import Device, MapPlacement
from attnzoo.blocks.strips import turned
from attnzoo.ops.convolution import convolve
from attnzoo.ops.gating import mean_and_max_along, shared
from attnzoo.ops.layout import broadcast_sum

_PLANES = {
    1: ("channel",),
    2: ("channel_width", "height_channel"),
    3: ("channel_height_width", "depth_channel_width", "depth_height_channel"),
}
"""For each spatial axis, the axes of the gate that pools it."""


class _PlaneGate(nn.Module):
    """σ(BatchNorm(convolution of the maximum and mean over one axis))."""

    def __init__(self, axis: int, kernel: int, momentum: float, identity: bool, **layer: Unpack[MapPlacement]) -> None:
        super().__init__()
        self.axis = axis
        self.conv = conv(2, 1, kernel, bias=False, **layer)
        self.norm = zero_if(identity, batch_norm(1, momentum, **layer))
        self.gate = Gate(identity)

    def forward(self, mean: Tensor, peak: Tensor) -> Tensor:
        planes = torch.cat([turned(peak, 1, self.axis), turned(mean, 1, self.axis)], 1)
        return self.gate(turned(normalize(self.norm, convolve(planes, self.conv)), 1, self.axis))


class Triplet(Block):
    """Triplet attention: x times the mean of several gates, each of which pools one axis.

    In 2-D the gates cover the planes H × W, C × W and H × C.

    Args:
        channels: The input's channels.
        kernel: The odd size of each gate's convolution.
        momentum: The momentum of each gate's BatchNorm.
        spatial: False drops the gate that pools the channels.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Misra et al. 2021, Rotate to Attend: Convolutional Triplet Attention Module"

    def __init__(
        self,
        channels: int,
        *,
        kernel: int = 7,
        momentum: float = 0.1,
        spatial: bool = True,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        layer = MapPlacement(dims=spatial_dims, device=device, dtype=dtype)
        kernel = odd("kernel", kernel)
        self.spatial = _PlaneGate(1, kernel, momentum, identity, **layer) if flag("spatial", spatial) else None
        for axis, name in enumerate(_PLANES[spatial_dims], 2):
            self.add_module(name, _PlaneGate(axis, kernel, momentum, identity, **layer))

    def forward(self, x: Tensor) -> Tensor:
        y = shared(self.check(x))
        planes = [getattr(self, name) for name in (*_PLANES[self.spatial_dims], "spatial")]
        gates = [plane(*mean_and_max_along(y, plane.axis)) for plane in planes if plane is not None]
        if len(gates) == 1:
            return x * gates[0]
        total = broadcast_sum(x, gates[0], gates[1])
        for gate in gates[2:]:
            total = total.add_(gate)
        return x * total.div_(len(gates))
