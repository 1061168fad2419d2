"""The two passes in plain torch: what a kernel is checked against, and what runs if it fails."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnzoo.backends.loops import Shape
from attnzoo.backends.passes import Like, Peak, Sum, Term, exact_dtype


def spread(like: Like, terms: Sequence[Term], x: Tensor | None) -> Tensor:
    """See `Passes`."""
    total = sum(_times(_incoming(term, x), term.gate, term.other) for term in terms)
    return like.conform(torch.as_tensor(total).expand(like.shape).to(like.dtype))


def reduce(like: Like, x: Tensor, term: Term | None, sums: Sequence[Sum], peak: Peak | None) -> list[Tensor]:
    """See `Passes`."""
    values = _times(x, term and _incoming(term, x))
    results = [_times(values, total.factor).sum_to_size(total.shape) * total.scale for total in sums]
    if peak is not None:
        results.append(values.amax(_reduced(peak.shape), keepdim=True))
        if peak.counted:
            results.append((values == results[-1]).to(values.dtype).sum_to_size(peak.shape))
    return results


def _reduced(shape: Shape) -> Shape:
    return tuple(axis for axis, size in enumerate(shape) if size == 1)


def _times(x: Tensor, *factors: Tensor | None) -> Tensor:
    x = x.to(exact_dtype(x.dtype))
    for factor in factors:
        x = x if factor is None else x * factor
    return x


def _incoming(term: Term, x: Tensor | None) -> Tensor:
    if x is None or term.peak is None or term.tie is None:
        return _times(term.source)
    return _times(term.source) + torch.where(_times(x, term.gate) == term.peak, term.tie, 0)
