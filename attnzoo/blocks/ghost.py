"""The Ghost module: a cheap stand-in for a convolution."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import Activation, Blend, activation, batch_norm, conv, normalize
from attnzoo.blocks.options import flag, positive_int, refuse_unused
from attnzoo.blocks.placement import Device, MapPlacement, Placement
from attnzoo.blocks.records import Record, Recorded
from attnzoo.ops.convolution import convolve
from attnzoo.ops.layout import laid_out_like


class Ghost(Block, Recorded):
    """The Ghost module, a cheap stand-in for a convolution.

    A pointwise convolution makes some channels, and one depthwise convolution per kernel size makes the rest.
    The default is GRAN's module; `kernels=(3,), norm=True` is GhostNet's.

    Args:
        channels: The input's channels.
        out_channels: The output's channels, by default `channels`.
        kernels: The odd sizes of the depthwise convolutions.
        stride: The pointwise convolution's stride, which shrinks the output.
        norm: Whether each convolution has a BatchNorm and an activation after it, and no bias.
        act: That activation, by timm's name for it. Needs `norm=True`.
        momentum: The momentum of those BatchNorms. Needs `norm=True`.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Han et al. 2020, GhostNet: More Features from Cheap Operations"
    usual: ClassVar = {"act": "relu"}
    act: Activation | None = None
    """None for a ReLU, which can work in place."""

    def __init__(
        self,
        channels: int,
        *,
        out_channels: int | None = None,
        kernels: Sequence[int] = (3, 5),
        stride: int = 1,
        norm: bool = False,
        act: str = "relu",
        momentum: float = 0.1,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        factory = Placement(device=device, dtype=dtype)
        layer = MapPlacement(dims=spatial_dims, **factory)
        out_channels = channels if out_channels is None else positive_int("out_channels", out_channels)
        stride, bias = positive_int("stride", stride), not flag("norm", norm)
        if not isinstance(kernels, Sequence) or any(positive_int("a kernel", size) % 2 == 0 for size in kernels):
            raise ValueError(f"kernels must be a sequence of odd sizes, such as (3, 5), got {kernels!r}.")
        if identity and (out_channels != channels or stride != 1):
            raise ValueError(
                f"identity=True needs out_channels={channels} and stride=1, got {out_channels} and {stride}."
            )
        if not norm:
            refuse_unused("norm=False", act=(act, "relu"), momentum=(momentum, 0.1))
        primary = (out_channels + len(kernels)) // (len(kernels) + 1)
        self.primary = conv(channels, primary, 1, stride=stride, bias=bias, **layer)
        self.cheap = nn.ModuleList()
        widths = [primary]
        for size in kernels:
            if width := min(primary, out_channels - sum(widths)):
                self.cheap.append(conv(width, width, size, groups=width, bias=bias, **layer))
                widths.append(width)
        self.widths = tuple(widths)
        self.norms = nn.ModuleList(batch_norm(width, momentum, **layer) for width in widths) if norm else None
        self.act = None if act == "relu" else activation(act)
        self.blend = Blend(**factory) if identity else None
        self.choose(act=act)

    def record(self) -> Record:
        return {"stride": self.primary.stride[0]}

    def forward(self, x: Tensor) -> Tensor:
        pieces = [self._finish(0, convolve(self.check(x), self.primary))]
        for index, layer in enumerate(self.cheap, 1):
            source = pieces[0] if self.widths[index] == self.widths[0] else pieces[0][:, : self.widths[index]]
            pieces.append(self._finish(index, convolve(source, layer)))
        y = torch.cat(pieces, 1)
        if self.spatial_dims != 2:  # torch's own convolutions keep the memory format only in 2-D
            y = laid_out_like(x, y)
        return y if self.blend is None else self.blend(x, y)

    def _finish(self, index: int, piece: Tensor) -> Tensor:
        if self.norms is None:
            return piece
        piece = normalize(self.norms[index], piece)
        return piece.relu_() if self.act is None else self.act(piece)
