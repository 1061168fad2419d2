"""The image formats, and what each can hold."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Format:
    name: str
    saver: str | None = None
    """The libvips operation. It has none for BMP, which the classic data sets use."""
    options: dict[str, str | int] = field(default_factory=dict)
    profiles: tuple[int, ...] = ()
    """The numbers of colour channels for which it holds an ICC profile."""
    alpha: Literal["full", "on or off", "none"] = "full"
    bits: int = 8
    longest_side: int = 10_000_000
    most_pixels: int = 10**14


PNG = Format("PNG", "pngsave", {"compression": 3, "filter": "paeth"}, (1, 3), bits=16)
TIFF = Format("TIFF", "tiffsave", {"compression": "deflate"}, (1, 3, 4), bits=16)
_JPEG = Format("JPEG", "jpegsave", {"Q": 95, "subsample_mode": "off"}, (1, 3, 4), "none", longest_side=65_500)
_AVIF_OPTIONS: dict[str, str | int] = {"compression": "av1", "Q": 95, "subsample_mode": "off", "effort": 2}
_FORMATS = {
    ".png": PNG,
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), _JPEG),
    **dict.fromkeys((".tif", ".tiff"), TIFF),
    ".webp": Format("WebP", "webpsave", {"lossless": True}, (3,), longest_side=16_383),
    ".avif": Format("AVIF", "heifsave", _AVIF_OPTIONS, (3,), bits=12, longest_side=16_384),
    ".gif": Format("GIF", "gifsave", alpha="on or off", longest_side=65_535, most_pixels=2**31 // 4 - 1),
    ".bmp": Format("BMP", alpha="none", most_pixels=2**32 // 3 - 2**20),
}
SUFFIXES = tuple(_FORMATS)


def check_suffix(path: Path) -> Format:
    """The format that the name's ending asks for."""
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"Cannot write {path}: its name must end in one of {', '.join(SUFFIXES)}.")
    return _FORMATS[path.suffix.lower()]


def check_fits(path: Path, height: int, width: int) -> None:
    """Raise if the format cannot hold an image of this size."""
    kind = check_suffix(path)
    if max(height, width) > kind.longest_side:
        limit = f"{kind.longest_side:,} pixels a side"
    elif height * width > kind.most_pixels:
        limit = f"{kind.most_pixels:,} pixels"
    else:
        return
    raise ValueError(f"{path} would be {width} × {height}, and {kind.name} holds at most {limit}. Write PNG or TIFF.")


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
