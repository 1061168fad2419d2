"""What is compared: a block, its options and its place."""

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from attnzoo import registry
from attnzoo.blocks.options import positive_number
from attnzoo.injecting import inject
from attnzoo.profiling.budget import check_budget, is_elastic
from attnzoo.registry import BlockSpec, label

_KEYWORDS = [name for name, p in inspect.signature(inject).parameters.items() if p.kind is p.KEYWORD_ONLY]
_SIZES = {"R", "budget"}


@dataclass(init=False)
class Candidate:
    """One entry for `attnzoo.compare`: a block with options and a placement of its own.

    Args:
        block: A block, or a list of them, as `attnzoo.inject` takes it.
        name: Its label in the report. The default is made of the block and the options.
        **options: Any keywords of `attnzoo.inject`, such as `R`, `targets` or `where`.

    >>> Candidate("rema", R=0.125, targets="layer4").name
    'rema R=0.125 targets=layer4'
    """

    block: BlockSpec | None
    """None for a baseline, which has no attention."""
    options: dict[str, Any]
    name: str

    def __init__(self, block: BlockSpec | None, *, name: str | None = None, **options: object) -> None:
        self.block, self.options = block, options
        shown = (f"{key}={_show(value)}" for key, value in options.items() if key != "example_input")
        self.name = name or " ".join(["none" if block is None else label(block), *shown])

    def with_options(self, **options: object) -> "Candidate":
        """The same candidate with more options. Its own come first, and its R or budget rules out the other."""
        extra = {key: value for key, value in options.items() if key not in _SIZES or not _SIZES & self.options.keys()}
        return Candidate(self.block, name=self.name, **extra | self.options)

    def sized(self, **ratio: float) -> "Candidate":
        """The same candidate with `R` in place of its budget."""
        others = {key: value for key, value in self.options.items() if key != "budget"}
        return Candidate(self.block, name=self.name, **others | ratio)


Entry = BlockSpec | Candidate | Mapping[str, object] | None
Entries = Entry | Sequence[Entry] | Mapping[str, Entry]

PLAIN = Candidate(None)


def as_candidates(entries: Entries, **shared: Any) -> list[Candidate]:
    """The checked candidates, without the plain host. Each gets those `shared` options that it can take."""
    if isinstance(entries, Mapping) and "block" not in entries:
        listed = [_candidate(entry, name=str(name)) for name, entry in entries.items()]
    else:
        listed = [_candidate(entry) for entry in (entries if isinstance(entries, list | tuple) else [entries])]
    listed = [candidate for candidate in listed if candidate.block not in (None, "none")]
    if not listed:
        raise ValueError("There is nothing to compare. Name some blocks, such as se and cbam.")
    if repeated := [name for name, count in Counter(c.name for c in listed).items() if count > 1]:
        raise ValueError(f"Two candidates are called {repeated[0]!r}. Leave one out, or give it another name.")
    for key in shared:
        if not any(_takes(candidate, key) for candidate in listed):
            _check(listed[0], [key])
    if shared.get("budget") is not None:
        check_budget(shared["budget"], shared)
    chosen = [c.with_options(**{key: value for key, value in shared.items() if _takes(c, key)}) for c in listed]
    for candidate in chosen:
        _check(candidate, candidate.options)
        if "R" in candidate.options:
            positive_number("R", candidate.options["R"])
        if candidate.options.get("budget") is not None:
            check_budget(candidate.options["budget"], candidate.options)
    return chosen


def grid(blocks: Sequence[BlockSpec], ratios: Sequence[float], places: Sequence[str]) -> list[Candidate]:
    """Each block in each place: once for each ratio, if it has one."""
    blocks = [block for index, block in enumerate(blocks) if block != "none" and block not in blocks[:index]]
    if blocks and ratios and not any(map(is_elastic, blocks)):
        raise ValueError(f"None of {', '.join(map(label, blocks))} has an elastic ratio. Leave R out.")
    sizes = [{"R": ratio} for ratio in dict.fromkeys(ratios)] or [{}]
    wheres = [{} if place == "branch" else {"where": place} for place in dict.fromkeys(places)]
    return [
        Candidate(block, name=None, **size, **where)
        for block in blocks
        for size in (sizes if is_elastic(block) else [{}])
        for where in wheres or [{}]
    ]


def _candidate(entry: Any, name: str | None = None) -> Candidate:
    if isinstance(entry, Candidate):
        return Candidate(entry.block, name=name or entry.name, **entry.options)
    if isinstance(entry, Mapping):
        if "block" not in entry:
            raise ValueError(f'A candidate needs its block, as in {{"block": "se", "R": 0.25}}; got {entry!r}.')
        return Candidate(**{**entry, "name": name or entry.get("name")})
    if isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], Mapping):  # as in `inject`'s lists
        return Candidate(entry[0], **{"name": name, **entry[1]})
    return Candidate(entry, name=name)


def _takes(candidate: Candidate, key: str) -> bool:
    try:
        _check(candidate, [key])
    except TypeError:
        return False
    return True


def _check(candidate: Candidate, keys: Iterable[str]) -> None:
    """Raise unless the block is known, and it or `inject` has these options."""
    assert candidate.block is not None
    registry.check_block_options(candidate.block, keys, also=_KEYWORDS)


def _show(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{key}:{_show(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ",".join(map(_show, value))
    return f"{value:.3g}" if isinstance(value, float) else getattr(value, "__name__", str(value))
