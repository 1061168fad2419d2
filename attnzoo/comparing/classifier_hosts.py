"""Find the parts of an image classifier, and fit its head and input to the user's images."""

import math
from typing import TypedDict

import timm.data
import torch
from torch import Tensor, nn

from attnzoo.comparing.class_folders import ClassFolders
from attnzoo.compat import tree_leaves
from attnzoo.injection import backbone
from attnzoo.injection.lifecycle import injected
from attnzoo.profiling.count import profile
from attnzoo.sr.upscalers import evaluating, like_weights
from attnzoo.tracing.inputs import input_channels

PARTS = ("head", "norms", "everything")
"""How much of a host can be trained. Each includes those before it."""
BLOCKS = "blocks"

_STRIDE = 32


class DataConfig(TypedDict):
    """The keywords of timm's transforms."""

    input_size: tuple[int, int, int]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float
    crop_mode: str


def head_of(model: nn.Module) -> nn.Module:
    """The layers that give the classes' scores."""
    if hasattr(model, "get_classifier"):
        found = model.get_classifier()  # type: ignore[operator]
        return nn.ModuleList(found) if isinstance(found, tuple) else found
    layers = [
        layer
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and not backbone.is_attention(f"{path}.")
    ]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no linear layer to serve as its head. Give it get_classifier().")
    return layers[-1]


def parameter_groups(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """The blocks' parameters, and those that each of `PARTS` adds to the one before."""
    head = set(head_of(model).parameters())
    norms = {weight for layer in model.modules() if _is_norm(layer) for weight in layer.parameters(recurse=False)}
    groups: dict[str, list[nn.Parameter]] = {name: [] for name in (*PARTS, BLOCKS)}
    for name, weight in model.named_parameters():
        part = "head" if weight in head else "norms" if weight in norms else "everything"
        groups[BLOCKS if backbone.is_attention(name) else part].append(weight)
    return groups


def logits_of(output: object) -> Tensor:
    """Some models also return auxiliary scores, or wrap them."""
    return next(leaf for leaf in tree_leaves(getattr(output, "logits", output)) if isinstance(leaf, Tensor))


def with_classes(model: nn.Module, count: int) -> nn.Module:
    """`model`, with a new head if its own has another number of classes."""
    if injected(model):
        raise ValueError("The model already has injected blocks, so it cannot be the baseline. Give it without them.")
    layer = _last_layer(head_of(model))
    if layer is not None and len(layer.weight) == count:
        return model
    if hasattr(model, "reset_classifier"):
        model.reset_classifier(count)  # type: ignore[operator]
    elif layer is not None:
        for name, weight in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(weight.new_empty(count, *weight.shape[1:])))
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", count)
        layer.reset_parameters()
    if (layer := _last_layer(head_of(model))) is not None:
        for weight in layer.parameters():  # or its random answers would disturb the host in the first steps
            weight.data *= 0.01
    return model


def data_config(model: nn.Module, size: int | None, folders: ClassFolders) -> DataConfig:
    """How to prepare images. Small images are enlarged to twice their size at most, if the model allows."""
    config = timm.data.resolve_data_config({}, model=model)
    channels, own = input_channels(model), size or profile(model).input_shapes[0][-1]
    smaller = _STRIDE * math.ceil(2 * folders.typical_side() / _STRIDE)
    if channels != len(config["mean"]):
        config |= {key: (sum(config[key]) / len(config[key]),) * channels for key in ("mean", "std")}
    for side in [smaller, own] if size is None and smaller < own else [own]:
        try:
            with evaluating(model):
                found = logits_of(model(like_weights(torch.zeros(2, channels, side, side), model))).shape
        except (RuntimeError, AssertionError, ValueError) as error:
            if side == own:
                raise ValueError(
                    f"The model fails on images of {side} pixels ({error}). Give another --size."
                ) from error
        else:
            break
    if found != (2, len(folders.classes)):
        raise ValueError(f"The model must give a score for each of {len(folders.classes)} classes, not {found[1:]}.")
    return config | {"input_size": (channels, side, side)}


def _last_layer(head: nn.Module) -> nn.Linear | nn.Conv2d | None:
    return next((layer for layer in reversed(list(head.modules())) if isinstance(layer, nn.Linear | nn.Conv2d)), None)


def _is_norm(layer: nn.Module) -> bool:
    return any("Norm" in kind.__name__ for kind in type(layer).__mro__)
