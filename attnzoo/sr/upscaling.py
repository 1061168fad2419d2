"""Upscale a file or a folder."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from torch import nn

from attnzoo.sr import images
from attnzoo.sr.tiling import check_tile, enlarge
from attnzoo.sr.upscalers import as_upscaler
from attnzoo.utils import storage
from attnzoo.utils.devices import is_out_of_memory
from attnzoo.utils.progress import track


@dataclass(frozen=True)
class Outcome:
    """What became of one entry of the input."""

    source: Path
    status: Literal["written", "skipped", "failed"]
    target: Path | None = None
    message: str = ""


def upscale_files(
    model: nn.Module,
    source: storage.StrPath,
    target: storage.StrPath,
    *,
    suffix: str | None = None,
    tile: int | None = None,
    max_pixels: int = images.MAX_PIXELS,
    overwrite: bool = False,
    progress: bool = True,
) -> list[Outcome]:
    """Upscale a file, or each image directly in a folder. A file that fails does not stop the rest.

    Args:
        model: Any module that enlarges RGB in [0, 1].
        source: An image, or a folder of them.
        target: The file to write, or a folder, in which each result keeps its name and format.
        suffix: Another format for the results in a folder, such as ".png".
        tile: The most input pixels a side that the network sees at once; 0 for the whole image.
        max_pixels: An input with more pixels than this fails.
        overwrite: Whether to replace existing results. An input is never replaced.
        progress: Whether to show a bar on a terminal.

    Returns:
        For each entry of `source`, its `status` ("written", "skipped" or "failed"), `target` and `message`.
    """
    check_tile(tile or 0)
    jobs, others = _plan(Path(source), Path(target), suffix)
    inputs = {_identity(path) for path in jobs if path.exists()}
    for written in jobs.values():
        if written.exists() and _identity(written) in inputs:
            raise ValueError(f"{written} is an input and would be overwritten. Choose another output.")
        if written.exists() and not overwrite:
            raise FileExistsError(f"{written} already exists. Choose another output, or pass --overwrite.")
    network, scale = as_upscaler(model)
    for folder in {written.parent for written in jobs.values()}:
        folder.mkdir(parents=True, exist_ok=True)
    skipped = [Outcome(path, "skipped", message="a folder" if path.is_dir() else "not an image") for path in others]
    return [*_run(network, scale, jobs, tile, max_pixels, progress), *skipped]


def _run(
    model: nn.Module, scale: int, jobs: dict[Path, Path], tile: int | None, max_pixels: int, progress: bool
) -> Iterator[Outcome]:
    for source, target in track(jobs.items(), "Upscaling", progress):
        try:
            picture = images.read(source, max_pixels)
            images.check_fits(target, *(side * scale for side in picture.pixels.shape[:2]))
            pixels = enlarge(model, picture.pixels, scale, tile, picture.colours)
            losses = images.write(replace(picture, pixels=pixels), target)
        except (ValueError, OSError, FloatingPointError) as error:
            yield Outcome(source, "failed", message=str(error))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0] or type(error).__name__
            yield Outcome(source, "failed", message=f"Memory ran out ({cause}). Lower --tile, or crop the image.")
        else:
            yield Outcome(source, "written", target, "; ".join(losses))


def _plan(source: Path, target: Path, suffix: str | None) -> tuple[dict[Path, Path], list[Path]]:
    if not source.exists():
        raise FileNotFoundError(f"There is no file or folder {source}.")
    sources, others = images.list_images(source) if source.is_dir() else ([source], [])
    if not sources:
        raise ValueError(f"{source} holds no image. Its files must end in one of {', '.join(images.SUFFIXES)}.")
    if source.is_dir() or target.is_dir() or not target.suffix:
        if target.is_file():
            raise ValueError(f"{target} is a file. Give a folder for the results.")
        ending = suffix and "." + suffix.lstrip(".")
        jobs = {path: target / (path.stem + (ending or path.suffix)) for path in sources}
    elif suffix:
        raise ValueError(f"The name {target} already sets the format. Leave the suffix out, or give a folder.")
    else:
        jobs = {source: target}
    for written, count in Counter(jobs.values()).items():
        images.check_suffix(written)
        if count > 1:
            raise ValueError(f"{count} inputs would all become {written}. Keep their formats, or rename them.")
    return jobs, others


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
