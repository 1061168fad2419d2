"""Run a block on the real tokens of padded sequences.

The built-in blocks get a batch of fixed shape, whose padding is filled so that their statistics
come out as those of the real tokens. That needs no loop and no copy to the CPU, and so compiles.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attnzoo.blocks import CCA, ECA, GC, PA, SE, SimAM


def run_padded(block: nn.Module, x: Tensor, real: Tensor) -> Tensor:
    """`block` on each sequence of `x`, N × C × L, as if it were alone. Padding passes unchanged."""
    fill = _FILLS.get(type(block))
    if fill is None:
        return _one_by_one(block, x, real)
    real = real.unsqueeze(1)
    y = block(fill(block, torch.where(real, x, 0), real).to(x.dtype).unsqueeze(-1))
    return torch.where(real, y[:, :, : x.shape[2], 0], x)


def _one_by_one(block: nn.Module, x: Tensor, real: Tensor) -> Tensor:
    samples = []
    for sample, mask in zip(x, real, strict=True):
        index = mask.nonzero().squeeze(1)
        if torch.compiler.is_compiling() or len(index):
            y = block(sample.index_select(1, index)[None, :, :, None])[0, :, :, 0]
            sample = sample.to(y.dtype).index_copy(1, index, y)
        samples.append(sample)
    return torch.stack(samples)


def _count(real: Tensor) -> Tensor:
    return real.sum(2, keepdim=True).clamp(min=1)


def _mean(x: Tensor, real: Tensor) -> Tensor:
    return x.sum(2, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32)) / _count(real)


def _same_mean(block: nn.Module, x: Tensor, real: Tensor) -> Tensor:
    return torch.where(real, x, _mean(x, real))


def _same_variance(x: Tensor, real: Tensor, correction: int) -> Tensor:
    """Padding at the mean dilutes the variance. Two more tokens, one on each side of the mean, make up for it."""
    mean = _mean(x, real)
    filled = torch.where(real, x, mean)
    variance = (filled - mean).square().sum(2, keepdim=True) / (_count(real) - correction).clamp(min=1)
    offset = (variance * (x.shape[2] + 2 - _count(real)) / 2).clamp(min=1e-30).sqrt()
    return torch.cat([filled, mean - offset, mean + offset], 2)


def _same_context(block: Any, x: Tensor, real: Tensor) -> Tensor:
    """Copies of a weighted mean leave it as it is, whatever weight they get."""
    scores = block.score(x.mT).mT
    weights = scores.masked_fill(~real, torch.finfo(scores.dtype).min).softmax(2)
    return torch.where(real, x, (x * weights).sum(2, keepdim=True))


_FILLS: dict[type, Callable[[Any, Tensor, Tensor], Tensor]] = {
    SE: _same_mean,
    ECA: _same_mean,
    PA: lambda block, x, real: x,
    CCA: lambda block, x, real: _same_variance(x, real, correction=0),
    SimAM: lambda block, x, real: _same_variance(x, real, correction=1),
    GC: _same_context,
}
