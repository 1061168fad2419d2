"""Rich elastic mixed attention and its two halves."""

from typing import Literal, get_args

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import MLP, Gate, conv, zero_if
from attnzoo.blocks.options import one_of, positive_int
from attnzoo.blocks.placement import Device, MapPlacement, Placement
from attnzoo.blocks.records import Record, Recorded
from attnzoo.blocks.widths import elastic_width
from attnzoo.ops.convolution import convolve
from attnzoo.ops.enlarged import convolve_enlarged
from attnzoo.ops.gating import CHANNELS, gated_sum, mean_and_max, scale, shared
from attnzoo.ops.layout import for_convolutions, laid_out_like, sum_laid_out_like
from attnzoo.ops.resampling import mean_of_difference, repeat_nearest, shrink

_PAPER = "REMA: A Rich Elastic Mixed Attention Module for Single Image Super-Resolution, 2024"

Order = Literal["parallel", "rsam_rcam", "rcam_rsam"]


class _Path(nn.Module):
    """One of RSAM's three paths: a convolution, and the map that gates its features."""

    def __init__(self, channels: int, hidden: int, **layer: Unpack[MapPlacement]) -> None:
        super().__init__()
        self.conv = conv(channels, hidden, 3, **layer)
        self.mix = conv(2, 1, 1, **layer)
        self.gate = Gate(identity=False)

    def attention(self, statistics: Tensor) -> Tensor:
        return self.gate(convolve(statistics, self.mix))


class RSAM(Block, Recorded):
    """REMA's spatial half: gated features at three resolutions, summed.

    With `identity=True` the block computes x + RSAM(x).

    Args:
        channels: The input's channels.
        R: The elastic ratio: each path is floor(`channels` · R) wide.
        scale: The paths run at 1, `scale` and 1 / `scale` times the input's size.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = _PAPER

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1.0,
        scale: int = 2,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        layer = MapPlacement(dims=spatial_dims, device=device, dtype=dtype)
        hidden = elastic_width(channels, R, minimum=1)
        self.scale = positive_int("scale", scale)
        self.adds_input = identity
        self.main = _Path(channels, hidden, **layer)
        self.up = _Path(channels, hidden, **layer)
        self.down = _Path(channels, hidden, **layer)
        self.restore = zero_if(identity, conv(hidden, channels, 1, **layer))

    def forward(self, x: Tensor) -> Tensor:
        y = for_convolutions(self.check(x))
        main = shared(convolve(y, self.main.conv, relu=True))
        main_map = self.main.attention(torch.cat(mean_and_max(main, CHANNELS), 1))

        up, statistics = convolve_enlarged(y, self.up.conv, self.scale)
        up_map = self.up.attention(statistics)

        down = shared(convolve(shrink(y, self.scale), self.down.conv, relu=True))
        down_map = self.down.attention(repeat_nearest(torch.cat(mean_and_max(down, CHANNELS), 1), x.shape[2:]))

        y = convolve(gated_sum((main, up, down), (main_map, up_map, down_map)), self.restore)
        return x + y if self.adds_input else laid_out_like(x, y)

    def record(self) -> Record:
        return {"scale": self.scale}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scale={self.scale}"


class RCAM(Block):
    """REMA's channel half: a gate from what features lose at half resolution.

    Args:
        channels: The input's channels.
        R: The elastic ratio: the main path is floor(`channels` · R) wide, and the half-resolution path half of
            that.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = _PAPER

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1.0,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        layer = MapPlacement(dims=spatial_dims, device=device, dtype=dtype)
        hidden = elastic_width(channels, R, minimum=1)
        half = max(1, hidden // 2)
        self.main = _Stack((channels, hidden, hidden, hidden), **layer)
        self.sub = _Stack((channels, half, half, hidden), **layer)
        self.restore = conv(hidden, channels, 1, **layer)
        self.mlp = MLP(channels, channels, identity, device=device, dtype=dtype)
        self.channel_gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        y = for_convolutions(self.check(x))
        lost = mean_of_difference(self.main(y), self.sub(shrink(y, 2)), self.restore)
        return laid_out_like(x, scale(y, self.channel_gate(self.mlp(lost))))


class REMA(Block, Recorded):
    """Rich elastic mixed attention: RSAM(x) + RCAM(x), or the two in a chain.

    Args:
        channels: The input's channels.
        R: The elastic ratio: both halves are floor(`channels` · R) wide inside.
        scale: The factor by which `RSAM` enlarges and shrinks the input.
        order: "parallel" adds the two halves. "rsam_rcam" and "rcam_rsam" run them in that order.
        spatial_dims, identity, device, dtype: See `Block`.

    >>> sum(p.numel() for p in REMA(64, R=1.2).parameters())
    358741
    """

    paper = _PAPER

    def __init__(
        self,
        channels: int,
        *,
        R: float = 1.0,
        scale: int = 2,
        order: Order = "parallel",
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        self.order = one_of("order", order, get_args(Order))
        factory = Placement(device=device, dtype=dtype)
        self.rsam = RSAM(channels, R=R, scale=scale, spatial_dims=spatial_dims, identity=identity, **factory)
        self.rcam = RCAM(channels, R=R, spatial_dims=spatial_dims, identity=identity, **factory)
        if order == "parallel":
            self.rsam.adds_input = False  # RCAM supplies x

    def forward(self, x: Tensor) -> Tensor:
        y = for_convolutions(self.check(x))
        if self.order == "parallel":
            return sum_laid_out_like(x, self.rcam(y), self.rsam(y))
        first, second = (self.rsam, self.rcam) if self.order == "rsam_rcam" else (self.rcam, self.rsam)
        return laid_out_like(x, second(first(y)))

    def record(self) -> Record:
        return {"order": self.order}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, order={self.order!r}"


class _Stack(nn.Sequential):
    """Three convolutions of size 3, each with a ReLU."""

    def __init__(self, widths: tuple[int, int, int, int], **layer: Unpack[MapPlacement]) -> None:
        super().__init__(*(conv(widths[i], widths[i + 1], 3, **layer) for i in range(3)))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = convolve(x, layer, relu=True)
        return x
