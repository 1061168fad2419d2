"""Decide which sites get a block. Nothing here changes the model."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import get_args

from torch import nn

from attnzoo import registry
from attnzoo.injection.attachment import attachments
from attnzoo.injection.candidates import Candidate, find_candidates
from attnzoo.injection.candidates import Where as Where
from attnzoo.injection.fitting import Fit, fit
from attnzoo.injection.paths import within
from attnzoo.injection.places import Place
from attnzoo.injection.probe import Option, Probe
from attnzoo.injection.reasons import Obstacle, Reason
from attnzoo.injection.selection import Selector, select, select_outermost
from attnzoo.registry import BlockSpec, Entry
from attnzoo.tracing.shadow import unwrap
from attnzoo.utils.messages import unknown


@dataclass(frozen=True)
class Site:
    """A residual addition, a skip connection or a targeted module, and what a block would see there."""

    name: str
    """The module that does the addition or joins the skip, or the target."""
    after: str | None
    """The module whose output the block takes."""
    channels: int | None
    layout: str | None
    """Such as NCHW, NHWC, NLC or NCDHW."""
    outer: bool
    """Whether the branch contains other residual additions."""
    skipped: str | None
    """Why no block goes here, or None if one does."""
    reason: Reason | None = field(default=None, repr=False)
    """The same, as a value."""
    before: str | None = field(default=None, repr=False)
    """On a skip connection, the module whose input the block takes."""
    place: Place | None = field(default=None, repr=False)
    is_new: bool = field(default=False, repr=False)
    """Whether release 0.1 gave this site no block."""


def find_sites(
    model: nn.Module,
    block: BlockSpec | None = None,
    *,
    targets: Selector | None = None,
    exclude: Selector | None = None,
    where: Where = "branch",
    example_input: object = None,
) -> list[Site]:
    """A dry run of `inject`, which explains the arguments. Without `block`, every residual addition.

    >>> import torchvision
    >>> find_sites(torchvision.models.resnet18(), "se")[0]
    Site(name='layer1.0', after='layer1.0.bn2', channels=64, layout='NCHW', outer=False, skipped=None)
    """
    entry = None if block is None else registry.entry(block)
    model = unwrap(model)
    if where not in get_args(Where):
        raise ValueError(unknown("where", where, get_args(Where)))
    if targets is None and where == "after":
        raise ValueError('where="after" puts a block on the output of each target. Name them with targets=.')
    targeted = None
    if targets is not None:
        targeted = select_outermost(model, targets) if where == "after" else select(model, targets, "targets")
    excluded = set(select(model, exclude, "exclude"))
    probe = Probe(model, example_input)
    return list(_Judge(model, probe, find_candidates(probe, where, targeted), entry, excluded).sites())


class _Judge:
    def __init__(
        self, model: nn.Module, probe: Probe, candidates: list[Candidate], block: Entry | None, excluded: set[str]
    ) -> None:
        self._block, self._excluded = block, excluded
        self._occupied = {path: attachment.place for path, _, attachment in attachments(model)} if block else {}
        self._claimed: dict[str, Place] = {}
        self._results = {
            candidate: [fit(probe, each, block) if isinstance(each, Option) else each for each in candidate.options]
            for candidate in candidates
        }
        self._fits = {
            candidate: sorted((each for each in results if isinstance(each, Fit)), key=lambda each: each.form)
            for candidate, results in self._results.items()
        }
        self._enclosed = {
            inner
            for candidate, fits in self._fits.items()
            if block and fits and not self._gives_way(candidate) and not self._is_excluded(candidate, fits[0].place)
            for inner in candidate.descendants()
        }

    def sites(self) -> Iterator[Site]:
        for candidate, fits in self._fits.items():
            free = [each.place for each in fits if self._is_free(each.place)]
            places = [each.place for each in (*fits, *candidate.options) if not isinstance(each, Obstacle)]
            place = next(iter(free or places), None)
            obstacle = self._obstacle(candidate, place, places)
            if place is not None and obstacle is None:
                self._claimed[place.path] = place
            yield _site(candidate, place, obstacle)

    def _obstacle(self, candidate: Candidate, place: Place | None, places: list[Place]) -> Obstacle | None:
        if self._is_excluded(candidate, place):
            return Reason.EXCLUDED()
        if self._block and self._gives_way(candidate):
            return Reason.ENCLOSES()
        if candidate in self._enclosed:
            return Reason.ENCLOSED()
        if place is None or not self._fits[candidate]:
            results = zip(candidate.options, self._results[candidate], strict=True)
            # Why the block does not fit says more than why some other module is no place at all.
            return min(results, key=lambda pair: isinstance(pair[0], Obstacle))[1]  # type: ignore[return-value]
        if any(_is_same_tensor(each, self._occupied.get(each.path)) for each in places):
            return Reason.OCCUPIED()
        return None if self._is_free(place) else Reason.TAKEN(place.path)

    def _is_excluded(self, candidate: Candidate, place: Place | None) -> bool:
        return within(candidate.name, self._excluded) or (place is not None and within(place.path, self._excluded))

    def _gives_way(self, candidate: Candidate) -> bool:
        """Whether a site inside it suits the block at least as well."""
        own = self._fits[candidate]
        inner = (fits[0].form for each in candidate.descendants() if (fits := self._fits.get(each)))
        return any(not own or form <= own[0].form for form in inner)

    def _is_free(self, place: Place) -> bool:
        """A module carries one block."""
        other = self._claimed.get(place.path) or self._occupied.get(place.path)
        return other is None or _is_same_tensor(place, other)


def _is_same_tensor(place: Place, other: Place | None) -> bool:
    return other is not None and (place.item, place.argument) == (other.item, other.argument)


def _site(candidate: Candidate, place: Place | None, obstacle: Obstacle | None) -> Site:
    return Site(
        name=candidate.name,
        after=place.path if place and place.argument is None else None,
        channels=place.channels if place else None,
        layout=place.layout if place else None,
        outer=bool(candidate.inner),
        skipped=obstacle.message if obstacle else None,
        reason=obstacle.reason if obstacle else None,
        before=place.path if place and place.argument is not None else None,
        place=place,
        is_new=candidate.is_new or bool(place and place.needs_grid and not place.is_2d),
    )
