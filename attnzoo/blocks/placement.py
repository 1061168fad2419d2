"""The keywords that a block hands on to its layers."""

from typing import TypedDict

import torch

Device = torch.device | str | int | None


class Placement(TypedDict, total=False):
    """Where a layer's tensors are made, and in which dtype."""

    device: Device
    dtype: torch.dtype | None


class MapPlacement(Placement):
    """The same, for a layer that takes maps with `dims` spatial axes."""

    dims: int
