"""Save an injected model, and rebuild it on a fresh host."""

import dataclasses
import json
import os
from typing import Any

from torch import nn

from attnzoo import registry, storage
from attnzoo.injection.attachment import CHILD, Place, attachments
from attnzoo.injection.inject import ModelT
from attnzoo.injection.install import Request, build, install, refuse_distributed
from attnzoo.injection.lifecycle import require_attachments
from attnzoo.messages import first_few
from attnzoo.registry import BlockSpec
from attnzoo.tracing.shadow import unwrap


def save(model: nn.Module, path: storage.StrPath, *, attention_only: bool = False) -> None:
    """Write the weights, and how the blocks were injected, to one safetensors file, atomically.

    `attention_only=True` leaves the host's weights out, which suits a host that stayed frozen.
    """
    host = unwrap(model)
    require_attachments(host, "save")
    state = host.state_dict()
    description = {
        "host": type(host).__name__,
        "host_shapes": storage.shapes({key: value for key, value in state.items() if not _is_attention(key)}),
        "attention_only": attention_only,
        "sites": [
            {"place": {**dataclasses.asdict(attachment.place), "path": where}, **_portable(attachment.recipe)}
            for where, _, attachment in attachments(host)
        ],
    }
    tensors = {key: value for key, value in state.items() if _is_attention(key) or not attention_only}
    storage.write(path, "injection", description, tensors)


def load(model: ModelT, path: storage.StrPath, *, block: BlockSpec | None = None) -> ModelT:
    """Repeat a saved injection on `model`, a fresh host, and load the weights. Returns the model.

    No code from the file runs, and on any error the model is untouched. `block` supplies a class or
    factory that was injected without a registered name.
    """
    host = unwrap(model)
    refuse_distributed(model, "load")
    if taken := [where for where, _, _ in attachments(host)]:
        raise ValueError(f"There is already a block at {first_few(taken)}. Pass a fresh host, or eject first.")
    if any(parameter.is_meta for parameter in host.parameters()):
        raise ValueError("The host is on the meta device and cannot hold weights. Build it on a real device.")
    description, tensors = storage.read(path, "injection")
    host_shapes = storage.shapes(host.state_dict())
    modules = dict(host.named_modules(remove_duplicate=False))
    with storage.understanding(path):
        requests = [_request(site, block, path) for site in description["sites"]]
        absent = [place.path for place, _, _ in requests if place.path not in modules]
        problem = storage.mismatch(description["host_shapes"], host_shapes)
        if problem or absent:
            raise ValueError(
                f"{os.fspath(path)} was saved from a different {description['host']}: "
                f"{problem or 'the model lacks ' + first_few(absent)}. Build the host as it was when saved."
            )
        expected = {} if description["attention_only"] else dict(host_shapes)
    built = build(host, requests)
    at_carrier = {id(modules[attachment.place.path]): attachment for attachment in built}
    for where, module in modules.items():  # a shared module has several paths
        if attachment := at_carrier.get(id(module)):
            expected |= storage.shapes(attachment.state_dict(prefix=f"{where}.{CHILD}.".lstrip(".")))
    if problem := storage.mismatch(storage.shapes(tensors), expected):
        raise ValueError(f"The weights in {os.fspath(path)} do not fit its blocks as built here: {problem}.")
    install(host, built)
    state = host.state_dict()  # has the layers' versions, without which some rename or drop keys
    state.update(tensors)
    host.load_state_dict(state)
    return model


def _is_attention(key: str) -> bool:
    return CHILD in key.split(".")


def _portable(recipe: dict[str, Any]) -> dict[str, Any]:
    """The recipe, or one that asks for `block=` at load time if its options are not plain data."""
    try:
        json.dumps(recipe, default=lambda number: number.item())
    except (AttributeError, TypeError, RuntimeError):
        return {"block": None, "options": {"identity": recipe["options"]["identity"]}}
    return recipe


def _request(site: dict[str, Any], block: BlockSpec | None, path: storage.StrPath) -> Request:
    chosen = site["block"] or block
    if chosen is None:
        raise ValueError(
            f"{os.fspath(path)} does not say how to build its block, which had no registered name or "
            "had options that are not plain data. Pass its class or factory: attnzoo.load(host, path, block=...)."
        )
    registry.require_registered(chosen, os.fspath(path))
    return Place(**site["place"]), chosen, dict(site["options"])
