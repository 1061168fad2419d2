"""Networks in self-describing files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from attnzoo import registry
from attnzoo.injection import persistence
from attnzoo.injection.lifecycle import injected
from attnzoo.injection.recipes import Description
from attnzoo.integrations import spandrel
from attnzoo.sr import version_1
from attnzoo.sr.models import Network, create_model
from attnzoo.sr.pretrained import Pretrained
from attnzoo.sr.upscalers import as_upscaler
from attnzoo.tracing.shadow import unwrap
from attnzoo.utils import storage

_MODEL, _OPTIMISER = "model.", "optimizer."


def save_model(model: nn.Module, path: storage.StrPath) -> None:
    """Write a network, with what rebuilds it and any injected blocks, atomically.

    Args:
        model: Any module that enlarges RGB in [0, 1], or a spandrel descriptor.
        path: The safetensors file to write, for `load_model`.
    """
    network = as_upscaler(model)[0] if spandrel.is_descriptor(model) else unwrap(model)
    write(network, path, describe(network), {}, {})


def load_model(path: storage.StrPath, host: nn.Module | None = None) -> nn.Module:
    """The network in a checkpoint of ours, or in any that spandrel opens, on the CPU and in eval mode.

    No code from the file runs.

    Args:
        path: The checkpoint.
        host: A fresh module to load into, for a network of your own, which the file cannot rebuild.
    """
    file = Path(path)
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}.")
    with file.open("rb") as stream:
        is_safetensors = stream.read(9).endswith(b"{")  # ours may have any name
    if is_safetensors and storage.is_ours(file):
        return read(file, host)[0].eval()
    if host is not None:
        raise ValueError(f"{file} was not saved by attnzoo. Load plain weights with load_state_dict.")
    return Pretrained(spandrel.recognise(spandrel.read_weights(file), file)).eval()


def is_checkpoint(path: storage.StrPath) -> bool:
    """Whether `path` is a sound checkpoint of ours."""
    try:
        storage.describe(path, "sr")
    except (ValueError, OSError):
        return False
    return True


def describe(network: nn.Module) -> dict[str, Any]:
    """What rebuilds `network` without its injected blocks, as plain data."""
    if isinstance(network, Pretrained):
        return dict(network.config)
    if not isinstance(network, Network) or not hasattr(network, "config"):
        return {"module": type(network).__name__, "scale": as_upscaler(network)[1]}
    block = network.config["attention"]
    if block is not None and registry.name_of(block) is None:
        raise ValueError("A checkpoint names its block. Register this one first, with @attnzoo.register.")
    return {**network.config, "attention": block and registry.name_of(block)}


def pack(network: nn.Module) -> tuple[Description | None, dict[str, Tensor]]:
    """The description of the injection, if there is one, and all the weights."""
    return persistence.pack(network) if injected(network) else (None, network.state_dict())


def write(
    network: nn.Module,
    path: storage.StrPath,
    config: Mapping[str, object],
    training: Mapping[str, object],
    optimiser: dict[str, Tensor],
) -> None:
    """A checkpoint, with the state of its training run."""
    injection, weights = pack(network)
    tensors = {_MODEL + name: tensor for name, tensor in weights.items()}
    tensors |= {_OPTIMISER + name: tensor for name, tensor in optimiser.items()}
    storage.write(path, "sr", {"model": config, "injection": injection, "training": training}, tensors)


def read_parts(path: storage.StrPath) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Tensor]]:
    """The description in today's terms, the weights and the optimiser's state."""
    description, tensors = storage.read(path, "sr")
    weights, optimiser = (
        {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        for prefix in (_MODEL, _OPTIMISER)
    )
    with storage.understanding(path):
        return version_1.migrate(description), weights, optimiser


def read(path: storage.StrPath, host: nn.Module | None = None) -> tuple[nn.Module, dict[str, Any], dict[str, Tensor]]:
    """The network, the state of its run and that of its optimiser."""
    description, weights, optimiser = read_parts(path)
    with storage.understanding(path), torch.random.fork_rng([]):
        config, injection, training = description["model"], description["injection"], description["training"]
        own = {name: weights[name] for name in injection["host_shapes"]} if injection else weights
        model = _build(config, own, path) if host is None else host
    if injection:
        with torch.random.fork_rng([]):
            persistence.unpack(model, injection, weights, path)
    else:
        _check_fit(weights, model, path)
        model.load_state_dict(weights)
    return model, training, optimiser


def _build(config: dict[str, Any], weights: dict[str, Tensor], path: storage.StrPath) -> nn.Module:
    if "module" in config:
        raise ValueError(
            f"{os.fspath(path)} holds a {config['module']}, which only your code can build. Call "
            "sr.load_model(path, host) with a fresh one, or in a command give file.py:factory with --load."
        )
    if "architecture" in config:
        bare = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
        network = Pretrained(spandrel.recognise(bare, path))
        if network.config != config:
            raise ValueError(
                f"{os.fspath(path)} holds {config}, and spandrel builds {network.config}. Upgrade spandrel."
            )
        return network
    registry.require_registered(config["attention"], os.fspath(path))
    with torch.device("meta"):  # the description alone must not make us allocate
        _check_fit(weights, create_model(**config), path)
    return create_model(**config)


def _check_fit(weights: dict[str, Tensor], model: nn.Module, path: storage.StrPath) -> None:
    if problem := storage.mismatch(storage.shapes(weights), storage.shapes(model.state_dict())):
        raise ValueError(f"The weights in {os.fspath(path)} do not fit the network: {problem}.")
