"""Efficient multi-scale attention."""

import torch
from einops import rearrange
from torch import Tensor, nn

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import Gate, conv, zero_if
from attnzoo.blocks.options import positive_int
from attnzoo.blocks.placement import Device, Placement
from attnzoo.blocks.strips import gate_by_strips, pool_strips, split_strips, turned
from attnzoo.ops.convolution import convolve
from attnzoo.ops.gating import scale, shared
from attnzoo.ops.layout import laid_out_like, space_of

torch.fx.wrap("rearrange")  # einops takes no stand-in for a tensor


class EMA(Block):
    """Efficient multi-scale attention: a spatial gate for each group of channels.

    The gate comes from two branches, with kernels of 1 and 3, that weight each other.

    Args:
        channels: The input's channels.
        groups: The number of groups, which must divide `channels`. The default is the paper's 32, or the largest
            divisor below it.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Ouyang et al. 2023, Efficient Multi-Scale Attention Module with Cross-Spatial Learning"

    def __init__(
        self,
        channels: int,
        *,
        groups: int | None = None,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        factory = Placement(device=device, dtype=dtype)
        if groups is None:
            groups = next(count for count in range(32, 0, -1) if channels % count == 0)
        if channels % positive_int("groups", groups):
            raise ValueError(f"groups must divide the {channels} channels, got {groups}.")
        self.groups, self.width = groups, channels // groups
        self.conv1 = conv(self.width, self.width, 1, dims=spatial_dims, **factory)
        self.norm = zero_if(identity, nn.GroupNorm(self.width, self.width, **factory))
        self.conv3 = zero_if(identity, conv(self.width, self.width, 3, dims=spatial_dims, **factory))
        self.gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        dims, last = self.spatial_dims, self.spatial_dims + 1
        grouped = rearrange(self.check(x), "n (g c) ... -> (n g) c ...", g=self.groups).contiguous()
        y = shared(grouped)
        strips = split_strips(x, convolve(pool_strips(grouped, y, dims, last), self.conv1).sigmoid(), dims, last)
        narrow = gate_by_strips(y, [turned(strip, last, axis) for axis, strip in enumerate(strips, 2)])
        narrow = _group_norm(self.norm, narrow)
        wide = convolve(grouped, self.conv3)
        logits = (_weighted_by(narrow, wide) + _weighted_by(wide, narrow)).unflatten(2, x.shape[2:])
        gate = self.gate(rearrange(logits, "(n g) 1 ... -> n g ...", g=self.groups))
        return laid_out_like(x, scale(y, rearrange(gate, "n g ... -> (n g) 1 ...")).view(x.shape))


def _group_norm(norm: nn.GroupNorm, x: Tensor) -> Tensor:
    """`norm(x)`, which itself refuses a lone position."""
    if not isinstance(x, Tensor) or torch.jit.is_tracing():  # the graph must take other sizes
        return torch.group_norm(x, norm.num_groups, norm.weight, norm.bias, norm.eps)
    if x.numel() == x.shape[1]:  # a copy beside it changes no statistic
        return norm(torch.cat([x, x], 2))[:, :, :1]
    return norm(x)


def _weighted_by(source: Tensor, features: Tensor) -> Tensor:
    """The channels of `features`, summed with the softmax of those of `source`."""
    return source.mean(space_of(source)).softmax(1).unsqueeze(1).to(features.dtype) @ features.flatten(2)
