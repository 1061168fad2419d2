"""The images of one run: those that it trains on, and those that choose its best checkpoint."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from attnzoo.sr import metrics, version_1
from attnzoo.sr.evaluation import load_for_scoring
from attnzoo.sr.pairs import Pair, find_pairs
from attnzoo.utils import storage
from attnzoo.utils.processes import Processes

_MOST_HELD_OUT = 10


@dataclass(frozen=True)
class Folders:
    data: storage.StrPath
    low_res: storage.StrPath | None
    val: storage.StrPath | None
    val_low_res: storage.StrPath | None


@dataclass(frozen=True)
class Split:
    training: list[Pair]
    validation: list[Pair]

    def fingerprint(self, processes: Processes, progress: bool) -> str:
        """A hash of the files' names and bytes."""
        files = [path for pair in self.training + self.validation for path in (pair.high, pair.low) if path]
        digests = processes.map(file_digest, files, "Reading" if progress else "", threads=4)
        listing = [(path.name, digest) for path, digest in zip(files, digests, strict=True)]
        return hashlib.sha256(ascii((len(self.training), listing)).encode()).hexdigest()[:12]


def split(folders: Folders, scale: int, protocol: str, rules: int, processes: Processes) -> Split:
    """Find the images. Those for validation are read now, so that a bad one does not wait for the first."""

    def find(data: storage.StrPath, low_res: storage.StrPath | None, training: bool) -> list[Pair]:
        return (
            version_1.pairs(data, scale, low_res) if rules == 1 else find_pairs(data, scale, low_res, training=training)
        )

    def can_judge(pair: Pair) -> bool:
        return rules == 1 or not metrics.is_blank(load_for_scoring(pair, protocol, scale)[1], protocol, scale)

    training = find(folders.data, folders.low_res, True)
    if folders.val is not None:
        given = find(folders.val, folders.val_low_res, False)
        validation = [pair for pair, able in zip(given, processes.map(can_judge, given), strict=True) if able]
    elif folders.val_low_res is not None:
        raise ValueError("Low-resolution validation images need their high-resolution ones. Pass --val too.")
    elif len(training) < 2:
        raise ValueError("One image cannot be split into training and validation. Add more, or pass --val.")
    else:
        validation = _hold_out(training, can_judge)
        training = [pair for pair in training if pair not in validation]
    if not validation:
        raise ValueError(f"Every image in {folders.val or folders.data} is blank. Pass others as --val.")
    return Split(training, validation)


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()[:12]


def _hold_out(pairs: list[Pair], can_judge: Callable[[Pair], bool]) -> list[Pair]:
    step = max(20, math.ceil(len(pairs) / _MOST_HELD_OUT))
    firsts = (next(filter(can_judge, pairs[start : start + step]), None) for start in range(0, len(pairs), step))
    return [pair for pair in firsts if pair]
