"""Faster forms of the operations. Importing this package registers them, and imports no compiler."""

# An operation tries its forms in the order of these imports.
from attnzoo.backends import numba, rewrites, triton

__all__ = ["numba", "rewrites", "triton"]
