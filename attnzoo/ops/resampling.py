"""Change a map's size, as every block here means it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.ops.convolution import fits
from attnzoo.ops.dispatch import operation


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear, with `align_corners=False` and no antialiasing."""
    if isinstance(x, Tensor) and x.is_cuda and torch.is_autocast_enabled("cuda"):
        with torch.autocast("cuda", enabled=False):  # it would make the largest maps in a block float32
            return resize(x, size)
    return F.interpolate(x, size=(size[0], size[1]), mode="bilinear", align_corners=False)


def shrink(x: Tensor, factor: int) -> Tensor:
    """Resize to ⌈H / factor⌉ × ⌈W / factor⌉."""
    # Not -(-H // factor), which exports to ONNX wrongly.
    return resize(x, ((x.shape[2] + factor - 1) // factor, (x.shape[3] + factor - 1) // factor))


def repeat_nearest(x: Tensor, size: Sequence[int]) -> Tensor:
    """Enlarge by nearest neighbours, which are the same in every dtype: those that torch picks in float32."""
    if not (isinstance(x, Tensor) and x.dtype == torch.float64):
        return F.interpolate(x, size=(size[0], size[1]), mode="nearest")
    for axis in (2, 3):
        positions = torch.arange(x.shape[axis], dtype=torch.float32, device=x.device).view(1, 1, -1, 1)
        x = x.index_select(axis, F.interpolate(positions, size=(size[axis - 2], 1), mode="nearest").flatten().long())
    return x


def _are_comparable(fine: Tensor, coarse: Tensor, layer: nn.Conv2d) -> bool:
    return fits(fine, layer) and coarse.ndim == 4 and (coarse.shape[:2], coarse.dtype) == (fine.shape[:2], fine.dtype)


@operation(_are_comparable)
def mean_of_difference(fine: Tensor, coarse: Tensor, layer: nn.Module) -> Tensor:
    """The spatial mean of `layer(fine - coarse)`, with `coarse` resized to match."""
    return layer(fine - resize(coarse, fine.shape[2:])).mean((2, 3), keepdim=True)


@operation()
def pad_to(x: Tensor, side: int) -> Tensor:
    """`x` with zeros below and to its right, so that it is at least `side` × `side`."""
    return F.pad(x, (0, at_least(side - x.shape[3], 0), 0, at_least(side - x.shape[2], 0)))


def at_least(size: int, floor: int) -> int:
    """max(size, floor), in a form that tracing and export keep for other sizes."""
    if isinstance(size, int):
        return max(size, floor)
    if isinstance(size, torch.SymInt):
        return torch.sym_max(size, floor)
    return (size + floor + abs(size - floor)) // 2  # torch.jit.trace and torch.fx pass their own stand-ins
