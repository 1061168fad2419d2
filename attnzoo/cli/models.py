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
from attnzoo.cli.common import import_user_module, parse_options, parse_shapes
from attnzoo.messages import suggest


def open_model(
    name: str, options: list[str] | None, *, weightless: bool = False, pretrained: bool = False
) -> nn.Module:
    """Build the model. `weightless` puts its parameters on the meta device, and so any injected ones."""
    factory, is_users = _factory(name, pretrained)
    build = functools.partial(factory, **parse_options(options))
    if weightless and not is_users:
        with contextlib.suppress(RuntimeError), torch.device("meta"):  # some constructors read values
            return build()
    model = build()
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must return a torch.nn.Module, got {type(model).__name__}.")
    if weightless:  # buffers keep their values, which may show a causal mask
        twin = functools.cache(lambda weight: nn.Parameter(weight.to("meta"), requires_grad=False))
        for module in model.modules():
            module._parameters.update(
                {key: twin(weight) for key, weight in module.named_parameters(recurse=False)}
            )
    return model


def is_block(name: str) -> bool:
    """Whether `name` is a block rather than a model."""
    return name.startswith("timm:") or name in attnzoo.list_blocks()


def site_choice(
    targets: list[str] | None, exclude: list[str] | None, where: str, shapes: list[str] | None
) -> Any:
    """The arguments of `inject` and `find_sites` that say where blocks go."""
    example = parse_shapes(shapes) or None
    return {"targets": targets or None, "exclude": exclude or None, "where": where, "example_input": example}


def maybe_inject(
    model: nn.Module, block: str | None, choice: dict[str, Any], options: dict[str, Any]
) -> None:
    """Inject if a block is named. Otherwise no option that belongs to one may be set."""
    if block is not None:
        attnzoo.inject(model, block, **choice, **options)
    elif options or choice["targets"] or choice["exclude"] or choice["where"] != "branch":
        raise ValueError(
            "-R, --option, --target, --exclude and --where describe an injection. Add --inject BLOCK."
        )


def _factory(name: str, pretrained: bool) -> tuple[Callable[..., Any], bool]:
    """What builds the model, and whether that is the user's code or file."""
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
        raise ValueError(
            f"Unknown model {name!r}.{suggest(name, [*timm.list_models(), *attnzoo.list_blocks()])} Give a timm name, torchvision:NAME, "
            "one of our networks, a checkpoint of ours, or package.module:factory."
        )
    return functools.partial(timm.create_model, name, pretrained=pretrained), False
