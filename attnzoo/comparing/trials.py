"""One model, trained and scored once."""

import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, SupportsFloat, TypedDict

from torch import nn

from attnzoo import registry
from attnzoo.comparing.candidates import Candidate
from attnzoo.comparing.fingerprints import digest
from attnzoo.comparing.hosts import Hosts, seeded


class Settings(TypedDict, total=False):
    """What sets a trial apart from others of its candidate and seed."""

    baseline: str
    """Whose `score` function trains it."""
    lr: float
    """The rate that is being searched, or that the search chose."""
    rates: dict[str, float]
    """The rate of each group of parameters that is trained."""
    images: str
    """Which it is scored on: "validation" or "test"."""


class Outcome(NamedTuple):
    """What running adds to a trial."""

    score: float | None
    notes: dict[str, float]
    seconds: float | None
    error: str | None
    traceback: str | None


@dataclass
class Trial:
    candidate: Candidate
    seed: int
    settings: Settings = field(default_factory=lambda: Settings())
    score: float | None = None
    notes: dict[str, float] = field(default_factory=dict)
    """Other figures of its run, such as the loss."""
    seconds: float | None = None
    error: str | None = None
    traceback: str | None = None

    def key(self) -> str:
        return digest([candidate_key(self.candidate), self.seed, self.settings])

    def outcome(self) -> Outcome:
        return Outcome(self.score, self.notes, self.seconds, self.error, self.traceback)

    def restore(self, outcome: Outcome) -> None:
        self.score, self.notes, self.seconds, self.error, self.traceback = outcome

    def describe(self) -> str:
        shown = [f"{key} {value:g}" for key, value in self.settings.items() if isinstance(value, float)]
        return ", ".join([self.candidate.name, *shown, f"seed {self.seed}"])

    def run(self, hosts: Hosts, work: "Work") -> None:
        """Fill in the score, or why there is none."""
        began = time.perf_counter()
        try:
            model = hosts.model(self.candidate, self.seed)
            with seeded(self.seed):
                self.score = _as_score(work(model, self))
        except Exception as error:
            self.error, self.traceback = describe_error(error), traceback.format_exc()
        self.seconds = time.perf_counter() - began


Work = Callable[[nn.Module, Trial], float]


def candidate_key(candidate: Candidate) -> object:
    """What a candidate is, whatever it is called. A name stands for the code that is registered under it now."""
    # An example input only shows where the sites are, and is often random.
    return _resolved(candidate.block), sorted(item for item in candidate.options.items() if item[0] != "example_input")


def describe_error(error: Exception) -> str:
    text = " ".join(str(error).split())
    is_explained = text and isinstance(error, ValueError | MemoryError | FloatingPointError)
    return text if is_explained else f"{type(error).__name__}: {text}".removesuffix(": ")


def _resolved(block: object) -> object:
    if isinstance(block, list | tuple):
        return list(map(_resolved, block))
    return registry.resolve(block) if isinstance(block, str) else block


def _as_score(value: object) -> float:
    if not isinstance(value, SupportsFloat):
        raise TypeError(f"score must return a number, got {type(value).__name__}.")
    if not math.isfinite(score := float(value)):
        raise FloatingPointError(f"The score is {score}.")
    return score
