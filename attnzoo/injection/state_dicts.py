"""Load the attention in a state dict that torch or another library saved."""

import sys
from collections.abc import Container

from torch import nn

from attnzoo import compat
from attnzoo.injection import backbone
from attnzoo.injection.attachment import CHILD, Attachment
from attnzoo.injection.checkpoints import RECIPE
from attnzoo.injection.install import build, install
from attnzoo.injection.paths import lineage
from attnzoo.injection.rebuilding import (
    State,
    carrier_of,
    commit,
    fill,
    key_prefixes,
    requests_of,
    require_same_host,
    sites_in,
    under,
)
from attnzoo.registry import BlockSpec
from attnzoo.utils import storage
from attnzoo.utils.messages import first_few

RESTORED = "restored"
"""Marks an attachment that `from_pretrained` brought."""


def load_state(host: nn.Module, saved: State, source: str, block: BlockSpec | None) -> None:
    """Load a whole model, which may lie under a prefix in `saved`."""
    own = host.state_dict()
    carriers = {f"{path}.{RECIPE}".lstrip(".") for path, _ in host.named_modules(remove_duplicate=False)}
    tensors = _with_host_names(host, saved, own.keys() | carriers)
    prefix = _prefix_of_host(own, tensors, source)
    weights = {key: value for key, value in under(prefix, tensors).items() if not backbone.is_attention(key)}
    # safetensors stores tied weights once.
    covered = {compat.storage_id(own[key]) for key in storage.shapes(weights) if key in own}
    optional = getattr(host, "_keys_to_ignore_on_save", None) or ()
    needed = {
        key: shape
        for key, shape in storage.shapes(own).items()
        if key in weights or not (key in optional or compat.storage_id(own[key]) in covered)
    }
    require_same_host(storage.mismatch(storage.shapes(weights), needed), source, "model")
    built = _build_recorded(host, under(prefix, tensors), source, block)
    names = {
        prefix + at + key for at, attachment in key_prefixes(host, built).items() for key in attachment.state_dict()
    }
    attention = {key: value for key, value in saved.items() if backbone.is_attention(key)}
    fill(host, built, under(prefix, _with_host_names(host, attention, names)), source)
    commit(host, built, weights)


def load_adapter(host: nn.Module, saved: State, source: str, block: BlockSpec | None) -> None:
    """Load the blocks that were saved with a peft adapter, and the adapter if the host has room for one."""
    from attnzoo.integrations import peft

    inner = peft.base_model(host)
    tensors = peft.with_host_names(saved)
    built = _build_recorded(inner, tensors, source, block)
    fill(inner, built, tensors, source)
    if hasattr(host, "peft_config"):
        peft.load_adapter(host, {key: value for key, value in saved.items() if not backbone.is_attention(key)}, source)
    else:
        for attachment in built:
            attachment.lacks_adapter = True
    install(inner, built)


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
    prefixes = key_prefixes(host, built)
    names = {at + key for at, attachment in prefixes.items() for key in attachment.state_dict()}
    tensors = _with_host_names(host, saved, names)
    fill(host, built, {key: value for key, value in tensors.items() if key.startswith(tuple(prefixes))}, source)
    install(host, built)
    for attachment in built:
        attachment.__dict__[RESTORED] = True
    return built


def _with_host_names(host: nn.Module, tensors: State, wanted: Container[str]) -> State:
    """Without torch.compile's infix, or the older names under which transformers saves some models."""
    tensors = {key if key in wanted else key.replace("_orig_mod.", ""): value for key, value in tensors.items()}
    if "transformers" not in sys.modules:
        return tensors
    from attnzoo.integrations import transformers

    return transformers.with_current_names(host, tensors, wanted)


def _prefix_of_host(own: State, tensors: State, source: str) -> str:
    """Where the host is in the checkpoint, which may be of a module around it."""
    paths = {path for key in tensors if key.endswith(RECIPE) for path in lineage(carrier_of(key))}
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


def _build_recorded(host: nn.Module, tensors: State, source: str, block: BlockSpec | None) -> list[Attachment]:
    with storage.understanding(source):
        sites = sites_in(tensors)
        requests = requests_of(host, sites, source, block)
    if not requests:
        raise ValueError(f"The attention in {source} lies outside this host. Load it into the module that was saved.")
    return build(host, requests)
