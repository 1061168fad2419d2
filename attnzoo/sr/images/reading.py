"""Decode an image file whole, or refuse it. libvips decodes; other libraries tell what it passes over."""

import os
import re
import struct
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from attnzoo.sr.images.picture import DEFAULT_DPI, MM_PER_INCH, Picture, vips
from attnzoo.utils.messages import import_extra

if TYPE_CHECKING:
    import PIL.ImageFile
    import pyvips

MAX_PIXELS = 50_000_000

# libjpeg holds fewer bytes than this beyond those that it has decoded.
_READ_AHEAD = 16
_PNG_CHUNKS = {b"acTL": ">2I", b"sRGB": "B", b"gAMA": ">I", b"cHRM": ">8I"}


class _UnfitError(ValueError):
    """The file is sound, but is not one image that we can take."""


def read(path: Path, max_pixels: int = MAX_PIXELS) -> Picture:
    """Decode a file. One with more than `max_pixels` is refused on its header alone."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        return _decode(path, max_pixels)
    except _UnfitError as error:
        raise ValueError(f"{path} {error}") from None
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # parsers that meet nonsense raise errors of every kind
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is damaged or not an image ({cause}). Export it again, or remove it.") from error


def _decode(path: Path, max_pixels: int) -> Picture:
    with path.open("rb") as file:
        start = file.read(12)
    if start.startswith(b"BM"):
        with import_extra("PIL.BmpImagePlugin", "sr").BmpImageFile(path) as bitmap:
            return _as_picture(_from_pillow(bitmap, max_pixels))
    if start.startswith((b"II", b"MM")):
        return _read_tiff(path, max_pixels)
    if start.endswith(b"ftypavis"):
        _refuse_frames("several")
    image = _open(path, max_pixels)
    if image.get_typeof("n-pages") and image.get("n-pages") > 1:
        _refuse_frames(image.get("n-pages"))
    if start.startswith(b"\x89PNG"):
        return _read_png(path, image)
    if start.startswith(b"\xff\xd8"):
        _check_jpeg(path.read_bytes(), "CMYK" if image.bands == 4 else "GRAY")
    return _as_picture(image)


def _open(path: Path, max_pixels: int, fail_on: str = "error", **options: int) -> "pyvips.Image":
    source = vips().Source.new_from_file(os.fspath(path))
    image = vips().Image.new_from_source(source, "", fail_on=fail_on, **options)
    _check_size(image.width, image.height, max_pixels)
    return image


def _read_png(path: Path, image: "pyvips.Image") -> Picture:
    chunks = _png_numbers(path)
    if (frames := chunks.get(b"acTL", (1,))[0]) > 1:
        _refuse_frames(frames)
    picture = _as_picture(image)
    if b"sRGB" in chunks or picture.profile is not None:  # either overrides the older chunks
        return picture
    (gamma,), points = chunks.get(b"gAMA", (0,)), chunks.get(b"cHRM", ())
    return replace(
        picture, gamma=gamma / 1e5 or None, chromaticities=tuple(n / 1e5 for n in points) if any(points) else None
    )


def _png_numbers(path: Path) -> dict[bytes, tuple[int, ...]]:
    """The chunks that libvips passes over. Pillow would read them, but refuses files with much metadata."""
    found = {}
    with path.open("rb") as file:
        file.seek(8)
        while (head := struct.unpack(">I4s", file.read(8)))[1] != b"IDAT":
            size, name = head
            data = file.read(size + 4)[:size]  # a checksum follows
            if name in _PNG_CHUNKS:
                found[name] = struct.unpack(_PNG_CHUNKS[name], data)
    return found


def _check_jpeg(data: bytes, colours: str) -> None:
    """libjpeg decodes past damage, and often notices it only at the end of the data, which libvips never reads."""
    simplejpeg = import_extra("simplejpeg", "sr")
    try:
        simplejpeg.decode_jpeg_header(data, strict=True)
    except ValueError:  # a camera's quirk, such as a gap between two segments, and libjpeg tells only its first warning
        return
    try:
        simplejpeg.decode_jpeg(data, colours, min_height=1, min_width=1, strict=True)
    except ValueError as error:
        if spare := re.search(r"(\d+) extraneous bytes before marker 0xd9", str(error)):
            padding = bytes(int(spare[1])) + b"\xff\xd9"
            if padding in data and bytes(_READ_AHEAD) + padding not in data:  # zeros that were not taken for pixels
                return
        if "Invalid SOS parameters" not in str(error):  # some phones get these wrong, and decoders ignore them
            raise


def _read_tiff(path: Path, max_pixels: int) -> Picture:
    tifffile = import_extra("tifffile", "sr")
    with tifffile.TiffFile(path) as file:
        pages = [page for page in file.pages if not (page.is_reduced or page.is_mask)] or [file.pages[0]]
    if len(pages) > 1:
        _refuse_frames(len(pages))
    page = pages[0]
    is_ycbcr = page.photometric == tifffile.PHOTOMETRIC.YCBCR and page.compression != tifffile.COMPRESSION.JPEG
    is_lab = page.photometric == tifffile.PHOTOMETRIC.CIELAB and page.bitspersample == 8
    if not is_ycbcr and not is_lab:  # to libvips a missing tile is only a warning
        return _as_picture(_open(path, max_pixels, "warning" if page.is_tiled else "error", page=page.index))
    # libvips takes the one for RGB, and fails on the other.
    with import_extra("PIL.TiffImagePlugin", "sr").TiffImageFile(path) as file:
        file.seek(page.index)
        return _as_picture(_from_pillow(file, max_pixels))


def _from_pillow(file: "PIL.ImageFile.ImageFile", max_pixels: int) -> "pyvips.Image":
    _check_size(file.width, file.height, max_pixels)
    pixels = np.asarray(file.convert({"1": "L", "L": "L", "RGBA": "RGBA"}.get(file.mode, "RGB")))
    across, down = (float(dots) / MM_PER_INCH for dots in file.info.get("dpi", DEFAULT_DPI))
    return vips().Image.new_from_array(pixels).copy(xres=across, yres=down)


def _as_picture(image: "pyvips.Image") -> Picture:
    profile = image.get("icc-profile-data") if image.get_typeof("icc-profile-data") else None
    dpi = (image.xres * MM_PER_INCH, image.yres * MM_PER_INCH) if min(image.xres, image.yres) > 1 else DEFAULT_DPI
    if image.get_typeof("orientation") and image.get("orientation") > 4:
        dpi = (dpi[1], dpi[0])
    if image.interpretation in ("lab", "labs"):
        image, profile = image.icc_export(output_profile="srgb", depth=16), None
    if image.format not in ("uchar", "ushort") or image.bands > 4 + (image.interpretation == "cmyk"):
        raise _UnfitError(f"has {image.bands} {image.format} channels. Save it as 8- or 16-bit grey or colour.")
    image = image.autorot()
    if image.interpretation not in ("b-w", "grey16", "srgb", "rgb16", "cmyk", "multiband"):
        image = image.colourspace("srgb")
    colours = 4 if image.interpretation == "cmyk" else 3 if image.bands >= 3 else 1
    return Picture(image.numpy().reshape(image.height, image.width, image.bands), colours, profile, dpi=dpi)


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise _UnfitError(f"is {width} × {height}, over the limit of {max_pixels:,} pixels. Raise max-pixels.")


def _refuse_frames(count: int | str) -> None:
    raise _UnfitError(f"has {count} frames or pages. Save each as its own file.")
