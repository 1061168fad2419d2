"""Where a block can go."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """A tensor that a block can go on: the output of the module at `path`."""

    path: str
    item: int | None
    """Which one, if the module returns a tuple or list."""
    levels: int
    """How many Sequentials around the module end in the same tensor."""
    channels: int
    rank: int
    batch_axis: int
    channel_axis: int

    @property
    def layout(self) -> str:
        """Such as NCHW, NHWC or NLC."""
        others = iter({3: "L", 4: "HW", 5: "DHW"}.get(self.rank, "*" * self.rank))
        letters = {self.batch_axis: "N", self.channel_axis: "C"}
        return "".join(letters.get(axis) or next(others) for axis in range(self.rank))

    @property
    def is_2d(self) -> bool:
        return self.layout in ("NCHW", "NHWC")
