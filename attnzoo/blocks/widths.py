"""A block's inner width, from its channels and the ratio `R`."""

import math

from attnzoo.blocks.options import positive_number


def elastic_width(channels: int, R: float, minimum: int) -> int:
    """floor(channels · R), safe against float error.

    >>> elastic_width(100, 0.29, minimum=1)
    29
    """
    return max(math.floor(channels * positive_number("R", R) * (1 + 1e-12)), minimum)


def gate_width(channels: int, R: float) -> int:
    """A gate's inner width. ReLU layers narrower than 4 often start dead."""
    return elastic_width(channels, R, minimum=min(channels, 4))
