"""attnzoo compare"""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from attnzoo.cli import common
from attnzoo.cli.common import note, parse_options, parse_ratio, parse_shape, split_commas
from attnzoo.utils.tables import Format

if TYPE_CHECKING:
    from torch import nn

    from attnzoo.comparing.comparison import Comparison


def compare(
    model: common.Model,
    blocks: Annotated[
        str, typer.Option(metavar="A,B,...", help="The blocks to compare. se+ca is one after the other.")
    ] = "se,eca,cbam,ca,bam,csam",
    ratios: Annotated[
        str | None, typer.Option("-R", metavar="R1,R2,...", help="Values of R, for each block that has one.")
    ] = None,
    budget: common.Budget = None,
    options: common.BlockOptions = None,
    targets: common.Targets = None,
    exclude: common.Exclude = None,
    where: Annotated[
        str, typer.Option(metavar="PLACE,...", help="Each block is tried in each of: branch, output, after, skip.")
    ] = "branch",
    shape: Annotated[str | None, typer.Option("--input", metavar="N,C,H,W", help="Default: guessed.")] = None,
    model_options: common.ModelOptions = None,
    mode: Annotated[str, typer.Option(metavar="inference|training", help="What to time.")] = "inference",
    seconds: Annotated[float, typer.Option(min=0, help="Time spent on each measurement, or 0 for none.")] = 0.5,
    data: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also train each candidate: on class folders, or on images to enlarge."),
    ] = None,
    pretrained: Annotated[bool, typer.Option("--pretrained", help="Start a classifier from trained weights.")] = False,
    val: Annotated[Path | None, typer.Option(metavar="DIR", help="Validation images. Default: held out.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Training runs for each candidate.")] = 3,
    steps: Annotated[int | None, typer.Option(help="The length of each run.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Images in each step.")] = None,
    size: Annotated[
        int | None, typer.Option(help="A classifier's input, in pixels. Default: its own, or less for small images.")
    ] = None,
    settings: common.Settings = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keeps the trials and models. Default: a folder in runs/.")
    ] = None,
    device: common.Device = None,
    save: common.Save = None,
    format: common.OutputFormat = "table",
    as_json: common.Json = False,
) -> None:
    """Compare what each block would cost in a model and, with --data, whether it helps. Repeat the command to resume.

    Example: attnzoo compare resnet18.a1_in1k --pretrained --data pets --blocks se,cbam,rema --save blocks.png
    """
    from attnzoo import sr
    from attnzoo.cli.injection import block_spec
    from attnzoo.cli.models import open_model
    from attnzoo.comparing.api import as_seeds
    from attnzoo.comparing.candidates import as_candidates, grid
    from attnzoo.comparing.costs import Metering
    from attnzoo.comparing.hosts import Hosts
    from attnzoo.comparing.study import Study
    from attnzoo.comparing.upscalers import compare_upscalers, own_network
    from attnzoo.utils.processes import Processes

    layout = common.output_format(format, as_json)
    common.check_saves(save)
    recipe = parse_options(settings, steps=steps, batch_size=batch_size, size=size)
    if not data and (val or recipe or out):
        raise ValueError("--val, --steps, --batch-size, --size, --set and --out describe training. Add --data.")
    if ratios and budget:
        raise ValueError("A budget chooses R. Give one of them.")
    is_ours, specs = model in sr.list_models(), [block_spec(name) for name in split_commas(blocks)]
    if is_ours and (targets or exclude or where != "branch" or any(isinstance(spec, list) for spec in specs)):
        raise ValueError(f"{model} has its own places for one block. Leave --target, --exclude, --where and + out.")
    if is_ours and pretrained:
        raise ValueError(f"{model} has no trained weights. Give a checkpoint, or leave --pretrained out.")
    example = parse_shape(shape) if shape else None
    candidates = as_candidates(
        grid(specs, [parse_ratio(text) for text in split_commas(ratios or "")], split_commas(where)),
        **parse_options(options, budget=budget, targets=targets or None, exclude=exclude or None),
        **({"example_input": example} if example else {}),
    )
    build = functools.partial(open_model, model, model_options, trained=pretrained)
    hosts = own_network(model, parse_options(model_options)) if is_ours else Hosts(build)
    metering, processes = Metering(example, mode, seconds), Processes(device)
    first_seed = recipe.pop("seed", 0)
    training: dict[str, Any] = {"seeds": as_seeds(range(first_seed, first_seed + seeds)), "val": val, "out": out}
    training |= {"metering": metering, "processes": processes}
    if not data:
        study = Study(hosts, metering, processes)
        result = study.report(study.measure(candidates))
    elif is_ours or not _is_classifier(hosts.plain(), example, size):
        plan = sr.RECIPES["quick" if is_ours else "finetune"].override(**recipe, seed=first_seed)
        result = compare_upscalers(hosts, candidates, data, recipe=plan, **training)
    else:
        from attnzoo.comparing.classifiers import compare_classifiers

        result = compare_classifiers(build, candidates, data, pretrained=pretrained, settings=recipe, **training)
    if processes.is_main:
        _show(result, layout, save or [])


def _is_classifier(model: "nn.Module", shape: tuple[int, ...] | None, size: int | None) -> bool:
    """Whether the model gives a row of scores for each image."""
    import torch

    from attnzoo.comparing.classifier_hosts import logits_of
    from attnzoo.profiling.budget import count_on
    from attnzoo.sr.pretrained import Pretrained
    from attnzoo.sr.upscalers import evaluating, like_weights
    from attnzoo.tracing.inputs import input_channels

    if hasattr(model, "get_classifier") or isinstance(model, Pretrained):
        return not isinstance(model, Pretrained)
    shape = shape or ((1, input_channels(model), size, size) if size else None)
    (used, *_) = count_on(model, shape).input_shapes  # which explains an input that does not fit
    with evaluating(model):
        return logits_of(model(like_weights(torch.zeros(used), model))).ndim == 2


def _show(result: "Comparison", layout: Format, paths: list[Path]) -> None:
    print(result if layout == "table" else result.table(layout))
    if layout not in ("table", "json") and result.summary():
        note(result.summary())
    if result.chosen:
        note(f"The validation images chose {result.chosen.name!r}, which is saved as {result.saved}.")
    if result.winner and result.winner.file and result.winner is not result.chosen:
        note(f"The model with {result.winner.name} is {result.winner.file}.")
    for path in paths:
        result.save(path)
    if result.metric and not result.baseline:
        raise ValueError(f"No trial of the baseline finished. {result.rows[0].error}")
