"""Labelled images from class folders, checked, and split three ways."""

import itertools
import re
import statistics
import warnings
from dataclasses import dataclass
from pathlib import Path

from attnzoo.comparing.fingerprints import digest
from attnzoo.sr import images
from attnzoo.sr.splits import file_digest
from attnzoo.utils import storage
from attnzoo.utils.messages import first_few
from attnzoo.utils.processes import Processes

_HELD_OUT = 0.2
_SPLITS = {"train": r"train(ing)?", "val": r"val(id(ation)?)?", "test": r"test(ing)?"}
_CLUTTER = re.compile(r"\..*|__MACOSX|@eaDir|Thumbs\.db|desktop\.ini", re.IGNORECASE)
_LAYOUT = "Give a folder with a subfolder of images for each class, or with train/ and test/ laid out like that."


@dataclass(frozen=True)
class Example:
    path: Path
    label: int
    digest: str
    """Of the file's bytes."""
    side: int
    """The shorter one, in pixels."""


@dataclass(frozen=True)
class Split:
    training: list[Example]
    scoring: list[Example]


@dataclass(frozen=True)
class ClassFolders:
    classes: list[str]
    search: Split
    """For choosing: it is scored on the validation images."""
    final: Split
    """For the report: it is scored on the test images."""

    def fingerprint(self) -> str:
        parts = [self.search.training, self.search.scoring, self.final.training, self.final.scoring]
        return digest([self.classes, [[(example.label, example.digest) for example in part] for part in parts]])

    def typical_side(self) -> int:
        return statistics.median_low(example.side for example in self.final.training)


def read_class_folders(
    data: storage.StrPath, val: storage.StrPath | None, processes: Processes, progress: bool = True
) -> ClassFolders:
    """Every image is decoded now, so that a bad one does not wait for its batch."""
    folders = _find_splits(Path(data))
    if val is not None:
        if "test" not in folders and "val" in folders and not folders["val"].samefile(val):
            folders["test"] = folders["val"]
        folders["val"] = Path(val)
    elif "test" not in folders and "val" in folders:  # as in ImageNet, whose results are on val/
        folders["test"] = folders.pop("val")
    files = {name: _by_class(folder) for name, folder in folders.items()}
    classes = list(files["train"])
    if len(classes) < 2:
        raise ValueError(f"{folders['train']} has only one class, {classes[0]}. A classifier needs two. {_LAYOUT}")
    needed = 1 + len(_SPLITS) - len(folders)
    if few := [name for name in classes if len(files["train"][name]) < needed]:
        raise ValueError(
            f"Too few images in {first_few(str(folders['train'] / name) for name in few)}. "
            f"Each class needs at least {needed}, since some are held out. Add images, or remove the class."
        )
    for split, found in files.items():
        if unseen := [str(folders[split] / name) for name in found if name not in classes]:
            raise ValueError(f"{folders['train']} has no class like {first_few(unseen)}. Rename or remove it.")
    examples = _decode(files, classes, processes, progress)
    training = examples["train"]
    final = Split(training, examples["test"]) if "test" in examples else _hold_out(training)
    search = Split(final.training, examples["val"]) if "val" in examples else _hold_out(final.training)
    return ClassFolders(
        classes,
        Split(search.training, _unseen(search.scoring, search.training, "validation")),
        Split(final.training, _unseen(final.scoring, [*search.training, *search.scoring], "test")),
    )


def _unseen(scoring: list[Example], used: list[Example], kind: str) -> list[Example]:
    """`scoring` without copies of the `used` images, which would raise every score."""
    seen = {example.digest for example in used}
    kept = [example for example in scoring if example.digest not in seen]
    copies = [str(example.path) for example in scoring if example.digest in seen]
    if not kept:
        raise ValueError(
            f"All the {kind} images are among the others, so no score would be fair: {first_few(copies)}. "
            "Give different images for training, validation and testing."
        )
    if copies:
        warnings.warn(
            f"{len(copies)} {kind} images are copies of others, so are not scored: {first_few(copies)}.", stacklevel=3
        )
    return kept


def _entries(folder: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """The images, subfolders and other files directly in `folder`."""
    found, rest = images.list_images(folder)
    rest = [path for path in rest if not _CLUTTER.fullmatch(path.name)]
    return found, [path for path in rest if path.is_dir()], [path for path in rest if not path.is_dir()]


def _named_splits(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path, (split, pattern) in itertools.product(_entries(folder)[1], _SPLITS.items()):
        if re.fullmatch(pattern, path.name, re.IGNORECASE) and found.setdefault(split, path) != path:
            raise ValueError(f"{found[split]} and {path} could both be the {split} images. Move one of them away.")
    # "train" may also be a class of vehicle.
    is_class = "train" in found and not _entries(found["train"])[1] and len(found) == 1
    return {} if is_class or "train" not in found else found


def _find_splits(data: Path) -> dict[str, Path]:
    inner = _entries(data)[1]
    # An archive often unpacks to one folder around everything.
    return _named_splits(data) or (len(inner) == 1 and _named_splits(inner[0])) or {"train": data}


def _by_class(folder: Path) -> dict[str, list[Path]]:
    loose, classes, _ = _entries(folder)
    if not classes:
        raise ValueError(f"{folder} {'has no class folders' if loose else 'is empty of images'}. {_LAYOUT}")
    left_out = list(loose)

    def below(path: Path) -> list[Path]:
        found, inner, others = _entries(path)
        left_out.extend(others)
        return [*found, *itertools.chain.from_iterable(map(below, inner))]

    files = {path.name: below(path) for path in sorted(classes, key=lambda path: path.name)}
    if empty := [str(folder / name) for name, found in files.items() if not found]:
        raise ValueError(
            f"There are no images in {first_few(empty)}. Add some ({', '.join(images.SUFFIXES)}), or remove the folder."
        )
    if left_out:
        warnings.warn(f"Left out, as not images of a class: {first_few(map(str, left_out))}.", stacklevel=2)
    return files


def _decode(
    files: dict[str, dict[str, list[Path]]], classes: list[str], processes: Processes, progress: bool
) -> dict[str, list[Example]]:
    def check(job: tuple[str, int, Path]) -> Example | Exception:
        _, label, path = job
        try:
            return Example(path, label, file_digest(path), min(images.read(path).pixels.shape[:2]))
        except (ValueError, OSError) as error:
            return error

    labels = {name: label for label, name in enumerate(classes)}
    jobs = [(split, labels[name], path) for split in files for name in files[split] for path in files[split][name]]
    results = processes.map(check, jobs, "Reading" if progress else "", threads=4)
    if bad := [(job[2], result) for job, result in zip(jobs, results, strict=True) if isinstance(result, Exception)]:
        more = f" These cannot be read either: {first_few((str(path) for path, _ in bad[1:]), 10)}." if bad[1:] else ""
        raise ValueError(f"{bad[0][1]}{more}")
    examples: dict[str, list[Example]] = {split: [] for split in files}
    for (split, _, _), result in zip(jobs, results, strict=True):
        assert isinstance(result, Example)
        examples[split].append(result)
    # By content, which shuffles each class, and does not depend on the files' names.
    return {split: sorted(found, key=lambda e: (e.label, e.digest)) for split, found in examples.items()}


def _hold_out(examples: list[Example]) -> Split:
    """Keep a fifth of each class for scoring."""
    split = Split([], [])
    for _, group in itertools.groupby(examples, key=lambda example: example.label):
        members = list(group)
        held = max(1, round(_HELD_OUT * len(members)))
        split.scoring.extend(members[:held])
        split.training.extend(members[held:])
    return split
