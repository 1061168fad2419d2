"""What a candidate adds to its host: parameters, MACs, time and memory."""

import contextlib
import dataclasses
import warnings
from dataclasses import dataclass
from functools import cached_property

import torch

from attnzoo.blocks.options import one_of
from attnzoo.comparing.candidates import PLAIN, Candidate
from attnzoo.comparing.hosts import Hosts
from attnzoo.injection.inject import SkippedSitesWarning
from attnzoo.profiling import budget
from attnzoo.profiling.benchmark import benchmark
from attnzoo.profiling.cost import Profile
from attnzoo.profiling.runs import MODES


@dataclass
class Costs:
    """For one forward pass. Times are None if they were not measured, and everything if the block did not fit."""

    R: float | None = None
    """The ratio that was given, or that a budget picked."""
    params: int | None = None
    macs: int | None = None
    flops: int | None = None
    elementwise: int | None = None
    fvcore: int | None = None
    added_params: int | None = None
    added_macs: int | None = None
    uncounted: str = ""
    median_ms: float | None = None
    iqr_ms: float | None = None
    added_ms: float | None = None
    """Over the plain host, timed in turns with it."""
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Metering:
    """How costs are measured."""

    example_input: object = None
    mode: str = "inference"
    seconds: float = 0.5
    """0 for no timing."""
    ceiling: budget.Budget | None = None
    """The budget of a block that has neither R nor a budget, if it costs more than this at its default R."""

    def __post_init__(self) -> None:
        one_of("mode", self.mode, MODES)


class Meter:
    def __init__(self, hosts: Hosts, metering: Metering, device: torch.device) -> None:
        self._hosts, self._metering, self._device = hosts, metering, device

    @cached_property
    def host(self) -> Profile:
        return self._count(PLAIN)

    @cached_property
    def _is_weightless(self) -> bool:
        return not budget.needs_weights(self._hosts.plain(), self._metering.example_input)

    @cached_property
    def _is_timed(self) -> bool:
        """`benchmark` feeds a model one tensor, and nothing else."""
        shapes = self.host.input_shapes
        if not self._metering.seconds or len(shapes) != 1 or len(shapes[0]) < 2:
            return False
        try:
            budget.count_on(self._hosts.plain(), shapes[0])
        except (ValueError, TypeError):
            return False
        return True

    def costs(self, candidate: Candidate) -> Costs:
        candidate = self._sized(candidate)
        cost = self._count(candidate) if candidate.block else self.host
        counts = Costs(
            candidate.options.get("R"),
            **cost.figures(),
            added_params=cost.params - self.host.params,
            added_macs=cost.macs - self.host.macs,
            uncounted=", ".join(cost.uncounted),
        )
        return self._timed(candidate, counts) if self._is_timed else counts

    def _count(self, candidate: Candidate) -> Profile:
        return budget.count_on(
            self._hosts.model(candidate, weightless=self._is_weightless), self._metering.example_input
        )

    def _sized(self, candidate: Candidate) -> Candidate:
        def cost_with(**ratio: float) -> Profile:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", SkippedSitesWarning)
                return self._count(candidate.sized(**ratio))

        if candidate.block is None or "R" in candidate.options:
            return candidate
        if (limit := candidate.options.get("budget")) is not None:
            return candidate.sized(**budget.widest(candidate.block, cost_with, self.host, limit))
        ceiling = self._metering.ceiling
        if ceiling and budget.is_elastic(candidate.block) and not budget.fits(cost_with(), self.host, ceiling):
            with contextlib.suppress(ValueError):  # no R fits, and the user set no limit
                return candidate.sized(**budget.widest(candidate.block, cost_with, self.host, ceiling))
        return candidate

    def _timed(self, candidate: Candidate, counts: Costs) -> Costs:
        subjects = {"host": self._hosts.plain()}
        if candidate.block:
            subjects["candidate"] = self._hosts.model(candidate)
        mode, seconds, shape = self._metering.mode, self._metering.seconds, self.host.input_shapes[0]
        timings = benchmark(
            subjects, shape, device=self._device, modes=mode, formats="contiguous", seconds=seconds, progress=False
        )
        before, after = timings.rows[0], timings.rows[-1]
        if after.error:
            raise MemoryError(after.error)
        added = after.median_ms - before.median_ms if after.median_ms and before.median_ms else None
        return dataclasses.replace(
            counts, median_ms=after.median_ms, iqr_ms=after.iqr_ms, added_ms=added, peak_bytes=after.peak_bytes
        )
