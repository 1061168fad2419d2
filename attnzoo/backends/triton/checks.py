"""A kernel must agree with plain torch on a device before it is used there.

Checks run on made-up values. Real ones prove little, since a block's first gradients are often all zero.
"""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from attnzoo import compat
from attnzoo.backends import convolutions
from attnzoo.backends.autograd import plain_backward
from attnzoo.backends.convolutions import Options, Wanted
from attnzoo.backends.lazy import kernel_module
from attnzoo.ops.layout import dense
from attnzoo.utils.devices import is_out_of_memory

_ROUNDING = 0.02
_TIES = 0.2
"""Of equal maxima, a kernel gives one the gradient that torch shares among them."""

_verdicts: dict[Hashable, bool] = {}
_reported: set[tuple[str, torch.device]] = set()


class Disagreement(ArithmeticError):
    """A kernel ran, and gave another answer."""


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Keep a trial from the caller's checkpointing, offloading and inference mode."""
    grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):  # noqa: SIM117
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            yield


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, during which nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def passes(kernel: str, device: torch.device, variant: Hashable, check: Callable[[], None]) -> bool | None:
    """Whether `check` raises nothing, or None if it cannot run just now.

    It runs once for each variant and device, and a failing kernel warns once.
    """
    key = (kernel, device, variant)
    if key not in _verdicts:
        if is_capturing(device):
            return None
        try:
            with aside(), torch.no_grad(), torch.autocast(device.type, enabled=False):
                check()
            _verdicts[key] = True
        except Exception as error:  # compilers raise all sorts
            if is_out_of_memory(error):
                return None
            _verdicts[key] = False
            _report(kernel, device, error)
    return _verdicts[key]


def _report(kernel: str, device: torch.device, error: Exception) -> None:
    if (kernel, device) not in _reported:
        _reported.add((kernel, device))
        reason = f"{type(error).__name__}: {str(error).strip()[-300:]}"
        message = f"attnzoo's Triton kernel {kernel!r} failed its check on {device}, so plain torch runs instead."
        warnings.warn(f"{message} ATTNZOO_BACKEND=reference skips the attempt. {reason}", RuntimeWarning, stacklevel=2)


def made_up(shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Values of −1, 0 and 1, whose products and sums every dtype holds exactly."""
    return torch.randint(-1, 2, tuple(shape), generator=generator, device=generator.device, dtype=dtype)


def compare(found: Sequence[Tensor | None], wanted: Sequence[Tensor | None], tolerance: float) -> None:
    """Raise unless every value is within `tolerance` of its tensor's largest."""
    for ours, theirs in zip(found, wanted, strict=True):
        if ours is not None and theirs is not None:
            error, size = (ours.float() - theirs.float()).abs().max().item(), theirs.abs().max().item()
            if ours.shape != theirs.shape or not error <= tolerance * size:
                raise Disagreement(f"it is off by {error:.3g} in values up to {size:.3g}")


@compat.constant_when_compiling
def compiler_works(device: torch.device) -> bool | None:
    """Whether Triton can build and run anything on `device`."""
    return passes("spread", device, None, lambda: kernel_module("triton.passes").check_simplest(device))


@compat.constant_when_compiling
def convolution_is_right(
    kernels: str,
    device: torch.device,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    channels: tuple[int, int],
    has_bias: bool,
    scale: int,
) -> bool | None:
    """Whether the module `kernels` agrees with the reference form, for a layer with (outputs, inputs) `channels`."""

    def check() -> None:
        generator, module, options = (
            torch.Generator(device).manual_seed(0),
            kernel_module(kernels),
            Options(True, scale),
        )
        x = dense(made_up((2, channels[1], 3, 5), dtype, generator), True)
        weight = made_up((*channels, 3, 3), weight_dtype, generator)
        # These offsets keep values off the ReLU's corner, and make equal maxima rare.
        bias = ((1 + torch.arange(channels[0], device=device) % 64) / 4099).to(weight_dtype) if has_bias else None
        exact: list[Any] = [
            None if tensor is None else tensor.detach().float().requires_grad_() for tensor in (x, weight, bias)
        ]
        wanted = convolutions.plain(options, *exact)
        compare(module.forward(x, weight, bias, options, False)[: len(wanted)], wanted, _ROUNDING)
        results = module.forward(x, weight, bias, options, True)
        compare(results[: len(wanted)], wanted, _ROUNDING)
        grads = [made_up(result.shape, dtype, generator) for result in wanted]
        found = module.backward(x, weight, options, results[len(wanted) :] or results, grads, Wanted(True, True))
        exact_grads = plain_backward(
            lambda *inputs: convolutions.plain(options, *inputs), exact, [g.float() for g in grads]
        )
        for ours, theirs in zip(found, exact_grads, strict=True):
            if theirs is not None and not (ours.float() - theirs).norm() <= _TIES * theirs.norm():
                raise Disagreement("its gradients differ")

    return passes(kernels.partition(".")[2], device, (dtype, weight_dtype, channels, has_bias, scale), check)
