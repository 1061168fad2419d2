"""Open the networks that spandrel knows. It recognises each by its weights."""

import os
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor, nn

from attnzoo.utils.messages import import_extra

if TYPE_CHECKING:
    from spandrel import ImageModelDescriptor

SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors")


def is_descriptor(value: object) -> "TypeGuard[ImageModelDescriptor[nn.Module]]":
    """Whether `value` is spandrel's description of a network from image to image."""
    return "spandrel" in sys.modules and isinstance(value, sys.modules["spandrel"].ImageModelDescriptor)


def read_weights(path: Path) -> dict[str, Tensor]:
    """The state dict in a file, from under whatever key its trainer put it. Pickles may hold only tensors."""
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path} is not a checkpoint: its name must end in one of {', '.join(SUFFIXES)}.")
    loader = import_extra("spandrel", "sr").ModelLoader()
    try:
        return loader.load_state_dict_from_file(path)
    except (
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        TypeError,
        AttributeError,
        LookupError,
        ValueError,
    ) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"{path} is damaged, or holds more than weights ({cause}). Download it again, or save its state_dict()."
        ) from error


def recognise(weights: Mapping[str, Tensor], source: str | os.PathLike[str]) -> "ImageModelDescriptor[nn.Module]":
    """The network that `weights` belong to, with them loaded."""
    spandrel = import_extra("spandrel", "sr")
    try:
        with torch.random.fork_rng([]):
            descriptor = spandrel.ModelLoader().load_from_state_dict(dict(weights))
    except (spandrel.UnsupportedModelError, RuntimeError, LookupError) as error:
        raise ValueError(
            f"{os.fspath(source)} was not saved by attnzoo, and spandrel finds no network that its weights fit. "
            "Build the network yourself: in a command, as file.py:factory."
        ) from error
    if not is_descriptor(descriptor):
        raise ValueError(f"{os.fspath(source)} holds {descriptor.architecture.name}, which needs a mask as well.")
    return descriptor


def caller(descriptor: "ImageModelDescriptor[nn.Module]") -> Callable[[nn.Module, Tensor], Tensor]:
    """How the network takes an image. Calling the descriptor itself would turn gradients off."""
    return descriptor._call_fn
