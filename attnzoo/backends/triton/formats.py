"""Changes of memory format on a GPU, whose library would otherwise reorder half precision at every layer."""

from collections.abc import Collection

import torch
from torch import Tensor

from attnzoo.ops import layout
from attnzoo.ops.convolution import result_dtype
from attnzoo.ops.dispatch import Form
from attnzoo.ops.layout import dense


def register(devices: Collection[str], smallest: int) -> None:
    """Go to channels last at a block's start, and come back within its last addition."""
    layout.for_convolutions.register(
        Form(
            "triton",
            "channels_last",
            lambda x: dense(x, True),
            devices,
            takes=lambda x: x.ndim > 3,
            worthwhile=_is_half,
            smallest=smallest,
            compiles=True,
        )
    )
    layout.sum_laid_out_like.register(
        Form(
            "triton",
            "contiguous_sum",
            lambda x, a, b: _ContiguousSum.apply(a, b),
            devices,
            _changes_format,
            smallest=smallest,
        )
    )


def _is_half(x: Tensor) -> bool:
    return result_dtype(x).itemsize == 2


def _changes_format(x: Tensor, a: Tensor, b: Tensor) -> bool:
    return x.is_contiguous() and not a.is_contiguous()


class _ContiguousSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, a: Tensor, b: Tensor) -> Tensor:
        return torch.add(a, b, out=a.new_empty(a.shape))

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> tuple[Tensor, Tensor]:
        grad = grad.movedim(1, -1).contiguous().movedim(-1, 1)  # vmap takes no memory format
        return grad, grad
