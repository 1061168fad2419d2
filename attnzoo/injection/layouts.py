"""Present a host's tensor to a block as N × C × H × W."""

from torch import Tensor, nn

from attnzoo.injection.places import Place


def run_block(block: nn.Module, place: Place, x: Tensor) -> Tensor:
    """`block` on `x`, which is laid out as `place` says."""
    axes = (place.batch_axis, place.channel_axis)
    if place.rank == 4 and axes == (0, 1):
        return block(x)
    moved = x.movedim(axes, (0, 1))
    as_map = moved if place.rank == 4 else moved.unsqueeze(-1).flatten(2).unsqueeze(-1)
    return block(as_map).reshape_as(moved).movedim((0, 1), axes).contiguous()
