"""A 1 × 1 convolution on planes, which libraries first reorder into blocks of channels and back."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnzoo.kernels.launch import launch, next_task
from attnzoo.kernels.matmul import HELD_8_BY_3, multiply
from attnzoo.kernels.memory import allocate
from attnzoo.kernels.simd import LANES, load, store

_PIXELS = 6 * LANES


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
