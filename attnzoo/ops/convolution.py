"""Call a convolution layer."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.ops.dispatch import operation
from attnzoo.ops.safety import is_stock, tensors_of


def result_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a convolution of `x` computes in, under autocast or not."""
    device = "cpu" if x.is_cpu else x.device.type
    has_autocast = device == "cpu" or torch.amp.is_autocast_available(device)
    if has_autocast and torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return x.dtype


def keeps_size(layer: nn.Conv2d, size: int) -> bool:
    """Whether `layer` is a `size` × `size` convolution whose zero padding keeps the map's size."""
    geometry = (layer.kernel_size, layer.padding, layer.stride, layer.dilation, layer.padding_mode)
    return geometry == ((size, size), (size // 2, size // 2), (1, 1), (1, 1), "zeros") and size % 2 == 1


def fits(x: Tensor, layer: nn.Conv2d, *args: object, **options: object) -> bool:
    """Whether the layer's tensors are what it declares, and torch would take them with `x`."""
    if type(layer) is not nn.Conv2d or x.ndim != 4 or x.shape[1] != layer.in_channels:
        return False
    weight, bias = tensors_of(layer)
    if weight is None or weight.shape != (layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size):
        return False
    if bias is not None and (bias.shape != (layer.out_channels,) or bias.dtype != weight.dtype):
        return False
    return weight.dtype == x.dtype or result_dtype(weight) == result_dtype(x)


def _describe(x: Tensor, layer: nn.Module, relu: bool = False) -> Hashable:
    if type(layer) is not nn.Conv2d or x.is_nested or x.layout is not torch.strided:
        return None
    geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.padding_mode, layer.groups)
    weight = tensors_of(layer)[0]
    return x.shape, x.stride(), x.device, x.dtype, result_dtype(x), weight.dtype, layer.out_channels, geometry, relu


@operation(fits, _describe)
def convolve(x: Tensor, layer: nn.Module, relu: bool = False) -> Tensor:
    """`layer(x)`, then a ReLU if asked."""
    y = layer(x)
    return F.relu(y, inplace=compat.COMPLETE and is_stock(layer)) if relu else y  # a hook may keep `y`


def convolve_dilated(x: Tensor, layer: nn.Module) -> Tensor:
    """`layer(x)` for a dilated depthwise layer."""
    # In half precision, torch's CPU library gets such a layer's weight gradient wrong, or crashes.
    if isinstance(x, Tensor) and x.is_cpu and x.dtype.itemsize == 2 and torch.is_grad_enabled():
        weights = {name: weight.float() for name, weight in layer.named_parameters()}
        with torch.autocast("cpu", enabled=False):
            return torch.func.functional_call(layer, weights, x.float()).to(x.dtype)
    return layer(x)
