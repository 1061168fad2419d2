"""What a given block would see at a place, if it can go there."""

import dataclasses
import enum
from typing import NamedTuple

from attnzoo.injection.places import Grid, Place
from attnzoo.injection.probe import Option, Probe
from attnzoo.injection.reasons import Obstacle, Reason
from attnzoo.registry import Entry, describe_ranks

_MAP_RANKS = {"NCHW": 2, "NHWC": 2, "NCDHW": 3, "NDHWC": 3}


class Form(enum.IntEnum):
    """How the host holds the positions. Of nested sites, and of a site's places, the lowest gets the block."""

    PLAIN = 0
    """A 2-D map, or anything for a block that needs no grid."""
    OTHER_MAP = 1
    TOKENS = 2


class Fit(NamedTuple):
    form: Form
    place: Place


def fit(probe: Probe, option: Option, block: Entry | None) -> Fit | Obstacle:
    """Without a block, every place fits."""
    place = option.place
    if block is None:
        return Fit(Form.PLAIN, place)
    if not block.spatial:  # the positions are a list, which extra axes of size 1 give any rank
        own = max(place.rank - 2, 1)
        return Fit(Form.PLAIN, dataclasses.replace(place, spatial_dims=own if own in block.ranks else min(block.ranks)))
    grid = probe.grid(option) if place.rank == 3 else None
    if isinstance(grid, Obstacle):
        return grid
    spatial_dims = len(grid.axes) if grid else 1 if place.rank == 3 else _MAP_RANKS.get(place.layout)
    if spatial_dims not in block.ranks:
        return Reason.RANK(describe_ranks(block.ranks), f"a {spatial_dims}-D grid" if grid else place.layout)
    return Fit(_form(place, grid), dataclasses.replace(place, spatial_dims=spatial_dims, needs_grid=True, grid=grid))


def _form(place: Place, grid: Grid | None) -> Form:
    return Form.TOKENS if grid else Form.PLAIN if place.is_2d else Form.OTHER_MAP
