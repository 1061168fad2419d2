"""How a block was injected, as plain data that travels in the state dict."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, TypedDict, cast

from torch import nn

from attnzoo import registry
from attnzoo.blocks import BUILT_IN
from attnzoo.blocks.foreign import Blended
from attnzoo.blocks.records import differing_options
from attnzoo.injection.places import Place

Options = dict[str, Any]
"""A block's keywords, which are whatever its factory takes."""
SavedPlace = dict[str, Any]
"""A `Place` after `dataclasses.asdict` and JSON."""


class _Built(TypedDict):
    block: str | Sequence[tuple[str, Options]] | None
    """A registered name, each name and its options in a stack, or None if the block had no name."""
    options: Options


class Recipe(_Built, total=False):
    """How to build a site's block again."""

    earlier_sites: bool
    """Whether its model was cut back to the sites of an earlier release."""


class SavedSite(_Built):
    """One site in a file of ours."""

    place: SavedPlace


_Class = TypedDict("_Class", {"class": str})


class Record(Recipe, _Class):
    """One site in a state dict."""

    place: SavedPlace


class _Whole(TypedDict):
    host: str
    host_shapes: dict[str, list[int]]
    attention_only: bool
    sites: list[SavedSite]


class Description(_Whole, total=False):
    """What a file of ours says about an injected model."""

    fingerprints: dict[str, list[int]]


def describe(block: nn.Module, place: Place, recipe: Recipe) -> Record:
    """The record of one site. It has no path: that is in its key, which follows the host through any change."""
    try:
        plain = json.loads(json.dumps(recipe, default=lambda number: number.item()))
    except (AttributeError, TypeError, RuntimeError):  # loading will ask for `block=`
        plain = {"block": None, "options": {"identity": recipe["options"]["identity"]}}
    layout = {name: value for name, value in dataclasses.asdict(place).items() if name != "path"}
    kind = type(block.inner if isinstance(block, Blended) else block).__name__
    return cast(Record, {**plain, "class": kind, "place": layout})


def conflict(saved: Record, own: Record, path: str) -> str | None:
    """Why the weights of the site that `saved` describes would mean something else at `own`, if they would."""
    site, name = f"the block at {path or 'the output'}", own["block"]
    if saved["class"] != own["class"] and (name is None or saved["block"] != name):
        theirs, ours = _label(saved), _label(own)
        return f"The weights of {site} were saved from {theirs!r}, not {ours!r}. Inject {theirs!r} instead."
    if (theirs := _position(saved["place"])) != (ours := _position(own["place"])):
        return f"The weights of {site} were saved from a block on {theirs}, not on {ours}. Inject with the same where=."
    if not isinstance(name, list) or not isinstance(saved["block"], list):
        return _conflict_of_options(site, name if name == saved["block"] else None, saved["options"], own["options"])
    if _label(saved) != _label(own):
        return f"The weights of {site} were saved from {_label(saved)}, not {_label(own)}. Inject those instead."
    for (member, their_own), (_, our_own) in zip(saved["block"], name, strict=True):
        shared = [registry.options_for(member, record["options"]) for record in (saved, own)]
        if problem := _conflict_of_options(site, member, shared[0] | their_own, shared[1] | our_own):
            return problem
    return None


def _label(record: Record) -> object:
    block = record["block"] or record["class"]
    return [name for name, _ in block] if isinstance(block, list) else block


def _position(place: SavedPlace) -> str:
    return "an input" if place.get("argument") else "an output"


def _conflict_of_options(site: str, name: object, saved: Options, own: Options) -> str | None:
    if not isinstance(name, str) or name in BUILT_IN:  # our blocks check their own options
        return differing_options(site, saved, {"identity": own["identity"]})
    try:
        defaults = json.loads(json.dumps(registry.options_of(name), default=repr))
    except ValueError:  # an unpickled model needs no registered name
        defaults = {}
    return differing_options(site, defaults | saved, defaults | own)
