"""Notice a host that uses a carrier's weights without calling it, and so skips its block.

A block that merely does not run is no fault: hosts drop layers at random, and exit early.
"""

import contextlib
from collections.abc import Iterator

from torch import nn

from attnzoo import compat
from attnzoo.injection.attachment import Attachment, attachment_of

COUNTDOWN = "_attnzoo_to_watch"

# Watching ends sooner if every block has been seen to run.
_WATCHED_CALLS = 16


class _Weights(dict[str, nn.Parameter | None]):
    """Stands in for a module's table of parameters."""

    were_read = False

    def __getitem__(self, name: str) -> nn.Parameter | None:
        self.were_read = True
        return super().__getitem__(name)


def watch(parent: nn.Module) -> None:
    """Have the next calls of `parent` checked, in eval and in train mode."""
    parent.__dict__[COUNTDOWN] = [_WATCHED_CALLS, _WATCHED_CALLS]


def is_watched(parent: nn.Module) -> bool:
    """Whether this call of `parent` should be made while `watching`."""
    countdown = parent.__dict__.get(COUNTDOWN)
    return bool(countdown and countdown[parent.training]) and not compat.is_compiled(parent)


@contextlib.contextmanager
def watching(parent: nn.Module) -> Iterator[None]:
    """Raise after a call of `parent` that bypassed a block."""
    watched = [
        (name, carrier, attachment, carrier._parameters)
        for name, carrier, attachment in _carriers(parent)
        if not isinstance(carrier._parameters, _Weights) and not compat.is_compiled(carrier)
    ]
    for _, carrier, attachment, weights in watched:
        carrier.__dict__["_parameters"] = _Weights(weights)
        attachment.__dict__["awaited"] = True
    idle: list[str] = []
    bypassed = []
    try:
        yield
    finally:
        for name, carrier, attachment, weights in watched:
            noted, carrier.__dict__["_parameters"] = carrier.__dict__["_parameters"], weights
            weights.update(noted)  # FSDP swaps parameters during a call
            if attachment.__dict__.pop("awaited", False):
                idle.append(name)
                bypassed += [name] if getattr(noted, "were_read", False) and attachment.enabled else []
    if bypassed:
        raise RuntimeError(
            f"{type(parent).__name__} used the weights of {bypassed[0]!r} without calling that layer, so the block "
            "on it did not run. Call the layer itself, not its `forward`; or wrap it first and call attnzoo.inject "
            "after; or leave it out with exclude=."
        )
    countdown = parent.__dict__[COUNTDOWN]
    countdown[parent.training] = max(countdown[parent.training] - 1, 0) if idle else 0


def _carriers(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, Attachment]]:
    for name, child in parent.named_children():
        if attachment := attachment_of(child):
            yield prefix + name, child, attachment
        elif isinstance(child, nn.ModuleList | nn.ModuleDict):  # never called themselves
            yield from _carriers(child, f"{prefix}{name}.")
