"""A 1 × 1 convolution on planes, which libraries first reorder into blocks of channels and back."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnzoo.kernels.launch import helper, launch, next_task
from attnzoo.kernels.matmul import HELD_8_BY_3, multiply, workers_for_sums
from attnzoo.kernels.memory import allocate
from attnzoo.kernels.simd import LANES, load, registers, store, total, zeros

_PIXELS = 6 * LANES
# Pixels between two sums across lanes, and the side of the block of products held in registers.
_RUN, _HELD = 63 * LANES, 4


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`weight` (outputs × channels) applied at every pixel of the contiguous map `x`."""
    (samples, channels, height, width), outputs = x.shape, len(weight)
    out = allocate(x, (samples, outputs, height, width))
    weight = (F.pad(weight, (0, 0, 0, -outputs % 8)) if outputs % 8 else weight).contiguous()
    scratch = x.new_empty(torch.get_num_threads(), (channels + len(weight)) * _PIXELS)
    bias = x.new_zeros(outputs) if bias is None else bias.contiguous()
    launch(
        _convolve,
        len(scratch),
        scratch,
        scratch.shape[1],
        x,
        samples,
        channels,
        height * width,
        out,
        outputs,
        weight,
        bias,
    )
    return out


def weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """Σ grad · x over samples and pixels, as outputs × channels. Both maps are contiguous."""
    (samples, channels, height, width), outputs = x.shape, grad.shape[1]
    sums = x.new_zeros(workers_for_sums(outputs * channels * x.element_size()), outputs, channels)
    launch(_correlate, len(sums), x, samples, channels, height * width, grad, outputs, sums)
    return sums.sum(0)


def _correlate(job: Any) -> None:
    workers, x, samples, channels, pixels, grad, outputs, sums = job[0]
    runs = (pixels + _RUN - 1) // _RUN
    while True:
        worker = next_task(job)
        if worker >= workers:
            return
        for run in range(samples * runs * worker // workers, samples * runs * (worker + 1) // workers):
            sample, first = run // runs, run % runs * _RUN
            end = min(first + _RUN, pixels)
            for output in range(0, outputs, _HELD):
                for channel in range(0, channels, _HELD):
                    dots, values = registers(16, zeros(x)), registers(_HELD, zeros(x))
                    for k in range(first, end, LANES):
                        for j in range(_HELD):
                            values[j] = load(x, _plane(sample, channel + j, channels) * pixels + k, end - k)
                        for i in range(_HELD):
                            incoming = load(grad, _plane(sample, output + i, outputs) * pixels + k, end - k)
                            for j in range(_HELD):
                                dots[i * _HELD + j] += incoming * values[j]
                    for i in range(_HELD):
                        for j in range(_HELD):
                            if output + i < outputs and channel + j < channels:
                                sums[(worker * outputs + output + i) * channels + channel + j] += total(
                                    dots[i * _HELD + j]
                                )


@helper
def _plane(sample: int, channel: int, channels: int) -> int:
    """A block that runs past the last channel reads that one again."""
    return sample * channels + (channel if channel < channels else channels - 1)


def _convolve(job: Any) -> None:
    workers, scratch, share, x, samples, channels, pixels, out, outputs, weight, bias = job[0]
    runs = (pixels + _PIXELS - 1) // _PIXELS
    while True:
        worker = next_task(job)
        if worker >= workers:
            return
        x_at, out_at = worker * share, worker * share + channels * _PIXELS
        for run in range(samples * runs * worker // workers, samples * runs * (worker + 1) // workers):
            sample, first = run // runs, run % runs * _PIXELS
            count = min(_PIXELS, pixels - first)
            for channel in range(channels):
                for k in range(0, _PIXELS, LANES):
                    value = load(x, (sample * channels + channel) * pixels + first + k, count - k)
                    store(scratch, x_at + channel * _PIXELS + k, LANES, value)
            sizes = (outputs, (count + LANES - 1) // LANES, 1, channels)
            source = (scratch, x_at, LANES, 0, _PIXELS)
            multiply((scratch, out_at, _PIXELS, LANES), (weight, 0, channels, 0, 1), source, sizes, HELD_8_BY_3, False)
            for channel in range(outputs):
                for k in range(0, count, LANES):
                    value = load(scratch, out_at + channel * _PIXELS + k, LANES) + bias[channel]
                    store(out, (sample * outputs + channel) * pixels + first + k, count - k, value)
