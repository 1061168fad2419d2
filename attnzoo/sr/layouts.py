"""Find the images of a data set, in the folders and under the names that its archive unpacks to."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from attnzoo.sr import images
from attnzoo.utils.messages import first_few

_Rank = Callable[[Path], tuple[bool, ...] | None]

_HIGH = r"hr|gt|hq|gtmod\d+|original|groundtruth|high|highres"
_LOW = r"lr(bicx?|x)?\d*|lq|low|lowres|bicubic"
_TRAINING, _SCORING = r"train(ing)?", r"val(id(ation)?)?|test"
_OTHER_SPLIT = ((_TRAINING, _SCORING), (_SCORING, _TRAINING))
_HIGH_ENDING = re.compile(r"(?:^|[_-])(hr|gt)$", re.IGNORECASE)
_SCALE_TAG = re.compile(r"(?:(?<![a-z0-9])x|(?<=bic)x|(?<=bicubic)x|(?<=lr)x|srf_)(\d{1,2})(?!\d)")
_DEEPEST = 6


def high_images(data: Path, scale: int, training: bool) -> list[Path]:
    """The high-resolution images in or under `data`. Where it has both splits, `training` says which."""

    def rank(folder: Path) -> tuple[bool, ...] | None:
        if _has(folder, _LOW) or _scale_in(folder.name) not in (None, scale):
            return None
        holds_high = _has(folder, f"{_HIGH}|srf")
        leads_there = _has(folder, f"{_TRAINING}|{_SCORING}") or (
            _scale_in(folder.name) == scale and any(_has(inner, _HIGH) for inner in _subfolders(folder))
        )
        if not holds_high and not leads_there:
            return None
        other_split = _has(folder, _SCORING if training else _TRAINING)
        # BasicSR makes its inputs from GTmod12, not from `original`. DIV2K's test split has no truth.
        return other_split, not holds_high, _has(folder, "sub"), _has(folder, "original"), _has(folder, "test")

    found = _descend(data, rank, "high-resolution")
    kept = _without_companions(found, scale)
    if not kept:
        raise ValueError(
            f"The images in {found[0].parent} are named for another scale than × {scale}. Check the scale."
        )
    if left_out := sorted(set(found) - set(kept)):
        warnings.warn(
            f"Not high-resolution images for × {scale}, by their names, so left out of {found[0].parent}: "
            f"{first_few(path.name for path in left_out)}. To use ready-made inputs, pass their folder as --low-res.",
            stacklevel=2,
        )
    return kept


def twins(highs: list[Path], low_res: Path, scale: int) -> list[Path]:
    """Each image's low-resolution twin, in or under `low_res`."""
    home = highs[0].parent

    def rank(folder: Path) -> tuple[bool, ...] | None:
        tag = _scale_in(folder.name)
        is_on_the_way = folder.resolve() in home.resolve().parents
        if tag not in (None, scale) or _has(folder, _HIGH) or not (tag or _has(folder, _LOW) or is_on_the_way):
            return None
        other_split = any(_has(folder, split) and _has(home, other) for split, other in _OTHER_SPLIT)
        other_size = _has(folder, "sub") != _has(home, "sub")
        return other_split, other_size, not _has(folder, r"bicubic|lrbicx?\d*"), _has(folder, "test")

    own = {path.resolve() for path in highs}
    by_name = _by_name(path for path in _descend(low_res, rank, f"× {scale}") if path.resolve() not in own)
    endings = [f"x{scale}", f"_x{scale}", f"_lr{scale}", f"_lrx{scale}", f"_lr_x{scale}", f"_lrbicx{scale}"]
    endings += ["_lr", "-lr", "_lq", ""]

    def candidates(high: Path) -> list[Path]:
        names = [*(_base(high) + ending for ending in endings), high.stem.lower()]
        return next((by_name[name] for name in names if name in by_name), [])

    return _one_each(highs, candidates, low_res, f"× {scale} twin", f"Name twins like 0001x{scale}.png.")


def results(highs: list[Path], folder: Path, data: Path, scale: int) -> list[Path]:
    """Each image's finished result, in `folder` or its subfolder that is named like the data set."""
    names = {path.name.lower() for path in (data.resolve(), *highs[0].resolve().parents[:3])}

    def rank(inner: Path) -> tuple[bool, ...] | None:
        is_named = inner.name.lower() in names and not _has(inner, _HIGH)
        leads_there = _scale_in(inner.name) == scale or inner.name == "visualization"
        return (not is_named,) if is_named or (leads_there and not _has(inner, _LOW)) else None

    own = {path.resolve() for path in highs}
    bases, found = {_base(high) for high in highs}, defaultdict(list)
    for path in _descend(folder, rank, "enlarged"):
        name = path.stem.lower()
        # baby, babyx4 or baby_x4_SwinIR. The longest name that fits is the owner, so img_1 does not take img_1_2's.
        ends = [match.start() for match in re.finditer(r"[-_. ]|x\d|$", name) if name[: match.start()] in bases]
        if ends and path.resolve() not in own:
            rest = name[ends[-1] :]
            if _scale_in(rest) in (None, scale) and not re.search(r"[_-](hr|gt|lr|lq)$", rest):
                found[name[: ends[-1]]].append(path)
    return _one_each(highs, lambda high: found[_base(high)], folder, "result", "Start its name with the image's.")


def _one_each(
    highs: list[Path], candidates: Callable[[Path], list[Path]], folder: Path, kind: str, remedy: str
) -> list[Path]:
    if alone := [high.name for high in highs if not candidates(high)]:
        raise ValueError(f"{folder} has no {kind} of {first_few(alone)}. {remedy}")
    owners: dict[Path, Path] = {}
    for high in highs:
        found = candidates(high)
        if len({path.stem.lower() for path in found}) == 1:  # a.jpg goes with a.jpg, and a.png with a.png
            found = [path for path in found if path.suffix.lower() == high.suffix.lower()] or found
        if len(found) > 1:
            names = first_few(path.name for path in found)
            raise ValueError(f"{folder} has more than one {kind} of {high.name}: {names}. Keep one.")
        if (other := owners.setdefault(found[0], high)) != high:
            raise ValueError(f"{found[0]} could be the {kind} of {other.name} or {high.name}. Rename one of them.")
    return list(owners)


def _descend(start: Path, rank: _Rank, kind: str) -> list[Path]:
    """The images of `start`, or of the subfolder that `rank` puts first, and so on down."""
    found = _search(start, rank, kind, _DEEPEST)
    if not found:
        inner = first_few((path.name for path in _subfolders(start)), 6)
        remedy = f"Give the one that does, among {inner}." if inner else "Give the folder that the files are in."
        raise ValueError(f"{start} holds no {kind} image. {remedy}")
    if strays := [path.name for path in images.list_images(found[0].parent)[1] if not _is_litter(path)]:
        warnings.warn(f"Not images, so left out of {found[0].parent}: {first_few(strays)}.", stacklevel=2)
    return found


def _search(folder: Path, rank: _Rank, kind: str, depth: int) -> list[Path]:
    here, inner = images.list_images(folder)[0], _subfolders(folder) if depth else []
    ranked = sorted((place, path) for path in inner if (place := rank(path)) is not None)
    chosen = [path for place, path in ranked if place == ranked[0][0]]
    if not chosen:  # an archive unpacked into a folder of its own
        chosen = [path for path in inner if path.name.lower() == folder.resolve().name.lower()]
    if not chosen and not here and len(inner) == 1:
        chosen = [path for path in inner if not _has(path, f"{_HIGH}|{_LOW}") and _scale_in(path.name) is None]
    below = [found for path in chosen if len(found := _search(path, rank, kind, depth - 1)) >= max(len(here), 1)]
    if len(below) > 1:
        names = first_few(str(found[0].parent.relative_to(folder)) for found in below)
        raise ValueError(f"{folder} has several folders of {kind} images: {names}. Give one of them.")
    if below and here:
        strays = first_few(path.name for path in here)
        warnings.warn(f"Taking {below[0][0].parent}, and leaving out the images above it: {strays}.", stacklevel=2)
    return below[0] if below else here


def _without_companions(paths: list[Path], scale: int) -> list[Path]:
    """Leave out NAME_LR and NAME_bicubic beside NAME_HR, NAMEx4 beside NAME, and those made for another scale."""
    marked = {_base(path) for path in paths if _HIGH_ENDING.search(path.stem)}
    names = {path.stem.lower() for path in paths} | marked
    made_for = {_scale_in(name) for name in names if "srf_" in name}

    def is_high(path: Path) -> bool:
        name = path.stem.lower()
        if len(made_for) > 1 and "srf_" in name and _scale_in(name) not in (None, scale):
            return False
        if _HIGH_ENDING.search(name):
            return True
        if any(name[: match.start()] in marked for match in re.finditer(r"[_-]", name)):
            return False
        low = re.fullmatch(rf"(.+?)(?:[_-](?:{_LOW})(?:_x\d)?|_?x[2348])", name)
        return not (low and (low[1] in names or (marked and _has(Path(name), _LOW))))

    return list(filter(is_high, paths))


def _by_name(paths: Iterable[Path]) -> dict[str, list[Path]]:
    named = defaultdict(list)
    for path in paths:
        named[path.stem.lower()].append(path)
    return named


def _base(high: Path) -> str:
    return _HIGH_ENDING.sub("", high.stem).lower()


def _has(folder: Path, word: str) -> bool:
    return re.search(rf"(?<![a-z0-9])(?:{word})(?![a-z0-9])", folder.name.lower()) is not None


def _scale_in(name: str) -> int | None:
    tag = _SCALE_TAG.search(name.lower())
    return int(tag[1]) if tag else None


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if path.is_dir() and not _is_litter(path)]


def _is_litter(path: Path) -> bool:
    return path.name.startswith(".") or path.name == "__MACOSX"
