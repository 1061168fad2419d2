"""Take any module for a network that enlarges images."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from attnzoo.integrations.spandrel import is_descriptor
from attnzoo.sr.models import Network
from attnzoo.sr.pretrained import Pretrained
from attnzoo.sr.resize import Bicubic
from attnzoo.utils.devices import is_out_of_memory

_PROBE_SIDE = 64


def as_upscaler(model: object, scale: int | None = None) -> tuple[nn.Module, int]:
    """The module, and how many times it enlarges, which must be `scale` if that is given."""
    if is_descriptor(model):
        model = Pretrained(model)
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"The model must be a torch.nn.Module, got {type(model).__name__}. Open a file with sr.load_model."
        )
    # In other people's networks an attribute called `scale` can mean anything.
    actual = model.scale if isinstance(model, Network | Bicubic) else _measure_scale(model)
    if scale not in (None, actual):
        raise ValueError(f"The network enlarges × {actual}, not × {scale}. Leave the scale out.")
    return model, actual


def like_weights(image: Tensor, model: nn.Module) -> Tensor:
    """`image` on the model's device, in its precision."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return image.to(next((tensor for tensor in tensors if tensor.is_floating_point()), image)).contiguous()


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients, then every module back as it was."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(modes[model])  # some networks fuse layers for inference, and undo that here
        for module, mode in modes.items():
            module.training = mode


def _measure_scale(model: nn.Module) -> int:
    image = like_weights(torch.full((1, 3, _PROBE_SIDE, _PROBE_SIDE), 0.5), model)
    needed = f"{type(model).__name__} must turn N × 3 × H × W into a tensor a whole number of times as high and wide"
    try:
        with evaluating(model):
            result = model(image)
    except (RuntimeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        if type(declared := getattr(model, "scale", None)) is int:  # it may take only certain sizes
            return declared
        raise ValueError(f"{needed}, and fails on {tuple(image.shape)}: {error}") from error
    shape = tuple(result.shape) if isinstance(result, Tensor) else ()
    scale = shape[-1] // _PROBE_SIDE if shape else 0
    if not scale or shape != (1, 3, scale * _PROBE_SIDE, scale * _PROBE_SIDE):
        raise ValueError(f"{needed}, and turns {tuple(image.shape)} into {shape or type(result).__name__}.")
    return scale
