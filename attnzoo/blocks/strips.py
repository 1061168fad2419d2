"""Coordinate gating: one mean and one gate along each spatial axis, as CA and EMA use them."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from attnzoo.ops.dispatch import Map
from attnzoo.ops.gating import gated, means, scale

_OTHER_AXES = {2: ((3,), (2,)), 3: ((3, 4), (2, 4), (2, 3))}


def pool_strips(x: Tensor, y: Map, dims: int, along: int) -> Tensor:
    """For each axis, the mean over the others; laid end to end on the axis `along`. `y` is `shared(x)`."""
    if dims == 1:
        return x
    strips = means(y, *_OTHER_AXES[dims])
    return torch.cat([turned(strip, axis, along) for axis, strip in enumerate(strips, 2)], along)


def split_strips(x: Tensor, strips: Tensor, dims: int, along: int) -> list[Tensor]:
    """The part of `strips` for each spatial axis of `x`, still on the axis `along`."""
    parts = strips.split([x.shape[2 + index] for index in range(dims)], along)
    return [parts[index] for index in range(dims)]


def turned(strip: Tensor, axis: int, other: int) -> Tensor:
    """`strip` with two axes swapped."""
    return strip if axis == other else strip.transpose(axis, other)


def gate_by_strips(y: Map, gates: Sequence[Tensor]) -> Tensor:
    """`y` times every gate. All but the last are multiplied first, while they are small."""
    return scale(gated(y, functools.reduce(torch.mul, gates[:-1])) if len(gates) > 1 else y, gates[-1])
