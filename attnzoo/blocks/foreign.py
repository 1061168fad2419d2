"""Give a module from elsewhere an identity start."""

from torch import Tensor, nn
from typing_extensions import Unpack

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import Blend
from attnzoo.blocks.placement import Placement


class Blended(Block):
    """x + α(inner(x) − x), with α learned from 0."""

    needs_grid = False  # `inner` checks the rank

    def __init__(self, channels: int, inner: nn.Module, **factory: Unpack[Placement]) -> None:
        super().__init__(channels, True, factory.get("device"))
        self.inner = inner
        self.blend = Blend(**factory)

    def forward(self, x: Tensor) -> Tensor:
        # The copy lets `inner` work in place.
        return self.blend(self.check(x), self.inner(x.clone()))
