"""A kernel is used only where it is not slower, which a short race at its first use decides.

Calls of about the same size share a verdict. Launches from Python count, since on small maps they are the cost.
"""

import copy
import math
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from attnzoo.backends.triton.checks import aside, is_capturing
from attnzoo.ops.convolution import result_dtype
from attnzoo.ops.dispatch import Deferred
from attnzoo.ops.gating import base_of
from attnzoo.ops.safety import Conv, are_readable, tensors_of
from attnzoo.utils.devices import is_out_of_memory

Contestant = Callable[..., Tensor | Sequence[Tensor]]
Contest = tuple[Contestant, Contestant]
"""The same function with a kernel and without."""

_MOST_ELEMENTS = 1 << 25
"""Larger batches race on their first samples. By then memory decides, whatever the size."""
_SURE_SIZE = 1 << 23
_ROUNDS, _CALLS = 3, 3

_verdicts: dict[Hashable, bool] = {}


def wins(
    name: str,
    ours: Contestant,
    theirs: Contestant,
    x: Tensor,
    args: tuple[object, ...],
    options: dict[str, object],
) -> bool | None:
    """Whether `ours` is at least as fast as `theirs` on arguments like these, with a backward pass in training.

    `x` is the first map among them. None means that no race can decide just now.
    """
    if torch.are_deterministic_algorithms_enabled():  # a clock must not choose between two roundings
        return (x.is_cuda and x.numel() >= _SURE_SIZE) or None
    size = min(x.numel(), _MOST_ELEMENTS).bit_length()
    key = (name, x.device, x.dtype, result_dtype(x), x.is_contiguous(), size, torch.is_grad_enabled(), _kind(args[1:]))
    if key not in _verdicts:
        if is_capturing(x.device) or not are_readable(args, x.device):
            return None
        with aside():
            leaves: list[Tensor] = []
            samples = max(1, _MOST_ELEMENTS * len(x) // x.numel())
            copies = [_copied(argument, samples, leaves) for argument in args]
            ours_time, theirs_time = (_seconds(partial(f, *copies, **options), leaves) for f in (ours, theirs))
        if ours_time == math.inf:
            return None
        _verdicts[key] = ours_time <= theirs_time
    return _verdicts[key]


def _kind(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return tuple([size == 1 for size in value.shape])
    if isinstance(value, Conv):
        return value.in_channels, value.out_channels, value.kernel_size
    return tuple(map(_kind, value)) if isinstance(value, tuple) else value


def _copied(value: object, samples: int, leaves: list[Tensor]) -> object:
    """`value`, cut off from the caller's graph. Its tensors are added to `leaves`."""
    if isinstance(value, Tensor | Deferred):
        leaves.append(base_of(value)[:samples].detach().requires_grad_(torch.is_grad_enabled()))
        return leaves[-1]
    if isinstance(value, Conv):
        layer, (weight, bias) = copy.copy(value), tensors_of(value)
        own = {"weight": weight, "bias": bias}
        layer._parameters = {
            key: None if t is None else nn.Parameter(t.detach(), torch.is_grad_enabled()) for key, t in own.items()
        }
        for key in own:
            vars(layer).pop(key, None)  # where DataParallel's replicas keep them
        leaves.extend(layer.parameters())
        return layer
    return tuple(_copied(item, samples, leaves) for item in value) if isinstance(value, tuple) else value


def _seconds(function: Contestant, leaves: list[Tensor]) -> float:
    def step() -> None:
        result = function()
        if torch.is_grad_enabled():
            outputs = [result] if isinstance(result, Tensor) else list(result)
            torch.autograd.grad(outputs, leaves, [output.detach() for output in outputs])

    def finish() -> float:
        if leaves[0].is_cuda:
            torch.cuda.synchronize(leaves[0].device)
        return time.perf_counter()

    try:
        step()  # compiles
        times = []
        for _ in range(_ROUNDS):
            start = finish()
            for _ in range(_CALLS):
                step()
            times.append(finish() - start)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return math.inf
    return min(times)
