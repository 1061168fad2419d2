"""GRAN, the Ghost residual attention network."""

from collections.abc import Callable

from torch import Tensor, nn

from attnzoo.blocks import Ghost
from attnzoo.blocks.layers import conv
from attnzoo.blocks.options import positive_int
from attnzoo.sr.models.parts import Attention, Network, centred, stage_factors
from attnzoo.utils.messages import unknown

_LAYERS: dict[str, Callable[[int], nn.Module]] = {
    "ghost": Ghost,
    "ghostnet": lambda channels: Ghost(channels, kernels=(3,), norm=True),
    "conv": lambda channels: conv(channels, channels, 3),
}


class GRAN(Network):
    """Groups of blocks x + attention(layer(ReLU(layer(x)))), then pixel-shuffle upsampling, as in RCAN.

    `layer` is "ghost" (the paper's text), "ghostnet" (GhostNet's module, as in its table 3) or "conv".
    """

    def __init__(
        self,
        scale: int,
        attention: Attention,
        channels: int = 64,
        groups: int = 10,
        blocks: int = 20,
        layer: str = "ghost",
    ) -> None:
        super().__init__(scale)
        if layer not in _LAYERS:
            raise ValueError(unknown("layer", layer, _LAYERS))
        channels, make = positive_int("channels", channels), _LAYERS[layer]

        def block() -> nn.Module:
            return _Skip(make(channels), nn.ReLU(inplace=True), make(channels), attention(channels, scale))

        def group() -> nn.Module:
            return _Skip(*(block() for _ in range(positive_int("blocks", blocks))), conv(channels, channels, 3))

        self.head = conv(3, channels, 3)
        self.body = _Skip(*(group() for _ in range(positive_int("groups", groups))), conv(channels, channels, 3))
        self.tail = nn.Sequential()
        for factor in stage_factors(scale):
            self.tail.extend([conv(channels, channels * factor**2, 3), nn.PixelShuffle(factor)])
        self.tail.append(conv(channels, 3, 3))

    def forward(self, image: Tensor) -> Tensor:
        return self.tail(self.body(self.head(centred(image)))).to(image.dtype) + 0.5


class _Skip(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)
