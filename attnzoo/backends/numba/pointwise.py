"""A 1 × 1 convolution on planes, which libraries first reorder into blocks of channels and back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnzoo.backends.autograd import Gradients
from attnzoo.backends.convolutions import Options, Wanted
from attnzoo.backends.numba.compiler import helper
from attnzoo.backends.numba.launch import Pointer, launch, workers_for
from attnzoo.backends.numba.matmul import ROWS, Matrix, divide_up, multiply, share_of
from attnzoo.backends.numba.memory import allocate, most_copies, scratch
from attnzoo.backends.numba.simd import LANES, load, registers, shift, store, total, zeros
from attnzoo.ops.layout import space_of

_PIXELS = 6 * LANES
# Pixels between two sums across lanes, and the side of the block of products held in registers.
_RUN, _HELD = 63 * LANES, 4


class _Planes(NamedTuple):
    data: Pointer
    samples: int
    channels: int
    pixels: int


class _Convolve(NamedTuple):
    x: _Planes
    out: _Planes
    weight: Pointer
    bias: Pointer
    tasks: int
    scratch: Pointer
    room: int


class _Correlate(NamedTuple):
    x: _Planes
    grad: _Planes
    copies: int
    sums: Pointer


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options, training: bool) -> list[Tensor]:
    """See `Kernels`."""
    outputs, weight = len(weight), weight.flatten(1)
    out = allocate((len(x), outputs, *x.shape[2:]), x.dtype)
    weight = (F.pad(weight, (0, 0, 0, -outputs % ROWS)) if outputs % ROWS else weight).contiguous()
    bias = x.new_zeros(outputs) if bias is None else bias.contiguous()
    tasks, room = workers_for(x.numel() // x.shape[1]), sum(weight.shape) * _PIXELS
    launch(
        _convolve, tasks, _Convolve(_planes(x), _planes(out), weight, bias, tasks, scratch(tasks * room, x.dtype), room)
    )
    return [out]


def backward(
    x: Tensor, weight: Tensor, options: Options, kept: Sequence[Tensor], grads: Sequence[Tensor], wanted: Wanted
) -> Gradients:
    """See `Kernels`."""
    grad = grads[0].contiguous()
    grad_x = forward(grad, weight.transpose(0, 1), None, options, False)[0] if wanted.x else None
    if not wanted.weight:
        return grad_x, None, None
    sums = x.new_zeros(most_copies(weight), *weight.shape, dtype=torch.float64)
    launch(_correlate, len(sums), _Correlate(_planes(x), _planes(grad), len(sums), sums))
    return grad_x, sums.sum(0).to(x.dtype), grad.sum((0, *space_of(grad)))


def _planes(x: Tensor) -> _Planes:
    return _Planes(x.contiguous(), len(x), x.shape[1], x.shape[2:].numel())


@helper
def _plane(planes: _Planes, sample: int, channel: int) -> Pointer:
    """A block that runs past the last channel reads that one again."""
    return shift(planes.data, (sample * planes.channels + min(channel, planes.channels - 1)) * planes.pixels)


def _convolve(job: _Convolve, task: int, worker: int) -> None:
    inputs, runs = shift(job.scratch, worker * job.room), divide_up(job.x.pixels, _PIXELS)
    outputs = shift(inputs, job.x.channels * _PIXELS)
    start, stop = share_of(job.x.samples * runs, task, job.tasks)
    for run in range(start, stop):
        sample, first = run // runs, run % runs * _PIXELS
        count = min(_PIXELS, job.x.pixels - first)
        for channel in range(job.x.channels):
            for k in range(0, _PIXELS, LANES):
                store(inputs, channel * _PIXELS + k, LANES, load(_plane(job.x, sample, channel), first + k, count - k))
        out, weight, x = (
            Matrix(outputs, _PIXELS, LANES),
            Matrix(job.weight, job.x.channels, 1),
            Matrix(inputs, _PIXELS, LANES),
        )
        multiply(out, weight, x, job.out.channels, divide_up(count, LANES), job.x.channels, False)
        for channel in range(job.out.channels):
            for k in range(0, count, LANES):
                value = load(outputs, channel * _PIXELS + k, LANES) + job.bias[channel]
                store(_plane(job.out, sample, channel), first + k, count - k, value)


def _correlate(job: _Correlate, task: int, worker: int) -> None:
    channels, outputs, runs = job.x.channels, job.grad.channels, divide_up(job.x.pixels, _RUN)
    start, stop = share_of(job.x.samples * runs, task, job.copies)
    for run in range(start, stop):
        sample, first = run // runs, run % runs * _RUN
        end = min(first + _RUN, job.x.pixels)
        for output in range(0, outputs, _HELD):
            for channel in range(0, channels, _HELD):
                dots, values = registers(16, zeros(job.x.data)), registers(_HELD, zeros(job.x.data))
                for k in range(first, end, LANES):
                    for j in range(_HELD):
                        values[j] = load(_plane(job.x, sample, channel + j), k, end - k)
                    for i in range(_HELD):
                        incoming = load(_plane(job.grad, sample, output + i), k, end - k)
                        for j in range(_HELD):
                            dots[i * _HELD + j] += incoming * values[j]
                for i in range(_HELD):
                    for j in range(_HELD):
                        if output + i < outputs and channel + j < channels:
                            job.sums[(task * outputs + output + i) * channels + channel + j] += total(
                                dots[i * _HELD + j]
                            )
