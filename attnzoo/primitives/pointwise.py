"""A 1 × 1 convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnzoo.primitives.routing import is_full_precision_cpu, is_stock, kernels, needs_plain_backward, plain_backward


def pointwise(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`, by a kernel for large CPU maps that are not channels last."""
    if not torch.compiler.is_compiling() and is_full_precision_cpu(x) and is_stock(layer) and _pays(x, layer):
        weight = layer.weight
        fits = (weight.shape[1:], weight.dtype, weight.device) == ((x.shape[1], 1, 1), x.dtype, x.device)
        if fits and (layer.stride, layer.padding) == ((1, 1), (0, 0)) and x.stride(1) != 1:
            if not torch.is_grad_enabled():
                return kernels("pointwise").convolve(x.contiguous(), weight.flatten(1), layer.bias)
            return _Pointwise.apply(x, weight, layer.bias)
    return layer(x)


def _pays(x: Tensor, layer: Any) -> bool:
    return x.shape[2] * x.shape[3] >= 24 and x.shape[0] * x.shape[2] * x.shape[3] >= 150


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor]:
    return (F.conv2d(x, weight, bias),)


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(x, weight, bias)
        return kernels("pointwise").convolve(x.contiguous(), weight.flatten(1), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, bias = ctx.saved_tensors
        if needs_plain_backward(grad):
            return plain_backward(_plain, (x, weight, bias), (grad,))
        grad = grad.contiguous()
        grad_x = kernels("pointwise").convolve(grad, weight.flatten(1).T, None) if ctx.needs_input_grad[0] else None
        grad_weight = kernels("pointwise").weight_gradient(x.contiguous(), grad).view_as(weight)
        return grad_x, grad_weight, None if bias is None else grad.sum((0, 2, 3))
