"""Score a network, or its finished results, on a folder of images."""

import math
import os
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np
from torch import nn

from attnzoo.blocks.options import positive_int
from attnzoo.sr import images, layouts, metrics
from attnzoo.sr.pairs import Pair, alike, as_rgb, centre, find_pairs
from attnzoo.sr.tiling import SMALLEST_TILE, default_tile, enlarge
from attnzoo.sr.upscalers import as_upscaler
from attnzoo.utils import storage
from attnzoo.utils.messages import first_few
from attnzoo.utils.progress import track

# Benchmark images run whole, as in the papers. Only larger results than this are tiled.
_LARGEST_WHOLE_OUTPUT = 2048


class ImageScore(TypedDict):
    image: str
    psnr: float
    ssim: float
    counted: bool
    """False for a blank image or an exact result, whose PSNR would swamp the mean."""


@dataclass(frozen=True)
class Scores:
    """What `evaluate` found. `psnr` and `ssim` are the means over those `images` that are `counted`."""

    psnr: float
    """In decibels."""
    ssim: float
    protocol: str
    scale: int
    images: list[ImageScore]
    """A dict for each image, with `image`, `psnr`, `ssim` and `counted`."""


def evaluate(
    model: nn.Module | storage.StrPath,
    data: storage.StrPath,
    *,
    protocol: str = "y",
    low_res: storage.StrPath | None = None,
    scale: int | None = None,
    progress: bool = True,
) -> Scores:
    """PSNR and SSIM of `model` on the high-resolution images in `data`.

    Args:
        model: Any module that enlarges RGB in [0, 1], or a folder of finished results, which needs `scale`.
        data: A folder of high-resolution images, or a benchmark set's folder.
        protocol: "y" is the usual one: luma, without a border of `scale` pixels. "y-rounded" is its older
            form. "rgb" is REMA's: RGB, on centre crops of 256 pixels.
        low_res: Ready-made inputs. Without them, images are downscaled as MATLAB does.
        scale: The factor of enlargement, if the model does not show it.
        progress: Whether to show a bar on a terminal.

    Returns:
        The means, and the scores of each image.
    """
    return evaluate_sets(model, [(data, low_res)], protocol, scale, progress)[0]


def evaluate_sets(
    model: nn.Module | storage.StrPath,
    sets: Sequence[tuple[storage.StrPath, storage.StrPath | None]],
    protocol: str,
    scale: int | None,
    progress: bool = True,
) -> list[Scores]:
    """`evaluate` for each (data, low_res). All their files are found before any is scored."""
    metrics.check_protocol(protocol)
    if isinstance(model, str | os.PathLike):
        if not Path(model).is_dir():
            raise FileNotFoundError(f"There is no folder of results {model}. Open a checkpoint with sr.load_model.")
        if scale is None or any(low_res for _, low_res in sets):
            raise ValueError("A folder of finished results needs its scale, such as --scale 4, and no --low-res.")
        jobs = [_file_jobs(Path(model), Path(data), positive_int("scale", scale)) for data, _ in sets]
    else:
        network, scale = as_upscaler(model, scale)
        jobs = [[partial(score_pair, network, pair) for pair in find_pairs(data, scale, low)] for data, low in sets]
    scores = []
    for of_one_set in jobs:
        rows = [job(protocol, scale) for job in track(of_one_set, "Scoring", progress)]
        if 0 < len(left_out := [row["image"] for row in rows if not row["counted"]]) < len(rows):
            warnings.warn(f"Blank or matched exactly, so left out of the mean: {first_few(left_out)}.", stacklevel=3)
        scores.append(Scores(*means(rows), protocol, scale, rows))
    return scores


def means(rows: Sequence[ImageScore]) -> tuple[float, float]:
    """Mean PSNR and SSIM. Images that do not count are taken only if there are no others."""
    counted = [row for row in rows if row["counted"]] or rows
    return statistics.fmean(row["psnr"] for row in counted), statistics.fmean(row["ssim"] for row in counted)


def load_for_scoring(pair: Pair, protocol: str, scale: int) -> tuple[np.ndarray, np.ndarray]:
    """The low and high image, as `protocol` takes them."""
    low, high = pair.load(scale, _crop(protocol))
    _check_size(pair, high, protocol, scale)
    return (as_rgb(low), as_rgb(high)) if protocol == "y" else (low, high)


def score_pair(model: nn.Module, pair: Pair, protocol: str, scale: int) -> ImageScore:
    """The scores of the model's result, rounded to the image's depth."""
    low, high = load_for_scoring(pair, protocol, scale)
    # Smaller tiles than in `upscale`, since the truth is in memory too.
    tile = 0 if max(high.shape) <= _LARGEST_WHOLE_OUTPUT else max(SMALLEST_TILE, default_tile(scale) * 3 // 4)
    return _row(pair, enlarge(model, low, scale, tile, low.shape[2]), high, protocol, scale)


def _file_jobs(folder: Path, data: Path, scale: int) -> "list[partial[ImageScore]]":
    pairs = find_pairs(data, scale)
    files = layouts.results([pair.high for pair in pairs], folder, data, scale)
    return [partial(_score_file, file, pair) for file, pair in zip(files, pairs, strict=True)]


def _score_file(file: Path, pair: Pair, protocol: str, scale: int) -> ImageScore:
    result, high = alike(images.read(file).samples(), pair.whole(scale))
    size = centre(high, scale, None).shape[:2]
    if result.shape[:2] not in (size, high.shape[:2]):
        raise ValueError(
            f"{file} has the shape {result.shape[:2]}, and {pair.high.name} at × {scale} needs {size}. "
            "Check the scale, and that the results were made from these images."
        )
    result, high = (centre(image, scale, _crop(protocol)) for image in (result, high))
    _check_size(pair, high, protocol, scale)
    return _row(pair, result, high, protocol, scale)


def _row(pair: Pair, result: np.ndarray, high: np.ndarray, protocol: str, scale: int) -> ImageScore:
    psnr, ssim = metrics.score(result, high, protocol, scale)
    counted = math.isfinite(psnr) and not metrics.is_blank(high, protocol, scale)
    return {"image": pair.high.name, "psnr": psnr, "ssim": ssim, "counted": counted}


def _crop(protocol: str) -> int | None:
    return metrics.RGB_CROP if protocol == "rgb" else None


def _check_size(pair: Pair, high: np.ndarray, protocol: str, scale: int) -> None:
    if min(high.shape[:2]) < (least := metrics.smallest_side(protocol, scale)):
        raise ValueError(f"{pair.high} is too small to score: SSIM needs {least} pixels a side. Remove it.")
