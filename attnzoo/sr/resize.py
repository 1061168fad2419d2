"""Bicubic resizing as MATLAB's `imresize` does it, which published scores assume."""

import numpy as np
import torch
from torch import Tensor, nn

from attnzoo.blocks.options import positive_int

_STRIP_PIXELS = 2**19


class Bicubic(nn.Module):
    """Bicubic enlargement, to use wherever a network is expected.

    Args:
        scale: The factor of enlargement.
    """

    def __init__(self, scale: int) -> None:
        super().__init__()
        self.scale = positive_int("scale", scale)

    def forward(self, image: Tensor) -> Tensor:
        for axis in (2, 3):
            image = _resample(image, axis, image.shape[axis] * self.scale)
        return image


def downscale(image: np.ndarray, scale: int) -> np.ndarray:
    """Make an image `scale` times smaller, as MATLAB's bicubic `imresize` does.

    Args:
        image: H × W × C of uint8 or uint16.
        scale: The factor, which must divide both sides.

    Returns:
        An array of the same type.
    """
    if image.dtype not in (np.uint8, np.uint16) or image.ndim != 3 or image.shape[0] % scale or image.shape[1] % scale:
        raise ValueError(
            f"Expected uint8 or uint16 H × W × C with sides divisible by {scale}, got {image.dtype} {image.shape}."
        )
    for _ in range(2):  # height, then width; MATLAB rounds after each pass, halves upwards
        result = np.empty((len(image) // scale, *image.shape[1:]), image.dtype)
        step = max(1, _STRIP_PIXELS // len(image))
        for left in range(0, image.shape[1], step):
            strip = _resample(torch.from_numpy(image[:, left : left + step].astype(np.float64)), 0, len(result))
            result[:, left : left + step] = strip.add_(0.5).floor_().clamp_(0, np.iinfo(image.dtype).max).numpy()
        image = result.swapaxes(0, 1)
    return np.ascontiguousarray(image)


def _resample(x: Tensor, axis: int, size: int) -> Tensor:
    """Keys' kernel with a = −0.5, widened when shrinking, with mirrored borders."""
    old = x.shape[axis]
    stretch = max(old / size, 1)
    centres = (np.arange(size)[:, None] + 0.5) * (old / size) - 0.5
    sources = np.floor(centres - 2 * stretch).astype(np.int64) + np.arange(1, round(4 * stretch) + 1)
    distance = abs(centres - sources) / stretch
    near, far = ((1.5 * distance - 2.5) * distance**2 + 1, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2)
    weights = np.where(distance <= 1, near, far * (distance <= 2))
    weights /= weights.sum(1, keepdims=True)
    sources %= 2 * old
    sources = np.minimum(sources, 2 * old - 1 - sources)
    result = x.new_zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]))
    for source, weight in zip(sources.T, weights.T, strict=True):
        along_axis = torch.tensor(weight, dtype=x.dtype, device=x.device).view(-1, *[1] * (x.ndim - axis - 1))
        result.addcmul_(x.index_select(axis, torch.tensor(source, device=x.device)), along_axis)
    return result
