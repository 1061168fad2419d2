"""A U-Net with a block on each skip connection, for the REMA paper's table 8."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.blocks.layers import conv
from attnzoo.blocks.options import positive_int
from attnzoo.ops.convolution import convolve
from attnzoo.ops.resampling import resize
from attnzoo.sr.models.parts import Attention, Network, centred, to_subpixels


class UNetSR(Network):
    """`depth` levels, each half as large and twice as wide, at the input's resolution and below.

    A pixel shuffle makes the correction that is added to the resized input.
    """

    def __init__(self, scale: int, attention: Attention, channels: int = 64, depth: int = 3) -> None:
        super().__init__(scale)
        widths = [positive_int("channels", channels) << level for level in range(positive_int("depth", depth) + 1)]
        self.encoders = nn.ModuleList(map(_TwoConvs, [3, *widths], widths))
        self.skips = nn.ModuleList(attention(width, scale) for width in widths[:-1])
        self.decoders = nn.ModuleList(_TwoConvs(3 * width, width) for width in widths[:-1])
        self.to_subpixels = to_subpixels(channels, scale)

    def forward(self, image: Tensor) -> Tensor:
        x, skipped = centred(image), []
        for encoder, skip in zip(self.encoders, self.skips, strict=False):
            x = encoder(x)
            skipped.append(skip(x))
            x = F.max_pool2d(x, 2, ceil_mode=True)
        x = self.encoders[-1](x)
        for decoder in reversed(self.decoders):
            features = skipped.pop()
            x = decoder(torch.cat([features, resize(x, features.shape[2:])], 1))
        correction = F.pixel_shuffle(self.to_subpixels(x), self.scale)
        return resize(image, correction.shape[2:]) + correction


class _TwoConvs(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv1 = conv(in_channels, out_channels, 3)
        self.conv2 = conv(out_channels, out_channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(convolve(x, self.conv1, relu=True), self.conv2, relu=True)
