"""A decoded image, and what its numbers mean."""

import functools
import logging
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from attnzoo.utils.messages import import_extra

if TYPE_CHECKING:
    import pyvips

DEFAULT_DPI = (72.0, 72.0)
MM_PER_INCH = 25.4

# The x and y of white, red, green and blue.
_SRGB_CHROMATICITIES = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


@dataclass(frozen=True)
class Picture:
    """An upright image."""

    pixels: np.ndarray
    """H × W × C, uint8 or uint16: the colour channels, then alpha if there is one."""
    colours: int
    """1 for grey, 3 for RGB, 4 for CMYK."""
    profile: bytes | None = None
    gamma: float | None = None
    """With `chromaticities`, how a PNG that has no profile describes its colours."""
    chromaticities: tuple[float, ...] | None = None
    dpi: tuple[float, float] = DEFAULT_DPI

    @property
    def has_alpha(self) -> bool:
        return self.pixels.shape[2] > self.colours

    @property
    def peak(self) -> int:
        return int(np.iinfo(self.pixels.dtype).max)

    def samples(self) -> np.ndarray:
        """Grey or RGB, without alpha: the form in which images are trained on and scored."""
        return (self.in_srgb() if self.colours == 4 else self).pixels[:, :, : min(self.colours, 3)]

    def in_srgb(self) -> "Picture":
        """The same colours, in numbers that need no description."""
        image = self.as_vips()
        colour = image[: self.colours]
        if self.profile is not None:
            colour = colour.icc_transform("srgb", embedded=True, depth=8 * self.pixels.itemsize)
        elif self.colours == 4:  # as browsers show it
            colour = ((self.peak - colour[:3]) * (self.peak - colour[3]) / self.peak).rint().cast(image.format)
        elif self._has_other_curve() or self.chromaticities not in (None, _SRGB_CHROMATICITIES):
            colour = (self._as_light_in_srgb(colour / self.peak) * self.peak).rint().cast(image.format)
        else:
            return self
        colour = colour[0] if self.colours == 1 else colour
        pixels = (colour.bandjoin(image[self.colours]) if self.has_alpha else colour).numpy()
        pixels = pixels.reshape(*self.pixels.shape[:2], -1)
        return replace(self, pixels=pixels, colours=min(self.colours, 3), profile=None, gamma=None, chromaticities=None)

    def as_vips(self) -> "pyvips.Image":
        pixels, deep = np.ascontiguousarray(self.pixels), self.pixels.dtype == np.uint16
        height, width, bands = pixels.shape
        meaning = {1: "grey16" if deep else "b-w", 3: "rgb16" if deep else "srgb", 4: "cmyk"}[self.colours]
        image = vips().Image.new_from_memory(pixels.data, width, height, bands, "ushort" if deep else "uchar")
        image = image.copy(interpretation=meaning, xres=self.dpi[0] / MM_PER_INCH, yres=self.dpi[1] / MM_PER_INCH)
        if self.profile is not None:
            image.set_type(vips().GValue.blob_type, "icc-profile-data", self.profile)
        return image

    def _has_other_curve(self) -> bool:
        return self.gamma is not None and abs(self.gamma - 1 / 2.2) > 0.01  # writers give 1 / 2.2 for sRGB

    def _as_light_in_srgb(self, values: "pyvips.Image") -> "pyvips.Image":
        if self.gamma and self._has_other_curve():
            light = values ** (1 / self.gamma)
        else:
            light = (values <= 0.04045).ifthenelse(values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
        if self.chromaticities and self.colours == 3:
            matrix = np.linalg.solve(_to_cones(_SRGB_CHROMATICITIES), _to_cones(self.chromaticities))
            light = light.recomb(matrix.tolist())
        return (light <= 0.0031308).ifthenelse(light * 12.92, light.abs() ** (1 / 2.4) * 1.055 - 0.055)


def at_depth(pixels: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    """8- or 16-bit samples at the depth of `dtype`."""
    if pixels.dtype == dtype:
        return pixels
    return pixels * np.uint16(257) if dtype == np.uint16 else np.round(pixels / np.float32(257)).astype(np.uint8)


@functools.cache
def vips() -> ModuleType:
    """pyvips, quiet and without its cache, which would hold on to every large image and open file."""
    logging.getLogger("pyvips").setLevel(logging.ERROR)
    module = import_extra("pyvips", "sr")
    module.cache_set_max(0)
    return module


def _to_cones(chromaticities: tuple[float, ...]) -> np.ndarray:
    """The matrix from linear RGB to cone responses, relative to those of its own white."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    cones = _BRADFORD @ np.stack([x, y, 1 - x - y])
    primaries = cones[:, 1:] / cones[:, :1]
    return primaries * np.linalg.solve(primaries, np.ones(3))
