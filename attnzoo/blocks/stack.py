"""Several blocks in a row."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from attnzoo.blocks.base import Block


class Stack(Block):
    """Runs its blocks in order. `create` and `inject` build one from a list."""

    def __init__(self, channels: int, blocks: Sequence[nn.Module]) -> None:
        super().__init__(channels, identity=False, device=None)  # each member has its own start
        for index, block in enumerate(blocks):
            self.add_module(str(index), block)

    def __iter__(self) -> Iterator[nn.Module]:
        return self.children()

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def forward(self, x: Tensor) -> Tensor:
        for block in self._modules.values():
            # A block from elsewhere may work in place, or need its result for backward.
            x = block(x) if isinstance(block, Block) else block(x.clone()).clone()  # type: ignore[misc]
        return x
