"""REMA-SRNet."""

import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.blocks.layers import conv
from attnzoo.blocks.options import flag, positive_int
from attnzoo.ops.convolution import convolve
from attnzoo.ops.resampling import resize
from attnzoo.sr.models.parts import Attention, Network, ResidualBlock, centred, stage_factors


class RemaSRNet(Network):
    """Residual blocks with attention, then bilinear upsampling stages, added to the resized input.

    With `tail_attention`, by default only at × 8, a block follows each stage but the last.
    """

    def __init__(
        self, scale: int, attention: Attention, channels: int = 64, blocks: int = 16, tail_attention: bool | None = None
    ) -> None:
        super().__init__(scale)
        channels, factors = positive_int("channels", channels), stage_factors(scale)
        if tail_attention is not None and flag("tail_attention", tail_attention) and len(factors) == 1:
            raise ValueError(f"tail_attention goes between upsampling stages, and × {scale} has only one.")
        tail_attention = scale == 8 if tail_attention is None else tail_attention
        self.head = conv(3, channels, 3)
        self.body = nn.Sequential(
            *(ResidualBlock(channels, attention(channels, scale)) for _ in range(positive_int("blocks", blocks)))
        )
        self.merge = conv(channels, channels, 3)
        self.stages = nn.Sequential()
        for number, factor in enumerate(factors, 1):
            attended = tail_attention and number < len(factors)
            self.stages.append(_Stage(channels, factor, attention(channels, 2) if attended else nn.Identity()))
        self.refine = conv(channels, channels, 3)
        self.to_rgb = conv(channels, 3, 3)

    def forward(self, image: Tensor) -> Tensor:
        x = self.head(centred(image))
        x = self.stages(x + convolve(self.body(x), self.merge))
        return resize(image, x.shape[2:]) + self.to_rgb(_conv_leaky(self.refine, x))


class _Stage(nn.Module):
    def __init__(self, channels: int, factor: int, attention: nn.Module) -> None:
        super().__init__()
        self.factor = factor
        self.conv1 = conv(channels, channels, 3)
        self.conv2 = conv(channels, channels, 3)
        self.attention = attention

    def forward(self, x: Tensor) -> Tensor:
        x = resize(x, (self.factor * x.shape[2], self.factor * x.shape[3]))
        return self.attention(_conv_leaky(self.conv2, _conv_leaky(self.conv1, x)))


def _conv_leaky(layer: nn.Module, x: Tensor) -> Tensor:
    return F.leaky_relu(convolve(x, layer), 0.2, inplace=True)
