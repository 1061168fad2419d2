"""Run a block on a module's input, as on a skip connection."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.injection.places import Argument, Place
from attnzoo.injection.quantisation import requantised

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def refine_argument(
    refine: Callable[[Tensor], Tensor], place: Place, argument: Argument, given: Arguments
) -> Arguments:
    """A call's arguments, after `refine` on the one that `argument` names."""
    (args, kwargs), position = given, argument.position
    if position is not None and position < len(args):
        return (*args[:position], _refined(refine, place, argument, args[position]), *args[position + 1 :]), kwargs
    if argument.name in kwargs:
        return args, {**kwargs, argument.name: _refined(refine, place, argument, kwargs[argument.name])}
    return given


def _refined(refine: Callable[[Tensor], Tensor], place: Place, argument: Argument, x: Tensor | None) -> Tensor | None:
    if x is None:  # an optional skip
        return None
    if argument.maker is not None:
        original = x.clone()
        _overwrite(x, refine(original), place.path)
        return original
    if isinstance(x, Tensor) and x.is_quantized:
        return requantised(cast(Tensor, _refined(refine, place, argument, x.dequantize())), like=x)
    if place.channels == argument.width:
        return refine(x)
    # `split` refuses a width that pruning has changed, after which the skip's channels are unknown.
    sizes = [argument.start, place.channels, argument.width - argument.start - place.channels]
    axis = place.channel_axis - place.rank
    parts = x.split(sizes, axis)
    joined = [refine(parts[index]) if index == 1 else parts[index] for index in range(3) if sizes[index]]
    return torch.cat(joined, axis)


@torch.fx.has_side_effect
def _overwrite(skip: Tensor, gated: Tensor, site: str) -> None:
    """The host keeps `skip` for its decoder, and adds it there where no module sees it."""
    if not torch.compiler.is_compiling() and compat.running_node_number() is not None:
        raise RuntimeError(
            f"Gradient checkpointing of {site} would hide the block on its skip connection. "
            "Pass the skip through an nn.Identity in the decoder, and inject again."
        )
    skip.copy_(gated)


torch.fx.wrap("_overwrite")


def copy_output(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
    """The forward hook on a skip's maker, whose last layer may need its own result for backward."""
    return output.clone()


copy_output.part_of_model = True  # type: ignore[attr-defined]
