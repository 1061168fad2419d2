"""Each channel's spread over space."""

import torch
from torch import Tensor

from attnzoo.ops.dispatch import operation


@operation()
def squared_difference(x: Tensor, other: Tensor) -> Tensor:
    """(x − other)²."""
    return (x - other).square()


def squarable(x: Tensor) -> Tensor:
    """`x` in a dtype that holds its squares. They overflow float16 from 256 on, and their sums much earlier."""
    if isinstance(x, Tensor) and x.dtype != torch.float16:
        return x
    return x.to(torch.promote_types(x.dtype, torch.float32))  # torch.fx's stand-in may be any dtype
