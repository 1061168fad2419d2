"""Where a block can go, as plain values that a checkpoint can hold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from attnzoo.injection.paths import Relative


@dataclass(frozen=True)
class Grid:
    """How a list of tokens follows from the map that was flattened into it."""

    source: Relative | None
    """The module that shows that map's size. A 1-D grid needs none."""
    from_input: bool
    """Whether the map is that module's input, and not its output."""
    axes: tuple[int, ...]
    """The map's axes in the tokens' order, slowest first. Axis 0 is a video's frames, if they lay in the batch."""
    strides: tuple[int, ...]
    """How many of the map's positions one token spans along each."""
    leading: int
    """Class and register tokens before the patches."""
    trailing: int

    def sizes(self, map_shape: Sequence[int], samples: int, length: int) -> tuple[int, ...] | None:
        """The size along each of `axes`, if a map of that shape gives `length` tokens."""
        for pads in (True, False):  # hosts pad an odd map before they merge its patches, or cut it
            sizes = [
                (map_shape[axis] + pads * (stride - 1)) // stride if axis else map_shape[0] // max(samples, 1)
                for axis, stride in zip(self.axes, self.strides, strict=True)
            ]
            if self.leading + math.prod(sizes) + self.trailing == length:
                return tuple(sizes)
        return None


@dataclass(frozen=True)
class Argument:
    """Which of a module's arguments a block takes, or which channels of it."""

    position: int | None
    name: str | None
    start: int
    width: int
    """All of the argument's channels, of which the block takes some from `start` on."""
    maker: Relative | None = None
    """If set, the module reads the tensor as it is, and the block is for whatever reads it later."""


@dataclass(frozen=True)
class Place:
    """A tensor that a block can go on: the output of the module at `path`, or its `argument`."""

    path: str
    item: int | None
    """Which one, if the module returns a tuple or list."""
    levels: int
    """How many Sequentials around the module end in the same tensor."""
    channels: int
    rank: int
    batch_axis: int
    channel_axis: int
    spatial_dims: int = 2
    """What the block is built for."""
    needs_grid: bool = False
    """Whether the block must see the positions as they lie, and not as a list."""
    grid: Grid | None = None
    argument: Argument | None = None

    @property
    def layout(self) -> str:
        """Such as NCHW, NHWC or NLC."""
        others = iter({3: "L", 4: "HW", 5: "DHW"}.get(self.rank, "*" * self.rank))
        letters = {self.batch_axis: "N", self.channel_axis: "C"}
        return "".join(letters.get(axis) or next(others) for axis in range(self.rank))

    @property
    def relatives(self) -> list[Relative]:
        """The other modules that the block depends on."""
        needed = (self.grid.source if self.grid else None, self.argument.maker if self.argument else None)
        return [relative for relative in needed if relative is not None]

    @property
    def is_2d(self) -> bool:
        return self.layout in ("NCHW", "NHWC")


def read_place(saved: Mapping[str, Any]) -> Place:
    """Undo `dataclasses.asdict` and JSON."""
    fields = dict(saved)
    if grid := fields.get("grid"):
        exact = {"source": _relative(grid["source"]), "axes": tuple(grid["axes"]), "strides": tuple(grid["strides"])}
        fields["grid"] = Grid(**{**grid, **exact})
    if argument := fields.get("argument"):
        fields["argument"] = Argument(**{**argument, "maker": _relative(argument["maker"])})
    return Place(**fields)


def _relative(saved: Mapping[str, Any] | None) -> Relative | None:
    return None if saved is None else Relative(**saved)
