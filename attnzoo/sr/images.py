"""Read and write image files at their own depth, through libvips."""

import functools
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from attnzoo import storage
from attnzoo.messages import import_extra

MAX_PIXELS = 50_000_000

_JPEG = {"Q": 95, "subsample_mode": "off"}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"compression": 3, "filter": "paeth"},
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".tif": {"compression": "deflate"},
    ".tiff": {"compression": "deflate"},
    ".webp": {"lossless": True},
    ".gif": {},
    ".bmp": {},  # through Pillow: libvips has no BMP codec, and the classic data sets use it
}
SUFFIXES = tuple(_SAVE_OPTIONS)
_HOLD_CMYK = (".jpg", ".jpeg", ".tif", ".tiff")
_OPAQUE = (".jpg", ".jpeg", ".bmp")


@dataclass(frozen=True)
class Picture:
    """An upright image."""

    pixels: np.ndarray
    """H × W × C, uint8 or uint16: the colour channels, then alpha if there is one."""
    colours: int
    """1 for grey, 3 for RGB, 4 for CMYK."""
    profile: bytes | None = None

    @property
    def has_alpha(self) -> bool:
        return self.pixels.shape[2] > self.colours

    def as_8_bit(self) -> np.ndarray:
        """Grey or RGB, without alpha: the form in which images are trained on and scored."""
        pixels = _without_cmyk(self).pixels[:, :, : min(self.colours, 3)]
        return pixels if pixels.dtype == np.uint8 else np.round(pixels / np.float32(257)).astype(np.uint8)


def list_images(folder: Path) -> tuple[list[Path], list[Path]]:
    """The image files directly in `folder`, and everything else there."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}.")
    images: list[Path] = []
    others: list[Path] = []
    for path in sorted(folder.iterdir()):
        # macOS leaves ._name.png beside each image on foreign disks.
        is_image = path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and not path.is_dir()
        (images if is_image else others).append(path)
    return images, others


def read(path: Path, max_pixels: int = MAX_PIXELS) -> Picture:
    """Decode a file. One with more than `max_pixels` is refused on its header alone."""
    vips = _vips()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        if path.suffix.lower() == ".bmp":
            image = _read_bmp(path, max_pixels)
        else:
            image = vips.Image.new_from_source(vips.Source.new_from_file(os.fspath(path)), "", fail_on="truncated")
        _check_header(path, image, max_pixels)
        image = image.autorot()
        if image.interpretation not in ("b-w", "grey16", "srgb", "rgb16", "cmyk", "multiband"):
            image = image.colourspace("srgb")
        pixels = image.numpy().reshape(image.height, image.width, image.bands)
    except (vips.Error, OSError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is damaged or not an image ({cause}). Export it again, or remove it.") from error
    colours = 4 if image.interpretation == "cmyk" else 3 if image.bands >= 3 else 1
    profile = image.get("icc-profile-data") if image.get_typeof("icc-profile-data") else None
    return Picture(pixels, colours, profile)


def check_suffix(path: Path) -> None:
    """Raise unless `write` knows the format."""
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"Cannot write {path}: its name must end in one of {', '.join(SUFFIXES)}.")


def loses_alpha(picture: Picture, path: Path) -> bool:
    """Whether `write` would have to put the picture on a white background."""
    return picture.has_alpha and path.suffix.lower() in _OPAQUE


def write(picture: Picture, path: Path) -> None:
    """Encode atomically, in the format that the name's ending asks for, as deep as that allows."""
    check_suffix(path)
    suffix = path.suffix.lower()
    image = _as_vips(picture if suffix in _HOLD_CMYK else _without_cmyk(picture))
    if loses_alpha(picture, path):
        image = image.flatten(background=0 if picture.colours == 4 else int(np.iinfo(picture.pixels.dtype).max))
    with storage.atomic(path) as temporary:
        try:
            if suffix == ".bmp":
                pixels = image.colourspace("b-w" if image.bands == 1 else "srgb").numpy()
                import_extra("PIL.Image", "sr").fromarray(pixels).save(temporary)
            else:
                target = _vips().Target.new_to_file(os.fspath(temporary))
                image.write_to_target(target, suffix, **_SAVE_OPTIONS[suffix])
        except _vips().Error as error:
            raise ValueError(f"Cannot write {path} ({' '.join(str(error).split())}). Try PNG.") from error


@functools.cache
def _vips() -> Any:
    logging.getLogger("pyvips").setLevel(logging.ERROR)
    vips = import_extra("pyvips", "sr")
    vips.cache_set_max(0)  # it would hold on to every large image
    return vips


def _read_bmp(path: Path, max_pixels: int) -> Any:
    with import_extra("PIL.Image", "sr").open(path) as file:
        _check_size(path, file.width, file.height, max_pixels)
        pixels = np.asarray(file.convert({"1": "L", "P": "RGB"}.get(file.mode, file.mode)))
    return _vips().Image.new_from_array(pixels)


def _check_size(path: Path, width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise ValueError(f"{path} is {width} × {height}, over the limit of {max_pixels:,} pixels. Raise max-pixels.")


def _check_header(path: Path, image: Any, max_pixels: int) -> None:
    _check_size(path, image.width, image.height, max_pixels)
    if image.get_typeof("n-pages") and image.get("n-pages") > 1:
        raise ValueError(f"{path} has {image.get('n-pages')} frames or pages. Save each as its own file.")
    if image.format not in ("uchar", "ushort") or image.bands > 4 + (image.interpretation == "cmyk"):
        raise ValueError(f"{path} has {image.bands} {image.format} channels. Save it as 8- or 16-bit grey or colour.")


def _as_vips(picture: Picture) -> Any:
    pixels, deep = np.ascontiguousarray(picture.pixels), picture.pixels.dtype == np.uint16
    height, width, bands = pixels.shape
    meaning = {1: "grey16" if deep else "b-w", 3: "rgb16" if deep else "srgb", 4: "cmyk"}[picture.colours]
    image = _vips().Image.new_from_memory(pixels.data, width, height, bands, "ushort" if deep else "uchar")
    image = image.copy(interpretation=meaning)
    if picture.profile is not None:
        image.set_type(_vips().GValue.blob_type, "icc-profile-data", picture.profile)
    return image


def _without_cmyk(picture: Picture) -> Picture:
    if picture.colours != 4:
        return picture
    image, full = _as_vips(picture), int(np.iinfo(picture.pixels.dtype).max)
    if picture.profile is not None:
        converted = image.icc_transform("srgb", embedded=True, depth=8 * picture.pixels.itemsize)
    else:  # as browsers show it
        converted = ((full - image[:3]) * (full - image[3]) / full).rint().cast(image.format)
        converted = converted.bandjoin(image[4]) if picture.has_alpha else converted
    return replace(picture, pixels=converted.numpy(), colours=3, profile=None)
