"""The five settings that the tables of sites and of whole models share."""

import ctypes
import platform
from typing import NamedTuple

from attnzoo.utils.tables import Column


class Setting(NamedTuple):
    title: str
    batch: int
    mode: str
    dtype: str


SETTINGS = [
    Setting("Batch 1", 1, "inference", "fp32"),
    Setting("Batch 8", 8, "inference", "fp32"),
    Setting("Training", 8, "training", "fp32"),
    Setting("bf16", 8, "inference", "bf16-mixed"),
    Setting("bf16 training", 8, "training", "bf16-mixed"),
]
COLUMNS = [Column(setting.title, setting.title, "{:.2f}×".format) for setting in SETTINGS]

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_pages():
    """Have malloc keep its memory. That is the peers' best case, and otherwise its luck decides single cases."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
