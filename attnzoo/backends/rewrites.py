"""Equivalent forms in plain torch operators, for any device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Unpack

from attnzoo.ops import layout, moments, resampling
from attnzoo.ops.convolution import MOST_WITHOUT_LIBRARY, convolve, keeps_size, result_dtype
from attnzoo.ops.dispatch import REWRITES, Conditions, Form, Map, Op
from attnzoo.ops.gating import mean, mean_and_max_along
from attnzoo.ops.safety import Conv, tensors_of


def _rewrite(op: Op[..., Any], **conditions: Unpack[Conditions]) -> Callable[[Callable[..., object]], None]:
    conditions.setdefault("compiles", True)
    return lambda run: op.register(Form(REWRITES, run.__name__.lstrip("_"), run, **conditions))


_without_layers = functools.partial(_rewrite, reads_memory=False)


def _outweighs_weights(x: Tensor) -> bool:
    """With few pixels, reordering the weights to match would cost more."""
    return x.numel() // x.shape[1] >= x.shape[1] // 16


@_without_layers(layout.for_convolutions, devices={"cpu"}, takes=lambda x: x.ndim > 3, worthwhile=_outweighs_weights)
def _channels_last(x: Tensor) -> Tensor:
    """The CPU library would reorder any other format at every layer."""
    return layout.dense(x, True)


@_without_layers(layout.broadcast_sum, takes=lambda like, a, b: like.stride(1) == 1, smallest=1 << 15)
def _sum_channels_last(like: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Torch would make the sum contiguous, and slow its product with a channels-last map."""
    return (a.movedim(1, -1).contiguous() + b.movedim(1, -1)).movedim(-1, 1)


@_without_layers(moments.squared_difference, takes=lambda *_: not torch.is_grad_enabled(), smallest=1 << 17)
def _square_in_place(x: Tensor, other: Tensor) -> Tensor:
    return (x - other).square_()


@_without_layers(resampling.pad_to, takes=lambda x, side: min(x.shape[2:]) >= side, smallest=1 << 15)
def _no_padding(x: Tensor, side: int) -> Tensor:
    return x


def _keeps_adjacent_channels(x: Map, axis: int) -> bool:
    return axis > 1 and type(x) is Tensor and x.stride(1) == 1


@_without_layers(mean_and_max_along, devices={"cpu"}, takes=_keeps_adjacent_channels, smallest=1 << 13, compiles=False)
def _pool_channels_last(x: Tensor, axis: int) -> list[Tensor]:
    """Torch would make the results contiguous, and so take one channel at a time."""
    x = x.movedim(1, -1)
    return [x.mean(axis - 1, keepdim=True).movedim(-1, 1), x.amax(axis - 1, keepdim=True).movedim(-1, 1)]


def _suits_linear(x: Tensor, layer: Conv, relu: bool = False) -> bool:
    """Strips and statistics, on which the CPU library spends longer preparing than multiplying.

    Also channels-last signals and volumes, which torch may reorder.
    """
    thin = 1 in x.shape[2:] or x.shape[1] <= 2
    slow = x.shape[0] > 1 or result_dtype(x).itemsize == 2
    gains = thin and slow if x.ndim == 4 else thin or x.stride(1) == 1
    return gains and not relu and layer.groups == 1 and keeps_size(layer, 1)


@_rewrite(
    convolve,
    devices={"cpu"},
    takes=_suits_linear,
    smallest=512,
    compiles=False,
)
def _as_linear(x: Tensor, layer: Conv, relu: bool = False) -> Tensor:
    weight, bias = tensors_of(layer)
    return F.linear(x.movedim(1, -1).contiguous(), weight.flatten(1), bias).movedim(-1, 1)


def _suits_plane(x: Tensor, layer: Conv, relu: bool = False) -> bool:
    """A batch of short signals with one channel."""
    is_short = x.ndim == 3 and len(x) > 1 and x.numel() <= MOST_WITHOUT_LIBRARY and result_dtype(x).itemsize > 2
    return is_short and not relu and x.shape[1] == layer.out_channels == 1 and keeps_size(layer, layer.kernel_size[0])


@_rewrite(convolve, devices={"cpu"}, takes=_suits_plane, smallest=512, compiles=False)
def _as_plane(x: Tensor, layer: Conv, relu: bool = False) -> Tensor:
    """As the rows of a lone image, which torch convolves without preparing the CPU library."""
    weight, bias = tensors_of(layer)
    return F.conv2d(x.reshape(1, 1, len(x), -1), weight.unsqueeze(2), bias, padding=(0, *layer.padding)).view(x.shape)


def _is_halved(fine: Tensor, coarse: Tensor, layer: Conv) -> bool:
    halved = list(coarse.shape[2:]) == [(side + 1) // 2 for side in fine.shape[2:]]
    return halved and keeps_size(layer, 1) and layer.groups == 1


@_rewrite(resampling.mean_of_difference, takes=_is_halved)
def _mean_first(fine: Tensor, coarse: Tensor, layer: Conv) -> Tensor:
    """The spatial mean commutes with the resize and with a 1 × 1 convolution."""
    sides, space = fine.shape[2:], layout.space_of(fine)
    if any(side % 2 for side in sides):
        weigh = _pixel_weights if torch.compiler.is_compiling() or not fine.is_cpu else _cached_pixel_weights
        coarse = coarse * weigh(sides, coarse.dtype, coarse.device)
    difference = (mean(fine, space) - mean(coarse, space)).flatten(1)
    weight, bias = tensors_of(layer)
    return F.linear(difference, weight.flatten(1), bias)[(..., *(None,) * len(sides))]


def _pixel_weights(sides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """How much each pixel of a halved map counts in the mean of its enlargement; 1 on average."""
    exact = torch.promote_types(dtype, torch.float32)
    weights = _axis_weights(sides[0], exact, device)
    for side in sides[1:]:
        weights = weights[..., None] * _axis_weights(side, exact, device)
    return weights.to(dtype)


_cached_pixel_weights = functools.lru_cache(maxsize=32)(torch.inference_mode(False)(_pixel_weights))


def _axis_weights(new: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    old = (new + 1) // 2
    pixel = torch.arange(old, device=device, dtype=dtype)[:, None]
    # When enlarging by at most two, a pixel reaches no more than these six outputs.
    output = ((pixel - 0.5) * (new / old) - 0.5).floor() + torch.arange(6, device=device)
    source = ((output + 0.5) * (old / new) - 0.5).clamp(0, old - 1)
    weights = (1 - (source - pixel).abs()).clamp(min=0) * ((output >= 0) & (output < new))
    return weights.sum(1) * (old / new)
