"""Which back end the operations use."""

import os
from typing import Literal, get_args

from attnzoo.utils.messages import unknown

Choice = Literal["auto", "reference", "numba", "triton"]
CHOICES: tuple[Choice, ...] = get_args(Choice)


def _checked(name: object, source: str) -> Choice:
    for choice in CHOICES:
        if name == choice:
            return choice
    raise ValueError(unknown(source, name, CHOICES))


# A plain global: torch.compile guards on it, and autograd's and DataParallel's threads see it.
selected = _checked(os.environ.get("ATTNZOO_BACKEND", "").strip().lower() or "auto", "ATTNZOO_BACKEND")


class backend:
    """Select how blocks compute, for the whole process. In a `with` statement, only until its end.

    Args:
        name: "auto" uses a kernel wherever it gains. "reference" runs the equations in plain torch
            operators. "numba" (CPU) and "triton" (GPU) use their kernels wherever they can, even on
            small maps. The default is the variable ATTNZOO_BACKEND, or else "auto".

    >>> import torch, attnzoo
    >>> with attnzoo.backend("reference"):
    ...     y = attnzoo.CBAM(64)(torch.randn(1, 64, 56, 56))
    """

    def __init__(self, name: Choice) -> None:
        global selected
        self._previous, selected = selected, _checked(name, "back end")

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        global selected
        selected = self._previous
