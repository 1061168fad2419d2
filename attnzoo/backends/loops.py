"""Turn a map of any rank, and tensors that broadcast against it, into a few nested loops."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from attnzoo.ops.layout import is_channels_last

Shape = tuple[int, ...]

DEPTH = 4
"""Loops inside a sample: channels and up to three spatial axes."""


def divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


def is_dense(x: Tensor) -> bool:
    """Whether `x` is contiguous or channels last."""
    return x.is_contiguous() or is_channels_last(x)


def dense_strides(shape: Sequence[int], channels_last: bool) -> Shape:
    """The strides that `dense` stands for."""
    strides, step = [0] * len(shape), 1
    for axis in reversed((0, *_order(len(shape), channels_last))):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _order(rank: int, channels_last: bool) -> Shape:
    return (*range(2, rank), 1) if channels_last else tuple(range(1, rank))


class Loops(NamedTuple):
    """The loops over one sample, from the outermost. Axes that every tensor treats alike share a loop."""

    extents: Shape
    axes: tuple[int | None, ...]
    """One of each loop's axes, or None for a loop that only makes up the number."""

    def extents_of(self, shape: Shape) -> Shape:
        """The extents of a tensor of `shape`: 1 where it is broadcast."""
        pairs = zip(self.extents, self.axes, strict=True)
        return tuple(1 if axis is None or shape[axis] == 1 else extent for extent, axis in pairs)

    def steps(self, shape: Shape) -> Shape:
        """How far a dense tensor of `shape` moves in each loop."""
        return steps_of(self.extents_of(shape))


def steps_of(extents: Sequence[int]) -> Shape:
    """The strides of a contiguous array, with 0 for an extent of 1."""
    return tuple(0 if extent == 1 else math.prod(extents[index + 1 :]) for index, extent in enumerate(extents))


def fold(shape: Shape, others: Iterable[Shape], channels_last: bool) -> Loops:
    """The loops over a dense map of `shape` and dense tensors of the shapes `others`.

    >>> fold((8, 64, 5, 7), [(8, 64, 1, 1), (8, 1, 5, 7)], channels_last=True).extents
    (1, 1, 35, 64)
    """
    others = list(others)
    extents: list[int] = []
    axes: list[int] = []
    for axis in _order(len(shape), channels_last):
        if shape[axis] == 1:
            continue
        if axes and all((other[axis] == 1) == (other[axes[-1]] == 1) for other in others):
            extents[-1] *= shape[axis]
        else:
            extents.append(shape[axis])
            axes.append(axis)
    spare = DEPTH - len(axes)
    return Loops((*[1] * spare, *extents), (*[None] * spare, *axes))
