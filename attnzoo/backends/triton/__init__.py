"""Kernels for GPUs. This file says which calls they take, and imports no compiler."""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnzoo.backends import convolutions, gating
from attnzoo.backends.convolutions import Options
from attnzoo.backends.passes import converted
from attnzoo.backends.slices import enlarged_by_slices
from attnzoo.backends.triton import checks, formats, race
from attnzoo.ops import gating as operations
from attnzoo.ops.convolution import convolve, is_dense_3, result_dtype
from attnzoo.ops.dispatch import Form, Op, Predicate
from attnzoo.ops.enlarged import convolve_enlarged
from attnzoo.ops.layout import space_of
from attnzoo.ops.safety import Conv, tensors_of

# Triton's interpreter runs the kernels on the CPU, far too slowly to win a race.
_DEVICES = frozenset({"cuda", "cpu"} if os.environ.get("TRITON_INTERPRET") == "1" else {"cuda"})
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SMALLEST_TO_GATE, _SMALLEST_TO_CONVOLVE = 1 << 19, 1 << 16
_LARGEST_SCALE = 31
"""A row of phases keeps its signs in one word."""


def _register(
    op: Op[..., Any], form: Form, contest: race.Contest | None = None, is_right: Predicate | None = None
) -> None:
    """Offer `form` where it compiles and `is_right` and, unless it is forced, where it beats the reference form."""
    ours, theirs = contest or (form.run, op.reference)

    def trial(x: Tensor, args: tuple[object, ...], options: dict[str, object], must_win: bool) -> bool | None:
        works = checks.compiler_works(x.device) and (is_right is None or is_right(*args, **options))
        return works and (not must_win or race.wins(form.name, ours, theirs, x, args, options))

    op.register(replace(form, devices=_DEVICES, trial=trial))


def _register_gating() -> None:
    forms = dict(gating.forms("triton", _DTYPES))
    share, defer, scale, mean = (
        forms[op].run for op in (operations.shared, operations.gated, operations.scale, operations.mean)
    )

    def squeeze_and_excite(x: Tensor) -> Tensor:
        y = share(x)
        return scale(y, mean(y, space_of(x)))

    # Sharing and deferring launch nothing, so they race as the simplest block that needs them.
    contests: dict[Op[..., Any], race.Contest] = {
        operations.shared: (squeeze_and_excite, lambda x: x * x.mean(space_of(x), keepdim=True)),
        operations.gated: (lambda x, gate: scale(defer(x, gate), gate), lambda x, gate: x * gate * gate),
    }
    for op, form in forms.items():
        _register(op, replace(form, smallest=_SMALLEST_TO_GATE), contests.get(op))


def _is_right(kernels: str, x: Tensor, layer: Conv, scale: int) -> bool | None:
    weight, bias = tensors_of(layer)
    shape = (layer.out_channels, layer.in_channels * (3 if x.ndim == 5 else 1))  # as `enlarged_by_slices` has it
    return checks.convolution_is_right(kernels, x.device, result_dtype(x), weight.dtype, shape, bias is not None, scale)


def _takes_enlarged(x: Tensor, layer: Conv, scale: int) -> bool:
    return x.ndim > 3 and scale <= _LARGEST_SCALE and is_dense_3(layer) and result_dtype(x) in _DTYPES


def _takes_rectified(x: Tensor, layer: Conv, relu: bool = False) -> bool:
    """In float32 the library's products are far faster than Triton's, unless Triton's lose precision."""
    planar = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return relu and planar and result_dtype(x) in (torch.float16, torch.bfloat16) and is_dense_3(layer)


def _rectified(x: Tensor, layer: Conv, relu: bool = False) -> Tensor:
    return convolutions.run("triton.rectified", converted(x, result_dtype(x)), *tensors_of(layer), Options(True, 0))[0]


def _enlarged(x: Tensor, layer: Conv, scale: int) -> tuple[Tensor, ...]:
    x, (weight, bias) = converted(x, result_dtype(x)), tensors_of(layer)

    def planar(x: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return convolutions.run("triton.enlarged", x, weight, bias, Options(True, scale))

    return tuple(planar(x, weight)) if x.ndim == 4 else enlarged_by_slices(planar, x, weight, scale)


if importlib.util.find_spec("triton") is not None:
    _register_gating()
    _register(
        convolve_enlarged,
        Form("triton", "enlarged", _enlarged, takes=_takes_enlarged, smallest=_SMALLEST_TO_CONVOLVE, compiles=True),
        is_right=lambda x, layer, scale: _is_right("triton.enlarged", x, layer, scale),
    )
    _register(
        convolve,
        Form("triton", "rectified", _rectified, takes=_takes_rectified, smallest=_SMALLEST_TO_CONVOLVE),
        is_right=lambda x, layer, relu=False: _is_right("triton.rectified", x, layer, 0),
    )
    formats.register(_DEVICES, _SMALLEST_TO_CONVOLVE)
