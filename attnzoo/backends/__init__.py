"""Faster forms of the operations. Importing this package registers them, and imports no compiler."""

from attnzoo.backends import numba, rewrites

__all__ = ["numba", "rewrites"]
