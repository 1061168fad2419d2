"""RSAM's up path, `relu(conv3(resize(x)))` and its reductions, without the enlarged map.

Mixing channels commutes with resizing. So the library applies the convolution's nine taps at low resolution,
as a 1 × 1 convolution, and a kernel blends them into the enlarged pixels and reduces those.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from attnzoo.backends.autograd import Gradients
from attnzoo.backends.convolutions import Options, Wanted
from attnzoo.backends.loops import dense_strides, divide_up
from attnzoo.backends.triton import enlarged_kernels as kernels
from attnzoo.backends.triton.launch import block_for, launch
from attnzoo.backends.triton.library import convolution_gradients
from attnzoo.ops.layout import dense

_TILE, _MOST_CHANNELS = 256, 64


def allocate(x: Tensor, weight: Tensor, options: Options, training: bool) -> list[Tensor]:
    """Features and statistics, then the phases' signs and the phase and channel of each maximum."""
    (samples, _, height, width), hidden, scale = x.shape, weight.shape[0], options.scale
    kept, shape = samples if training else 0, (samples, hidden, height, width)
    return [
        x.new_empty_strided(shape, dense_strides(shape, channels_last=True)),
        x.new_empty(samples, 2, height, width),
        x.new_empty(kept, height, width, scale, hidden, dtype=torch.uint8 if scale <= 8 else torch.int32),
        x.new_empty(kept, height, width, dtype=torch.int32),
    ]


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options, training: bool) -> list[Tensor]:
    """See `Kernels`."""
    features, statistics, signs, argmax = results = allocate(x, weight, options, training)
    with torch.autocast(x.device.type, enabled=False):
        taps = dense(F.conv2d(dense(x, True), _as_taps(weight, x.dtype)), True)
    sizes = _sizes(features, options.scale)
    launch(
        kernels.blend,
        divide_up(sizes["pixels"], sizes["PIXELS"]),
        x.device,
        # Without aligned vectors each element needs addresses of its own, which would overflow the registers.
        warps=8 if len(weight) % 16 else 4,
        taps=taps,
        bias=None if bias is None else bias.to(torch.float32, copy=True).contiguous(),
        features=features,
        statistics=statistics,
        signs=signs if training else None,
        argmax=argmax if training else None,
        **sizes,
    )
    return results


def backward(
    x: Tensor, weight: Tensor, options: Options, kept: Sequence[Tensor], grads: Sequence[Tensor], wanted: Wanted
) -> Gradients:
    """See `Kernels`."""
    hidden, sizes = len(weight), _sizes(grads[0], options.scale)
    shape, blocks = (len(x), 9 * hidden, *x.shape[2:]), divide_up(hidden, sizes["CHANNELS"])
    grad_taps = x.new_empty_strided(shape, dense_strides(shape, channels_last=True))
    launch(
        kernels.gather,
        divide_up(sizes["pixels"], sizes["PIXELS"]) * blocks,
        x.device,
        grad_taps=grad_taps,
        grad_features=dense(grads[0], True),
        grad_statistics=grads[1].contiguous(),
        signs=kept[0].contiguous(),
        argmax=kept[1].contiguous(),
        channel_blocks=blocks,
        **sizes,
    )
    grad_x, grad_weight, _ = convolution_gradients(
        grad_taps, dense(x, True), _as_taps(weight, x.dtype), (*wanted, False)
    )
    if not wanted.weight:
        return grad_x, None, None
    # The centre tap never meets the padding and its blends sum to one, as the bias's would.
    grad_bias = grad_taps[:, 4 * hidden : 5 * hidden].sum((0, 2, 3), dtype=torch.float32)
    return grad_x, grad_weight.reshape(3, 3, hidden, -1).permute(2, 3, 0, 1), grad_bias


def _as_taps(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return (
        weight.permute(2, 3, 0, 1).to(dtype, memory_format=torch.contiguous_format).reshape(-1, weight.shape[1], 1, 1)
    )


def _sizes(features: Tensor, scale: int) -> dict[str, int]:
    samples, hidden, height, width = features.shape
    channels = block_for(hidden, _MOST_CHANNELS)
    sizes = {"pixels": samples * height * width, "height": height, "width": width, "hidden": hidden}
    return {**sizes, "SCALE": scale, "PIXELS": min(_TILE // channels, 64), "CHANNELS": channels}
