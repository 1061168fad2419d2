"""attnzoo sites"""

from typing import Annotated

import typer

from attnzoo.cli.common import Exclude, Json, Model, ModelOptions, OutputFormat, Shapes, Targets, Where, output_format
from attnzoo.utils.tables import Column, Table

_COLUMNS = [
    Column("name", "Site"),
    Column("after", "Block goes after"),
    Column("before", "Or before"),
    Column("channels", "Channels", str),
    Column("layout", "Layout"),
    Column("outer", "Outer", lambda outer: "yes" if outer else ""),
    Column("skipped", "Skipped"),
]


def sites(
    model: Model,
    block: Annotated[
        str | None, typer.Option("--inject", "--block", metavar="BLOCK", help="Judge the sites for this block.")
    ] = None,
    targets: Targets = None,
    exclude: Exclude = None,
    where: Where = "branch",
    shapes: Shapes = None,
    model_options: ModelOptions = None,
    format: OutputFormat = "table",
    as_json: Json = False,
) -> None:
    """Show a model's sites: where a block would go, or why it would not.

    Example: attnzoo sites maxvit_tiny_tf_224 --inject rema --target "stages.0"
    """
    import attnzoo
    from attnzoo.cli.injection import block_spec, site_choice
    from attnzoo.cli.models import open_model

    layout = output_format(format, as_json)
    choice = site_choice(targets, exclude, where, shapes)
    found = attnzoo.find_sites(open_model(model, model_options, weightless=True), block and block_spec(block), **choice)
    rows = [{**vars(site), "name": site.name or ("" if layout == "json" else "(model)")} for site in found]
    columns = [column for column in _COLUMNS if column.key != "before" or where == "skip"]
    print(Table(columns, rows).render(layout))
    if layout == "table":
        print(f"\n{len(found)} sites, {sum(site.skipped is not None for site in found)} skipped.")
