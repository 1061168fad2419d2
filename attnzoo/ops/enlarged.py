"""Convolve an enlarged map and reduce it back to the input's size: RSAM's up path."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from attnzoo.ops.convolution import fits, result_dtype
from attnzoo.ops.dispatch import operation
from attnzoo.ops.resampling import resize


@operation(fits)
def convolve_enlarged(x: Tensor, layer: Callable[[Tensor], Tensor], scale: int) -> tuple[Tensor, Tensor]:
    """With f = relu(layer(x resized `scale` times)), two maps at the size of `x`.

    The first is f resized back. The second has two channels: the mean and the maximum of f over its
    channels and over each scale × scale window.
    """
    height, width = x.shape[2], x.shape[3]
    if isinstance(x, Tensor) and result_dtype(x) != x.dtype:  # autocast would only do this to the enlarged map
        x = x.to(result_dtype(x))
    features = F.relu(layer(resize(x, (scale * height, scale * width))))
    windows = (x.shape[0], 1, height, scale, width, scale)
    mean = features.mean(1).reshape(windows).mean((3, 5))
    peak = features.amax(1).reshape(windows).amax((3, 5))
    return resize(features, (height, width)), torch.cat([mean, peak], 1)
