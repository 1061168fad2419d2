"""Autograd and torch.compile for every back end's convolution kernels."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from attnzoo.backends.autograd import Context, Gradients, is_training, plain_backward, suits_kernels
from attnzoo.backends.lazy import kernel_module
from attnzoo.backends.passes import Kinds, kinds_of
from attnzoo.ops.dispatch import Form, record
from attnzoo.ops.enlarged import convolve_enlarged

_FUNCTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}


class Options(NamedTuple):
    """What a convolution that keeps the size is fused with."""

    relu: bool
    scale: int
    """The enlargement of `convolve_enlarged`, which has two results, or 0 for `convolve`."""


class Wanted(NamedTuple):
    """The gradients that a backward pass needs. The weight's comes with the bias's."""

    x: bool
    weight: bool


class Kernels(Protocol):
    """A module of kernels for one kind of convolution. Those that compile also have `allocate`."""

    def allocate(self, x: Tensor, weight: Tensor, options: Options, training: bool) -> list[Tensor]:
        """Room for what `forward` returns."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, options: Options, training: bool) -> list[Tensor]:
        """The results, in the dtype of `x`, and then anything else that `backward` needs."""

    def backward(
        self,
        x: Tensor,
        weight: Tensor,
        options: Options,
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        wanted: Wanted,
    ) -> Gradients:
        """The gradients of x, weight and bias. `kept` is the result of a fused ReLU, or what followed the results."""


def run(kernels: str, x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Sequence[Tensor]:
    """The results of the operation that `options` stand for, from the module `kernels`."""
    if is_training(x, weight, bias):
        return _Convolve.apply(x, weight, bias, kernels, *options)
    return _forward(kernels, x, weight, bias, options, False)[: _count(options)]


def _count(options: Options) -> int:
    return 2 if options.scale else 1


def _load(name: str) -> Kernels:
    return cast(Kernels, kernel_module(name))


def _forward(
    kernels: str, x: Tensor, weight: Tensor, bias: Tensor | None, options: Options, training: bool
) -> list[Tensor]:
    if torch.compiler.is_compiling():
        return torch.ops.attnzoo.convolve(kernels, x, weight, bias, options.relu, options.scale, training)
    return _load(kernels).forward(x, weight, bias, options, training)


def plain(options: Options, x: Tensor, weight: Tensor, bias: Tensor | None) -> Sequence[Tensor]:
    """What `run` returns, from the reference form."""

    def layer(y: Tensor) -> Tensor:
        groups, offsets = y.shape[1] // weight.shape[1], None if bias is None else bias.to(y.dtype)
        return _FUNCTIONS[y.ndim](y, weight.to(y.dtype), offsets, padding=weight.shape[2] // 2, groups=groups)

    if options.scale:
        return convolve_enlarged.reference(x, layer, options.scale)
    return (F.relu(layer(x)) if options.relu else layer(x),)


class _Context(Context, Protocol):
    kernels: str
    relu: bool
    scale: int
    kinds: Kinds


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, x: Tensor, weight: Tensor, bias: Tensor | None, kernels: str, relu: bool, scale: int
    ) -> tuple[Tensor, ...]:
        options = Options(relu, scale)
        results = _forward(kernels, x, weight, bias, options, True)
        saved = (x, weight, bias, *(results[_count(options) :] if scale or not relu else results))
        ctx.save_for_backward(*saved)
        ctx.kernels, ctx.relu, ctx.scale = kernels, relu, scale
        if not torch.compiler.is_compiling():
            ctx.kinds = kinds_of(saved)
        return tuple(results[: _count(options)])

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor) -> Gradients:
        x, weight, bias, *kept = saved = ctx.saved_tensors
        options, needs = Options(ctx.relu, ctx.scale), ctx.needs_input_grad
        wanted = Wanted(needs[0], needs[1] or needs[2])
        if torch.compiler.is_compiling():
            found = torch.ops.attnzoo.convolve_backward(ctx.kernels, x, weight, *options, kept, list(grads), *wanted)
        elif suits_kernels(saved, ctx.kinds, grads):
            found = _load(ctx.kernels).backward(x, weight, options, kept, grads, wanted)
        else:
            found = plain_backward(lambda *inputs: plain(options, *inputs), (x, weight, bias), grads)
        return *(found[index] if needs[index] else None for index in range(3)), None, None, None


def _forward_operator(
    kernels: str, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, scale: int, training: bool
) -> list[Tensor]:
    backend, _, name = kernels.partition(".")
    record(Form(backend, name, _forward_operator))
    return _load(kernels).forward(x, weight, bias, Options(relu, scale), training)


def _allocate_results(
    kernels: str, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, scale: int, training: bool
) -> list[Tensor]:
    return _load(kernels).allocate(x, weight, Options(relu, scale), training)


def _backward_operator(
    kernels: str,
    x: Tensor,
    weight: Tensor,
    relu: bool,
    scale: int,
    kept: list[Tensor],
    grads: list[Tensor],
    *wanted: bool,
) -> list[Tensor]:
    found = _load(kernels).backward(x, weight, Options(relu, scale), kept, grads, Wanted(*wanted))
    promised = _allocate_gradients(kernels, x, weight)
    return [
        room
        if grad is None
        else grad
        if (grad.stride(), grad.dtype) == (room.stride(), room.dtype)
        else room.copy_(grad)
        for grad, room in zip(found, promised, strict=True)
    ]


def _allocate_gradients(kernels: str, x: Tensor, weight: Tensor, *rest: object) -> list[Tensor]:
    grad_x = torch.empty_like(x, memory_format=torch.channels_last)
    return [grad_x, torch.empty_like(weight), weight.new_empty(weight.shape[0])]


# `torch.library.custom_op` would import the whole compiler.
_library = torch.library.Library("attnzoo", "FRAGMENT")
for _schema, _implementation, _allocation in (
    (
        "convolve(str kernels, Tensor x, Tensor weight, Tensor? bias, bool relu, int scale, bool training) -> Tensor[]",
        _forward_operator,
        _allocate_results,
    ),
    (
        "convolve_backward(str kernels, Tensor x, Tensor weight, bool relu, int scale, Tensor[] kept, Tensor[] grads,"
        " bool wants_x, bool wants_weight) -> Tensor[]",
        _backward_operator,
        _allocate_gradients,
    ),
):
    _name = _library.define(_schema)
    _library.impl(_name, _implementation, "CompositeExplicitAutograd")
    _library.impl(_name, _allocation, "Meta")
