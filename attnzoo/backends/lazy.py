"""Import a back end's kernels, and so its compiler, only when one of them runs."""

import functools
import importlib
from types import ModuleType


@functools.cache
def kernel_module(name: str) -> ModuleType:
    """A module of this package, such as "numba.winograd"."""
    return importlib.import_module(f"{__package__}.{name}")
