"""A network that trains in minutes on a CPU."""

import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.blocks.layers import conv
from attnzoo.blocks.options import positive_int
from attnzoo.ops.resampling import resize
from attnzoo.sr.models.parts import Attention, Network, ResidualBlock, centred, to_subpixels


class TinySR(Network):
    """Residual blocks with attention and one pixel shuffle, added to the resized input."""

    def __init__(self, scale: int, attention: Attention, channels: int = 48, blocks: int = 6) -> None:
        super().__init__(scale)
        self.head = conv(3, positive_int("channels", channels), 3)
        self.body = nn.Sequential(
            *(ResidualBlock(channels, attention(channels, scale)) for _ in range(positive_int("blocks", blocks)))
        )
        self.to_subpixels = to_subpixels(channels, scale)

    def forward(self, image: Tensor) -> Tensor:
        correction = F.pixel_shuffle(self.to_subpixels(self.body(self.head(centred(image)))), self.scale)
        return resize(image, correction.shape[2:]) + correction
