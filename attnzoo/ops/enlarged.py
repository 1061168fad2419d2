"""Convolve an enlarged map and reduce it back to the input's size: RSAM's up path."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor

from attnzoo.ops.convolution import call, fits, result_dtype
from attnzoo.ops.dispatch import operation
from attnzoo.ops.resampling import resize

_WINDOWS = {3: "n c (w k) -> n c w", 4: "n c (h j) (w k) -> n c h w", 5: "n c (d i) (h j) (w k) -> n c d h w"}


@operation(fits)
def convolve_enlarged(x: Tensor, layer: Callable[[Tensor], Tensor], scale: int) -> tuple[Tensor, Tensor]:
    """With f = relu(layer(x resized `scale` times)), two maps at the size of `x`.

    The first is f resized back. The second has two channels: the mean and the maximum of f over its
    channels and over each window of side `scale`.
    """
    if isinstance(x, Tensor) and result_dtype(x) != x.dtype:  # autocast would only do this to the enlarged map
        x = x.to(result_dtype(x))
    features = F.relu(call(resize(x, _enlarged(x.shape, scale)), layer))
    mean = _over_windows(features.mean(1, keepdim=True), "mean", scale)
    peak = _over_windows(features.amax(1, keepdim=True), "max", scale)
    return resize(features, x.shape[2:]), torch.cat([mean, peak], 1)


def _enlarged(shape: Sequence[int], scale: int) -> list[int]:
    return [scale * side for side in shape[2:]]


def _over_windows(x: Tensor, reduction: str, side: int) -> Tensor:
    return reduce(x, _WINDOWS[x.ndim], reduction, **dict.fromkeys("kji"[: x.ndim - 2], side))


# torch.fx learns a rank only when its graph runs.
torch.fx.wrap("_enlarged")
torch.fx.wrap("_over_windows")
