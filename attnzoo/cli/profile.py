"""attnzoo profile"""

from typing import TYPE_CHECKING, Annotated, get_args

import typer

from attnzoo.cli import common
from attnzoo.cli.common import note, parse_options, parse_shape, parse_shapes
from attnzoo.utils.tables import Column, Table, count, to_json

if TYPE_CHECKING:
    from attnzoo.profiling.cost import Breakdown, Profile

_LEGEND = (
    "MACs: multiply-accumulates in convolutions and matrix products. FLOPs: 2 × MACs + elementwise.\n"
    'fvcore: MACs, norms and resampling, which most papers quote as "FLOPs".'
)


def profile(
    model: common.Model,
    block: common.Inject = None,
    R: common.Ratio = None,
    budget: common.Budget = None,
    options: common.BlockOptions = None,
    targets: common.Targets = None,
    exclude: common.Exclude = None,
    where: common.Where = "branch",
    shapes: common.Shapes = None,
    output_size: Annotated[
        str | None, typer.Option(metavar="H,W", help="Count at this output size, as super-resolution papers do.")
    ] = None,
    model_options: common.ModelOptions = None,
    load: common.Load = None,
    by: Annotated[str, typer.Option(metavar="module|operator|part", help="How to split the cost.")] = "module",
    depth: Annotated[int, typer.Option(min=0, help="How many levels of modules to list.")] = 1,
    format: common.OutputFormat = "table",
    as_json: common.Json = False,
) -> None:
    """Count parameters, MACs and FLOPs, before and after injection. Injected blocks are never allocated.

    Example: attnzoo profile resnet50 --inject rema -R 1.2 --input 1,3,224,224
    """
    import attnzoo
    from attnzoo.cli.injection import maybe_inject, site_choice
    from attnzoo.cli.models import open_model
    from attnzoo.profiling.cost import Breakdown

    layout = common.output_format(format, as_json)
    choice, block_options = site_choice(targets, exclude, where, shapes), parse_options(options, R=R, budget=budget)
    size = None if output_size is None else parse_shape(output_size, "--output-size")
    network = open_model(model, model_options, load=load, weightless=True)
    baseline = result = attnzoo.profile(network, *parse_shapes(shapes), output_size=size)
    block_options = maybe_inject(network, block, choice, block_options)
    if block is not None:
        result = attnzoo.profile(network, *parse_shapes(shapes), output_size=size)
    if result.uncounted:
        note(f"warning: not counted: {', '.join(f'{name} ({n} calls)' for name, n in result.uncounted.items())}")
    if layout == "json":
        extra = {"inject": block, "options": block_options, "baseline": baseline.to_dict(depth)} if block else {}
        print(to_json({"model": model, **result.to_dict(depth), **extra}))
        return
    split: Breakdown = common.one_of("breakdown", by, get_args(Breakdown))
    breakdown = (
        result.table(split, depth, layout) if block is None else _beside(baseline, result, split, depth).render(layout)
    )
    if layout != "table":
        print(breakdown)
        return
    print(f"Input {' and '.join(' × '.join(map(str, shape)) for shape in result.input_shapes)}\n\n{breakdown}\n")
    if block is not None:
        print(f"{_totals(baseline, result, len(attnzoo.injected(network))).render()}\n")
    print(_LEGEND)


def _beside(before: "Profile", after: "Profile", by: "Breakdown", depth: int) -> Table:
    earlier = {row[by]: row for row in before.rows(by, depth)}
    figures = {"params": "Params", "macs": "MACs", "flops": "FLOPs"}
    rows = [
        {**row, **{f"baseline_{key}": earlier.get(row[by], {}).get(key, 0) for key in figures}}
        for row in after.rows(by, depth)
    ]
    columns = [Column(by, by.capitalize())]
    for key, heading in figures.items():
        columns += Column(f"baseline_{key}", f"{heading} before", count), Column(key, "after", count)
    return Table(columns, rows)


def _totals(before: "Profile", after: "Profile", blocks: int) -> Table:
    from attnzoo.profiling.cost import COST_COLUMNS

    added = {key: value - before.figures()[key] for key, value in after.figures().items()}
    rows = {"baseline": before.figures(), f"{blocks} blocks add": added, "injected": after.figures()}
    return Table([Column("name", ""), *COST_COLUMNS], [{"name": name, **row} for name, row in rows.items()])
