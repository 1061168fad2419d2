"""RSAM's up path, `relu(conv3(resize(x)))` and its reductions, without the enlarged map.

Mixing channels commutes with resizing. So the convolution's nine taps are applied at low resolution, and each
of a pixel's scale² phases is a blend of the taps of its 3 × 3 neighbours. Phases are reduced while still in
registers. Backward needs only their signs, kept as one bit each, and the place of the maximum.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from attnzoo.backends.autograd import Gradients
from attnzoo.backends.convolutions import Options, Wanted
from attnzoo.backends.numba import enlarged_backward, enlarged_forward
from attnzoo.backends.numba.enlarged_pieces import STRIP, Geometry
from attnzoo.backends.numba.launch import launch, workers_for
from attnzoo.backends.numba.matmul import divide_up
from attnzoo.backends.numba.memory import allocate as allocate_dense
from attnzoo.backends.numba.memory import allocate_like, most_copies, scratch
from attnzoo.backends.numba.simd import HAS_PAIR_PRODUCTS, LANES
from attnzoo.backends.numba.weights import gradients_for, sum_of_copies, weights_of
from attnzoo.backends.passes import exact_dtype
from attnzoo.ops.layout import dense


def allocate(x: Tensor, weight: Tensor, options: Options, training: bool) -> list[Tensor]:
    """Features and statistics, then each phase's signs and the phase and channel of each maximum."""
    (samples, _, height, width), hidden = x.shape, weight.shape[0]
    kept = samples if training else 0
    return [
        allocate_like(x, hidden),
        x.new_empty(samples, 2, height, width),
        x.new_empty(divide_up(hidden, LANES), kept, height, width, options.scale**2, dtype=torch.int16),
        x.new_empty(kept, height, width, dtype=torch.int32),
    ]


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options, training: bool) -> list[Tensor]:
    """See `Kernels`."""
    results, exact = allocate(x, weight, options, training), exact_dtype(x.dtype)
    geometry = _geometry(x, len(weight), options.scale, enlarged_forward.MOST_PIXELS, torch.get_num_threads())
    bias = x.new_zeros(len(weight), dtype=exact) if bias is None else bias.to(exact).contiguous()
    tasks, room = geometry.bands * geometry.strips, enlarged_forward.room(geometry)
    in_pairs = True if HAS_PAIR_PRODUCTS and x.dtype == torch.bfloat16 else None
    space = scratch(workers_for(tasks) * room, exact)
    job = enlarged_forward.Job(
        geometry,
        dense(x, True),
        weights_of(weight),
        bias,
        features=results[0],
        statistics=results[1],
        signs=results[2],
        argmax=results[3],
        training=int(training),
        in_pairs=in_pairs,
        scratch=space,
        room=room,
    )
    launch(enlarged_forward.kernel, tasks, job)
    return results


def backward(
    x: Tensor, weight: Tensor, options: Options, kept: Sequence[Tensor], grads: Sequence[Tensor], wanted: Wanted
) -> Gradients:
    """See `Kernels`."""
    exact, hidden, threads = exact_dtype(x.dtype), len(weight), torch.get_num_threads()
    # Threads that share pixels need a copy of the input's gradient each. Otherwise they need one of the weight's.
    splits = min(threads, divide_up(hidden, LANES), most_copies(x)) if weight.numel() > x.numel() else 1
    copies = min(threads // splits, most_copies(weight))
    geometry = _geometry(x, hidden, options.scale, enlarged_backward.MOST_PIXELS, copies)
    copies, room = min(copies, geometry.bands * geometry.strips), enlarged_backward.room(geometry)
    weights = weights_of(weight)
    job = enlarged_backward.Job(
        geometry,
        dense(x, True),
        weights,
        signs=kept[0].contiguous(),
        argmax=kept[1].contiguous(),
        grad_features=dense(grads[0], True),
        grad_statistics=grads[1].contiguous(),
        splits=splits,
        copies=copies,
        wants_x=int(wanted.x),
        wants_weight=int(wanted.weight),
        grad_x=allocate_dense((splits * len(x) * wanted.x, *x.shape[1:]), x.dtype, channels_last=True),
        grad_weights=gradients_for(weights, copies * wanted.weight, exact),
        grad_biases=x.new_zeros(copies, hidden + LANES, dtype=torch.float64),
        scratch=scratch(splits * copies * room, exact),
        room=room,
    )
    launch(enlarged_backward.kernel, splits * copies, job)
    grad_x = sum_of_copies(job.grad_x, splits) if wanted.x else None
    if not wanted.weight:
        return grad_x, None, None
    return grad_x, sum_of_copies(job.grad_weights.data, copies), job.grad_biases.sum(0)[:hidden].to(exact)


def _geometry(x: Tensor, hidden: int, scale: int, most_pixels: int, threads: int) -> Geometry:
    (samples, channels, height, width), exact = x.shape, exact_dtype(x.dtype)
    strips, rows = divide_up(width, STRIP), samples * height
    bands = divide_up(rows, max(most_pixels // divide_up(width, strips), 1))
    while bands * strips % threads and 3 * bands < rows:
        bands += 1
    tables = (_blends(height, scale, exact), _blends(width, scale, exact), _centre(scale, exact))
    return Geometry(samples, channels, height, width, hidden, scale, bands, strips, *tables)


@functools.lru_cache(maxsize=64)
def _blends(size: int, scale: int, dtype: torch.dtype) -> Tensor:
    """Along one axis, [pixel, phase, tap, neighbour]: how much of that neighbour's tap the phase takes."""
    pixel, phase, tap, neighbour = np.ogrid[:size, :scale, -1:2, -1:2]
    enlarged = pixel * scale + phase + tap
    # Resizing clamps at the border, while the convolution pads with zeros.
    source = np.clip((enlarged + 0.5) / scale - 0.5, 0, size - 1)
    inside = (enlarged >= 0) & (enlarged < size * scale)
    return torch.from_numpy(np.maximum(0, 1 - abs(source - pixel - neighbour)) * inside).to(dtype)


@functools.lru_cache(maxsize=64)
def _centre(scale: int, dtype: torch.dtype) -> Tensor:
    """Along one axis, each phase's weight when the enlarged map is resized back."""
    return torch.from_numpy(np.maximum(0, 1 - abs(np.arange(scale) - (scale - 1) / 2))).to(dtype)
