"""Networks in self-describing files."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from attnzoo import registry, storage
from attnzoo.injection.lifecycle import injected
from attnzoo.sr.models import Network, create_model
from attnzoo.tracing.shadow import unwrap

_MODEL, _OPTIMISER = "model.", "optimizer."


def save_model(model: nn.Module, path: storage.StrPath) -> None:
    """Write a network from `create_model`, with what rebuilds it, atomically."""
    write(model, path, {}, {})


def load_model(path: storage.StrPath) -> Network:
    """The network in a checkpoint, on the CPU and in eval mode. No code from the file runs."""
    return read(path)[0].eval()


def describe(model: nn.Module) -> dict[str, Any]:
    """The arguments of `create_model` that rebuild `model`, as plain data."""
    network = unwrap(model)
    if not isinstance(network, Network) or injected(network):
        raise ValueError(
            "Only a network as create_model built it fits a checkpoint. Save an injected one with attnzoo.save."
        )
    block = network.config["attention"]
    if block is not None and registry.name_of(block) is None:
        raise ValueError("A checkpoint names its block. Register this one first, with @attnzoo.register.")
    return {**network.config, "attention": block and registry.name_of(block)}


def write(model: nn.Module, path: storage.StrPath, training: dict[str, Any], optimiser: dict[str, Tensor]) -> None:
    """A checkpoint, with the state of its training run."""
    description = {"model": describe(model), "training": training}
    tensors = {_MODEL + name: tensor for name, tensor in unwrap(model).state_dict().items()}
    storage.write(path, "sr", description, tensors | {_OPTIMISER + name: value for name, value in optimiser.items()})


def read(path: storage.StrPath) -> tuple[Network, dict[str, Any], dict[str, Tensor]]:
    """What `write` was given."""
    description, tensors = storage.read(path, "sr")
    weights, optimiser = (
        {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        for prefix in (_MODEL, _OPTIMISER)
    )
    with storage.understanding(path):
        config, training = description["model"], description["training"]
        registry.require_registered(config["attention"], os.fspath(path))
        with torch.device("meta"):  # the description alone must not make us allocate
            expected = storage.shapes(create_model(**config).state_dict())
    if problem := storage.mismatch(storage.shapes(weights), expected):
        raise ValueError(f"The weights in {os.fspath(path)} do not fit the network that it describes: {problem}.")
    with torch.random.fork_rng([]):
        model = create_model(**config)
    model.load_state_dict(weights)
    return model, training, optimiser
