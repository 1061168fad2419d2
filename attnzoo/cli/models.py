"""Turn a MODEL argument into a module."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import attnzoo
from attnzoo import sr
from attnzoo.cli.common import import_user_module, parse_options
from attnzoo.injection.persistence import lacks_host
from attnzoo.integrations import spandrel
from attnzoo.sr import checkpoints
from attnzoo.sr.upscalers import as_upscaler
from attnzoo.tracing.shadow import weightless_copy
from attnzoo.utils.devices import as_device
from attnzoo.utils.messages import suggest


def open_model(
    name: str, options: list[str] | None, *, load: Path | None = None, weightless: bool = False, trained: bool = False
) -> nn.Module:
    """Build the model.

    `weightless` puts its parameters on the meta device, and so any injected ones. `trained` asks for a
    library's pretrained weights, unless the file to `load` brings its own.
    """
    pretrained = trained and (load is None or (not checkpoints.is_checkpoint(load) and lacks_host(load)))
    factory, is_users = _factory(name, pretrained)
    build = functools.partial(factory, **parse_options(options))
    if weightless and not is_users and load is None:
        with contextlib.suppress(RuntimeError), torch.device("meta"):  # some constructors read values
            return build()
    model = build()
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must return a torch.nn.Module, got {type(model).__name__}.")
    if load is not None:
        _load(model, load)
    return weightless_copy(model) if weightless else model


def open_upscaler(name: str, scale: int | None, device: str | None, load: Path | None) -> nn.Module:
    """A checkpoint's network, one that the user's code builds, or bicubic."""
    if name == "bicubic":
        if scale is None:
            raise ValueError("bicubic needs a scale, such as --scale 4.")
        return sr.Bicubic(scale)
    if name in sr.list_models():
        raise ValueError(f"{name} has no trained weights. Train it with `attnzoo train`, and give the checkpoint.")
    if load is not None and not is_factory(name):
        raise ValueError(f"--load fills a network that your code builds, and {name} is a checkpoint. Give one of them.")
    network = open_model(name, None) if is_factory(name) else sr.load_model(name)
    if load is not None:
        _load(network, load)
    return as_upscaler(network.to(as_device(device)), scale)[0]


def is_factory(name: str) -> bool:
    """Whether `name` is like package.module:factory, and not a path with a drive letter."""
    return ":" in name and name.rpartition(":")[2].isidentifier() and not Path(name).exists()


def is_block(name: str) -> bool:
    """Whether `name` is a block rather than a model."""
    return name.startswith("timm:") or name in attnzoo.list_blocks()


def _load(model: nn.Module, path: Path) -> None:
    if checkpoints.is_checkpoint(path):
        sr.load_model(path, model)
    else:
        attnzoo.load(model, path)


def _factory(name: str, pretrained: bool) -> tuple[Callable[..., nn.Module], bool]:
    """What builds the model, and whether that is the user's code or file."""
    if name in sr.list_models():
        return functools.partial(sr.create_model, name), False
    if name.lower().endswith(spandrel.SUFFIXES) or Path(name).is_file():
        return functools.partial(sr.load_model, name), True
    source, colon, member = name.rpartition(":")
    if source == "torchvision":
        from torchvision import models

        if member not in models.list_models():
            raise ValueError(f"torchvision has no model {member!r}.{suggest(member, models.list_models())}")
        builder = models.get_model_builder(member)
        weights = {"weights": "DEFAULT"} if pretrained else {}
        if not pretrained and "weights_backbone" in inspect.signature(builder).parameters:
            weights["weights_backbone"] = None  # type: ignore[assignment]
        return functools.partial(builder, **weights), False
    if colon and source not in ("hf-hub", "hf_hub"):
        module = import_user_module(source)
        if not hasattr(module, member):
            raise ValueError(f"{source} has no {member!r}.{suggest(member, dir(module))}")
        return getattr(module, member), True
    import timm

    if ":" not in name and not timm.is_model(name):
        hint = suggest(name, [*timm.list_models(), *sr.list_models(), *attnzoo.list_blocks()])
        raise ValueError(
            f"Unknown model {name!r}.{hint} Give a timm name, torchvision:NAME, "
            "one of our networks, a super-resolution checkpoint, or package.module:factory."
        )
    return functools.partial(timm.create_model, name, pretrained=pretrained), False
