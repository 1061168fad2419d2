"""Read and write image files at their own depth."""

from attnzoo.sr.images.formats import SUFFIXES, check_fits, check_suffix, list_images
from attnzoo.sr.images.picture import Picture, at_depth
from attnzoo.sr.images.reading import MAX_PIXELS, read
from attnzoo.sr.images.writing import write

__all__ = [
    "MAX_PIXELS",
    "SUFFIXES",
    "Picture",
    "at_depth",
    "check_fits",
    "check_suffix",
    "list_images",
    "read",
    "write",
]
