"""Convolutions of a volume, from kernels for planes.

A slice with its two neighbours as further channels is a plane, and a 3 × 3 × 3 kernel on it a 3 × 3 one.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor

from attnzoo.ops.layout import dense
from attnzoo.ops.resampling import resize

Planar = Callable[[Tensor, Tensor], Sequence[Tensor]]
"""An operation's results for a batch of planes and a weight."""


def by_slices(planar: Planar, x: Tensor, weight: Tensor) -> list[Tensor]:
    """The results of `planar` on each slice of the volumes `x`, as volumes."""
    padded = F.pad(rearrange(x, "n c d h w -> n d h w c"), (0, 0, 0, 0, 0, 0, 1, 1))
    planes = torch.cat([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], -1)
    results = planar(rearrange(planes, "n d h w c -> (n d) c h w"), rearrange(weight, "o c k i j -> o (k c) i j"))
    return [rearrange(result, "(n d) c h w -> n c d h w", n=x.shape[0]) for result in results]


def enlarged_by_slices(planar: Planar, x: Tensor, weight: Tensor, scale: int) -> tuple[Tensor, Tensor]:
    """`convolve_enlarged` on volumes, with scale² times fewer products than the enlarged volume takes.

    Trilinear resizing is one resize along the depth and another within each slice. Only the first is carried out.
    """
    depth, height, width = x.shape[2:]
    features, statistics = by_slices(planar, resize(dense(x, True), (scale * depth, height, width)), weight)
    mean = reduce(statistics[:, :1], "n c (d s) h w -> n c d h w", "mean", s=scale)
    peak = reduce(statistics[:, 1:], "n c (d s) h w -> n c d h w", "max", s=scale)
    return resize(features, x.shape[2:]), torch.cat([mean, peak], 1)
