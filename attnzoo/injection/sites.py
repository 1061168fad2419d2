"""Decide which sites get a block. Nothing here changes the model."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from torch import nn

from attnzoo import registry
from attnzoo.injection.attachment import CHILD
from attnzoo.injection.places import Place
from attnzoo.injection.probe import Probe
from attnzoo.injection.residuals import find_residuals
from attnzoo.injection.selection import Selector, lineage, select, within
from attnzoo.messages import unknown
from attnzoo.registry import BlockSpec
from attnzoo.tracing.shadow import unwrap

Where = Literal["branch", "output"]

NEEDS_2D = "the block needs a 2-D map"
OCCUPIED = "it already has a block"
EXCLUDED = "excluded"
OUTER = "it encloses other sites"


@dataclass(frozen=True)
class Site:
    """A residual addition, or a targeted module, and what a block would see there."""

    name: str
    """The module that does the addition, or the target."""
    after: str | None
    """The module whose output the block takes."""
    channels: int | None
    layout: str | None
    """Such as NCHW, NHWC, NLC or NCDHW."""
    outer: bool
    """Whether the branch contains other residual additions."""
    skipped: str | None
    """Why no block goes here, or None if one does."""
    place: Place | None = field(default=None, repr=False)


@dataclass(eq=False)
class _Candidate:
    name: str
    options: list[Place | str]
    inner: list["_Candidate"] = field(default_factory=list)


def find_sites(
    model: nn.Module,
    block: BlockSpec | None = None,
    *,
    targets: Selector | None = None,
    exclude: Selector | None = None,
    where: Where = "branch",
    example_input: Any = None,
) -> list[Site]:
    """A dry run of `inject`, which explains the arguments. Without `block`, every residual addition.

    >>> import torchvision
    >>> find_sites(torchvision.models.resnet18(), "se")[0]
    Site(name='layer1.0', after='layer1.0.bn2', channels=64, layout='NCHW', outer=False, skipped=None)
    """
    needs_2d = None if block is None else registry.entry(block).spatial
    model = unwrap(model)
    if where not in get_args(Where):
        raise ValueError(unknown("where", where, get_args(Where)))
    targeted, excluded = select(model, targets, "targets"), set(select(model, exclude, "exclude"))
    probe = Probe(model, example_input)
    candidates = _residual_candidates(probe, where)
    if targets is not None:
        candidates = _narrow(probe, candidates, targeted)
    return list(_judge(model, candidates, needs_2d, excluded))


def _residual_candidates(probe: Probe, where: Where) -> list[_Candidate]:
    groups: dict[Any, list[Any]] = {}
    for residual in find_residuals(probe.graph):
        assert residual.total.owner is not None
        name = residual.total.owner.path
        key = name if where == "output" else (name, probe.branch_paths(residual) or residual)
        groups.setdefault(key, []).append(residual)
    candidate_of = {}
    for runs in groups.values():
        name = runs[0].total.owner.path
        options = probe.after(name) if where == "output" else probe.on_branch(runs[0], len(runs))
        candidate_of.update(dict.fromkeys(runs, _Candidate(name, options)))
    for residual, candidate in candidate_of.items():
        candidate.inner += [candidate_of[inner] for inner in residual.inner if candidate_of[inner] is not candidate]
    return list(dict.fromkeys(candidate_of.values()))


def _narrow(probe: Probe, candidates: list[_Candidate], targeted: list[str]) -> list[_Candidate]:
    """For each outermost target: the sites that it names, else those inside it, else its own output."""
    matched = set(targeted)
    inside: dict[str, list[_Candidate]] = {
        path: [] for path in targeted if not path or not within(path.rpartition(".")[0], matched)
    }
    for candidate in candidates:
        for path in inside.keys() & lineage(candidate.name):
            inside[path].append(candidate)
    chosen = []
    for path, found in inside.items():
        named = [candidate for candidate in found if candidate.name in matched]
        chosen += named or found or [_Candidate(path, probe.after(path))]
    return chosen


def _judge(model: nn.Module, candidates: list[_Candidate], needs_2d: bool | None, excluded: set[str]) -> Iterator[Site]:
    carriers = {path for path, module in model.named_modules() if CHILD in module._modules}
    places = {candidate: [p for p in candidate.options if isinstance(p, Place)] for candidate in candidates}
    fitting = {candidate: [p for p in places[candidate] if p.is_2d or not needs_2d] for candidate in candidates}
    for candidate in candidates:
        place = next(iter(fitting[candidate] or places[candidate]), None)
        if within(place.path if place else candidate.name, excluded) or within(candidate.name, excluded):
            skipped: str | None = EXCLUDED
        elif needs_2d is not None and any(fitting.get(inner) for inner in _descendants(candidate)):
            skipped = OUTER
        elif place is None:
            skipped = str(candidate.options[0])
        elif not fitting[candidate]:
            skipped = f"{NEEDS_2D}, and this is {place.layout}"
        elif needs_2d is not None and any(option.path in carriers for option in places[candidate]):
            skipped = OCCUPIED
        else:
            skipped = None
        after, channels, layout = (place.path, place.channels, place.layout) if place else (None, None, None)
        yield Site(candidate.name, after, channels, layout, bool(candidate.inner), skipped, place)


def _descendants(candidate: _Candidate) -> Iterator[_Candidate]:
    seen, waiting = {candidate}, list(candidate.inner)
    while waiting:
        if (inner := waiting.pop()) not in seen:
            seen.add(inner)
            waiting += inner.inner
            yield inner
