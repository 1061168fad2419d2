"""How a block hangs on the module whose output it refines.

The block is a child of that module, so host keys stay as they are and copies, replicas and
pickles carry it along. A stateless forward hook calls it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from attnzoo import compat
from attnzoo.blocks.base import Block

CHILD = "attnzoo"


@dataclass(frozen=True)
class Place:
    """A tensor that a block can go on: the output of the module at `path`."""

    path: str
    item: int | None
    """Which one, if the module returns a tuple or list."""
    levels: int
    """How many Sequentials around the module end in the same tensor."""
    channels: int
    rank: int
    batch_axis: int
    channel_axis: int

    @property
    def layout(self) -> str:
        """Such as NCHW, NHWC or NLC."""
        others = iter({3: "L", 4: "HW", 5: "DHW"}.get(self.rank, "*" * self.rank))
        letters = {self.batch_axis: "N", self.channel_axis: "C"}
        return "".join(letters.get(axis) or next(others) for axis in range(self.rank))

    @property
    def is_2d(self) -> bool:
        return self.layout in ("NCHW", "NHWC")


class Attachment(nn.Module):
    """Holds a block, and presents any layout to it as N × C × H × W."""

    def __init__(self, block: nn.Module, place: Place, recipe: dict[str, Any]) -> None:
        super().__init__()
        self.block = block
        self.place = place
        self.recipe = recipe
        self.enabled = True

    def forward(self, x: Any) -> Any:
        """Nothing: a parent that runs all its children in turn must not apply the block twice."""
        return x

    def attend(self, output: Any) -> Any:
        """The module's `output`, after the block."""
        if not self.enabled:
            return output
        item = self.place.item
        if item is None:
            return self._refine(output)
        items = [*output[:item], self._refine(output[item]), *output[item + 1 :]]
        return items if isinstance(output, list) else tuple(items)

    def _refine(self, x: Tensor) -> Tensor:
        place = self.place
        axes = (place.batch_axis, place.channel_axis)
        if place.rank == 4 and axes == (0, 1):
            y = self.block(x)
        else:
            moved = x.movedim(axes, (0, 1))
            as_map = moved if place.rank == 4 else moved.unsqueeze(-1).flatten(2).unsqueeze(-1)
            y = self.block(as_map).reshape_as(moved).movedim((0, 1), axes).contiguous()
        # Hosts add to the result in place, and another library's block may need it for backward.
        return y if isinstance(self.block, Block) else y.clone()

    def extra_repr(self) -> str:
        return self.place.layout if self.enabled else f"{self.place.layout}, disabled"


def call_attachment(module: nn.Module, args: Any, output: Any) -> Any:
    """The forward hook. Fusing tools copy it to layers that have no block, while the block stays in place."""
    attachment = getattr(module, CHILD, None)
    return output if attachment is None else attachment.attend(output)


call_attachment.part_of_model = True  # type: ignore[attr-defined]


def hang(attachment: Attachment, module: nn.Module) -> None:
    """Make `attachment` run on the output of `module`, before any hook that looks at it."""
    module._modules[CHILD] = attachment
    if call_attachment not in compat.forward_hooks(module).values():
        module.register_forward_hook(call_attachment, prepend=True)


def unhang(module: nn.Module) -> None:
    """Undo `hang`."""
    del module._modules[CHILD]
    for key in [key for key, hook in compat.forward_hooks(module).items() if hook is call_attachment]:
        del compat.forward_hooks(module)[key]


def attachments(model: nn.Module) -> Iterator[tuple[str, nn.Module, Attachment]]:
    """Each module that carries a block: its path, itself and its attachment."""
    for path, module in model.named_modules():
        if isinstance(attachment := module._modules.get(CHILD), Attachment):
            yield path, module, attachment
