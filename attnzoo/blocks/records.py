"""Keep in the state dict what weights alone do not show."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

RECORD = "_extra_state"
"""The key under which torch stores a module's `get_extra_state()`."""


Record = dict[str, object]
"""Options by name, as JSON values."""


class Recorded(nn.Module):
    """A module whose state dict holds a record of its options, and which refuses weights with another."""

    def record(self) -> Record:
        """The options that change what the weights mean but not their shapes, as JSON values."""
        raise NotImplementedError

    def conflict(self, saved: Record) -> str | None:
        """Why weights that came with the record `saved` do not belong here, if they do not."""
        return differing_options(type(self).__name__, saved, self.record())

    def get_extra_state(self) -> Tensor:
        # A tensor, for safetensors. A new one, so that a moving average cannot wear it down; and wider
        # than bytes, so that a sum of checkpoints does not overflow.
        codes = torch.tensor(list(json.dumps(self.record(), sort_keys=True).encode()), dtype=torch.int32, device="cpu")
        return codes.to("meta") if next(self.parameters(), codes).is_meta else codes

    def set_extra_state(self, state: Tensor) -> None:
        if not state.is_meta and (problem := self.conflict(read_record(state))):
            raise RuntimeError(problem)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        missing = rest[2]
        if prefix + RECORD in missing:  # release 0.1 wrote no records
            missing.remove(prefix + RECORD)


def read_record(state: Tensor) -> dict[str, Any]:
    """A record from a state dict, which may have been cast or averaged since."""
    try:
        return json.loads(bytes(state.float().round().int().tolist()))
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"A block's {RECORD} entry is damaged. Copy that entry unchanged from a checkpoint of the same model."
        ) from error


def differing_options(block: str, saved: Mapping[str, object], own: Mapping[str, object]) -> str | None:
    """The message for weights saved with other options than `own`, or None if those in both agree."""
    names = [name for name in own if name in saved and saved[name] != own[name]]
    if not names:
        return None
    theirs, ours = (", ".join(f"{name}={options[name]!r}" for name in names) for options in (saved, own))
    return (
        f"The weights of {block} were saved with {theirs} and mean something else with {ours}. "
        f"Create or inject the block with {theirs}."
    )
