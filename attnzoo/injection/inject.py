"""The one line that adds attention to a model."""

import warnings
from typing import Any, TypeVar

from torch import nn

from attnzoo import registry
from attnzoo.blocks.options import RANKS
from attnzoo.injection.earlier_sites import expect_earlier_weights
from attnzoo.injection.install import Request, build, install, refuse_distributed, refuse_offloaded
from attnzoo.injection.reasons import Reason
from attnzoo.injection.selection import Selector
from attnzoo.injection.sites import Site, Where, find_sites
from attnzoo.registry import BlockSpec
from attnzoo.tracing.shadow import unwrap
from attnzoo.utils.messages import first_few

ModelT = TypeVar("ModelT", bound=nn.Module)


class SkippedSitesWarning(UserWarning):
    """Some sites could not take the block. The others got it."""


def inject(
    model: ModelT,
    block: BlockSpec,
    *,
    targets: Selector | None = None,
    exclude: Selector | None = None,
    where: Where = "branch",
    identity: bool = True,
    example_input: object = None,
    **options: Any,
) -> ModelT:
    """`attnzoo.inject`, which documents the arguments, once any budget has become an R."""
    host = unwrap(model)
    refuse_distributed(model, "inject")
    refuse_offloaded(host, "inject")
    if fixed := {"device", "dtype", "channels"} & options.keys():
        raise TypeError(f"inject takes {fixed.pop()} from each site. Leave that option out.")
    registry.check_block_options(
        block, options, also=("targets", "exclude", "where", "identity", "example_input", "budget")
    )
    sites = find_sites(host, block, targets=targets, exclude=exclude, where=where, example_input=example_input)
    chosen = {site.place.path: (site.place, site.is_new) for site in sites if site.reason is None and site.place}
    unfit = [site for site in sites if site.reason is not None and not site.reason.is_by_choice]
    if taken := [site.name for site in sites if site.reason is Reason.OCCUPIED]:
        raise ValueError(
            f"There is already a block at {first_few(taken)}. Call attnzoo.eject(model) first, or choose other sites "
            "with targets= or exclude=. For several blocks at one site, inject a list of them."
        )
    if not chosen:
        raise ValueError(_why_none(type(host).__name__, registry.label(block), where, sites, unfit))
    asked = options.pop("spatial_dims", None)
    if asked is not None and (others := [path for path, (place, _) in chosen.items() if place.spatial_dims != asked]):
        raise ValueError(
            f"inject takes spatial_dims from each site, and {first_few(others)} are not {asked}-D. Leave it out."
        )
    recipe = {**options, "identity": identity}
    built = build(host, [Request(place, block, recipe) for place, _ in chosen.values()])
    if unfit:  # before installing, since a warning may be set to raise
        message = f"{registry.label(block)!r} goes to {len(built)} sites and skips {len(unfit)}. {_reasons(unfit)}"
        warnings.warn(f"{message} attnzoo.find_sites lists them all.", SkippedSitesWarning, stacklevel=3)
    install(host, built)
    if len({is_new for _, is_new in chosen.values()}) > 1:
        for attachment, (_, is_new) in zip(built, chosen.values(), strict=True):
            attachment.is_new = is_new
        expect_earlier_weights(host)
    return model


def _why_none(host: str, block: str, where: Where, sites: list[Site], unfit: list[Site]) -> str:
    if not sites and where == "skip":
        return (
            f"{host} has no skip connection from an encoder to a decoder, or none among the targets. "
            'Pass the whole U-Net, or name modules with targets= and where="after".'
        )
    if not sites:
        return (
            f"{host} has no residual additions. Pass targets= to name the modules whose outputs "
            "should get a block, by name pattern, class or predicate."
        )
    if not unfit:
        return f"exclude= leaves no site in {host}. Exclude less; attnzoo.find_sites(model) lists the sites."
    remedy = "Pass targets= to name other modules."
    if any(site.reason in (Reason.RANK, Reason.NO_GRID) for site in unfit):
        able = [name for name in registry.list_blocks() if _would_fit(registry.entry(name), unfit)]
        remedy = f"These blocks would work: {', '.join(able)}."
    return f"No site in {host} can take {block!r}. {_reasons(unfit)} {remedy}"


def _would_fit(block: registry.Entry, unfit: list[Site]) -> bool:
    return not block.spatial or (block.ranks == RANKS and any(site.layout in ("NCL", "NCDHW") for site in unfit))


def _reasons(sites: list[Site]) -> str:
    names: dict[str | None, list[str]] = {}
    for site in sites:
        names.setdefault(site.skipped, []).append(site.name or "the model")
    reasons = [f"At {first_few(dict.fromkeys(found))}: {reason}." for reason, found in names.items()]
    return " ".join(reasons[:3]) + (f" And {len(reasons) - 3} more reasons." if len(reasons) > 3 else "")
