"""The two passes over a map that a back end supplies, and from which all pooling and gating is built.

Every tensor has the map's rank and samples, and broadcasts against it. Arithmetic is in at least float32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from attnzoo.backends.loops import Shape
from attnzoo.ops.layout import dense

MOST_TERMS, MOST_SUMS = 3, 2

Kind = tuple[Shape, torch.dtype] | None
Kinds = tuple[Kind, ...]


class Term(NamedTuple):
    """incoming · gate · other, where incoming = source + (tie wherever x · gate == peak)."""

    source: Tensor
    gate: Tensor | None = None
    other: Tensor | None = None
    peak: Tensor | None = None
    tie: Tensor | None = None


class Sum(NamedTuple):
    """scale · Σ value · factor, over the axes on which `shape` is 1."""

    shape: Shape
    factor: Tensor | None = None
    scale: float = 1.0


class Peak(NamedTuple):
    """The greatest value over the axes on which `shape` is 1, and if `counted`, how many values equal it."""

    shape: Shape
    counted: bool


class Like(NamedTuple):
    """How a dense map is laid out."""

    shape: Shape
    dtype: torch.dtype
    channels_last: bool

    @classmethod
    def of(cls, x: Tensor) -> "Like":
        return cls(x.shape, x.dtype, not x.is_contiguous())

    def conform(self, x: Tensor) -> Tensor:
        """`x` in this memory format."""
        return dense(x, self.channels_last)

    def conform_all(self, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        """Those of `tensors` that are there, in this memory format."""
        return [dense(tensor, self.channels_last) for tensor in tensors if tensor is not None]


class Passes(Protocol):
    """A module of kernels."""

    def spread(self, like: Like, terms: Sequence[Term], x: Tensor | None) -> Tensor:
        """The sum of up to `MOST_TERMS` terms. `x` is given if one of them has a peak."""

    def reduce(self, like: Like, x: Tensor, term: Term | None, sums: Sequence[Sum], peak: Peak | None) -> list[Tensor]:
        """Up to `MOST_SUMS` sums, then the peak and its count, of value = x · the term's incoming."""


def kinds_of(tensors: Sequence[Tensor | None]) -> Kinds:
    """Their shapes and dtypes: all that a plan depends on, or a backward kernel assumes."""
    return tuple([None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors])


def filled(items: Sequence[Any], count: int) -> list[Any]:
    """`items` in a kernel's `count` slots, with None in those left over."""
    return [*items, *[None] * (count - len(items))]


def exact_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that kernels compute in, and return statistics in."""
    return dtype if dtype == torch.float64 else torch.float32


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without the microsecond that it takes to do nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def merge_parts(sums: Sequence[Tensor], peaks: Sequence[Tensor], rank: int) -> list[Tensor]:
    """Finish statistics that have a leading axis of partial results. `peaks` may be followed by their counts."""
    results = [partial.sum(0) if partial.ndim > rank else partial for partial in sums]
    if not peaks or peaks[0].ndim == rank:
        return [*results, *peaks]
    peak = peaks[0].amax(0)
    return [*results, peak, *((counts * (peaks[0] == peak)).sum(0) for counts in peaks[1:])]
