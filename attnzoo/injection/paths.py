"""Dotted paths of modules."""

import contextlib
import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass

from torch import nn


def lineage(path: str) -> Iterator[str]:
    """`path`, then each module above it, ending with the model's own ""."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def within(path: str, roots: Container[str]) -> bool:
    """Whether the module at `path` is one of `roots`, or inside one."""
    return any(above in roots for above in lineage(path))


def is_outermost(path: str, among: Container[str]) -> bool:
    """Whether no module above the one at `path` is `among` these."""
    return not path or not within(path.rpartition(".")[0], among)


def shared_parent(path: str, other: str) -> str:
    """The innermost module that holds, or is, both."""
    return next(above for above in lineage(path) if within(other, {above}))


@dataclass(frozen=True)
class Relative:
    """A module as seen from another, which stays true when the model or its parts are wrapped."""

    name: str
    """Its path in a module above the other."""
    namesakes: int = 0
    """How many nearer modules have something of that name too."""

    @classmethod
    def between(cls, model: nn.Module, start: str, target: str) -> "Relative":
        name = target.removeprefix(shared_parent(start, target)).lstrip(".")
        return cls(name, list(_paths_named(model, start, name)).index(target))

    def find(self, model: nn.Module, start: str) -> str | None:
        """Its path in `model`, if it is there."""
        return next(itertools.islice(_paths_named(model, start, self.name), self.namesakes, None), None)


def _paths_named(model: nn.Module, start: str, name: str) -> Iterator[str]:
    for above in lineage(start):
        path = f"{above}.{name}".strip(".")
        with contextlib.suppress(AttributeError):
            model.get_submodule(path)
            yield path
