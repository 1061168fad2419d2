"""Turn --inject and the options that go with it into an injection."""

from typing import Any, TypedDict, get_args

from torch import nn

import attnzoo
from attnzoo.cli.common import note, one_of, parse_shapes
from attnzoo.injection.sites import Where
from attnzoo.profiling.budget import fit_budget
from attnzoo.registry import BlockSpec


class SiteChoice(TypedDict):
    """The arguments of `inject` and `find_sites` that say where blocks go."""

    targets: list[str] | None
    exclude: list[str] | None
    where: Where
    example_input: object


def block_spec(text: str) -> BlockSpec:
    """A block's name, or the list that "se+ca" stands for."""
    return text if "+" not in text or text in attnzoo.list_blocks() else [name.strip() for name in text.split("+")]


def site_choice(
    targets: list[str] | None, exclude: list[str] | None, where: str, shapes: list[str] | None
) -> SiteChoice:
    """From --target, --exclude, --where and --input."""
    example = parse_shapes(shapes) or None
    place: Where = one_of("where", where, get_args(Where))
    return SiteChoice(targets=targets or None, exclude=exclude or None, where=place, example_input=example)


def maybe_inject(model: nn.Module, block: str | None, choice: SiteChoice, options: dict[str, Any]) -> dict[str, Any]:
    """Inject if a block is named, and return its options with the R that a budget picked.

    Without a block, no option that belongs to one may be set.
    """
    if not injection(block, choice, options):
        return options
    if "budget" in options:
        options = dict(options)
        options |= fit_budget(model, block_spec(str(block)), options.pop("budget"), **choice, **options)
        if "R" in options:
            note(f"The budget allows R={options['R']:g}.")
    attnzoo.inject(model, block_spec(str(block)), **choice, **options)
    return options


def injection(block: str | None, choice: SiteChoice, options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `inject`, or none if no block is named."""
    if block is not None:
        return {**choice, **options}
    if options or choice["targets"] or choice["exclude"] or choice["where"] != "branch":
        raise ValueError(
            "-R, --budget, --option, --target, --exclude and --where describe an injection. Add --inject BLOCK."
        )
    return {}
