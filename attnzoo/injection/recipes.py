"""How a block was injected, as plain data that travels in the state dict."""

import dataclasses
import json
from typing import Any

from torch import nn

from attnzoo import registry
from attnzoo.blocks import BUILT_IN
from attnzoo.blocks.foreign import Blended
from attnzoo.blocks.records import differing_options
from attnzoo.injection.places import Place


def describe(block: nn.Module, place: Place, recipe: dict[str, Any]) -> dict[str, Any]:
    """The record of one site. It has no path: that is in its key, which follows the host through any change."""
    try:
        plain = json.loads(json.dumps(recipe, default=lambda number: number.item()))
    except (AttributeError, TypeError, RuntimeError):  # loading will ask for `block=`
        plain = {"block": None, "options": {"identity": recipe["options"]["identity"]}}
    layout = {name: value for name, value in dataclasses.asdict(place).items() if name != "path"}
    return {**plain, "class": type(block.inner if isinstance(block, Blended) else block).__name__, "place": layout}


def conflict(saved: dict[str, Any], own: dict[str, Any], path: str) -> str | None:
    """Why the weights of the site that `saved` describes would mean something else at `own`, if they would."""
    site, name = f"the block at {path or 'the output'}", own["block"]
    if saved["class"] != own["class"] and (name is None or saved["block"] != name):
        theirs, ours = saved["block"] or saved["class"], name or own["class"]
        return f"The weights of {site} were saved from {theirs!r}, not {ours!r}. Inject {theirs!r} instead."
    if name is None or saved["block"] != name or name in BUILT_IN:  # our blocks check their own options
        return differing_options(site, saved["options"], {"identity": own["options"]["identity"]})
    return differing_options(site, _with_defaults(saved), _with_defaults(own))


def _with_defaults(record: dict[str, Any]) -> dict[str, Any]:
    try:
        defaults = registry.options_of(record["block"])
    except ValueError:  # an unpickled model needs no registered name
        defaults = {}
    return json.loads(json.dumps(defaults, default=repr)) | record["options"]
