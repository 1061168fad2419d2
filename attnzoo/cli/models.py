"""Turn a MODEL argument into a module."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import attnzoo
from attnzoo import sr
from attnzoo.cli.common import import_user_module, note, parse_options, parse_shapes
from attnzoo.injection.persistence import lacks_host
from attnzoo.integrations import spandrel
from attnzoo.profiling.budget import fit_budget
from attnzoo.registry import BlockSpec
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


def block_spec(text: str) -> BlockSpec:
    """A block's name, or the list that "se+ca" stands for."""
    return text if "+" not in text or text in attnzoo.list_blocks() else [name.strip() for name in text.split("+")]


def site_choice(targets: list[str] | None, exclude: list[str] | None, where: str, shapes: list[str] | None) -> Any:
    """The arguments of `inject` and `find_sites` that say where blocks go."""
    example = parse_shapes(shapes) or None
    return {"targets": targets or None, "exclude": exclude or None, "where": where, "example_input": example}


def maybe_inject(
    model: nn.Module, block: str | None, choice: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    """Inject if a block is named, and return its options with the R that a budget picked.

    Without a block, no option that belongs to one may be set.
    """
    if not injection(block, choice, options):
        return options
    if "budget" in options:
        options = dict(options)
        options |= fit_budget(model, block_spec(str(block)), options.pop("budget"), **choice, **options)
        if "R" in options:
            note(f"The budget allows R={options['R']:g}.")
    attnzoo.inject(model, block_spec(str(block)), **choice, **options)
    return options


def injection(block: str | None, choice: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `inject`, or none if no block is named."""
    if block is not None:
        return choice | options
    if options or choice["targets"] or choice["exclude"] or choice["where"] != "branch":
        raise ValueError(
            "-R, --budget, --option, --target, --exclude and --where describe an injection. Add --inject BLOCK."
        )
    return {}


def _load(model: nn.Module, path: Path) -> None:
    if checkpoints.is_checkpoint(path):
        sr.load_model(path, model)
    else:
        attnzoo.load(model, path)


def _factory(name: str, pretrained: bool) -> tuple[Callable[..., Any], bool]:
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
