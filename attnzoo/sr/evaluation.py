"""Score a network on a folder of images."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnzoo import storage
from attnzoo.progress import track
from attnzoo.sr import metrics
from attnzoo.sr.pairs import Pair, find_pairs
from attnzoo.sr.tiling import upscale

# Benchmark images run whole, as in the papers. Only larger inputs than this are tiled.
_LARGEST_WHOLE_OUTPUT = 2048


@dataclass(frozen=True)
class Scores:
    """The means over `images`, each of which has its `image`, `psnr` and `ssim`."""

    psnr: float
    ssim: float
    protocol: str
    scale: int
    images: list[dict[str, Any]]


def evaluate(
    model: Any,
    data: storage.StrPath,
    *,
    protocol: str = "y",
    low_res: storage.StrPath | None = None,
    progress: bool = True,
) -> Scores:
    """PSNR and SSIM of `model` on the high-resolution images in `data`.

    "y" is GRAN's protocol and the usual one: luma, without a border of `scale` pixels. "rgb" is
    REMA's: RGB, on centre crops of 256 pixels. Inputs are downscaled as MATLAB does, or read from `low_res`.
    """
    metrics.check_protocol(protocol)
    rows = []
    for pair in track(find_pairs(data, model.scale, low_res), "Scoring", progress):
        psnr, ssim = score_pair(model, load_for_scoring(pair, model.scale, protocol), protocol)
        rows.append({"image": pair.high.name, "psnr": psnr, "ssim": ssim})
    psnr, ssim = (statistics.fmean(row[key] for row in rows) for key in ("psnr", "ssim"))  # type: ignore[misc]
    return Scores(psnr, ssim, protocol, model.scale, rows)


def load_for_scoring(pair: Pair, scale: int, protocol: str) -> tuple[np.ndarray, np.ndarray]:
    """The low and high image, cropped as `protocol` asks."""
    low, high = pair.load(scale, metrics.RGB_CROP if protocol == "rgb" else None)
    if min(high.shape[:2]) < (least := metrics.smallest_side(protocol, scale)):
        raise ValueError(f"{pair.high} is too small to score: SSIM needs {least} pixels a side. Remove it.")
    return low, high


def score_pair(model: Any, pair: tuple[np.ndarray, np.ndarray], protocol: str) -> tuple[float, float]:
    """PSNR and SSIM of the model's 8-bit result."""
    result = upscale(model, pair[0], tile=_LARGEST_WHOLE_OUTPUT // model.scale)
    return metrics.score(result, pair[1], protocol, model.scale)
