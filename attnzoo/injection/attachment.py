"""How a block hangs on the module whose output it refines.

The block is a child of that module, so host keys stay as they are and copies, replicas and
pickles carry it along. A stateless forward hook calls it, unless a guard's `forward` has.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.blocks.base import Block
from attnzoo.blocks.records import Recorded
from attnzoo.injection import quantisation, recipes
from attnzoo.injection.layouts import run_block
from attnzoo.injection.places import Place  # pickles from 0.1 look for it here

CHILD = "attnzoo"


class Attachment(Recorded):
    """Holds a block, and where and how it was injected."""

    awaited = False
    """Set while a guard checks that the block is not bypassed."""
    lacks_adapter = False
    """Set from when the block was loaded from a peft adapter's folder until the adapter is."""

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
        if self.awaited:
            self.__dict__.pop("awaited", None)
        if not self.enabled:
            return output
        if self.lacks_adapter:
            raise RuntimeError(
                "attnzoo.load added the attention from an adapter's folder, but not the adapter that it was "
                "trained with. Call peft.PeftModel.from_pretrained(model, folder) next."
            )
        item = self.place.item
        if item is None:
            return self._refine(output)
        items = [*output[:item], self._refine(output[item]), *output[item + 1 :]]
        return items if isinstance(output, list) else tuple(items)

    def _refine(self, x: Tensor) -> Tensor:
        if quantisation.STUB in self._modules:
            return quantisation.in_float(self._run, self._modules[quantisation.STUB], x)
        return self._run(x)

    def _run(self, x: Tensor) -> Tensor:
        block, place = self.block, self.place
        has_sizes = type(x) is Tensor and not torch.jit.is_tracing() and not x.is_nested
        if has_sizes and x.ndim == place.rank and x.shape[place.channel_axis] != place.channels:
            self._follow_pruning(x.shape[place.channel_axis])
        y = run_block(block, self.place, x)
        # Hosts add to the result in place, and another library's block may need it for backward.
        return y if isinstance(block, Block) else y.clone()

    def _follow_pruning(self, channels: int) -> None:
        self.place = dataclasses.replace(self.place, channels=channels)
        if isinstance(self.block, Block):
            self.block.follow_pruning(channels)

    def record(self) -> dict[str, Any]:
        return recipes.describe(self.block, self.place, self.recipe)

    def conflict(self, saved: dict[str, Any]) -> str | None:
        return recipes.conflict(saved, self.record(), self.place.path)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "qconfig":
            quantisation.configure(self, value)

    def extra_repr(self) -> str:
        return self.place.layout if self.enabled else f"{self.place.layout}, disabled"


def call_attachment(module: nn.Module, args: Any, output: Any) -> Any:
    """The forward hook. Fusing tools copy it to layers that have no block, while the block stays in place."""
    attachment = module._modules.get(CHILD)
    if not isinstance(attachment, Attachment) or attends_in_forward(module):
        return output
    if quantisation.STUB in attachment._modules:
        output = quantisation.observe(module, attachment, output)
    return attachment.attend(output)


call_attachment.part_of_model = True  # type: ignore[attr-defined]


def attends_in_forward(module: nn.Module) -> bool:
    """Whether the module's `forward` is a guard's, which applies the block itself."""
    return "forward" not in module.__dict__ and hasattr(type(module).forward, "attends")


def has_hook(module: nn.Module) -> bool:
    """Whether calling `module` would run an attachment."""
    return call_attachment in compat.forward_hooks(module).values()


def hang(attachment: Attachment, module: nn.Module) -> None:
    """Make `attachment` run on the output of `module`, before any hook that looks at it."""
    module._modules[CHILD] = attachment
    if not has_hook(module):
        module.register_forward_hook(call_attachment, prepend=True)


def unhang(module: nn.Module) -> None:
    """Undo `hang`."""
    del module._modules[CHILD]
    for key in [key for key, hook in compat.forward_hooks(module).items() if hook is call_attachment]:
        del compat.forward_hooks(module)[key]


def attachment_of(module: nn.Module | None) -> Attachment | None:
    """The attachment that `module` itself carries, if any."""
    attachment = None if module is None else module._modules.get(CHILD)
    return attachment if isinstance(attachment, Attachment) else None


def attachments(model: nn.Module) -> Iterator[tuple[str, nn.Module, Attachment]]:
    """Each module that carries a block: its path, itself and its attachment."""
    for path, module in model.named_modules():
        if attachment := attachment_of(module):
            yield path, module, attachment
