"""Turn saved sites back into blocks, and give them their weights before the host changes."""

from collections.abc import Mapping
from typing import cast

from torch import Tensor, nn

from attnzoo import registry
from attnzoo.blocks.records import read_record
from attnzoo.injection import backbone
from attnzoo.injection.attachment import CHILD, Attachment
from attnzoo.injection.checkpoints import RECIPE
from attnzoo.injection.install import Request, install
from attnzoo.injection.places import read_place
from attnzoo.injection.recipes import Record, SavedSite
from attnzoo.registry import BlockSpec
from attnzoo.utils import storage
from attnzoo.utils.messages import first_few

State = dict[str, Tensor]


def sites_in(tensors: State) -> list[SavedSite]:
    """The sites that a state dict records."""
    records = {
        carrier_of(key): cast(Record, read_record(value)) for key, value in tensors.items() if key.endswith(RECIPE)
    }
    return [
        {"place": {"path": path, **record["place"]}, "block": record["block"], "options": record["options"]}
        for path, record in records.items()
    ]


def carrier_of(key: str) -> str:
    """The path of the module whose record has this key."""
    return key.removesuffix(RECIPE).rstrip(".")


def requests_of(host: nn.Module, sites: list[SavedSite], source: str, block: BlockSpec | None) -> list[Request]:
    """What to build for `sites`. `block` stands in for those that have no name."""
    modules = dict(host.named_modules(remove_duplicate=False))
    absent = [site["place"]["path"] for site in sites if site["place"]["path"] not in modules]
    require_same_host(f"the model lacks {first_few(absent)}" if absent else None, source, "model")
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
        requests.setdefault(id(modules[place.path]), Request(place, chosen, dict(site["options"])))
    return list(requests.values())


def key_prefixes(host: nn.Module, built: list[Attachment]) -> dict[str, Attachment]:
    """How each attachment's keys will start. A shared module has several paths."""
    at_carrier = {id(host.get_submodule(attachment.place.path)): attachment for attachment in built}
    return {
        f"{path}.{CHILD}.".lstrip("."): at_carrier[id(module)]
        for path, module in host.named_modules(remove_duplicate=False)
        if id(module) in at_carrier
    }


def fill(host: nn.Module, built: list[Attachment], tensors: State, source: str) -> None:
    """Load the blocks' weights, before the host changes."""
    prefixes = key_prefixes(host, built)
    stray = [key for key in tensors if backbone.is_attention(key) and not key.startswith(tuple(prefixes))]
    require_fit(storage.shapes({key: tensors[key] for key in stray}), {}, source)
    for attachment in built:
        own = [prefix for prefix in prefixes if prefixes[prefix] is attachment]
        saved = {key: value for prefix in own for key, value in under(prefix, tensors).items()}
        state = attachment.state_dict()
        theirs, ours = (storage.shapes({own[0] + key: side[key] for key in side}) for side in (saved, state))
        require_fit(theirs, ours, source)
        state.update(saved)
        try:
            attachment.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(f"The weights in {source} do not fit its blocks as built here. {error}") from error


def commit(host: nn.Module, built: list[Attachment], weights: State) -> None:
    """Change the host: its own weights, then the blocks."""
    state = host.state_dict()  # has the layers' versions, without which some rename or drop keys
    state.update(weights)
    host.load_state_dict(state)
    install(host, built)


def under(prefix: str, tensors: State) -> State:
    """The part of a state dict that lies under `prefix`, without it."""
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def require_same_host(problem: str | None, source: str, host: str) -> None:
    if problem:
        raise ValueError(f"{source} was saved from a different {host}: {problem}. Build the host as it was when saved.")


def require_fit(saved: Mapping[str, list[int]], expected: Mapping[str, list[int]], source: str) -> None:
    if problem := storage.mismatch(saved, expected):
        raise ValueError(f"The weights in {source} do not fit its blocks as built here: {problem}.")
