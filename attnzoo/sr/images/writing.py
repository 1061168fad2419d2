"""Encode an image so that it looks the same in any format."""

import os
import struct
from pathlib import Path

import numpy as np

from attnzoo.sr.images.formats import PNG, TIFF, Format, check_suffix
from attnzoo.sr.images.picture import Picture, vips
from attnzoo.utils import storage
from attnzoo.utils.messages import import_extra

_PNG_HEADER_BYTES = 33
# Deflate can grow noise a little, and plain TIFF ends at 4 GiB.
_LARGEST_PLAIN_TIFF = 4 * 10**9


def write(picture: Picture, path: Path) -> list[str]:
    """Encode atomically, in the format that the name's ending asks for. Returns what that format could not hold."""
    kind, losses = check_suffix(path), []
    try:
        if not _holds_colours(kind, picture):
            original, picture = picture, picture.in_srgb()
            if picture is not original:
                losses.append(f"converted to sRGB: {kind.name} does not hold its colour space")
        if kind.bits < 8 * picture.pixels.itemsize:
            losses.append(f"reduced to {kind.bits} bits")
        if picture.has_alpha and kind.alpha == "none":
            losses.append("put on white: the format has no alpha")
        if picture.has_alpha and kind.alpha == "on or off" and np.any(picture.pixels[:, :, -1] % picture.peak):
            losses.append(f"alpha rounded: {kind.name} has no partial transparency")
        with storage.atomic(path) as temporary:
            _encode(picture, kind, temporary)
    except vips().Error as error:
        raise ValueError(f"Cannot write {path} ({' '.join(str(error).split())}). Try PNG.") from error
    return losses


def _holds_colours(kind: Format, picture: Picture) -> bool:
    if picture.profile is not None or picture.colours == 4:
        return picture.colours in kind.profiles
    return kind is PNG or not (picture.gamma or picture.chromaticities)


def _encode(picture: Picture, kind: Format, path: Path) -> None:
    """The file is closed on return: Windows cannot rename an open one."""
    image = picture.as_vips()
    if picture.has_alpha and kind.alpha == "none":
        image = image.flatten(background=0 if picture.colours == 4 else picture.peak)
    if kind.saver is None:
        mode, meaning = ("L", "b-w") if image.bands == 1 else ("RGB", "srgb")
        pixels = image.colourspace(meaning).write_to_memory()
        bitmap = import_extra("PIL.Image", "sr").frombytes(mode, (image.width, image.height), pixels)
        bitmap.save(path, "BMP", dpi=picture.dpi)
    elif kind is PNG and (picture.gamma or picture.chromaticities):  # libvips writes neither chunk
        encoded = memoryview(image.pngsave_buffer(**kind.options))
        with path.open("wb") as file:
            file.write(encoded[:_PNG_HEADER_BYTES])
            for name, values in ((b"gAMA", picture.gamma and [picture.gamma]), (b"cHRM", picture.chromaticities)):
                if values:
                    data = b"".join(struct.pack(">I", round(value * 100_000)) for value in values)
                    import_extra("PIL.PngImagePlugin", "sr").putchunk(file, name, data)
            file.write(encoded[_PNG_HEADER_BYTES:])
    else:
        tiff = {"bigtiff": picture.pixels.nbytes > _LARGEST_PLAIN_TIFF, "resunit": "inch"} if kind is TIFF else {}
        getattr(image, kind.saver)(os.fspath(path), **kind.options, **tiff)
