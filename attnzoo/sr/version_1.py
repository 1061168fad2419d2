"""Runs that were begun in format version 1. They go on under the rules that they began with."""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from attnzoo.sr import images
from attnzoo.sr.pairs import Pair, find_pairs
from attnzoo.utils import storage

_LATER_SUFFIXES = (".jpe", ".jfif", ".avif")


def migrate(description: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's description in today's terms."""
    training = description["training"]
    if training and "rules" not in training:
        recipe = {**training["recipe"], "protocol": protocol(training["recipe"]["protocol"])}
        best = training["best"]
        if best and math.isinf(best["merit"]):  # a blank image chose it
            best = {**best, "merit": -math.inf}
        training = {**training, "rules": 1, "recipe": recipe, "best": best, "start": None}
        training |= {"data": None, "names_and_sizes": training["data"]}
    return {"injection": None, **description, "training": training}


def protocol(name: str) -> str:
    """Today's name of a protocol."""
    return "y-rounded" if name == "y" else name


def pairs(data: storage.StrPath, scale: int, low_res: storage.StrPath | None) -> list[Pair]:
    """Every image of the folder, whatever its name, at 8 bits."""
    if Path(data).exists():
        highs = _images_in(Path(data), ("hr", "div2k_train_hr"))
    else:
        highs = [pair.high for pair in find_pairs(data, scale)]
    twins = [] if low_res is None else _images_in(Path(low_res), (f"x{scale}", f"lr_x{scale}"))
    lows, endings = {path.stem.lower(): path for path in twins}, (f"x{scale}", f"_x{scale}", "")
    return [
        Pair(high, next(filter(None, (lows.get(high.stem.lower() + end) for end in endings)), None), np.uint8)
        for high in highs
    ]


def names_and_sizes(pairs: list[Pair]) -> str:
    """All that such a run recorded of its images."""
    files = [(path.name, path.stat().st_size) for pair in pairs for path in (pair.high, pair.low) if path]
    return hashlib.sha256(repr(files).encode()).hexdigest()[:12]


def _images_in(folder: Path, subfolders: tuple[str, ...]) -> list[Path]:
    found, others = images.list_images(folder)
    found = [path for path in found if path.suffix.lower() not in _LATER_SUFFIXES]
    inner = [path for path in others if path.name.lower() in subfolders and path.is_dir()]
    return found if found or not inner else _images_in(inner[0], ())
