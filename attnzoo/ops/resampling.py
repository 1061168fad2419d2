"""Change a map's size, as every block here means it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.ops.convolution import fits
from attnzoo.ops.dispatch import operation
from attnzoo.ops.layout import space_of
from attnzoo.ops.safety import Conv


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """Linear along each axis, with `align_corners=False` and no antialiasing."""
    if isinstance(x, Tensor) and x.is_cuda and torch.is_autocast_enabled("cuda"):
        with torch.autocast("cuda", enabled=False):  # it would make the largest maps in a block float32
            return resize(x, size)
    return F.interpolate(x, size=size, mode=_linear_mode(x.ndim), align_corners=False)


def _linear_mode(ndim: int) -> str:
    return ("linear", "bilinear", "trilinear")[ndim - 3]


def shrink(x: Tensor, factor: int) -> Tensor:
    """Resize each side s to ⌈s / factor⌉."""
    return resize(x, _shrunk(x.shape, factor))


def _shrunk(shape: Sequence[int], factor: int) -> list[int]:
    # Not -(-side // factor), which exports to ONNX wrongly.
    return [(side + factor - 1) // factor for side in shape[2:]]


def repeat_nearest(x: Tensor, size: Sequence[int]) -> Tensor:
    """Enlarge by nearest neighbours, which are the same in every dtype: those that torch picks in float32."""
    if not (isinstance(x, Tensor) and x.dtype == torch.float64):
        return F.interpolate(x, size=size, mode="nearest")
    for axis, side in enumerate(size, 2):
        positions = torch.arange(x.shape[axis], dtype=torch.float32, device=x.device).view(1, 1, -1, 1)
        x = x.index_select(axis, F.interpolate(positions, size=(side, 1), mode="nearest").flatten().long())
    return x


def _are_comparable(fine: Tensor, coarse: Tensor, layer: Conv) -> bool:
    alike = (coarse.ndim, coarse.shape[:2], coarse.dtype) == (fine.ndim, fine.shape[:2], fine.dtype)
    return alike and fits(fine, layer)


@operation(_are_comparable)
def mean_of_difference(fine: Tensor, coarse: Tensor, layer: nn.Module) -> Tensor:
    """The spatial mean of `layer(fine - coarse)`, with `coarse` resized to match."""
    return layer(fine - resize(coarse, fine.shape[2:])).mean(space_of(fine), keepdim=True)


@operation()
def pad_to(x: Tensor, side: int) -> Tensor:
    """`x` with zeros after the end of each spatial axis that is shorter than `side`."""
    return F.pad(x, _padding(x.shape, side))


def _padding(shape: Sequence[int], side: int) -> list[int]:
    return [amount for size in reversed(shape[2:]) for amount in (0, at_least(side - size, 0))]


def at_least(size: int, floor: int) -> int:
    """max(size, floor), in a form that tracing and export keep for other sizes."""
    if isinstance(size, int):
        return max(size, floor)
    if isinstance(size, torch.SymInt):
        return torch.sym_max(size, floor)
    return (size + floor + abs(size - floor)) // 2  # torch.jit.trace and torch.fx pass their own stand-ins


# torch.fx learns a rank only when its graph runs.
torch.fx.wrap("_linear_mode")
torch.fx.wrap("_shrunk")
torch.fx.wrap("_padding")
