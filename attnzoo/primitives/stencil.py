"""Convolutions with few output channels a group: a spatial gate's, and depthwise ones."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.primitives.routing import is_full_precision_cpu, is_stock, kernels, needs_plain_backward, plain_backward


def thin_conv(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`, by a kernel where the CPU library would leave most vector lanes idle."""
    eager = not torch.compiler.is_compiling()
    if eager and is_stock(layer) and is_full_precision_cpu(x) and _is_thin(layer, x) and _pays(x, layer.weight):
        if not torch.is_grad_enabled():
            return kernels("stencil").convolve(x, layer.weight, layer.bias)
        return _Stencil.apply(x, layer.weight, layer.bias)
    return layer(x)


def _is_thin(layer: nn.Conv2d, x: Tensor) -> bool:
    size, weight = layer.kernel_size[0], layer.weight
    geometry = (layer.kernel_size, layer.padding, layer.stride, layer.dilation, layer.padding_mode)
    return (
        size in (1, 3, 5, 7)
        and geometry == ((size, size), (size // 2, size // 2), (1, 1), (1, 1), "zeros")
        and (layer.groups == len(weight) or (layer.groups == 1 and max(weight.shape[:2]) <= 4))
        and (x.shape[1], x.dtype, x.device) == (layer.groups * weight.shape[1], weight.dtype, weight.device)
    )


def _pays(x: Tensor, weight: Tensor) -> bool:
    """The library is slow on few output channels, and on wide kernels unless for channels-last inference."""
    if weight.shape[1] == x.shape[1]:
        return x.numel() >= (32 if weight.shape[2] > 1 else 4096)
    if weight.shape[2] <= 3 or x.numel() < 1 << 16:
        return False
    return torch.is_grad_enabled() or (x.stride(1) != 1 and x.shape[3] >= 40)


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor]:
    return (F.conv2d(x, weight, bias, padding=weight.shape[2] // 2, groups=x.shape[1] // weight.shape[1]),)


class _Stencil(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(x, weight, bias)
        return kernels("stencil").convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, bias = ctx.saved_tensors
        if needs_plain_backward(grad):
            return plain_backward(_plain, (x, weight, bias), (grad,))
        flipped = weight.flip(2, 3).unflatten(0, (x.shape[1] // weight.shape[1], -1)).transpose(1, 2).flatten(0, 1)
        grad_x = kernels("stencil").convolve(grad, flipped, None)
        grad_weight, grad_bias = kernels("stencil").weight_gradients(x, grad, weight.shape)
        return grad_x, grad_weight, None if bias is None else grad_bias
