"""attnzoo eval"""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from attnzoo.cli import common
from attnzoo.utils.tables import Column, Table, to_json

_SCORES = [Column("psnr", "PSNR", "{:.2f}".format), Column("ssim", "SSIM", "{:.4f}".format)]


def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="As in `upscale`, or a folder of finished results.")],
    data: Annotated[list[Path], typer.Option(metavar="DIR", help="High-resolution images. Repeat for several sets.")],
    scale: common.Scale = None,
    protocol: Annotated[
        str,
        typer.Option(
            metavar="y|y-rounded|rgb",
            help="y: luma, without a border. y-rounded: its older form. rgb: RGB, on 256-pixel centre crops.",
        ),
    ] = "y",
    low_res: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Ready-made inputs, once for each --data. Default: bicubic downscaling."),
    ] = None,
    block: common.Inject = None,
    R: common.Ratio = None,
    options: common.BlockOptions = None,
    targets: common.Targets = None,
    exclude: common.Exclude = None,
    where: common.Where = "branch",
    load: common.Load = None,
    device: common.Device = None,
    format: common.OutputFormat = "table",
    as_json: common.Json = False,
) -> None:
    """Score a network, bicubic or finished results by PSNR and SSIM.

    Example: attnzoo eval bicubic --data Set5 --data Set14 --scale 4
    """
    from attnzoo import sr
    from attnzoo.cli.injection import injection, maybe_inject, site_choice
    from attnzoo.cli.models import open_upscaler
    from attnzoo.sr.evaluation import evaluate_sets

    layout = common.output_format(format, as_json)
    if low_res and len(low_res) != len(data):
        raise ValueError(f"There are {len(data)} --data and {len(low_res)} --low-res. Give one for each, in order.")
    choice, block_options = site_choice(targets, exclude, where, None), common.parse_options(options, R=R)
    sets = list(itertools.zip_longest(data, low_res or ()))
    if Path(model).is_dir() and model not in ("bicubic", *sr.list_models()):
        if injection(block, choice, block_options) or load:
            raise ValueError(f"{model} is a folder of finished results. Leave --inject and --load out.")
        found = evaluate_sets(model, sets, protocol, scale)
    else:
        network = open_upscaler(model, scale, device, load)
        maybe_inject(network, block, choice, block_options)
        found = evaluate_sets(network, sets, protocol, scale)
    rows = [{"data": str(folder), **vars(scores)} for folder, scores in zip(data, found, strict=True)]
    if layout == "json":
        print(to_json({"model": model, **(rows[0] if len(rows) == 1 else {"sets": rows})}))
    elif len(rows) == 1:
        print(
            Table([Column("image", "Image"), *_SCORES], [*found[0].images, {**rows[0], "image": "mean"}]).render(layout)
        )
    else:
        counted = [{**row, "images": len(row["images"])} for row in rows]
        print(Table([Column("data", "Data"), Column("images", "Images", str), *_SCORES], counted).render(layout))
