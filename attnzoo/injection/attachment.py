"""How a block hangs on the module whose output it refines.

The block is a child of that module, so host keys stay as they are and copies, replicas and
pickles carry it along. A stateless forward hook calls it.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from attnzoo import compat
from attnzoo.blocks.base import Block
from attnzoo.injection.layouts import run_block
from attnzoo.injection.places import Place  # pickles from 0.1 look for it here

CHILD = "attnzoo"


class Attachment(nn.Module):
    """Holds a block, and where and how it was injected."""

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
        y = run_block(self.block, self.place, x)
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
