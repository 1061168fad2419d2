"""A 3 × 3 convolution that keeps the size, with or without a ReLU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.primitives.routing import (
    define_operator,
    is_full_precision_cpu,
    is_stock,
    kernels,
    needs_plain_backward,
    plain_backward,
)


def conv3(layer: Any, x: Tensor, relu: bool = False) -> Tensor:
    """`layer(x)`, then ReLU if asked. Large channels-last CPU maps use Winograd's algorithm."""
    stock = is_stock(layer)
    suitable = stock and is_full_precision_cpu(x) and fits(layer, x) and x.dtype == layer.weight.dtype
    if suitable and x.is_contiguous(memory_format=torch.channels_last) and _pays(x, layer.weight):
        return _Winograd.apply(x, layer.weight, layer.bias, relu)
    y = layer(x)
    return F.relu(y, inplace=stock) if relu else y  # a hook may keep the convolution's output


def fits(layer: nn.Conv2d, x: Tensor) -> bool:
    """Whether `layer` is a 3 × 3 convolution with a bias that keeps the size, and can take `x`."""
    geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
    return (
        geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")
        and layer.bias is not None
        and x.ndim == 4
        and (layer.weight.shape[1:], layer.weight.device) == ((x.shape[1], 3, 3), x.device)
    )


def _pays(x: Tensor, weight: Tensor) -> bool:
    """The transforms cost the same for any width, and that of the weights for any size."""
    pixels = x.shape[0] * x.shape[2] * x.shape[3]
    narrowest, widest = min(weight.shape[0], weight.shape[1]), max(weight.shape[0], weight.shape[1])
    return narrowest >= 24 and pixels >= 6 * widest and pixels * weight.numel() >= 5e7


def _plain(x: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> tuple[Tensor]:
    y = F.conv2d(x, weight, bias, padding=1)
    return (F.relu(y) if relu else y,)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Any:
        y = torch.ops.attnzoo.conv3(x, weight, bias, relu)
        ctx.save_for_backward(x, weight, bias, y if relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, bias, y = ctx.saved_tensors
        if needs_plain_backward(grad):
            return plain_backward(_plain, (x, weight, bias, y is not None), (grad,))
        return *torch.ops.attnzoo.conv3_backward(
            x, weight, y, grad, ctx.needs_input_grad[1] or ctx.needs_input_grad[2]
        ), None


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _allocate_result(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    shape = (x.shape[0], weight.shape[0], x.shape[2], x.shape[3])
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


def allocate_convolution_grads(x: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
    """Room for the gradients of a convolution's input, weight and bias."""
    grad_x = torch.empty_like(x, memory_format=torch.channels_last)
    return [grad_x, weight.new_empty(weight.shape), weight.new_empty(weight.shape[0])]


def _forward(x: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
    return kernels("winograd").convolve(_channels_last(x), None, weight, bias.contiguous(), relu)


def _backward(x: Tensor, weight: Tensor, y: Tensor | None, grad: Tensor, trained: bool) -> list[Tensor]:
    winograd, grad = kernels("winograd"), _channels_last(grad)
    y = None if y is None else _channels_last(y)
    with torch.autocast("cpu", enabled=False):
        grad_x = winograd.convolve(grad, y, weight.flip(2, 3).transpose(0, 1), x.new_zeros(x.shape[1]), False)
        if not trained:
            return [grad_x, weight.new_zeros(weight.shape), weight.new_zeros(len(weight))]
        return [grad_x, *(tensor.contiguous() for tensor in winograd.weight_gradients(_channels_last(x), grad, y))]


define_operator("conv3(Tensor x, Tensor weight, Tensor bias, bool relu) -> Tensor", _forward, _allocate_result)
define_operator(
    "conv3_backward(Tensor x, Tensor weight, Tensor? y, Tensor grad, bool trained) -> Tensor[]",
    _backward,
    allocate_convolution_grads,
)
