"""Run a block on the real tokens of padded sequences.

The built-in blocks get a batch of fixed shape, whose padding is filled so that their statistics
come out as those of the real tokens. That needs no loop and no copy to the CPU, and so compiles.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from attnzoo.blocks import CCA, ECA, GC, PA, SE, SimAM


def run_padded(block: nn.Module, x: Tensor, real: Tensor, spatial_dims: int) -> Tensor:
    """`block`, which takes `spatial_dims` axes, on each sequence of `x`, N × C × L, as if it were alone.

    `real` comes from `conventions.real_positions`. Padding passes unchanged.
    """

    def run(signal: Tensor) -> Tensor:
        return block(signal[(..., *[None] * (spatial_dims - 1))]).flatten(2)

    fill = _FILLS.get(type(block))
    if fill is None or real.dtype != torch.bool:
        return torch.stack([_one_by_one(run, row, numbers) for row, numbers in zip(x, real, strict=True)])
    real = real.unsqueeze(1)
    y = run(fill(block, torch.where(real, x, 0), real).to(x.dtype))
    return torch.where(real, y[:, :, : x.shape[2]], x)


def _one_by_one(run: Callable[[Tensor], Tensor], row: Tensor, numbers: Tensor) -> Tensor:
    result = row
    for tokens in [numbers] if numbers.dtype == torch.bool else numbers == numbers[numbers > 0].unique()[:, None]:
        index = tokens.nonzero().squeeze(1)
        if torch.compiler.is_compiling() or len(index):
            result = result.index_copy(1, index, run(row.index_select(1, index)[None])[0].to(row.dtype))
    return result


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


def _same_context(block: GC, x: Tensor, real: Tensor) -> Tensor:
    """Copies of a weighted mean leave it as it is, whatever weight they get."""
    scores = block.score(x.mT).mT
    weights = scores.masked_fill(~real, torch.finfo(scores.dtype).min).softmax(2)
    return torch.where(real, x, (x * weights).sum(2, keepdim=True))


_FILLS: dict[type, Callable[..., Tensor]] = {
    SE: _same_mean,
    ECA: _same_mean,
    PA: lambda block, x, real: x,
    CCA: lambda block, x, real: _same_variance(x, real, correction=0),
    SimAM: lambda block, x, real: _same_variance(x, real, correction=1),
    GC: _same_context,
}
