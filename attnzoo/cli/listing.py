"""attnzoo list"""

from typing import Annotated

import typer

from attnzoo.cli.common import Json, OutputFormat, note, output_format
from attnzoo.utils.tables import Column, Table, count


def list_blocks(
    channels: Annotated[int, typer.Option(min=1, help="Count at this many channels.")] = 64,
    size: Annotated[int, typer.Option(min=1, help="Count on a map with sides of this length.")] = 56,
    spatial_dims: Annotated[int, typer.Option(min=1, max=3, help="Count on a map with this many sides.")] = 2,
    format: OutputFormat = "table",
    as_json: Json = False,
) -> None:
    """Show each block with its paper, options and cost.

    Example: attnzoo list --channels 256
    """
    import attnzoo
    from attnzoo import registry

    layout = output_format(format, as_json)
    rows, shape = [], (1, channels, *[size] * spatial_dims)
    for name in attnzoo.list_blocks():
        entry, options = registry.entry(name), registry.options_of(name)
        row = {"name": name, "paper": getattr(entry.factory, "paper", ""), "options": options}
        row["takes"] = f"{registry.describe_ranks(entry.ranks)} maps" if entry.spatial else "any layout"
        if layout != "json":
            row["options"] = " ".join(f"{key}={value!r}".replace(" ", "") for key, value in options.items())
        try:
            block = attnzoo.create(name, channels, spatial_dims=spatial_dims, device="meta")
            row |= attnzoo.profile(block, shape).figures()
        except (TypeError, ValueError) as error:  # a user's block may need options, or another rank
            note(f"{name} is not counted: {error}")
        rows.append(row)
    columns = [Column("name", "Block"), Column("params", "Params", count), Column("macs", "MACs", count)]
    columns += [Column("flops", "FLOPs", count), Column("takes", "Takes"), Column("options", "Options")]
    print(Table([*columns, Column("paper", "Paper")], rows).render(layout))
    if layout == "table":
        print(f"\nCounted on {' × '.join(map(str, shape))} with default options. timm's layers are timm:NAME.")
