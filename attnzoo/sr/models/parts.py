"""What the networks share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from attnzoo import registry
from attnzoo.blocks.layers import conv
from attnzoo.ops.convolution import convolve
from attnzoo.registry import BlockSpec

SCALES = (2, 3, 4, 8)


class Network(nn.Module):
    """A super-resolution network. It maps N × 3 × H × W in [0, 1] to N × 3 × (scale · H) × (scale · W)."""

    config: dict[str, Any]
    """The arguments of `create_model` that rebuild it."""

    def __init__(self, scale: int) -> None:
        super().__init__()
        if scale not in SCALES or not isinstance(scale, int):
            raise ValueError(f"scale must be one of {SCALES}, got {scale!r}.")
        self.scale = scale


class Attention:
    """Builds a network's blocks. One that has a `scale` option gets the network's."""

    def __init__(self, block: BlockSpec | None, options: Mapping[str, Any]) -> None:
        if block is None and options:
            raise TypeError(
                f"{', '.join(options)}: neither an option of the network nor, with no attention, of a block."
            )
        self._block, self._options = block, options

    def __call__(self, channels: int, scale: int) -> nn.Module:
        if self._block is None:
            return nn.Identity()
        scaled = {"scale": scale} if "scale" in registry.options_of(self._block) else {}
        return registry.create(self._block, channels, **{**scaled, **self._options})


class ResidualBlock(nn.Module):
    """x + attention(conv 3(ReLU(conv 3(x))))."""

    def __init__(self, channels: int, attention: nn.Module) -> None:
        super().__init__()
        self.conv1 = conv(channels, channels, 3)
        self.conv2 = conv(channels, channels, 3)
        self.attention = attention

    def forward(self, x: Tensor) -> Tensor:
        return x + self.attention(convolve(convolve(x, self.conv1, relu=True), self.conv2))


def centred(image: Tensor) -> Tensor:
    """An image around zero and channels last, in which convolutions are fastest on CPUs and GPUs."""
    return (image - 0.5).contiguous(memory_format=torch.channels_last)


def stage_factors(scale: int) -> list[int]:
    """One stage for each factor of 2, and one for × 3."""
    return [3] if scale == 3 else [2] * (scale.bit_length() - 1)


def to_subpixels(channels: int, scale: int) -> nn.Module:
    """The last layer of a network that corrects an interpolated image. It starts close to zero."""
    layer = conv(channels, 3 * scale * scale, 3)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(0.1)
    return layer
