"""attnzoo list"""

from typing import Annotated

import typer

from attnzoo.cli.common import Json, OutputFormat, note, output_format
from attnzoo.tables import Column, Table, count


def list_blocks(
    channels: Annotated[int, typer.Option(min=1, help="Count at this many channels.")] = 64,
    size: Annotated[int, typer.Option(min=1, help="Count on a map of this height and width.")] = 56,
    format: OutputFormat = "table",
    as_json: Json = False,
) -> None:
    """Show each block with its paper, options and cost.

    Example: attnzoo list --channels 256
    """
    import attnzoo
    from attnzoo import registry

    layout = output_format(format, as_json)
    rows = []
    for name in attnzoo.list_blocks():
        factory, options = registry.resolve(name), registry.options_of(name)
        row = {"name": name, "paper": getattr(factory, "paper", ""), "options": options}
        row["takes"] = "2-D maps" if registry.entry(name).spatial else "any layout"
        if layout != "json":
            row["options"] = " ".join(f"{key}={value!r}".replace(" ", "") for key, value in options.items())
        try:
            row |= attnzoo.profile(attnzoo.create(name, channels, device="meta"), (1, channels, size, size)).figures()
        except (TypeError, ValueError) as error:  # a user's block may need options
            note(f"{name} is not counted: {error}")
        rows.append(row)
    columns = [Column("name", "Block"), Column("params", "Params", count), Column("macs", "MACs", count)]
    columns += [Column("flops", "FLOPs", count), Column("takes", "Takes"), Column("options", "Options")]
    print(Table([*columns, Column("paper", "Paper")], rows).render(layout))
    if layout == "table":
        print(f"\nCounted on 1 × {channels} × {size} × {size} with default options. timm's layers are timm:NAME.")
