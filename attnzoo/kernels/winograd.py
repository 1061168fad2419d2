"""3 × 3 convolution by Winograd's algorithm, on channels-last maps.

Each 4 × 4 tile of output takes 36 products a pair of channels in place of 144. A thread takes its
tiles a block at a time, through scratch space that stays in its own cache: transform, multiply by
the weights at each of the 36 positions, transform back.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnzoo.kernels.launch import helper, launch, next_task
from attnzoo.kernels.matmul import HELD_16, HELD_24, multiply, vectors_in, workers_for_sums
from attnzoo.kernels.memory import allocate
from attnzoo.kernels.simd import LANES
from attnzoo.kernels.winograd_tiles import (
    PANEL,
    POSITIONS,
    TILES,
    Image,
    position_step,
    transform_grad,
    transform_input,
    transform_output,
    weight_transform,
)

_SQUARE = LANES * LANES


def convolve(x: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
    """conv(x, weight) + bias with zero padding. Where `mask` is not positive, x counts as zero."""
    outputs, channels = weight.shape[:2]
    targets = vectors_in(outputs)
    if channels % LANES or outputs % LANES:
        weight = F.pad(weight, (0, 0, 0, 0, 0, -channels % LANES, 0, -outputs % LANES))
    # [position, vector of outputs, channel, lane]
    kernel = allocate(x, (POSITIONS, weight.numel() // 9))
    taps = weight.reshape(targets, LANES, -1, 9).permute(3, 0, 2, 1).reshape(9, -1)
    torch.mm(weight_transform(x.dtype), taps, out=kernel)
    out = allocate(x, (x.shape[0], outputs, *x.shape[2:]), torch.channels_last)
    _run(_convolve, x, out, mask, torch.get_num_threads(), 1, kernel, bias, int(relu))
    return out


def weight_gradients(x: Tensor, grad: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradients of the weight and the bias. Where `mask` is not positive, `grad` counts as zero."""
    channels, outputs = x.shape[1], grad.shape[1]
    sources, targets = vectors_in(channels), vectors_in(outputs)
    size = targets * sources * _SQUARE
    workers = workers_for_sums(POSITIONS * size * x.element_size())
    sums, bias_sums = allocate(x, (workers, POSITIONS, size)), x.new_zeros(workers, targets * LANES)
    # Sums too large for a core's cache are visited less often, with more blocks at once.
    _run(_correlate, x, grad, mask, workers, 1 if size <= 64 * 64 else 4, sums, bias_sums)
    grad_weight = (weight_transform(x.dtype).T @ sums).sum(0).view(9, targets, -1, LANES).permute(1, 3, 2, 0)
    return grad_weight.reshape(targets * LANES, -1, 3, 3)[:outputs, :channels], bias_sums.sum(0)[:outputs]


def _run(
    kernel: Any, x: Tensor, y: Tensor, mask: Tensor | None, workers: int, blocks: int, *rest: Tensor | int
) -> None:
    samples, channels, height, width = x.shape
    tiles = samples * ((height + 3) // 4) * ((width + 3) // 4)
    sources, targets = vectors_in(channels), vectors_in(y.shape[1])
    scratch = allocate(x, (workers, blocks, POSITIONS, position_step(sources) + position_step(targets)))
    images = (x, channels, y, y.shape[1], height, width, x if mask is None else mask, int(mask is not None))
    launch(kernel, workers, tiles, blocks, sources, targets, scratch, *images, *rest)


@helper
def _share(job: Any, worker: int) -> tuple[int, int, int, int]:
    """A worker's range of tiles, and where its scratch space starts for x and for y."""
    workers, tiles, blocks, sources, targets = job[0][:5]
    x_size, y_size = blocks * POSITIONS * position_step(sources), blocks * POSITIONS * position_step(targets)
    x_at = worker * (x_size + y_size)
    return tiles * worker // workers, tiles * (worker + 1) // workers, x_at, x_at + x_size


def _convolve(job: Any) -> None:
    workers, _, _, sources, targets, scratch, x, channels, y, outputs, height, width, mask, masked = job[0][:14]
    kernel, bias, relu = job[0][14:]
    while True:
        worker = next_task(job)
        if worker >= workers:
            return
        begin, end, x_at, y_at = _share(job, worker)
        for first in range(begin, end, TILES):
            count = min(TILES, end - first)
            transform_input(Image(x, channels, height, width, mask, masked), first, count, scratch, x_at)
            for position in range(POSITIONS):
                multiply(
                    (scratch, y_at + position * position_step(targets), LANES, PANEL),
                    (scratch, x_at + position * position_step(sources), LANES, PANEL, 1),
                    (kernel, position * targets * sources * _SQUARE, sources * _SQUARE, _SQUARE, LANES),
                    (count, targets, sources, LANES),
                    HELD_24,
                    False,
                )
            transform_output(Image(y, outputs, height, width, mask, masked), first, count, scratch, y_at, bias, relu)


def _correlate(job: Any) -> None:
    workers, _, blocks, sources, targets, scratch, x, channels, y, outputs, height, width, mask, masked = job[0][:14]
    totals, bias_totals = job[0][14:]
    x_step, y_step = position_step(sources), position_step(targets)
    while True:
        worker = next_task(job)
        if worker >= workers:
            return
        begin, end, x_at, y_at = _share(job, worker)
        inputs, grads = (
            Image(x, channels, height, width, mask, masked * 0),
            Image(y, outputs, height, width, mask, masked),
        )
        for start in range(begin, max(end, begin + 1), blocks * TILES):
            filled = min(blocks, (end - start + TILES - 1) // TILES)
            for block in range(filled):
                first, bias_at = start + block * TILES, worker * targets * LANES
                transform_input(inputs, first, end - first, scratch, x_at + block * POSITIONS * x_step)
                transform_grad(
                    grads, first, end - first, scratch, y_at + block * POSITIONS * y_step, bias_totals, bias_at
                )
            for position in range(POSITIONS):
                totals_at = (worker * POSITIONS + position) * targets * sources * _SQUARE
                for source in range(sources):
                    multiply(
                        (totals, totals_at + source * _SQUARE, LANES, sources * _SQUARE),
                        (scratch, x_at + position * x_step + source * PANEL, 1, POSITIONS * x_step, LANES),
                        (scratch, y_at + position * y_step, PANEL, POSITIONS * y_step, LANES),
                        (LANES, targets, filled, TILES),
                        HELD_16,
                        start > begin,
                    )
