"""The Ghost module: a cheap stand-in for a convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attnzoo.blocks.base import Block, Device, flag, positive_int
from attnzoo.blocks.layers import Blend, conv, normalize
from attnzoo.blocks.records import Recorded
from attnzoo.ops.convolution import convolve


class Ghost(Block, Recorded):
    """A 1 × 1 convolution makes some channels; one depthwise convolution per kernel size makes the rest.

    The default is GRAN's module. `kernels=(3,), norm=True` is GhostNet's: no biases, and BatchNorm
    and ReLU after each convolution. `out_channels` and `stride` change the output's shape as they
    would a convolution's.
    """

    paper = "Han et al. 2020, GhostNet: More Features from Cheap Operations"

    def __init__(
        self,
        channels: int,
        *,
        out_channels: int | None = None,
        kernels: Sequence[int] = (3, 5),
        stride: int = 1,
        norm: bool = False,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        out_channels = channels if out_channels is None else positive_int("out_channels", out_channels)
        stride, bias = positive_int("stride", stride), not flag("norm", norm)
        if not isinstance(kernels, Sequence) or any(positive_int("a kernel", size) % 2 == 0 for size in kernels):
            raise ValueError(f"kernels must be a sequence of odd sizes, such as (3, 5), got {kernels!r}.")
        if identity and (out_channels != channels or stride != 1):
            raise ValueError(
                f"identity=True needs out_channels={channels} and stride=1, got {out_channels} and {stride}."
            )
        primary = (out_channels + len(kernels)) // (len(kernels) + 1)
        self.primary = nn.Conv2d(channels, primary, 1, stride, bias=bias, **factory)
        self.cheap = nn.ModuleList()
        widths = [primary]
        for size in kernels:
            if width := min(primary, out_channels - sum(widths)):
                self.cheap.append(conv(width, width, size, groups=width, bias=bias, **factory))
                widths.append(width)
        self.widths = tuple(widths)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width, **factory) for width in widths) if norm else None
        self.blend = Blend(**factory) if identity else None

    def record(self) -> dict[str, Any]:
        return {"stride": self.primary.stride[0]}

    def forward(self, x: Tensor) -> Tensor:
        pieces = [self._finish(0, convolve(self.check(x), self.primary))]
        for index, layer in enumerate(self.cheap, 1):
            source = pieces[0] if self.widths[index] == self.widths[0] else pieces[0][:, : self.widths[index]]
            pieces.append(self._finish(index, convolve(source, layer)))
        y = torch.cat(pieces, 1)
        return y if self.blend is None else self.blend(x, y)

    def _finish(self, index: int, piece: Tensor) -> Tensor:
        return piece if self.norms is None else normalize(self.norms[index], piece).relu_()
