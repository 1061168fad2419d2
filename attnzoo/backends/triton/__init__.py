"""Kernels for GPUs. This file says which calls they take, and imports no compiler."""

import importlib.util
import os
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from attnzoo.backends import convolutions, gating
from attnzoo.backends.convolutions import Options
from attnzoo.backends.passes import converted
from attnzoo.backends.triton import checks, formats, race
from attnzoo.ops import gating as operations
from attnzoo.ops.convolution import convolve, keeps_size, result_dtype
from attnzoo.ops.dispatch import Deferred, Form, Op
from attnzoo.ops.enlarged import convolve_enlarged
from attnzoo.ops.safety import tensors_of

# Triton's interpreter runs the kernels on the CPU, far too slowly to win a race.
_DEVICES = frozenset({"cuda", "cpu"} if os.environ.get("TRITON_INTERPRET") == "1" else {"cuda"})
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SMALLEST_TO_GATE, _SMALLEST_TO_CONVOLVE = 1 << 19, 1 << 16
_LARGEST_SCALE = 31
"""A row of phases keeps its signs in one word."""


def _register(op: Op[..., Any], form: Form, contest: race.Contest | None = None) -> None:
    """Offer `form` where the compiler works and, unless it is forced, where it beats the reference form."""
    ours, theirs = contest or (form.run, op.reference)

    def takes(*args: Any, **options: Any) -> bool:
        x = operations.base_of(args[0][0] if type(args[0]) is tuple else args[0])
        return form.takes(*args, **options) and checks.compiler_works(x.device)

    def worthwhile(*args: Any, **options: Any) -> bool:
        if isinstance(args[0], Deferred) or torch.compiler.is_compiling():
            return True
        return takes(*args, **options) and race.wins(form.name, ours, theirs, args, options)

    op.register(replace(form, devices=_DEVICES, takes=takes, worthwhile=worthwhile))


def _register_gating() -> None:
    forms = dict(gating.forms("triton", _DTYPES))
    share, defer, scale, mean = (
        forms[op].run for op in (operations.shared, operations.gated, operations.scale, operations.mean)
    )

    def squeeze_and_excite(x: Tensor) -> Tensor:
        y = share(x)
        return scale(y, mean(y, tuple(range(2, x.ndim))))

    # Sharing and deferring launch nothing, so they race as the simplest block that needs them.
    contests: dict[Op[..., Any], race.Contest] = {
        operations.shared: (squeeze_and_excite, lambda x: x * x.mean(tuple(range(2, x.ndim)), keepdim=True)),
        operations.gated: (lambda x, gate: scale(defer(x, gate), gate), lambda x, gate: x * gate * gate),
    }
    for op, form in forms.items():
        _register(op, replace(form, smallest=_SMALLEST_TO_GATE), contests.get(op))


def _is_right(kernels: str, x: Tensor, layer: nn.Conv2d, scale: int) -> bool:
    if not (keeps_size(layer, 3) and layer.groups == 1 and result_dtype(x) in _DTYPES):
        return False
    weight, bias = tensors_of(layer)
    shape = (layer.out_channels, layer.in_channels)
    return checks.convolution_is_right(kernels, x.device, result_dtype(x), weight.dtype, shape, bias is not None, scale)


def _convolution(kernels: str, x: Tensor, layer: nn.Conv2d, scale: int) -> tuple[Tensor, ...]:
    return tuple(convolutions.run(kernels, converted(x, result_dtype(x)), *tensors_of(layer), Options(True, scale)))


def _takes_enlarged(x: Tensor, layer: nn.Conv2d, scale: int) -> bool:
    return scale <= _LARGEST_SCALE and checks.compiler_works(x.device) and _is_right("triton.enlarged", x, layer, scale)


def _takes_rectified(x: Tensor, layer: nn.Conv2d, relu: bool = False) -> bool:
    """In float32 the library's products are far faster than Triton's, unless Triton's lose precision."""
    suitable = relu and result_dtype(x).itemsize == 2 and x.is_contiguous(memory_format=torch.channels_last)
    return suitable and checks.compiler_works(x.device) and _is_right("triton.rectified", x, layer, 0)


def _rectified(x: Tensor, layer: nn.Conv2d, relu: bool = False) -> Tensor:
    return _convolution("triton.rectified", x, layer, 0)[0]


def _enlarged(x: Tensor, layer: nn.Conv2d, scale: int) -> tuple[Tensor, ...]:
    return _convolution("triton.enlarged", x, layer, scale)


if importlib.util.find_spec("triton") is not None:
    _register_gating()
    _register(
        convolve_enlarged,
        Form("triton", "enlarged", _enlarged, takes=_takes_enlarged, smallest=_SMALLEST_TO_CONVOLVE, compiles=True),
    )
    _register(convolve, Form("triton", "rectified", _rectified, takes=_takes_rectified, smallest=_SMALLEST_TO_CONVOLVE))
    formats.register(_DEVICES, _SMALLEST_TO_CONVOLVE)
