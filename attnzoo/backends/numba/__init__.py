"""Kernels for the CPU. This file says which calls they take, and imports no compiler."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnzoo.backends import convolutions, gating
from attnzoo.backends.autograd import is_training
from attnzoo.backends.convolutions import Options
from attnzoo.backends.passes import converted
from attnzoo.backends.slices import by_slices, enlarged_by_slices
from attnzoo.ops.convolution import MOST_WITHOUT_LIBRARY, convolve, is_dense_3, keeps_size, result_dtype
from attnzoo.ops.dispatch import Deferred, Form, Map
from attnzoo.ops.enlarged import convolve_enlarged
from attnzoo.ops.gating import Axes, mean
from attnzoo.ops.safety import Conv, tensors_of

_CPU = frozenset({"cpu"})
_DTYPES = (torch.float32, torch.float64, torch.bfloat16)
# With AMX the library multiplies bfloat16 several times as fast as vectors can.
_HAS_MATRIX_UNITS = bool(torch.cpu.get_capabilities().get("amx_bf16"))

# Below these sizes, launching from Python costs more than it saves. Inference saves fewer passes over the map,
# and a lone product gains only through huge pages.
_SMALLEST_IN_TRAINING = 3 << 15
_SMALLEST_IN_INFERENCE = {
    "share": math.inf,
    "defer": 3 << 17,
    "scale": 1 << 21,
    "mean": 3 << 17,
    "means": 3 << 15,
    "mean_and_max": 3 << 17,
    "gated_sum": 1 << 16,
}


def _mean_gains(x: Map, axes: Axes) -> bool:
    """Torch takes one mean of a float32 map as fast as memory allows."""
    return isinstance(x, Deferred) or x.itemsize == 2 or is_training(x)


for _op, _form in gating.forms("numba", _DTYPES):
    _form = replace(_form, smallest=_SMALLEST_IN_TRAINING, smallest_in_inference=_SMALLEST_IN_INFERENCE[_form.name])
    _op.register(replace(_form, devices=_CPU, worthwhile=_mean_gains if _op is mean else _form.worthwhile))


def _pixels(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def _has_our_dtypes(x: Tensor, layer: Conv) -> bool:
    return result_dtype(x) in _DTYPES and tensors_of(layer)[0].dtype in _DTYPES


def _is_large(x: Tensor, layer: Conv) -> bool:
    """Whether the library takes long enough to be worth a compilation."""
    channels, outputs = layer.in_channels, layer.out_channels
    pixels = _pixels(x) * (6 if x.ndim == 5 else 1)  # a volume has three times the taps, and the library is slower
    return pixels * channels * max(channels, outputs) >= 3 << 20 or channels * outputs >= 1 << 16


def _winograd_gains(x: Tensor, layer: Conv, relu: bool = False) -> bool:
    return _is_large(x, layer) and not (_HAS_MATRIX_UNITS and result_dtype(x) == torch.bfloat16)


def _enlarged_gains(x: Tensor, layer: Conv, scale: int) -> bool:
    return _is_large(x, layer) and not (_HAS_MATRIX_UNITS and result_dtype(x) == torch.bfloat16 and scale <= 2)


def _takes_winograd(x: Tensor, layer: Conv, relu: bool = False) -> bool:
    planar = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return planar and is_dense_3(layer) and _has_our_dtypes(x, layer)


def _takes_slices(x: Tensor, layer: Conv, relu: bool = False) -> bool:
    return x.ndim == 5 and x.stride(1) == 1 and is_dense_3(layer) and _has_our_dtypes(x, layer)


def _slices_gain(x: Tensor, layer: Conv, relu: bool = False) -> bool:
    """Torch keeps its fast library from a lone volume of modest size. Elsewhere that is as fast, with less memory."""
    is_modest = x.ndim == 5 and len(x) == 1 and x.shape[:4].numel() <= MOST_WITHOUT_LIBRARY
    return is_modest and result_dtype(x).itemsize > 2 and _is_large(x, layer)


def _winograd_by_slices(x: Tensor, layer: Conv, relu: bool = False) -> Tensor:
    weight, bias = tensors_of(layer)

    def planar(x: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return convolutions.run("numba.winograd", x, weight, bias, Options(relu, 0))

    return by_slices(planar, converted(x, result_dtype(x)), weight)[0]


def _takes_enlarged(x: Tensor, layer: Conv, scale: int) -> bool:
    dtypes = {result_dtype(x), tensors_of(layer)[0].dtype}
    return x.ndim > 3 and is_dense_3(layer) and dtypes <= {*_DTYPES, torch.float16}


def _enlarged(x: Tensor, layer: Conv, scale: int) -> tuple[Tensor, ...]:
    dtype, (weight, bias) = result_dtype(x), tensors_of(layer)
    # float16 is slow enough in the library to be worth a detour through float32.
    x, weight = (t.float() if t.dtype == torch.float16 else t for t in (converted(x, dtype), weight))

    def planar(x: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return convolutions.run("numba.enlarged", x, weight, bias, Options(True, scale))

    features, statistics = planar(x, weight) if x.ndim == 4 else enlarged_by_slices(planar, x, weight, scale)
    return converted(features, dtype), converted(statistics, dtype)


def _is_thin(x: Tensor, layer: Conv, relu: bool = False) -> bool:
    size, outputs = layer.kernel_size[0], layer.out_channels
    thin = layer.groups == outputs or (layer.groups == 1 and max(layer.in_channels, outputs) <= 4)
    return thin and not relu and size <= 7 and keeps_size(layer, size) and _has_our_dtypes(x, layer)


def _stencil_gains(x: Tensor, layer: Conv, relu: bool = False) -> bool:
    """The library is slow on few output channels, and on wide kernels unless for channels-last inference."""
    if x.ndim != 4:
        return _stencil_gains_in_1d_or_3d(x, layer)
    if layer.groups == 1 and layer.kernel_size[0] == 3:  # on a block's own map, not on its statistics
        return x.numel() >= _SMALLEST_IN_TRAINING
    if layer.groups == 1:
        # A long, narrow plane is the side view of a small map.
        side = min(x.shape[2], x.shape[3])
        pixels = _pixels(x) if side >= 24 else x.shape[0] * side * side
        return layer.out_channels <= 4 and pixels >= (1500 if x.shape[0] >= 8 else 3000)
    if layer.kernel_size[0] <= 3 or x.numel() < 1 << 16:
        return False
    return torch.is_grad_enabled() or (x.stride(1) != 1 and x.shape[3] >= 40)


def _stencil_gains_in_1d_or_3d(x: Tensor, layer: Conv) -> bool:
    size, is_volume = layer.kernel_size[0], x.ndim == 5
    if size == 1:
        return False
    if layer.groups == 1:
        return x.numel() >= _SMALLEST_IN_TRAINING if size == 3 else _pixels(x) >= (3000 if is_volume else 1 << 14)
    if x.numel() < 1 << 16:
        return False
    # Signals are the rows of a plane, of which the kernel takes four at once.
    return torch.is_grad_enabled() if is_volume else len(x) >= 4 and (size > 3 or x.stride(1) == 1)


def _is_planar_1_by_1(x: Tensor, layer: Conv, relu: bool = False) -> bool:
    exact = result_dtype(x) == tensors_of(layer)[0].dtype in (torch.float32, torch.float64)
    return x.stride(1) != 1 and not relu and keeps_size(layer, 1) and layer.groups == 1 and exact


def _has_long_planes(x: Tensor, layer: Conv, relu: bool = False) -> bool:
    return x.stride(1) != 1 and x.shape[2:].numel() >= 24 and _pixels(x) >= 150


def _register_convolution(name: str, **conditions: Any) -> None:
    def run(x: Tensor, layer: Conv, relu: bool = False) -> Tensor:
        return convolutions.run(f"numba.{name}", converted(x, result_dtype(x)), *tensors_of(layer), Options(relu, 0))[0]

    convolve.register(Form("numba", name, run, _CPU, **conditions))


_register_convolution("stencil", takes=_is_thin, worthwhile=_stencil_gains, smallest=1500)
_register_convolution("winograd", takes=_takes_winograd, worthwhile=_winograd_gains, smallest=3000, compiles=True)
convolve.register(Form("numba", "winograd", _winograd_by_slices, _CPU, _takes_slices, _slices_gain, 3000))
_register_convolution("pointwise", takes=_is_planar_1_by_1, worthwhile=_has_long_planes, smallest=3 << 15)
convolve_enlarged.register(
    Form("numba", "enlarged", _enlarged, _CPU, _takes_enlarged, _enlarged_gains, 3000, compiles=True)
)
