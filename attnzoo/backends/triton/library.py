"""The products that are left to the device's own library."""

from collections.abc import Sequence

import torch
from torch import Tensor


def convolution_gradients(grad: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    """The gradients of the input, weight and bias of a convolution that keeps the size, or None where not wanted."""
    padding = [weight.shape[2] // 2] * 2
    return torch.ops.aten.convolution_backward.default(
        grad, x, weight, [len(weight)], [1, 1], padding, [1, 1], False, [0, 0], 1, list(wanted)
    )
