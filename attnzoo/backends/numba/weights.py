"""Move 3 × 3 weights between either memory format and blocks of 16 outputs × 16 inputs, inside a kernel.

A wide layer on a small map has far more weights than pixels, so it cannot afford a pass to reorder them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnzoo.backends.numba.compiler import helper, never_inline, routine
from attnzoo.backends.numba.launch import Pointer
from attnzoo.backends.numba.matmul import Matrix
from attnzoo.backends.numba.memory import allocate
from attnzoo.backends.numba.simd import LANES, load, prefetch, registers, shift, stack_space, store, transpose, zeros

TAPS = 9
RUN = TAPS * LANES
"""The values of one row of a block."""
BLOCK = LANES * RUN


class Weights(NamedTuple):
    data: Pointer
    outputs: int
    inputs: int
    channels_last: int


def weights_of(weight: Tensor) -> Weights:
    """`weight`, which is copied only if it is in neither format."""
    channels_last = weight.is_contiguous(memory_format=torch.channels_last)
    return Weights(weight if channels_last else weight.contiguous(), len(weight), weight.shape[1], int(channels_last))


def gradients_for(weights: Weights, copies: int, dtype: torch.dtype) -> Weights:
    """Room for gradients in the same format, one after the other along the outputs."""
    shape = (copies * weights.outputs, weights.inputs, 3, 3)
    return weights._replace(data=allocate(shape, dtype, bool(weights.channels_last)))


def sum_of_copies(stacked: Tensor, copies: int) -> Tensor:
    """The sum of equal slices along the first axis, in their memory format."""
    first, *rest = stacked.chunk(copies) if copies > 1 else (stacked,)
    total = first + rest[0] if rest else first
    for part in rest[1:]:
        total += part
    return total


@helper
def copy_of(weights: Weights, copy: int) -> Weights:
    """One of the copies that `gradients_for` made room for."""
    data = shift(weights.data, copy * weights.outputs * weights.inputs * TAPS)
    return Weights(data, weights.outputs, weights.inputs, weights.channels_last)


@routine
def read_along_outputs(weights: Weights, output: int, channel: int, block: Pointer) -> None:
    """Fill block[input, tap, output] from `output` and `channel` on. Whatever is past the last is zero."""
    never_inline()
    outputs, inputs = weights.outputs - output, min(weights.inputs - channel, LANES)
    for piece in range(TAPS):
        stored, staged, count = _piece(weights, output, channel, block, piece, inputs)
        _transposed_copy(stored, staged, (outputs, count), (LANES, LANES), False)


@routine
def write_along_outputs(weights: Weights, output: int, channel: int, block: Pointer, add: bool) -> None:
    """The reverse of `read_along_outputs`, perhaps adding to what is there."""
    never_inline()
    outputs, inputs = weights.outputs - output, min(weights.inputs - channel, LANES)
    for piece in range(TAPS):
        stored, staged, count = _piece(weights, output, channel, block, piece, inputs)
        _transposed_copy(staged, stored, (count, LANES), (outputs, count), add)


@routine
def read_along_inputs(weights: Weights, output: int, channel: int, block: Pointer) -> None:
    """Fill block[tap, output, input] from `output` and `channel` on. Whatever is past the last is zero."""
    never_inline()
    outputs, inputs = weights.outputs - output, weights.inputs - channel
    if weights.channels_last:
        for row in range(LANES):
            for tap in range(TAPS):
                value = load(
                    weights.data,
                    ((output + row) * TAPS + tap) * weights.inputs + channel,
                    inputs if row < outputs else 0,
                )
                store(block, (tap * LANES + row) * LANES, LANES, value)
    else:
        turned = stack_space(BLOCK, block)
        read_along_outputs(weights, output, channel, turned)
        for tap in range(TAPS):
            source, target = (
                Matrix(shift(turned, tap * LANES), RUN, 1),
                Matrix(shift(block, tap * LANES * LANES), LANES, 1),
            )
            _transposed_copy(source, target, (LANES, LANES), (LANES, LANES), False)


@helper
def prefetch_row(weights: Weights, output: int, channel: int, channels: int) -> None:
    """Start to fetch one output's weights for a range of inputs. The hardware cannot guess this order."""
    if output < weights.outputs:
        row, count = shift(weights.data, output * weights.inputs * TAPS), min(channels, weights.inputs - channel)
        start, step = (channel, weights.inputs) if weights.channels_last else (channel * TAPS, count)
        for tap in range(TAPS):
            for offset in range(0, count + LANES - 1, LANES):
                prefetch(row, start + tap * step + offset)


@helper
def _piece(
    weights: Weights, output: int, channel: int, block: Pointer, piece: int, inputs: int
) -> tuple[Matrix, Matrix, int]:
    """A ninth of a block: a row for each output in `weights`, their transpose in `block`, and the rows' length."""
    start, step = output * weights.inputs * TAPS, weights.inputs * TAPS
    if weights.channels_last:
        stored = Matrix(shift(weights.data, start + piece * weights.inputs + channel), step, 1)
        return stored, Matrix(shift(block, piece * LANES), RUN, 1), inputs
    stored = Matrix(shift(weights.data, start + channel * TAPS + piece * LANES), step, 1)
    return stored, Matrix(shift(block, piece * LANES * LANES), LANES, 1), inputs * TAPS - piece * LANES


@routine
def _transposed_copy(
    source: Matrix, target: Matrix, read: tuple[int, int], written: tuple[int, int], add: bool
) -> None:
    """target (+)= the transpose of source, with the rows and lanes that are `read` and `written`. Others are zero."""
    never_inline()
    square = registers(LANES, zeros(source.data))
    for row in range(LANES):
        square[row] = load(source.data, row * source.row, read[1] if row < read[0] else 0)
    transpose(square)
    for row in range(LANES):
        if row < written[0]:
            value = square[row] + load(target.data, row * target.row, written[1]) if add else square[row]
            store(target.data, row * target.row, written[1], value)
