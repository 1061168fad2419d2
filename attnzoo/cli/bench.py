"""attnzoo bench"""

import copy
from typing import Annotated

import typer

from attnzoo.cli import common
from attnzoo.cli.common import parse_options, parse_shapes, split_commas


def bench(
    names: Annotated[list[str], typer.Argument(metavar="BLOCK|MODEL...", help="Blocks, or models as in `profile`.")],
    shapes: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="N,C,...", help="Of 1-D, 2-D or 3-D maps. Repeat to time several."),
    ] = None,
    block: Annotated[
        str | None, typer.Option("--inject", metavar="BLOCK", help="Time each model with this block too.")
    ] = None,
    R: common.Ratio = None,
    budget: common.Budget = None,
    options: common.BlockOptions = None,
    targets: common.Targets = None,
    exclude: common.Exclude = None,
    where: common.Where = "branch",
    model_options: common.ModelOptions = None,
    device: common.Device = None,
    mode: Annotated[str, typer.Option(help="One or both, with a comma between.")] = "inference,training",
    dtype: Annotated[str, typer.Option(help="Any of fp32,tf32,fp16,bf16,fp16-mixed,bf16-mixed.")] = "fp32",
    memory_format: Annotated[str, typer.Option(help="One or both.")] = "contiguous,channels_last",
    compile: Annotated[bool, typer.Option("--compile", help="Time under torch.compile too.")] = False,
    cuda_graphs: Annotated[bool, typer.Option("--cuda-graphs", help="Replay CUDA graphs.")] = False,
    seconds: Annotated[float, typer.Option(help="Time spent on each measurement.")] = 0.5,
    save: common.Save = None,
    format: common.OutputFormat = "table",
    as_json: common.Json = False,
) -> None:
    """Time blocks or whole models, with their memory.

    Example: attnzoo bench se cbam timm:cbam --input 8,256,56,56 --save times.png
    """
    from torch import nn

    import attnzoo
    from attnzoo.cli.injection import maybe_inject, site_choice
    from attnzoo.cli.models import is_block, open_model

    layout = common.output_format(format, as_json)
    common.check_saves(save)
    block_options = parse_options(options, R=R, budget=budget)
    choice = site_choice(targets, exclude, where, (shapes or [])[:1])
    subjects: dict[str, str | nn.Module] = {
        name: name if is_block(name) else open_model(name, model_options) for name in names
    }
    models = {name: subject for name, subject in subjects.items() if not isinstance(subject, str)}
    if not models and (block or model_options or targets or exclude or where != "branch"):
        raise ValueError(
            "--inject, --model-option, --target, --exclude and --where need a model; these are all blocks."
        )
    if budget and len(models) < len(names):
        raise ValueError("--budget is a share of a model's cost. Give models only, and --inject BLOCK.")
    for name, model in models.items():
        if block is None:
            maybe_inject(model, None, choice, block_options if len(models) == len(names) else {})
        else:
            subjects[f"{name} + {block}"] = twin = copy.deepcopy(model)
            maybe_inject(twin, block, choice, block_options)
    timings = attnzoo.benchmark(
        subjects,
        parse_shapes(shapes) or None,
        device=device,
        modes=split_commas(mode),
        dtypes=split_commas(dtype),
        formats=split_commas(memory_format),
        compiled=(False, True) if compile else False,
        cuda_graphs=cuda_graphs,
        seconds=seconds,
        **(block_options if len(models) < len(names) else {}),
    )
    print(timings if layout == "table" else timings.table(layout))
    for path in save or ():
        timings.save(path)
