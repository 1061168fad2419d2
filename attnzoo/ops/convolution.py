"""Call a convolution layer."""

from collections.abc import Callable, Hashable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.ops.dispatch import operation
from attnzoo.ops.safety import CONVOLUTIONS, Conv, is_stock, tensors_of

MOST_WITHOUT_LIBRARY = 20480
"""Up to this size, torch keeps a lone sample from its CPU library."""


def result_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a convolution of `x` computes in, under autocast or not."""
    device = "cpu" if x.is_cpu else x.device.type
    has_autocast = device == "cpu" or torch.amp.is_autocast_available(device)
    if has_autocast and torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return x.dtype


def keeps_size(layer: Conv, size: int) -> bool:
    """Whether `layer` has a kernel of `size` along each axis, and zero padding that keeps the map's size."""
    rank = len(layer.kernel_size)
    geometry = (layer.kernel_size, layer.padding, layer.stride, layer.dilation, layer.padding_mode)
    return geometry == ((size,) * rank, (size // 2,) * rank, (1,) * rank, (1,) * rank, "zeros") and size % 2 == 1


def is_dense_3(layer: Conv) -> bool:
    """Whether `layer` keeps the size, with a kernel of 3 and no groups."""
    return keeps_size(layer, 3) and layer.groups == 1


def fits(x: Tensor, layer: Conv, *args: object, **options: object) -> bool:
    """Whether the layer's tensors are what it declares, and torch would take them with `x`."""
    if not 2 < x.ndim < 6 or type(layer) is not CONVOLUTIONS[x.ndim - 3] or x.shape[1] != layer.in_channels:
        return False
    weight, bias = tensors_of(layer)
    if weight is None or weight.shape != (layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size):
        return False
    if bias is not None and (bias.shape != (layer.out_channels,) or bias.dtype != weight.dtype):
        return False
    return weight.dtype == x.dtype or result_dtype(weight) == result_dtype(x)


def _describe(x: Tensor, layer: Conv, relu: bool = False) -> Hashable:
    if type(layer) not in CONVOLUTIONS or x.is_nested or x.layout is not torch.strided:
        return None
    geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.padding_mode, layer.groups)
    weight = tensors_of(layer)[0]
    return x.shape, x.stride(), x.device, x.dtype, result_dtype(x), weight.dtype, layer.out_channels, geometry, relu


@operation(fits, _describe)
def convolve(x: Tensor, layer: nn.Module, relu: bool = False) -> Tensor:
    """`layer(x)`, then a ReLU if asked."""
    y = call(x, layer)
    return F.relu(y, inplace=compat.COMPLETE and is_stock(layer)) if relu else y  # a hook may keep `y`


def call(x: Tensor, layer: Callable[[Tensor], Tensor]) -> Tensor:
    """`layer(x)`, in plain torch."""
    if isinstance(layer, nn.Conv3d) and _trains_in_half_on_cpu(x):
        sides = zip(x.shape[2:], layer.kernel_size, layer.dilation, strict=True)
        if any(side <= (size - 1) * step for side, size, step in sides):
            return _in_float32(x, layer)
    return layer(x)


def convolve_dilated(x: Tensor, layer: nn.Module) -> Tensor:
    """`layer(x)` for a dilated depthwise layer."""
    return _in_float32(x, layer) if _trains_in_half_on_cpu(x) else layer(x)


def _trains_in_half_on_cpu(x: Tensor) -> bool:
    return isinstance(x, Tensor) and x.is_cpu and result_dtype(x).itemsize == 2 and torch.is_grad_enabled()


def _in_float32(x: Tensor, layer: nn.Module) -> Tensor:
    """In half precision, torch's CPU library gets some weight gradients wrong, or crashes.

    Those are of dilated depthwise layers, and of volumes that are thinner than the kernel.
    """
    weights = {name: weight.float() for name, weight in layer.named_parameters()}
    with torch.autocast("cpu", enabled=False):
        y = torch.func.functional_call(layer, weights, x.float())
    return y.to(result_dtype(x))
