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
        theirs, ours = _label(saved), _label(own)
        return f"The weights of {site} were saved from {theirs!r}, not {ours!r}. Inject {theirs!r} instead."
    if (theirs := _position(saved["place"])) != (ours := _position(own["place"])):
        return f"The weights of {site} were saved from a block on {theirs}, not on {ours}. Inject with the same where=."
    if isinstance(name, list) and isinstance(saved["block"], list):
        return _conflict_of_stacks(site, saved, own)
    return _conflict_of_options(site, saved, own)


def _label(record: dict[str, Any]) -> object:
    block = record["block"] or record["class"]
    return [name for name, _ in block] if isinstance(block, list) else block


def _position(place: dict[str, Any]) -> str:
    return "an input" if place.get("argument") else "an output"


def _conflict_of_stacks(site: str, saved: dict[str, Any], own: dict[str, Any]) -> str | None:
    if _label(saved) != _label(own):
        return f"The weights of {site} were saved from {_label(saved)}, not {_label(own)}. Inject those instead."
    for (name, theirs), (_, ours) in zip(saved["block"], own["block"], strict=True):
        members = [
            {**record, "block": name, "options": registry.options_for(name, record["options"]) | options}
            for record, options in ((saved, theirs), (own, ours))
        ]
        if problem := _conflict_of_options(site, *members):
            return problem
    return None


def _conflict_of_options(site: str, saved: dict[str, Any], own: dict[str, Any]) -> str | None:
    if own["block"] is None or saved["block"] != own["block"] or own["block"] in BUILT_IN:  # ours check their own
        return differing_options(site, saved["options"], {"identity": own["options"]["identity"]})
    return differing_options(site, _with_defaults(saved), _with_defaults(own))


def _with_defaults(record: dict[str, Any]) -> dict[str, Any]:
    try:
        defaults = registry.options_of(record["block"])
    except ValueError:  # an unpickled model needs no registered name
        defaults = {}
    return json.loads(json.dumps(defaults, default=repr)) | record["options"]
