"""The sites that `where=` and `targets=` ask for, each with the places that could hold its block."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from attnzoo.injection.paths import is_outermost, lineage, within
from attnzoo.injection.probe import Options, Probe
from attnzoo.injection.residuals import Residual, find_residuals
from attnzoo.injection.skips import Skip, Skips

Where = Literal["branch", "output", "after", "skip"]


@dataclass(eq=False)
class Candidate:
    """A site, before it is judged for a block."""

    name: str
    options: Options
    inner: list["Candidate"] = field(default_factory=list)
    is_new: bool = False
    """Whether release 0.1 overlooked it."""

    def descendants(self) -> Iterator["Candidate"]:
        seen, waiting = {self}, list(self.inner)
        while waiting:
            if (inner := waiting.pop()) not in seen:
                seen.add(inner)
                waiting += inner.inner
                yield inner


def find_candidates(probe: Probe, where: Where, targets: list[str] | None) -> list[Candidate]:
    """In the order they run, or in that of `targets`."""
    if where == "after":
        return [Candidate(path, probe.after(path)) for path in targets or ()]
    if where == "skip":
        return _on_skips(probe, targets)
    candidates = _on_residuals(probe, where)
    return candidates if targets is None else _narrow(probe, candidates, targets)


def _on_residuals(probe: Probe, where: Where) -> list[Candidate]:
    groups: dict[Hashable, list[Residual]] = {}
    for residual in find_residuals(probe.graph):
        name = residual.total.owner_path
        key = name if where == "output" else (name, probe.branch_paths(residual) or residual)
        groups.setdefault(key, []).append(residual)
    candidate_of: dict[Residual, Candidate] = {}
    for runs in groups.values():
        name = runs[0].total.owner_path
        options = probe.after(name) if where == "output" else probe.on_branch(runs)
        candidate_of.update(dict.fromkeys(runs, Candidate(name, options, is_new=all(run.is_new for run in runs))))
    for residual, candidate in candidate_of.items():
        candidate.inner += [candidate_of[inner] for inner in residual.inner if candidate_of[inner] is not candidate]
    return list(dict.fromkeys(candidate_of.values()))


def _narrow(probe: Probe, candidates: list[Candidate], targeted: list[str]) -> list[Candidate]:
    """For each outermost target: the sites that it names, else those inside it, else its own output."""
    matched = set(targeted)
    inside: dict[str, list[Candidate]] = {path: [] for path in targeted if is_outermost(path, matched)}
    for candidate in candidates:
        for path in inside.keys() & lineage(candidate.name):
            inside[path].append(candidate)
    chosen = []
    for path, found in inside.items():
        named = [candidate for candidate in found if candidate.name in matched]
        chosen += named or found or [Candidate(path, probe.after(path))]
    return chosen


def _on_skips(probe: Probe, targets: list[str] | None) -> list[Candidate]:
    """A target selects the skips that are made, joined or received inside it."""
    skips = Skips(probe.graph)
    groups: dict[tuple[tuple[str, ...], int], list[Skip]] = {}
    for skip in skips.found:
        receivers = [receiver.call.path for receiver in skips.receivers(skip)]
        paths = (skip.join.owner_path, skip.handed.owner_path, *receivers)
        if targets is None or any(within(path, targets) for path in paths):
            groups.setdefault((paths, skip.channels.start), []).append(skip)
    return [Candidate(runs[0].join.owner_path, probe.on_skip(skips, runs[0], len(runs))) for runs in groups.values()]
