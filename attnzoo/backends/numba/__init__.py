"""Kernels for the CPU. This file says which calls they take, and imports no compiler."""

from typing import Any

import torch
from torch import Tensor, nn

from attnzoo.backends import convolutions, gating
from attnzoo.backends.convolutions import Options
from attnzoo.ops.convolution import convolve, keeps_size, result_dtype
from attnzoo.ops.dispatch import Form
from attnzoo.ops.enlarged import convolve_enlarged

_CPU = frozenset({"cpu"})
_DTYPES = (torch.float32, torch.float64, torch.bfloat16)

for _op, _form in gating.forms("numba", _DTYPES, devices=_CPU, smallest=3 << 15):
    _op.register(_form)


def _pixels(x: Tensor) -> int:
    return x.shape[0] * x.shape[2] * x.shape[3]


def _has_our_dtypes(x: Tensor, layer: nn.Conv2d) -> bool:
    return result_dtype(x) in _DTYPES and layer.weight.dtype in _DTYPES


def _is_3_by_3(x: Tensor, layer: nn.Conv2d, *options: object) -> bool:
    return keeps_size(layer, 3) and layer.groups == 1 and _has_our_dtypes(x, layer)


def _is_large(x: Tensor, layer: nn.Conv2d, *args: object, **options: object) -> bool:
    """Whether the library takes long enough to be worth a compilation."""
    return _pixels(x) * x.shape[1] * max(x.shape[1], layer.out_channels) >= 1 << 20 or layer.weight.numel() >= 1 << 18


def _takes_winograd(x: Tensor, layer: nn.Conv2d, relu: bool = False) -> bool:
    return _is_3_by_3(x, layer) and x.is_contiguous(memory_format=torch.channels_last)


def _enlarged(x: Tensor, layer: nn.Conv2d, scale: int) -> tuple[Tensor, ...]:
    return tuple(convolutions.run("numba.enlarged", x, layer, Options(True, scale)))


def _is_thin(x: Tensor, layer: nn.Conv2d, relu: bool = False) -> bool:
    size, outputs = layer.kernel_size[0], layer.out_channels
    thin = layer.groups == outputs or (layer.groups == 1 and max(layer.in_channels, outputs) <= 4)
    return thin and not relu and size <= 7 and keeps_size(layer, size) and _has_our_dtypes(x, layer)


def _stencil_gains(x: Tensor, layer: nn.Conv2d, relu: bool = False) -> bool:
    """The library is slow on few output channels, and on wide kernels unless for channels-last inference."""
    if layer.groups == 1:
        return True
    if layer.kernel_size[0] <= 3 or x.numel() < 1 << 16:
        return False
    return torch.is_grad_enabled() or (x.stride(1) != 1 and x.shape[3] >= 40)


def _is_planar_1_by_1(x: Tensor, layer: nn.Conv2d, relu: bool = False) -> bool:
    exact = result_dtype(x) == layer.weight.dtype in (torch.float32, torch.float64)
    return x.stride(1) != 1 and not relu and keeps_size(layer, 1) and layer.groups == 1 and exact


def _has_long_planes(x: Tensor, layer: nn.Conv2d, relu: bool = False) -> bool:
    return x.shape[2] * x.shape[3] >= 24 and _pixels(x) >= 150


def _register_convolution(name: str, **conditions: Any) -> None:
    def run(x: Tensor, layer: nn.Conv2d, relu: bool = False) -> Tensor:
        return convolutions.run(f"numba.{name}", x, layer, Options(relu, 0))[0]

    convolve.register(Form("numba", name, run, _CPU, **conditions))


_register_convolution("stencil", takes=_is_thin, worthwhile=_stencil_gains, smallest=3000)
_register_convolution("winograd", takes=_takes_winograd, worthwhile=_is_large, smallest=3000, compiles=True)
_register_convolution("pointwise", takes=_is_planar_1_by_1, worthwhile=_has_long_planes, smallest=3 << 15)
convolve_enlarged.register(Form("numba", "enlarged", _enlarged, _CPU, _is_3_by_3, _is_large, 3000, compiles=True))
