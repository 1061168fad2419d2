"""A 3 × 3 convolution with its bias and ReLU, in half precision. Torch takes a pass over the map for each."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnzoo.backends.autograd import Gradients
from attnzoo.backends.convolutions import Options, Wanted
from attnzoo.backends.loops import dense_strides, divide_up
from attnzoo.backends.triton.launch import block_for, launch
from attnzoo.backends.triton.library import convolution_gradients
from attnzoo.ops.layout import dense


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def convolve(
    out: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    pixels: tl.int64,
    height: tl.tensor,
    width: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """One matrix product over taps[tap, input, output], for channels-last maps."""
    BLOCKS: tl.constexpr = (OUTPUTS + CHANNELS - 1) // CHANNELS
    CHUNKS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    pixel = (tl.program_id(0) // BLOCKS).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    output = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    i, j = (pixel // width % height).to(tl.int32), (pixel % width).to(tl.int32)
    sums = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for step in range(9 * CHUNKS):
        tap, inputs = step // CHUNKS, step % CHUNKS * DEPTH + tl.arange(0, DEPTH)
        dy, dx = tap // 3 - 1, tap % 3 - 1
        present = (pixel < pixels) & (i + dy >= 0) & (i + dy < height) & (j + dx >= 0) & (j + dx < width)
        a = tl.load(x + (pixel + dy * width + dx) * INPUTS + inputs[None, :], present & (inputs[None, :] < INPUTS), 0.0)
        b = tl.load(
            taps + (tap * INPUTS + inputs[:, None]) * OUTPUTS + output,
            (inputs[:, None] < INPUTS) & (output < OUTPUTS),
            0.0,
        )
        if WIDEN:  # noqa: SIM108
            sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="ieee")
        else:
            sums = tl.dot(a, b, sums)
    if bias is not None:
        sums += tl.load(bias + output, output < OUTPUTS, 0.0)
    tl.store(out + pixel * OUTPUTS + output, tl.where(sums < 0, 0.0, sums), (pixel < pixels) & (output < OUTPUTS))


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options, training: bool) -> list[Tensor]:
    """See `Kernels`."""
    (samples, inputs, height, width), outputs = x.shape, len(weight)
    shape, pixels = (samples, outputs, height, width), samples * height * width
    out = x.new_empty_strided(shape, dense_strides(shape, channels_last=True))
    widen = not _has_matrix_units(x.device)
    tile = 32 if widen else 64
    channels = max(block_for(outputs, tile), 16)
    launch(
        convolve,
        divide_up(pixels, tile) * divide_up(outputs, channels),
        x.device,
        out=out,
        x=dense(x, True),
        taps=weight.permute(2, 3, 1, 0).to(x.dtype, copy=True, memory_format=torch.contiguous_format),
        bias=None if bias is None else bias.to(torch.float32, copy=True).contiguous(),
        pixels=pixels,
        height=height,
        width=width,
        INPUTS=inputs,
        OUTPUTS=outputs,
        PIXELS=tile,
        CHANNELS=channels,
        DEPTH=16 if widen else 32,
        WIDEN=widen,
    )
    return [out]


def backward(
    x: Tensor, weight: Tensor, options: Options, kept: Sequence[Tensor], grads: Sequence[Tensor], wanted: Wanted
) -> Gradients:
    """See `Kernels`."""
    grad = torch.ops.aten.threshold_backward.default(dense(grads[0], True), kept[0], 0)
    return convolution_gradients(grad, x, weight.to(x.dtype), (*wanted, wanted.weight))


def _has_matrix_units(device: torch.device) -> bool:
    """Triton uses none before Ampere, and its interpreter cannot multiply bfloat16."""
    return device.type == "cuda" and (torch.version.hip is not None or torch.cuda.get_device_capability(device)[0] >= 8)
