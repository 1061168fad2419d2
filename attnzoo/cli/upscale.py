"""attnzoo upscale"""

from pathlib import Path
from typing import Annotated

import typer

from attnzoo.cli import common
from attnzoo.cli.common import note
from attnzoo.utils.tables import printable, to_json


def upscale(
    model: common.Upscaler,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="An image, or a folder of them.")],
    target: Annotated[Path, typer.Argument(metavar="OUTPUT", help="A file, or a folder.")],
    scale: common.Scale = None,
    suffix: Annotated[str | None, typer.Option(help="In a folder, write this format. Default: each input's.")] = None,
    tile: Annotated[int | None, typer.Option(help="Input pixels a side at once; 0 for the whole image.")] = None,
    max_pixels: Annotated[int, typer.Option(min=1, help="Refuse larger inputs.")] = 50_000_000,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace earlier results, never inputs.")] = False,
    block: common.Inject = None,
    R: common.Ratio = None,
    options: common.BlockOptions = None,
    targets: common.Targets = None,
    exclude: common.Exclude = None,
    where: common.Where = "branch",
    load: common.Load = None,
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Enlarge an image, or every image in a folder.

    Example: attnzoo upscale runs/first/best.safetensors photo.jpg large.png
    """
    from attnzoo import sr
    from attnzoo.cli.injection import maybe_inject, site_choice
    from attnzoo.cli.models import open_upscaler

    network = open_upscaler(model, scale, device, load)
    maybe_inject(network, block, site_choice(targets, exclude, where, None), common.parse_options(options, R=R))
    outcomes = sr.upscale_files(
        network, source, target, suffix=suffix, tile=tile, max_pixels=max_pixels, overwrite=overwrite
    )
    for outcome in outcomes:
        if outcome.status == "failed":
            named = str(outcome.source) in outcome.message
            note(f"error: {outcome.message if named else f'{outcome.source}: {outcome.message}'}")
        elif outcome.message:
            note(f"{outcome.status} {outcome.target or outcome.source}: {outcome.message}")
        if outcome.target and not as_json:
            print(printable(str(outcome.target)))
    if as_json:
        print(to_json([vars(outcome) for outcome in outcomes]))
    raise typer.Exit(int(any(outcome.status == "failed" for outcome in outcomes)))
