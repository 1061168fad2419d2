"""RSAM's up path on a volume, from a kernel for planes.

Trilinear resizing is one resize along the depth and another within each slice. Only the first is carried out. A slice
with its two neighbours as further channels is then a plane under a 3 × 3 kernel, which takes scale² times fewer
products than the enlarged volume.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor

from attnzoo.ops.layout import dense
from attnzoo.ops.resampling import resize

Planar = Callable[[Tensor, Tensor], Sequence[Tensor]]
"""The results of `convolve_enlarged` for a batch of planes and a weight."""


def enlarged_by_slices(planar: Planar, x: Tensor, weight: Tensor, scale: int) -> tuple[Tensor, Tensor]:
    """The results of `convolve_enlarged` for a batch of volumes."""
    samples, _, depth, height, width = x.shape
    slices = rearrange(resize(dense(x, True), (scale * depth, height, width)), "n c d h w -> n d h w c")
    neighbours = F.pad(slices, (0, 0, 0, 0, 0, 0, 1, 1)).unfold(1, 3, 1)
    features, statistics = planar(
        rearrange(rearrange(neighbours, "n d h w c k -> (n d) h w (k c)"), "n h w c -> n c h w"),
        rearrange(weight, "o c k i j -> o (k c) i j"),
    )
    features = resize(rearrange(features, "(n d) c h w -> n c d h w", n=samples), x.shape[2:])
    mean, peak = rearrange(statistics, "(n d s) c h w -> c n d s h w", n=samples, s=scale)
    pooled = [reduce(mean, "n d s h w -> n d h w", "mean"), reduce(peak, "n d s h w -> n d h w", "max")]
    return features, torch.stack(pooled, 1)
