"""attnzoo compare"""

from pathlib import Path
from typing import Annotated, Any

import typer

from attnzoo.cli import common
from attnzoo.cli.common import parse_options, parse_ratio, parse_shape, split_commas


def compare(
    model: common.Model,
    blocks: Annotated[str, typer.Option(metavar="A,B,...", help="The blocks to compare.")] = "se,eca,cbam,ca,bam,csam",
    ratios: Annotated[
        str | None, typer.Option("-R", metavar="R1,R2,...", help="Values of R, for each block that has one.")
    ] = None,
    targets: common.Targets = None,
    exclude: common.Exclude = None,
    where: common.Where = "branch",
    shape: Annotated[str | None, typer.Option("--input", metavar="N,C,H,W", help="Default: guessed.")] = None,
    model_options: common.ModelOptions = None,
    mode: Annotated[str, typer.Option(metavar="inference|training", help="What to time.")] = "inference",
    seconds: Annotated[float, typer.Option(help="Time spent on each measurement.")] = 0.5,
    data: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also train each candidate of a super-resolution network on this."),
    ] = None,
    val: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a few held-out images.")] = None,
    seeds: Annotated[int, typer.Option(min=2, help="Training runs for each candidate.")] = 3,
    steps: Annotated[int | None, typer.Option(help="The length of each run.")] = None,
    settings: common.Settings = None,
    device: common.Device = None,
    save: common.Save = None,
    format: common.OutputFormat = "table",
    as_json: common.Json = False,
) -> None:
    """Compare what each block would add to a model.

    Example: attnzoo compare resnet18 --blocks se,cbam,rema -R 0.25,1 --save blocks.png
    """
    import copy

    import torch

    import attnzoo
    from attnzoo import plotting, sr
    from attnzoo.cli.models import open_model, site_choice
    from attnzoo.profiling import comparison
    from attnzoo.sr.pairs import find_pairs
    from attnzoo.sr.seeds import compare_quality
    from attnzoo.sr.upscalers import as_upscaler
    from attnzoo.tracing.shadow import weightless_copy

    layout = common.output_format(format, as_json)
    for path in save or ():
        plotting.check_output(path, also=plotting.DATA_SUFFIXES)
    candidates = comparison.candidates(split_commas(blocks), [parse_ratio(text) for text in split_commas(ratios or "")])
    choice, recipe = (
        site_choice(targets, exclude, where, [shape] if shape else None),
        parse_options(settings, steps=steps),
    )
    is_ours = model in sr.list_models()
    if is_ours and (targets or exclude or where != "branch"):
        raise ValueError(f"{model} has its own places for attention. Leave --target, --exclude and --where out.")
    if not data and (val or recipe):
        raise ValueError("--val, --steps and --set describe training. Add --data.")
    options = parse_options(model_options)
    host = None if is_ours else open_model(model, model_options)
    if data:
        # A wrong network or folder must not wait for the timings.
        find_pairs(data, options.get("scale", 4) if host is None else as_upscaler(host)[1], training=True)

    def build(candidate: comparison.Candidate, weightless: bool) -> object:
        if host is None:
            with torch.device("meta" if weightless else "cpu"):
                return sr.create_model(model, **options, attention=candidate.block, **candidate.options)
        twin = weightless_copy(host) if weightless else copy.deepcopy(host)
        return twin if candidate.block is None else attnzoo.inject(twin, candidate.block, **choice, **candidate.options)

    def fit(candidate: comparison.Candidate, out: Path, seed: int) -> float:
        if host is None:
            start: dict[str, Any] = {"name": model, "recipe": "quick"}
            start["model_options"] = {**options, "attention": candidate.block, **candidate.options}
        else:
            start = {"name": copy.deepcopy(host), "inject": candidate.block}
            start["inject_options"] = candidate.block and {**choice, **candidate.options}
        start |= recipe | {"seed": seed}
        return sr.train(data=data or "", out=out, val=val, device=device, **start).psnr

    result = comparison.compare(build, candidates, shape and parse_shape(shape), device, mode, seconds)
    if data:
        compare_quality(result, fit, recipe.get("seed", 0), seeds)
    print(result if layout == "table" else result.table(layout))
    for path in save or ():
        result.save(path)
