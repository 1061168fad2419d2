"""Present a host's tensor to a block as N × C and the axes of its positions."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.blocks.stack import Stack
from attnzoo.injection import masks
from attnzoo.injection.conventions import real_positions
from attnzoo.injection.grid_source import GridSource, grid_sizes
from attnzoo.injection.padding import run_padded
from attnzoo.injection.places import Grid, Place


def run_block(block: nn.Module, place: Place, x: Tensor, source: GridSource | None) -> Tensor:
    """`block` on `x`, which is laid out as `place` says. `source` knows the size of its grid."""
    axes, rank = (place.batch_axis, place.channel_axis), place.rank
    if isinstance(x, Tensor):  # torch.fx's stand-in has no shape to ask
        if x.is_nested:
            return _run_nested(block, place, x, source)
        if x.ndim != rank:
            if _is_one_sample(place, x):
                axis = min(place.batch_axis, x.ndim - 1)
                return run_block(block, place, x.unsqueeze(axis), source).squeeze(axis)
            axes, rank = _axes_at_another_rank(place, x), x.ndim
    if place.grid is not None:
        tokens = _run_on_grid(block, place, place.grid, x.movedim(axes, (0, 2)), source)
        return tokens.movedim((0, 2), axes).contiguous()
    moved = x if axes == (0, 1) else x.movedim(axes, (0, 1))
    if rank == 4 and place.spatial_dims == 2:
        y = block(moved)
    elif rank == place.spatial_dims + 2:
        y = _run_on_map(block, place, moved, _real(moved))
    else:
        listed = rearrange(moved, "n c -> n c 1" if rank == 2 else "n c ... -> n c (...)")
        y = _run_on_list(block, listed, _real(listed), place.spatial_dims).reshape_as(moved)
    return y if axes == (0, 1) else y.movedim((0, 1), axes).contiguous()


def _run_on_grid(block: nn.Module, place: Place, grid: Grid, tokens: Tensor, source: GridSource | None) -> Tensor:
    """For `tokens` of N × L × C. Those outside the grid pass unchanged."""
    inside = slice(grid.leading, -grid.trailing or None)
    names = [f"axis{axis}" for axis in grid.axes]
    listed, folded = f"n ({' '.join(names)}) c", f"n c {' '.join(sorted(names))}"
    sizes = () if source is None else grid_sizes(source, grid, tokens, place.path)
    lengths = {names[index]: sizes[index] for index in range(0 if source is None else len(names))}
    # Contiguous tokens fold into a channels-last map without a copy.
    x = rearrange(tokens[:, inside].contiguous(), f"{listed} -> {folded}", **lengths)
    if (real := _real(tokens, slice(1, 2))) is not None:
        real = rearrange(real[:, inside, None], f"{listed} -> {folded}", **lengths).flatten(1)
    patches = rearrange(_run_on_map(block, place, x, real), f"{folded} -> {listed}")
    if not grid.leading and not grid.trailing:
        return patches
    after = [tokens[:, inside.stop :]] if grid.trailing else []
    return torch.cat([tokens[:, : grid.leading], patches, *after], 1)


def _run_on_map(block: nn.Module, place: Place, x: Tensor, real: Tensor | None) -> Tensor:
    if real is None:
        return block(x)
    if place.spatial_dims == 1 or not place.needs_grid:
        return _run_on_list(block, x.flatten(2), real, place.spatial_dims).reshape_as(x)
    masks = (real != 0).view(len(x), *x.shape[2:])
    return torch.stack([_run_cropped(block, sample, mask) for sample, mask in zip(x, masks, strict=True)])


def _run_cropped(block: nn.Module, x: Tensor, real: Tensor) -> Tensor:
    """On one padded map, without the rows and columns that hold only padding."""
    lines = [real.movedim(axis, 0).flatten(1).any(1).nonzero()[:, 0] for axis in range(real.ndim)]
    if torch.compiler.is_compiling():
        for line in lines:
            compat.assume(line.shape[0] > 1)  # a graph cannot branch on it
    elif not len(lines[0]):
        return x
    box: tuple[slice | Tensor, ...] = (slice(None), *torch.meshgrid(*lines, indexing="ij"))
    y = x.clone()
    y[box] = block(torch.where(real, x, 0)[box][None])[0].to(x.dtype)
    return torch.where(real, y, x)


def _run_on_list(block: nn.Module, x: Tensor, real: Tensor | None, spatial_dims: int) -> Tensor:
    """For `x` of N × C × L."""
    if real is None:
        return block(rearrange(x, "n c l -> n c l" + " 1" * (spatial_dims - 1)))
    for member in block if isinstance(block, Stack) else [block]:
        x = run_padded(member, x, real, spatial_dims)
    return x


def _real(x: Tensor, positions: slice = slice(2, None)) -> Tensor | None:
    """Which positions of `x` are not padding, if the host was given a mask for them."""
    heard = masks.current().masks
    if not heard or not isinstance(x, Tensor) or x.is_meta:
        return None
    return real_positions(heard, x.shape[0], math.prod(x.shape[positions]), x.device)


def _run_nested(block: nn.Module, place: Place, x: Tensor, source: GridSource | None) -> Tensor:
    """nn.TransformerEncoder drops the padding and nests the sequences when it needs no gradients."""
    samples = [run_block(block, place, sample[None], source)[0] if sample.numel() else sample for sample in x.unbind()]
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
    if not place.needs_grid and x.ndim > 1:
        if place.channel_axis == place.rank - 1 and x.shape[-1] == place.channels:
            return min(place.batch_axis, x.ndim - 2), x.ndim - 1
        if x.shape[1] == place.channels:
            return 0, 1
    raise ValueError(
        f"The block after {place.path or 'the model'} expects {place.layout} with {place.channels} channels, "
        f"got {tuple(x.shape)}. Inject with an example_input= of this form."
    )


# These need real shapes, so torch.fx keeps each as one call.
torch.fx.wrap("rearrange")
torch.fx.wrap("grid_sizes")
