"""Each channel's spread over space."""

import torch
from torch import Tensor

from attnzoo.ops.dispatch import operation


@operation()
def squared_difference(x: Tensor, other: Tensor) -> Tensor:
    """(x − other)²."""
    return (x - other).square()


def squared_deviations(x: Tensor) -> tuple[Tensor, Tensor]:
    """The spatial mean, and each value's squared distance from it, in at least float32.

    Squares overflow float16 from 256 on, and their sums much earlier.
    """
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = x.mean((2, 3), keepdim=True)
    return mean, squared_difference(x, mean)
