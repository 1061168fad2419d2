"""Present a host's tensor to a block as N × C × H × W."""

import torch
from torch import Tensor, nn

from attnzoo.injection import masks
from attnzoo.injection.conventions import real_positions
from attnzoo.injection.padding import run_padded
from attnzoo.injection.places import Place


def run_block(block: nn.Module, place: Place, x: Tensor) -> Tensor:
    """`block` on `x`, which is laid out as `place` says."""
    axes, rank = (place.batch_axis, place.channel_axis), place.rank
    if isinstance(x, Tensor):  # torch.fx's stand-in has no shape to ask
        if x.is_nested:
            return _run_nested(block, place, x)
        if x.ndim != rank:
            if _is_one_sample(place, x):
                axis = min(place.batch_axis, x.ndim - 1)
                return run_block(block, place, x.unsqueeze(axis)).squeeze(axis)
            axes, rank = _axes_at_another_rank(place, x), x.ndim
    if rank == 4 and axes == (0, 1):
        return block(x)
    moved = x.movedim(axes, (0, 1))
    y = block(moved) if rank == 4 else _run_on_tokens(block, moved.unsqueeze(-1).flatten(2)).reshape_as(moved)
    return y.movedim((0, 1), axes).contiguous()


def _run_on_tokens(block: nn.Module, x: Tensor) -> Tensor:
    heard = masks.current().masks
    if heard and isinstance(x, Tensor) and not x.is_meta:
        real = real_positions(heard, x.shape[0], x.shape[2], x.device)
        if real is not None:
            return run_padded(block, x, real, 2)
    return block(x.unsqueeze(-1))


def _run_nested(block: nn.Module, place: Place, x: Tensor) -> Tensor:
    """nn.TransformerEncoder drops the padding and nests the sequences when it needs no gradients."""
    samples = [run_block(block, place, sample[None])[0] if sample.numel() else sample for sample in x.unbind()]
    if x.layout is torch.jagged:
        return torch.nested.nested_tensor_from_jagged(torch.cat(samples), x.offsets())  # type: ignore[attr-defined]
    return torch.nested.as_nested_tensor(samples)


def _is_one_sample(place: Place, x: Tensor) -> bool:
    """Whether `x` lacks its batch axis. After a linear layer it lacks another, unless the host says otherwise."""
    if x.ndim == 1 and place.channel_axis == place.rank - 1:
        return True
    if x.ndim != place.rank - 1:
        return False
    return place.batch_axis != 0 or place.channel_axis != place.rank - 1 or masks.current().in_stock_layer


def _axes_at_another_rank(place: Place, x: Tensor) -> tuple[int, int]:
    """Linear layers take any number of leading axes, so the input that the sites were found with settles none."""
    if place.channel_axis == place.rank - 1 and x.ndim > 1 and x.shape[-1] == place.channels:
        return min(place.batch_axis, x.ndim - 2), x.ndim - 1
    if x.ndim > 1 and x.shape[1] == place.channels:
        return 0, 1
    raise ValueError(
        f"The block after {place.path or 'the model'} expects {place.layout} with {place.channels} channels, "
        f"got {tuple(x.shape)}. Inject with an example_input= of this form."
    )
