"""Training batches that depend on the seed and the step alone, read from decoded images on disk."""

import functools
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from attnzoo.sr.pairs import Pair, as_rgb
from attnzoo.sr.recipes import Recipe
from attnzoo.utils import storage
from attnzoo.utils.messages import first_few
from attnzoo.utils.processes import Processes


class Batches(torch.utils.data.Dataset):
    """Item `step` is this process's share of that step's batch, as (low, high) in [0, 1].

    Images are decoded once, into `cache`, and patches are cut from memory-mapped files. So the data
    may be larger than memory, and a run can resume at any step without replaying the earlier ones.
    """

    def __init__(self, pairs: list[Pair], cache: Path, recipe: Recipe, scale: int, share: range) -> None:
        assert recipe.patch is not None
        self._pairs, self._cache, self._recipe, self._scale, self._share = pairs, cache, recipe, scale, share
        self._patch = recipe.patch

    def prepare(self, processes: Processes, progress: bool) -> None:
        """Decode whatever the cache lacks."""
        self._cache.mkdir(parents=True, exist_ok=True)
        threads = min(8, torch.get_num_threads())
        sides = processes.map(self._decode, range(len(self._pairs)), "Decoding" if progress else "", threads)
        if small := [pair.high.name for pair, side in zip(self._pairs, sides, strict=True) if side < self._patch]:
            treatment = "used at their own size" if self._recipe.batch_size == 1 else "mirrored to fill one"
            warnings.warn(
                f"{len(small)} of {len(sides)} images are smaller than a patch of {self._patch * self._scale} "
                f"pixels, and are {treatment}: {first_few(small)}.",
                stacklevel=2,
            )

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        lows, highs = zip(*(self._sample(step * self._recipe.batch_size + place) for place in self._share), strict=True)
        return torch.from_numpy(np.stack(lows)).contiguous(), torch.from_numpy(np.stack(highs)).contiguous()

    def _files(self, index: int) -> list[Path]:
        return [self._cache / f"{index}-{part}.npy" for part in ("low", "high")]

    def _decode(self, index: int) -> int:
        files = self._files(index)
        if not all(file.exists() for file in files):
            crop = self._patch * self._scale if self._recipe.crop == "center" else None
            for file, image in zip(files, self._pairs[index].load(self._scale, crop), strict=True):
                with storage.atomic(file) as temporary:
                    np.save(temporary, image)
        return min(np.load(files[0], mmap_mode="r").shape[:2])

    def _sample(self, number: int) -> list[np.ndarray]:
        epoch, place = divmod(number, len(self._pairs))
        low, high = map(_mapped, self._files(_order(self._recipe.seed, epoch, len(self._pairs))[place]))
        random = np.random.default_rng([self._recipe.seed, 1, number])
        top, left = (random.integers(max(side - self._patch, 0) + 1) for side in low.shape[:2])
        flip_rows, flip_columns, transpose = random.integers(2, size=3) * self._recipe.augment
        patches = []
        for image, scale in ((low, 1), (high, self._scale)):
            side = self._patch * scale
            patch = image[top * scale : top * scale + side, left * scale : left * scale + side]
            if self._recipe.batch_size > 1 and patch.shape[:2] != (side, side):
                patch = np.pad(patch, [(0, side - patch.shape[0]), (0, side - patch.shape[1]), (0, 0)], "symmetric")
            patch = patch[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1]
            patch = patch.swapaxes(0, 1) if transpose else patch
            patches.append(as_rgb(patch).transpose(2, 0, 1) / np.float32(np.iinfo(patch.dtype).max))
        return patches


def _mapped(file: Path) -> np.ndarray:
    return np.load(file, mmap_mode="r")


@functools.lru_cache(maxsize=4)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)
