"""Convolve an enlarged map and reduce it back to the input's size: RSAM's up path."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.primitives.conv3 import allocate_convolution_grads, fits
from attnzoo.primitives.resampling import resize
from attnzoo.primitives.routing import (
    define_operator,
    is_stock,
    kernels,
    may_rewrite,
    needs_plain_backward,
    plain_backward,
)


def convolve_enlarged(x: Tensor, conv: nn.Conv2d, scale: int) -> tuple[Tensor, Tensor, Tensor]:
    """With f = relu(conv(x resized `scale` times)), three maps at the size of `x`.

    They are f resized back, and its mean and maximum over channels and scale × scale windows.
    """
    if not (may_rewrite(x) and x.is_cpu and is_stock(conv) and fits(conv, x) and _pays(x, scale)):
        return _plain(x, conv, scale)
    dtype = x.dtype
    if torch.is_autocast_enabled("cpu") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
    elif dtype != conv.weight.dtype:
        return _plain(x, conv, scale)  # for torch's own error
    assert conv.bias is not None  # `fits` has checked
    inputs = [tensor.to(torch.promote_types(dtype, torch.float32)) for tensor in (x, conv.weight, conv.bias)]
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    features, mean, peak = _ConvolveEnlarged.apply(*inputs, scale, training)
    return features.to(dtype), mean.to(dtype), peak.to(dtype)


def _pays(x: Tensor, scale: int) -> bool:
    """Rearranging the weights costs more than enlarging a map of few pixels and many channels."""
    return x.shape[0] * x.shape[2] * x.shape[3] * (scale * scale - 1) >= x.shape[1]


def _plain(x: Tensor, conv: Callable[[Tensor], Tensor], scale: int) -> tuple[Tensor, Tensor, Tensor]:
    height, width = x.shape[2], x.shape[3]
    features = F.relu(conv(resize(x, (scale * height, scale * width))))
    windows = (x.shape[0], 1, height, scale, width, scale)
    mean = features.mean(1).reshape(windows).mean((3, 5))
    peak = features.amax(1).reshape(windows).amax((3, 5))
    return resize(features, (height, width)), mean, peak


def _plain_from_weights(x: Tensor, weight: Tensor, bias: Tensor, scale: int) -> tuple[Tensor, ...]:
    return _plain(x, lambda enlarged: F.conv2d(enlarged, weight, bias, padding=1), scale)


class _ConvolveEnlarged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, scale: int, training: bool) -> Any:
        features, mean, peak, signs, argmax = torch.ops.attnzoo.enlarged(x, weight, bias, scale, training)
        ctx.scale = scale
        ctx.save_for_backward(x, weight, bias, signs, argmax)
        return features, mean, peak

    @staticmethod
    def backward(ctx: Any, grad_features: Tensor, grad_mean: Tensor, grad_peak: Tensor) -> Any:
        x, weight, bias, signs, argmax = ctx.saved_tensors
        grads = [grad_features, grad_mean, grad_peak]
        if needs_plain_backward(*grads):
            return *plain_backward(_plain_from_weights, (x, weight, bias, ctx.scale), grads), None
        return *torch.ops.attnzoo.enlarged_backward(x, weight, ctx.scale, [signs, argmax], grads), None, None


def _allocate_results(x: Tensor, weight: Tensor, bias: Tensor, scale: int, training: bool) -> list[Tensor]:
    samples, _, height, width = x.shape
    hidden, kept = weight.shape[0], samples if training else 0
    return [
        torch.empty(
            (samples, hidden, height, width), dtype=x.dtype, device=x.device, memory_format=torch.channels_last
        ),
        x.new_empty(samples, 1, height, width),
        x.new_empty(samples, 1, height, width),
        x.new_empty(kept, height, width, (hidden + 15) // 16, scale * scale, dtype=torch.int16),
        x.new_empty(kept, height, width, dtype=torch.int32),
    ]


def _forward(x: Tensor, weight: Tensor, bias: Tensor, scale: int, training: bool) -> list[Tensor]:
    results = _allocate_results(x, weight, bias, scale, training)
    kernels("enlarged").forward(x, weight, bias, scale, results)
    return results


def _backward(x: Tensor, weight: Tensor, scale: int, saved: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    results = allocate_convolution_grads(x, weight)
    kernels("enlarged").backward(x, weight, scale, saved, grads, results)
    return results


define_operator(
    "enlarged(Tensor x, Tensor weight, Tensor bias, int scale, bool training) -> Tensor[]", _forward, _allocate_results
)
define_operator(
    "enlarged_backward(Tensor x, Tensor weight, int scale, Tensor[] saved, Tensor[] grads) -> Tensor[]",
    _backward,
    allocate_convolution_grads,
)
