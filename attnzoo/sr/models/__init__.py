"""The networks, by name."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from attnzoo import registry
from attnzoo.blocks.options import flag
from attnzoo.sr.models.gran import GRAN
from attnzoo.sr.models.parts import Attention, Network
from attnzoo.sr.models.rema_srnet import RemaSRNet
from attnzoo.sr.models.tiny import TinySR
from attnzoo.sr.models.unet import UNetSR
from attnzoo.utils.messages import unknown


@dataclass(frozen=True)
class _Entry:
    network: type[Network]
    attention: str
    recipe: str
    small: dict[str, int]
    defaults: dict[str, int] = field(default_factory=dict)


_ENTRIES = {
    "rema_srnet": _Entry(RemaSRNet, "rema", "rema", {"channels": 32, "blocks": 2}),
    "rema_srnet_m": _Entry(RemaSRNet, "rema", "rema", {"channels": 16, "blocks": 2}, {"channels": 40}),
    "gran": _Entry(GRAN, "csam", "gran", {"channels": 32, "groups": 2, "blocks": 2}),
    "unet_sr": _Entry(UNetSR, "rema", "rema", {"channels": 16, "depth": 2}),
    "tiny_sr": _Entry(TinySR, "csam", "quick", {"channels": 32, "blocks": 3}),
}


def list_models() -> list[str]:
    """The names that `create_model` takes."""
    return list(_ENTRIES)


def create_model(name: str, *, scale: int = 4, small: bool = False, **options: Any) -> Network:
    """Build a super-resolution network.

    Args:
        name: One of `list_models()`.
        scale: 2, 3, 4 or 8.
        small: Narrow the network until it trains in minutes on a CPU.
        **options: `attention=` any block, or None; the network's own, such as `channels` and
            `blocks`; and the block's, such as `R`.

    Returns:
        The network, with random weights.

    >>> sum(p.numel() for p in create_model("rema_srnet", scale=4, channels=64, R=1.0).parameters())
    5957587
    """
    if name not in _ENTRIES:
        raise ValueError(unknown("network", name, _ENTRIES))
    entry = _ENTRIES[name]
    block = options.pop("attention", entry.attention)
    block = None if block == "none" else block
    own = {p.name: p.default for p in inspect.signature(entry.network).parameters.values() if p.default is not p.empty}
    for_block = {key: value for key, value in options.items() if key not in own}
    if block is not None:
        registry.check_block_options(block, for_block, also=(*own, "attention", "small"))
    own |= entry.defaults | (entry.small if flag("small", small) else {})
    own |= {key: value for key, value in options.items() if key in own}
    model = entry.network(scale, Attention(block, for_block), **own)  # type: ignore[call-arg]
    model.config = {"name": name, "scale": scale, "attention": block, **own, **for_block}
    return model


def default_recipe(name: str, small: bool) -> str:
    """The recipe that a network trains with unless told otherwise."""
    return "quick" if small else _ENTRIES[name].recipe


__all__ = ["Network", "create_model", "default_recipe", "list_models"]
