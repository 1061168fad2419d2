"""Record options such as the activation, which only appear in a state dict when they are not the usual ones."""

from collections.abc import Mapping

from torch import Tensor, nn

from attnzoo.blocks.records import RECORD, Record, Recorded, differing_options, read_record

CHOICES = "choices"
"""The name of the block's child that holds them."""


class Choices(Recorded):
    """A block's options that change what its weights mean, but not their shapes."""

    def __init__(self, block: str, options: Mapping[str, str | int]) -> None:
        super().__init__()
        self.block, self.options = block, dict(options)

    def record(self) -> Record:
        return dict(self.options)

    def conflict(self, saved: Record) -> str | None:
        return differing_options(self.block, saved, self.options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


def lone_record(
    block: str, own: nn.Module | None, usual: dict[str, str | int], state_dict: Mapping[str, Tensor], prefix: str
) -> str | None:
    """The error if only one of a block and its saved weights has choices. The other then has the `usual` ones."""
    key = f"{prefix}{CHOICES}.{RECORD}"
    saved = state_dict.get(key)
    if own is None and saved is not None and not saved.is_meta:
        return differing_options(block, read_record(saved), usual)
    if isinstance(own, Choices) and saved is None and any(name.startswith(prefix) for name in state_dict):
        return f"{differing_options(block, usual, own.options)} If only parameters were saved, add {key} to them."
    return None
