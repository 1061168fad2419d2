"""The attention blocks, one paper a file."""

from attnzoo.blocks.bam import BAM
from attnzoo.blocks.base import Block
from attnzoo.blocks.ca import CA
from attnzoo.blocks.cbam import CBAM
from attnzoo.blocks.csam import CSAM
from attnzoo.blocks.ghost import Ghost
from attnzoo.blocks.rema import RCAM, REMA, RSAM
from attnzoo.blocks.se import SE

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
}

__all__ = ["BAM", "BUILT_IN", "CA", "CBAM", "CSAM", "RCAM", "REMA", "RSAM", "SE", "Block", "Ghost"]
