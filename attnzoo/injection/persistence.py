"""Save an injected model, and rebuild it on a fresh host."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Container, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from attnzoo import compat, registry
from attnzoo.blocks.records import read_record
from attnzoo.injection import backbone, checkpoints
from attnzoo.injection.attachment import CHILD, Attachment, attachments
from attnzoo.injection.checkpoints import RECIPE
from attnzoo.injection.inject import ModelT
from attnzoo.injection.install import Request, build, install, refuse_distributed, refuse_offloaded
from attnzoo.injection.lifecycle import eject, require_attachments
from attnzoo.injection.paths import lineage
from attnzoo.injection.places import read_place
from attnzoo.registry import BlockSpec
from attnzoo.tracing.shadow import unwrap
from attnzoo.utils import storage
from attnzoo.utils.messages import first_few

State = dict[str, Tensor]

_RESTORED = "restored"


def save(model: nn.Module, path: storage.StrPath, *, attention_only: bool = False) -> None:
    """Write the weights, and how the blocks were injected, to one safetensors file, atomically.

    `attention_only=True` leaves out the host's weights, except those trained since `freeze_host`.
    """
    description, tensors = pack(model)
    if attention_only:
        trained, fingerprints = backbone.divide(unwrap(model))
        description |= {"attention_only": True, "fingerprints": fingerprints}
        tensors = {key: value for key, value in tensors.items() if backbone.is_attention(key) or key in trained}
    storage.write(path, "injection", description, tensors)


def load(model: ModelT, path: storage.StrPath | Mapping[str, Any], *, block: BlockSpec | None = None) -> ModelT:
    """Repeat a saved injection on `model`, a fresh host, and load the weights. Returns the model.

    `path` is a file from `save`, a folder from `save_pretrained` or a Trainer, a Lightning checkpoint,
    or a state dict, saved or in memory. No code from a file runs, and on any error the model is
    untouched. `block` supplies a class or factory that was injected without a registered name.
    """
    with _without_restored(model):
        _load(_fresh(model), path, block)
    return model


def restore(host: nn.Module, saved: State, source: str) -> list[Attachment]:
    """Add the blocks in `saved` to a host whose weights another library loads. Only sites that lack one get one."""
    modules = dict(host.named_modules(remove_duplicate=False))
    free = {f"{path}.{RECIPE}".lstrip(".") for path, module in modules.items() if CHILD not in module._modules}
    records = {key: value for key, value in _with_host_names(host, saved, free).items() if key in free}
    if not records:
        return []
    built = _build_recorded(host, records, source, None)
    if any(weight.is_meta for attachment in built for weight in attachment.parameters()):
        raise RuntimeError(f"{source} has attention at layers that are offloaded or missing. Load the model whole.")
    prefixes = _prefixes(host, built)
    names = {at + key for at, attachment in prefixes.items() for key in attachment.state_dict()}
    tensors = _with_host_names(host, saved, names)
    _fill(host, built, {key: value for key, value in tensors.items() if key.startswith(tuple(prefixes))}, source)
    install(host, built)
    for attachment in built:
        attachment.__dict__[_RESTORED] = True
    return built


@contextlib.contextmanager
def _without_restored(model: nn.Module) -> Iterator[None]:
    """A model straight from `from_pretrained` counts as a fresh host, even if that brought blocks."""
    found = {path: attachment for path, _, attachment in attachments(unwrap(model))}
    if not found or not all(_RESTORED in vars(attachment) for attachment in found.values()):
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


def _load(host: nn.Module, path: storage.StrPath | Mapping[str, Any], block: BlockSpec | None) -> None:
    if isinstance(path, Mapping):
        _load_state(host, checkpoints.state_dict_in(path, "The checkpoint"), "The checkpoint", block)
        return
    file = checkpoints.weights_file(path)
    if checkpoints.is_safetensors(file) and storage.is_ours(file):
        unpack(host, *storage.read(file, "injection"), file, block)
    elif checkpoints.is_adapter(file):
        _load_adapter(host, checkpoints.read(file), os.fspath(path), block)
    else:
        _load_state(host, checkpoints.read(file), os.fspath(path), block)


def lacks_host(path: storage.StrPath) -> bool:
    """Whether the checkpoint at `path` needs a host that already has its weights."""
    file = checkpoints.weights_file(path)
    if checkpoints.is_safetensors(file) and storage.is_ours(file):
        return storage.describe(file, "injection")["attention_only"]
    return checkpoints.is_adapter(file)


def pack(model: nn.Module) -> tuple[dict[str, Any], State]:
    """The description and the tensors of a whole injected model."""
    host = unwrap(model)
    require_attachments(host, "save")
    tensors = dict(host.state_dict())
    description = {
        "host": type(host).__name__,
        "host_shapes": storage.shapes(backbone.host_tensors(host)),
        "attention_only": False,
        # From the keys, which leave out the wrappers of activation checkpointing and FSDP.
        "sites": [_site(_carrier(key), read_record(value)) for key, value in tensors.items() if key.endswith(RECIPE)],
    }
    return description, tensors


def unpack(
    model: nn.Module,
    description: dict[str, Any],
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
            _require_same_host(storage.mismatch(saved, storage.shapes(host.state_dict())), source, name)
        requests = _requests(host, description["sites"], source, block)
        _require_fit(storage.shapes(weights), {key: saved[key] for key in weights} if partial else saved, source)
        if partial:
            weights = backbone.fitting(host, description, weights, source)
    built = build(host, requests)
    _fill(host, built, tensors, source)
    if partial:
        backbone.remember(host)
    _commit(host, built, weights)


def _fresh(model: nn.Module) -> nn.Module:
    host = unwrap(model)
    refuse_distributed(model, "load")
    refuse_offloaded(host, "load")
    if taken := [where for where, _, _ in attachments(host)]:
        raise ValueError(f"There is already a block at {first_few(taken)}. Pass a fresh host, or eject first.")
    if any(parameter.is_meta for parameter in host.parameters()):
        raise ValueError("The host is on the meta device and cannot hold weights. Build it on a real device.")
    return host


def _load_state(host: nn.Module, saved: State, source: str, block: BlockSpec | None) -> None:
    own = host.state_dict()
    carriers = {f"{path}.{RECIPE}".lstrip(".") for path, _ in host.named_modules(remove_duplicate=False)}
    tensors = _with_host_names(host, saved, own.keys() | carriers)
    prefix = _prefix_of_host(own, tensors, source)
    weights = {key: value for key, value in _under(prefix, tensors).items() if not backbone.is_attention(key)}
    # safetensors stores tied weights once.
    covered = {compat.storage_id(own[key]) for key in storage.shapes(weights) if key in own}
    optional = getattr(host, "_keys_to_ignore_on_save", None) or ()
    needed = {
        key: shape
        for key, shape in storage.shapes(own).items()
        if key in weights or not (key in optional or compat.storage_id(own[key]) in covered)
    }
    _require_same_host(storage.mismatch(storage.shapes(weights), needed), source, "model")
    built = _build_recorded(host, _under(prefix, tensors), source, block)
    names = {prefix + at + key for at, attachment in _prefixes(host, built).items() for key in attachment.state_dict()}
    attention = {key: value for key, value in saved.items() if backbone.is_attention(key)}
    _fill(host, built, _under(prefix, _with_host_names(host, attention, names)), source)
    _commit(host, built, weights)


def _load_adapter(host: nn.Module, saved: State, source: str, block: BlockSpec | None) -> None:
    from attnzoo.integrations import peft

    inner = peft.base_model(host)
    tensors = peft.with_host_names(saved)
    built = _build_recorded(inner, tensors, source, block)
    _fill(inner, built, tensors, source)
    if hasattr(host, "peft_config"):
        peft.load_adapter(host, {key: value for key, value in saved.items() if not backbone.is_attention(key)}, source)
    else:
        for attachment in built:
            attachment.lacks_adapter = True
    install(inner, built)


def _with_host_names(host: nn.Module, tensors: State, wanted: Container[str]) -> State:
    """Without torch.compile's infix, or the older names under which transformers saves some models."""
    tensors = {key if key in wanted else key.replace("_orig_mod.", ""): value for key, value in tensors.items()}
    if "transformers" not in sys.modules:
        return tensors
    from attnzoo.integrations import transformers

    return transformers.with_current_names(host, tensors, wanted)


def _prefix_of_host(own: State, tensors: State, source: str) -> str:
    """Where the host is in the checkpoint, which may be of a module around it."""
    paths = {path for key in tensors if key.endswith(RECIPE) for path in lineage(_carrier(key))}
    found = {
        prefix: sum(prefix + key in tensors for key in own) for prefix in sorted(f"{p}.".lstrip(".") for p in paths)
    }
    best = [prefix for prefix, count in found.items() if count == max(found.values())]
    if len(best) > 1 and found[best[0]] == len(own):
        raise ValueError(
            f"{source} holds several models that fit this host, under {first_few(best)} Load it into the module "
            "that holds them all, or pass a state dict with only one."
        )
    return best[0]


def _under(prefix: str, tensors: State) -> State:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def _carrier(key: str) -> str:
    return key.removesuffix(RECIPE).rstrip(".")


def _site(path: str, record: dict[str, Any]) -> dict[str, Any]:
    return {"place": {"path": path, **record["place"]}, "block": record["block"], "options": record["options"]}


def _build_recorded(host: nn.Module, tensors: State, source: str, block: BlockSpec | None) -> list[Attachment]:
    with storage.understanding(source):
        sites = [_site(_carrier(key), read_record(value)) for key, value in tensors.items() if key.endswith(RECIPE)]
        requests = _requests(host, sites, source, block)
    if not requests:
        raise ValueError(f"The attention in {source} lies outside this host. Load it into the module that was saved.")
    return build(host, requests)


def _requests(host: nn.Module, sites: list[dict[str, Any]], source: str, block: BlockSpec | None) -> list[Request]:
    modules = dict(host.named_modules(remove_duplicate=False))
    absent = [site["place"]["path"] for site in sites if site["place"]["path"] not in modules]
    _require_same_host(f"the model lacks {first_few(absent)}" if absent else None, source, "model")
    requests: dict[int, Request] = {}
    for site in sites:
        chosen = site["block"] or block
        if chosen is None:
            raise ValueError(
                f"{source} does not say how to build its block, which had no registered name or "
                "had options that are not plain data. Pass its class or factory: attnzoo.load(host, path, block=...)."
            )
        registry.require_registered(chosen, source)
        place = read_place(site["place"])
        requests.setdefault(id(modules[place.path]), (place, chosen, dict(site["options"])))
    return list(requests.values())


def _prefixes(host: nn.Module, built: list[Attachment]) -> dict[str, Attachment]:
    """How each attachment's keys will start. A shared module has several paths."""
    at_carrier = {id(host.get_submodule(attachment.place.path)): attachment for attachment in built}
    return {
        f"{path}.{CHILD}.".lstrip("."): at_carrier[id(module)]
        for path, module in host.named_modules(remove_duplicate=False)
        if id(module) in at_carrier
    }


def _fill(host: nn.Module, built: list[Attachment], tensors: State, source: str) -> None:
    """Load the blocks' weights, before the host changes."""
    prefixes = _prefixes(host, built)
    stray = [key for key in tensors if backbone.is_attention(key) and not key.startswith(tuple(prefixes))]
    _require_fit(storage.shapes({key: tensors[key] for key in stray}), {}, source)
    for attachment in built:
        own = [prefix for prefix in prefixes if prefixes[prefix] is attachment]
        saved = {key: value for prefix in own for key, value in _under(prefix, tensors).items()}
        state = attachment.state_dict()
        theirs, ours = (storage.shapes({own[0] + key: side[key] for key in side}) for side in (saved, state))
        _require_fit(theirs, ours, source)
        state.update(saved)
        try:
            attachment.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(f"The weights in {source} do not fit its blocks as built here. {error}") from error


def _commit(host: nn.Module, built: list[Attachment], weights: State) -> None:
    state = host.state_dict()  # has the layers' versions, without which some rename or drop keys
    state.update(weights)
    host.load_state_dict(state)
    install(host, built)


def _require_same_host(problem: str | None, source: str, host: str) -> None:
    if problem:
        raise ValueError(f"{source} was saved from a different {host}: {problem}. Build the host as it was when saved.")


def _require_fit(saved: Mapping[str, Any], expected: Mapping[str, Any], source: str) -> None:
    if problem := storage.mismatch(saved, expected):
        raise ValueError(f"The weights in {source} do not fit its blocks as built here: {problem}.")
