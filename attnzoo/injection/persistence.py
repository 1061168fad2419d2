"""Save an injected model, and rebuild it on a fresh host."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import cast

from torch import nn

from attnzoo.injection import backbone, checkpoints
from attnzoo.injection.attachment import attachments
from attnzoo.injection.inject import ModelT
from attnzoo.injection.install import build, install, refuse_distributed, refuse_offloaded
from attnzoo.injection.lifecycle import eject, require_attachments
from attnzoo.injection.rebuilding import (
    State,
    commit,
    fill,
    requests_of,
    require_fit,
    require_same_host,
    sites_in,
)
from attnzoo.injection.recipes import Description
from attnzoo.injection.state_dicts import RESTORED, load_adapter, load_state
from attnzoo.registry import BlockSpec
from attnzoo.tracing.shadow import unwrap
from attnzoo.utils import storage
from attnzoo.utils.messages import first_few


def save(model: nn.Module, path: storage.StrPath, *, attention_only: bool = False) -> None:
    """Write the weights, and how the blocks were injected, to one safetensors file, atomically.

    Args:
        attention_only: Leave out the host's weights, except those that were trained, such as a new head.
    """
    require_attachments(unwrap(model), "save")
    description, tensors = pack(model)
    if attention_only:
        trained, fingerprints = backbone.divide(unwrap(model))
        description["attention_only"], description["fingerprints"] = True, fingerprints
        tensors = {key: value for key, value in tensors.items() if backbone.is_attention(key) or key in trained}
    storage.write(path, "injection", description, tensors)


def load(model: ModelT, path: storage.StrPath | Mapping[str, object], *, block: BlockSpec | None = None) -> ModelT:
    """Repeat a saved injection on `model`, a fresh host, and load the weights. Returns the model.

    No code from a file runs, and on any error the model is untouched.

    Args:
        path: A file from `save`, a folder from `save_pretrained` or a Trainer, a Lightning checkpoint,
            or a state dict, saved or in memory.
        block: The class or factory, if it was injected without a registered name.
    """
    with _without_restored(model):
        _load(_fresh(model), path, block)
    return model


def lacks_host(path: storage.StrPath) -> bool:
    """Whether the checkpoint at `path` needs a host that already has its weights."""
    file = checkpoints.weights_file(path)
    if checkpoints.is_safetensors(file) and storage.is_ours(file):
        return storage.describe(file, "injection")["attention_only"]
    return checkpoints.is_adapter(file)


def pack(model: nn.Module) -> tuple[Description, State]:
    """The description and the tensors of a whole model. One without blocks has no sites, and loads all the same."""
    host = unwrap(model)
    tensors = dict(host.state_dict())
    description: Description = {
        "host": type(host).__name__,
        "host_shapes": storage.shapes(backbone.host_tensors(host)),
        "attention_only": False,
        # From the keys, which leave out the wrappers of activation checkpointing and FSDP.
        "sites": sites_in(tensors),
    }
    return description, tensors


def unpack(
    model: nn.Module,
    description: Description,
    tensors: State,
    source: storage.StrPath,
    block: BlockSpec | None = None,
) -> None:
    """Undo `pack` on a fresh host. `source` names the file in messages."""
    host, source = _fresh(model), os.fspath(source)
    weights = {key: value for key, value in tensors.items() if not backbone.is_attention(key)}
    with storage.understanding(source):
        saved, name, partial = description["host_shapes"], description["host"], description["attention_only"]
        if not partial:
            require_same_host(storage.mismatch(saved, storage.shapes(host.state_dict())), source, name)
        requests = requests_of(host, description["sites"], source, block)
        require_fit(storage.shapes(weights), {key: saved[key] for key in weights} if partial else saved, source)
        if partial:
            weights = backbone.fitting(host, description, weights, source)
    built = build(host, requests)
    fill(host, built, tensors, source)
    if partial:
        backbone.remember(host)
    commit(host, built, weights)


@contextlib.contextmanager
def _without_restored(model: nn.Module) -> Iterator[None]:
    """A model straight from `from_pretrained` counts as a fresh host, even if that brought blocks."""
    found = {path: attachment for path, _, attachment in attachments(unwrap(model))}
    if not found or not all(RESTORED in vars(attachment) for attachment in found.values()):
        yield
        return
    eject(model)
    try:
        yield
    except BaseException:
        for path, attachment in found.items():
            attachment.place = dataclasses.replace(attachment.place, path=path)
        install(unwrap(model), list(found.values()))
        raise


def _load(host: nn.Module, path: storage.StrPath | Mapping[str, object], block: BlockSpec | None) -> None:
    if isinstance(path, Mapping):
        load_state(host, checkpoints.state_dict_in(path, "The checkpoint"), "The checkpoint", block)
        return
    file = checkpoints.weights_file(path)
    if checkpoints.is_safetensors(file) and storage.is_ours(file):
        description, tensors = storage.read(file, "injection")
        unpack(host, cast(Description, description), tensors, file, block)
    elif checkpoints.is_adapter(file):
        load_adapter(host, checkpoints.read(file), os.fspath(path), block)
    else:
        load_state(host, checkpoints.read(file), os.fspath(path), block)


def _fresh(model: nn.Module) -> nn.Module:
    host = unwrap(model)
    refuse_distributed(model, "load")
    refuse_offloaded(host, "load")
    if taken := [where for where, _, _ in attachments(host)]:
        raise ValueError(f"There is already a block at {first_few(taken)}. Pass a fresh host, or eject first.")
    if any(parameter.is_meta for parameter in host.parameters()):
        raise ValueError("The host is on the meta device and cannot hold weights. Build it on a real device.")
    return host
