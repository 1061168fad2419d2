"""High-resolution images, each with its low-resolution twin."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from attnzoo.sr import images, layouts
from attnzoo.sr.resize import downscale
from attnzoo.utils import storage
from attnzoo.utils.messages import import_extra

DEMO = "demo"
_DEMO_PHOTOGRAPHS = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "ihc", "motorcycle_left")


@dataclass(frozen=True)
class Pair:
    high: Path
    low: Path | None
    """None if it is to be made by bicubic downscaling."""
    dtype: type | None = None
    """None for the high image's own depth."""

    def load(self, scale: int, crop: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The low and high image, grey or RGB, of one depth. `crop` keeps at most that much of the centre."""
        high = self.whole(scale)
        if self.low is None:
            high = centre(high, scale, crop)
            return downscale(high, scale), high
        low, size = images.read(self.low).samples(), (high.shape[0] // scale, high.shape[1] // scale)
        if low.shape[:2] != size:
            raise ValueError(
                f"{self.low} has the shape {low.shape[:2]}, and {self.high.name} at × {scale} needs {size}. "
                "Check the scale, or leave the low-resolution folder out."
            )
        low, high = alike(low, high)
        return centre(low, 1, crop and crop // scale), centre(high, scale, crop)

    def whole(self, scale: int) -> np.ndarray:
        """The high image, as it is in its file."""
        high = images.read(self.high).samples()
        if min(high.shape[:2]) < scale:
            raise ValueError(f"{self.high} is smaller than the scale, {scale}. Remove it.")
        return images.at_depth(high, self.dtype or high.dtype)


def centre(image: np.ndarray, scale: int, crop: int | None) -> np.ndarray:
    """The image cut to multiples of `scale`, and then to at most `crop` pixels around its centre."""
    size = (image.shape[0] // scale, image.shape[1] // scale)
    height, width = (min(side, crop // scale) if crop else side for side in size)
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    return image[top * scale : (top + height) * scale, left * scale : (left + width) * scale]


def as_rgb(image: np.ndarray) -> np.ndarray:
    return np.broadcast_to(image, (*image.shape[:2], 3))


def alike(image: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both with the truth's depth, and the same channels. Archives often keep a grey image's twin as RGB."""
    image = images.at_depth(image, truth.dtype)
    if truth.shape[2] == 1 and (image == image[:, :, :1]).all():
        return image[:, :, :1], truth
    return as_rgb(image), as_rgb(truth)


def find_pairs(
    data: storage.StrPath, scale: int, low_res: storage.StrPath | None = None, *, training: bool = False
) -> list[Pair]:
    """The images in or under `data`, with their twins. "demo" means photographs that come with scikit-image."""
    if str(data) == DEMO and not Path(data).exists():
        folder = Path(import_extra("skimage.data", "sr").data_dir)
        highs = [folder / f"{name}.png" for name in _DEMO_PHOTOGRAPHS]
    else:
        highs = layouts.high_images(Path(data), scale, training)
    if low_res is None:
        return [Pair(high, None) for high in highs]
    return list(map(Pair, highs, layouts.twins(highs, Path(low_res), scale)))
