"""attnzoo eval"""

from pathlib import Path
from typing import Annotated

import typer

from attnzoo.cli import common
from attnzoo.tables import Column, Table, to_json

_COLUMNS = [Column("image", "Image"), Column("psnr", "PSNR", "{:.2f}".format), Column("ssim", "SSIM", "{:.4f}".format)]


def evaluate(
    model: common.Upscaler,
    data: Annotated[Path, typer.Option(metavar="DIR", help="High-resolution images.")],
    scale: common.Scale = None,
    protocol: Annotated[
        str, typer.Option(metavar="y|rgb", help="y: luma, without a border. rgb: RGB, on 256-pixel centre crops.")
    ] = "y",
    low_res: common.LowRes = None,
    device: common.Device = None,
    format: common.OutputFormat = "table",
    as_json: common.Json = False,
) -> None:
    """Score a checkpoint, or bicubic, by PSNR and SSIM.

    Example: attnzoo eval bicubic --data Set5 --scale 4 --protocol y
    """
    from attnzoo import sr
    from attnzoo.cli.models import open_upscaler

    layout = common.output_format(format, as_json)
    scores = sr.evaluate(open_upscaler(model, scale, device), data, protocol=protocol, low_res=low_res)
    if layout == "json":
        print(to_json({"model": model, **vars(scores)}))
    else:
        print(Table(_COLUMNS, [*scores.images, {**vars(scores), "image": "mean"}]).render(layout))
