"""The attention blocks, one paper a file."""

import attnzoo.backends  # noqa: F401 (registers the fast forms)
from attnzoo.blocks.bam import BAM
from attnzoo.blocks.base import Block
from attnzoo.blocks.bottleneck_am import BottleneckAM
from attnzoo.blocks.ca import CA
from attnzoo.blocks.cbam import CBAM
from attnzoo.blocks.cca import CCA
from attnzoo.blocks.csam import CSAM
from attnzoo.blocks.eca import ECA
from attnzoo.blocks.ema import EMA
from attnzoo.blocks.esa import ESA
from attnzoo.blocks.gc import GC
from attnzoo.blocks.ghost import Ghost
from attnzoo.blocks.lka import LKA
from attnzoo.blocks.pa import PA
from attnzoo.blocks.rema import RCAM, REMA, RSAM
from attnzoo.blocks.se import SE
from attnzoo.blocks.simam import SimAM
from attnzoo.blocks.triplet import Triplet

BUILT_IN: dict[str, type[Block]] = {
    "rema": REMA,
    "rsam": RSAM,
    "rcam": RCAM,
    "se": SE,
    "cbam": CBAM,
    "ca": CA,
    "bam": BAM,
    "csam": CSAM,
    "ghost": Ghost,
    "bottleneck_am": BottleneckAM,
    "eca": ECA,
    "simam": SimAM,
    "pa": PA,
    "esa": ESA,
    "cca": CCA,
    "triplet": Triplet,
    "ema": EMA,
    "gc": GC,
    "lka": LKA,
}

__all__ = [
    "BAM",
    "CA",
    "CBAM",
    "CCA",
    "CSAM",
    "ECA",
    "EMA",
    "ESA",
    "GC",
    "LKA",
    "PA",
    "RCAM",
    "REMA",
    "RSAM",
    "SE",
    "Block",
    "BottleneckAM",
    "Ghost",
    "SimAM",
    "Triplet",
]
