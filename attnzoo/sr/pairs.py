"""High-resolution images, each with its low-resolution twin."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from attnzoo import storage
from attnzoo.messages import first_few, import_extra
from attnzoo.sr import images
from attnzoo.sr.resize import downscale

DEMO = "demo"
_DEMO_PHOTOGRAPHS = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "ihc", "motorcycle_left")


@dataclass(frozen=True)
class Pair:
    high: Path
    low: Path | None
    """None if it is to be made by bicubic downscaling."""

    def load(self, scale: int, crop: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The low and high image, 8-bit grey or RGB. `crop` keeps at most that much of the centre."""
        high = images.at_depth(images.read(self.high).samples(), np.uint8)
        size = (high.shape[0] // scale, high.shape[1] // scale)
        if min(size) == 0:
            raise ValueError(f"{self.high} is smaller than the scale, {scale}. Remove it.")
        height, width = (min(side, (crop or side * scale) // scale) for side in size)
        top, left = (size[0] - height) // 2, (size[1] - width) // 2
        high = high[top * scale : (top + height) * scale, left * scale : (left + width) * scale]
        if self.low is None:
            return downscale(high, scale), high
        low = images.at_depth(images.read(self.low).samples(), np.uint8)
        if low.shape != (*size, high.shape[2]):
            raise ValueError(
                f"{self.low} has the shape {low.shape}, and {self.high.name} at × {scale} needs "
                f"{(*size, high.shape[2])}. Check the scale, or leave the low-resolution folder out."
            )
        return low[top : top + height, left : left + width], high


def find_pairs(data: storage.StrPath, scale: int, low_res: storage.StrPath | None = None) -> list[Pair]:
    """The images in `data` or its HR subfolder. "demo" means photographs that come with scikit-image.

    Twins are looked for in `low_res` or its X2 or LR_x2 subfolder, as 0001.png, 0001x2.png or 0001_x2.png.
    """
    if str(data) == DEMO and not Path(data).exists():
        folder = Path(import_extra("skimage.data", "sr").data_dir)
        highs = [folder / f"{name}.png" for name in _DEMO_PHOTOGRAPHS]
    else:
        highs = _images_in(Path(data), ("hr", "div2k_train_hr"))
    if low_res is None:
        return [Pair(high, None) for high in highs]
    lows = {path.stem.lower(): path for path in _images_in(Path(low_res), (f"x{scale}", f"lr_x{scale}"))}
    endings = (f"x{scale}", f"_x{scale}", "")
    pairs = [
        Pair(high, next(filter(None, (lows.get(high.stem.lower() + end) for end in endings)), None)) for high in highs
    ]
    if alone := [pair.high.name for pair in pairs if pair.low is None]:
        raise ValueError(f"{low_res} has no × {scale} twin of {first_few(alone)}. Name twins like 0001x{scale}.png.")
    return pairs


def _images_in(folder: Path, subfolders: tuple[str, ...]) -> list[Path]:
    found, others = images.list_images(folder)
    if not found:
        if inner := [path for path in others if path.name.lower() in subfolders and path.is_dir()]:
            return _images_in(inner[0], ())
        raise ValueError(f"{folder} holds no image. Give the folder that the image files are directly in.")
    if others:
        warnings.warn(f"Not images, so left out of {folder}: {first_few(path.name for path in others)}.", stacklevel=2)
    return found
