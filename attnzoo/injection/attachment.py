"""How a block hangs on the module whose output it refines.

The block is a child of that module, so host keys stay as they are and copies, replicas and
pickles carry it along. A stateless forward hook calls it, unless a guard's `forward` has.
"""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.blocks.base import Block
from attnzoo.blocks.records import RECORD, Recorded, read_record
from attnzoo.injection import quantisation, recipes
from attnzoo.injection.arguments import Arguments, refine_argument
from attnzoo.injection.grid_source import GridSource
from attnzoo.injection.layouts import run_block
from attnzoo.injection.places import Place  # pickles from 0.1 look for it here

CHILD = "attnzoo"
SOURCE = "source"
"""The attachment's child that knows the size of its grid."""


class Saved(enum.Enum):
    """What a state dict held for a site."""

    ABSENT = enum.auto()
    EARLIER = enum.auto()
    CURRENT = enum.auto()


class Load(NamedTuple):
    prefix: str
    saved: Saved


class Attachment(Recorded):
    """Holds a block, and where and how it was injected."""

    source: GridSource
    awaited = False
    """Set while a guard checks that the block is not bypassed."""
    is_new: bool | None = None
    """Whether earlier releases gave this site no block. Set only in a model that has both kinds of site."""
    lacks_adapter = False
    """Set from when the block was loaded from a peft adapter's folder until the adapter is."""

    def __init__(self, block: nn.Module, place: Place, recipe: recipes.Recipe) -> None:
        super().__init__()
        self.block = block
        self.place = place
        self.recipe = recipe
        self.enabled = True

    def forward(self, x: object) -> object:
        """Nothing: a parent that runs all its children in turn must not apply the block twice."""
        return x

    def attend(self, output: Any) -> Any:
        """The module's `output`, after the block."""
        if self.place.argument is not None or not self._is_on():
            return output
        item = self.place.item
        if item is None:
            return self._refine(output)
        items = [*output[:item], self._refine(output[item]), *output[item + 1 :]]
        return items if isinstance(output, list) else tuple(items)

    def intercept(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The module's arguments, after the block if it is on one of them."""
        if self.place.argument is None or not self._is_on():
            return args, kwargs
        return refine_argument(self._refine, self.place, self.place.argument, (args, kwargs))

    def _is_on(self) -> bool:
        if self.awaited:
            self.__dict__.pop("awaited", None)
        if self.enabled and self.lacks_adapter:
            raise RuntimeError(
                "attnzoo.load added the attention from an adapter's folder, but not the adapter that it was "
                "trained with. Call peft.PeftModel.from_pretrained(model, folder) next."
            )
        if not self.enabled and SOURCE in self._modules:
            self.source.pass_over()
        return self.enabled

    def _refine(self, x: Tensor) -> Tensor:
        if quantisation.STUB in self._modules:
            return quantisation.in_float(self._run, self._modules[quantisation.STUB], x)
        return self._run(x)

    def _run(self, x: Tensor) -> Tensor:
        block, place = self.block, self.place
        has_sizes = type(x) is Tensor and not torch.jit.is_tracing() and not x.is_nested
        if has_sizes and x.ndim == place.rank and x.shape[place.channel_axis] != place.channels:
            self._follow_pruning(x.shape[place.channel_axis])
        y = run_block(block, self.place, x, self.source if SOURCE in self._modules else None)
        # Hosts add to the result in place, and another library's block may need it for backward.
        return y if isinstance(block, Block) else y.clone()

    def _follow_pruning(self, channels: int) -> None:
        argument = self.place.argument and dataclasses.replace(self.place.argument, width=channels)
        self.place = dataclasses.replace(self.place, channels=channels, argument=argument)
        if isinstance(self.block, Block):
            self.block.follow_pruning(channels)

    def record(self) -> dict[str, Any]:
        return dict(recipes.describe(self.block, self.place, self.recipe))

    def conflict(self, saved: dict[str, Any]) -> str | None:
        return recipes.conflict(cast(recipes.Record, saved), cast(recipes.Record, self.record()), self.place.path)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if self.is_new is not None:
            self.__dict__["last_load"] = Load(prefix, _saved(state_dict, prefix))

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        super().__setattr__(name, value)
        if name == "qconfig":
            quantisation.configure(self, value)

    def extra_repr(self) -> str:
        return self.place.layout if self.enabled else f"{self.place.layout}, disabled"


def _saved(state_dict: dict[str, Any], prefix: str) -> Saved:
    state = state_dict.get(prefix + RECORD)
    if state is None:
        return Saved.EARLIER if any(key.startswith(prefix) for key in state_dict) else Saved.ABSENT
    if state.is_meta:
        return Saved.CURRENT
    record = read_record(state)
    return Saved.EARLIER if record.get("earlier_sites") or "grid" not in record["place"] else Saved.CURRENT


def call_attachment(module: nn.Module, args: tuple[object, ...], output: Any) -> Any:
    """The forward hook. Fusing tools copy it to layers that have no block, while the block stays in place."""
    attachment = module._modules.get(CHILD)
    if not isinstance(attachment, Attachment) or attends_in_forward(module):
        return output
    if quantisation.STUB in attachment._modules:
        output = quantisation.observe(module, attachment, output)
    return attachment.attend(output)


call_attachment.part_of_model = True  # type: ignore[attr-defined]


def call_on_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Any:
    """The forward pre-hook. torch's quantisation registers it again, without keywords."""
    attachment = attachment_of(module)
    if attachment is None or attends_in_forward(module):
        return None
    return attachment.intercept(args, {})[0] if kwargs is None else attachment.intercept(args, kwargs)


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
    if attachment.place.argument is not None and call_on_input not in compat.forward_pre_hooks(module).values():
        module.register_forward_pre_hook(call_on_input, prepend=True, with_kwargs=True)


def unhang(module: nn.Module) -> None:
    """Undo `hang`."""
    del module._modules[CHILD]
    compat.remove_hooks(module, lambda hook: hook in (call_attachment, call_on_input))


def attachment_of(module: nn.Module | None) -> Attachment | None:
    """The attachment that `module` itself carries, if any."""
    attachment = None if module is None else module._modules.get(CHILD)
    return attachment if isinstance(attachment, Attachment) else None


def attachments(model: nn.Module) -> Iterator[tuple[str, nn.Module, Attachment]]:
    """Each module that carries a block: its path, itself and its attachment."""
    for path, module in model.named_modules():
        if attachment := attachment_of(module):
            yield path, module, attachment
