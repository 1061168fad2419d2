"""What a checkpoint records of its training run. These are stored as JSON."""

from typing import Any, TypedDict


class Best(TypedDict):
    """The best validation so far."""

    step: int
    psnr: float
    ssim: float
    merit: float
    """What the recipe's `best_by` compares."""


class _FromVersion1(TypedDict, total=False):
    names_and_sizes: str
    """In place of `data`, until the run is resumed."""


class RunState(_FromVersion1):
    step: int
    best: Best | None
    scaler: dict[str, float] | None
    """The state of the gradient scaler, under fp16."""
    rules: int
    """The version of how the run finds, reads and scores its images."""
    recipe: dict[str, Any]
    """The keywords of `Recipe`."""
    start: str | None
    """A hash of the checkpoint that the run started from."""
    data: str | None
    """A hash of the images."""
