"""The result of a comparison: its rows, verdicts and table."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from attnzoo.comparing import intervals
from attnzoo.comparing.candidates import Candidate
from attnzoo.comparing.costs import Costs
from attnzoo.comparing.intervals import Interval, Verdict
from attnzoo.comparing.plots import plot_costs, plot_scores
from attnzoo.comparing.trials import Settings, Trial
from attnzoo.profiling.machine import Machine
from attnzoo.profiling.report import Report, milliseconds
from attnzoo.registry import label
from attnzoo.utils import storage
from attnzoo.utils.messages import first_few, unknown
from attnzoo.utils.tables import Column, Table, count, mebibytes, printable

_COST_COLUMNS = [
    Column("added_params", "Added params", count),
    Column("added_macs", "Added MACs", count),
    Column("uncounted", "Not counted"),
    Column("median_ms", "Median ms", milliseconds),
    Column("iqr_ms", "IQR", milliseconds),
    Column("added_ms", "Added ms", milliseconds),
    Column("peak_bytes", "Peak MiB", mebibytes),
]


@dataclass(frozen=True)
class Metric:
    key: str = "score"
    """Its name in JSON and CSV."""
    heading: str = "Score"
    higher_is_better: bool = True
    decimals: int | None = None
    """None to suit the scores."""


@dataclass
class Result:
    """One row: a baseline or a candidate."""

    candidate: Candidate
    costs: Costs
    trials: list[Trial] = field(default_factory=list)
    """One for each seed."""
    search: list[Trial] = field(default_factory=list)
    """The trials that chose its learning rate."""
    error: str | None = None
    """Why the block could not be injected, or why a trial failed."""
    difference: float | None = None
    """Its score less the strongest baseline's, seed by seed."""
    interval: Interval | None = None
    """Where the true difference lies. All the rows' intervals hold at once, 95 times in 100."""
    verdict: Verdict | None = None
    file: Path | None = None
    """For a classifier, the first seed's trained model."""

    def plan(self, seeds: Sequence[int], settings: Settings | None = None) -> list[Trial]:
        """Give the row a trial for each seed, unless it has already failed."""
        self.trials = [] if self.error else [Trial(self.candidate, seed, settings or {}) for seed in seeds]
        return self.trials

    @property
    def name(self) -> str:
        return self.candidate.name

    @property
    def is_baseline(self) -> bool:
        return self.candidate.block is None

    @property
    def scores(self) -> dict[int, float]:
        """By seed, without the trials that failed."""
        return {trial.seed: trial.score for trial in self.trials if trial.score is not None}

    @property
    def score(self) -> float | None:
        """The mean over the seeds."""
        return statistics.fmean(self.scores.values()) if self.scores else None

    @property
    def sd(self) -> float | None:
        """The standard deviation over the seeds."""
        return statistics.stdev(self.scores.values()) if len(self.scores) > 1 else None


@dataclass(repr=False)
class Comparison(Report):
    """What `attnzoo.compare` found. Print it for a table and a verdict. `comparison["se"]` is one row."""

    rows: list[Result]
    """The baselines, then the candidates in the order given."""
    machine: Machine
    """The device and versions that the costs are from."""
    metric: Metric | None = None
    """None if only costs were compared."""
    chosen: Result | None = None
    """For a classifier, the row whose model was saved as `saved`."""
    saved: Path | None = None

    def __post_init__(self) -> None:
        if self.metric:
            self._judge()

    def __iter__(self) -> Iterator[Result]:
        return iter(self.rows)

    def __getitem__(self, name: str) -> Result:
        rows = {row.name: row for row in self.rows}
        if name not in rows:
            raise KeyError(unknown("row", name, rows))
        return rows[name]

    @property
    def baseline(self) -> Result | None:
        """The baseline with the best mean score."""
        return self._best([row for row in self.rows if row.is_baseline and row.scores])

    @property
    def winners(self) -> list[Result]:
        """The candidates that beat every baseline."""
        return [row for row in self.rows if row.verdict is Verdict.BETTER]

    @property
    def winner(self) -> Result | None:
        """The winner with the best mean score, if there is any."""
        return self._best(self.winners)

    def summary(self) -> str:
        """What the scores show, in a sentence or two."""
        baselines = [row for row in self.rows if row.is_baseline]
        if not self.metric:
            return ""
        if all(row.interval is None for row in self.rows):
            if failed := [row.name for row in baselines if row.error]:
                return f"No verdict: trials of the baseline failed ({first_few(failed)})."
            if len(baselines[0].trials) == 1:
                return "No verdict: one seed cannot tell a gain from noise. Use at least two, and better three."
            return "No verdict: every candidate failed."
        strongest = self.baseline.name if self.baseline else ""
        against = "the baseline" if len(baselines) == 1 else f"the strongest baseline ({strongest})"
        method = f"The 95% intervals are paired over {len(self._paired_seeds())} seeds, and hold for all rows at once."
        if names := [row.name for row in self.winners]:
            return f"{', '.join(names)} {'beat' if names[1:] else 'beats'} {against}. {method}"
        return f"Nothing beats {against}. {method}"

    def caption(self) -> str:
        """What was timed, and on which device and versions, in one line."""
        shape = self.machine["input"].replace("x", " × ")
        return f"{self.machine['mode'].capitalize()} on {shape}. {super().caption()}"

    def to_dict(self) -> dict[str, Any]:
        """`machine`, `results` and the verdict, as JSON would hold them."""
        found: dict[str, object] = {"machine": self.machine, "results": [self._plain(row) for row in self.rows]}
        if self.metric:
            named = {"baseline": self.baseline, "winner": self.winner, "chosen": self.chosen}
            found |= {key: row and row.name for key, row in named.items()}
            found |= {"saved": self.saved and str(self.saved), "summary": self.summary()}
            found |= {"metric": self.metric.key, "higher_is_better": self.metric.higher_is_better}
        return found

    def __str__(self) -> str:
        return "\n".join(filter(None, [f"{self.table()}\n", printable(self.summary()), self.caption()]))

    __repr__ = __str__

    def _best(self, rows: Sequence[Result]) -> Result | None:
        return max(rows, key=lambda row: self._sign() * (row.score or 0), default=None)

    def _sign(self) -> int:
        return 1 if self.metric is None or self.metric.higher_is_better else -1

    def _paired_seeds(self) -> list[int]:
        """Those on which every baseline finished."""
        return sorted(set.intersection(*(set(row.scores) for row in self.rows if row.is_baseline)))

    def _judge(self) -> None:
        strongest = self.baseline
        for row in self.rows:
            if failed := [trial for trial in row.trials if trial.error]:
                row.error = f"Seed {first_few(str(trial.seed) for trial in failed)}: {failed[0].error}"
            # The seeds that a candidate survived would flatter it, so it is not judged on those.
            row.verdict = Verdict.FAILED if row.error else Verdict.BASELINE if row.is_baseline else Verdict.UNKNOWN
            if strongest and row is not strongest and (both := sorted(row.scores.keys() & strongest.scores.keys())):
                row.difference = statistics.fmean(row.scores[seed] - strongest.scores[seed] for seed in both)
        seeds, sign = self._paired_seeds(), self._sign()
        judged = [row for row in self.rows if row.verdict is Verdict.UNKNOWN]
        if len(seeds) < 2 or not judged:
            return

        def merits(rows: Sequence[Result]) -> np.ndarray:
            return sign * np.array([[row.scores[seed] for seed in seeds] for row in rows])

        gains = intervals.gains(merits(judged), merits([row for row in self.rows if row.is_baseline]))
        for row, gain in zip(judged, gains, strict=True):
            row.verdict, row.interval = gain.verdict(), gain if sign > 0 else Interval(-gain.high, -gain.low)

    def _plain(self, row: Result) -> dict[str, object]:
        block = row.candidate.block
        found = {"name": row.name, "block": block and label(block), **dataclasses.asdict(row.costs)}
        if self.metric:
            key, (low, high) = self.metric.key, row.interval or (None, None)
            found |= {key: row.score, f"{key}_sd": row.sd, f"{key}_by_seed": [trial.score for trial in row.trials]}
            found |= {"difference": row.difference, "low": low, "high": high, "verdict": str(row.verdict)}
        if row.search:
            found["lr"] = row.trials[0].settings["lr"] if row.trials else None
            found["search"] = [{"lr": trial.settings["lr"], key: trial.score, **trial.notes} for trial in row.search]
            found["file"] = row.file and str(row.file)
        return found | {"error": row.error}

    def _decimals(self) -> int:
        """Enough for four figures of the smallest score, and for two of the largest difference."""
        score = min((abs(row.score) for row in self.rows if row.score), default=1.0)
        difference = max((abs(row.difference) for row in self.rows if row.difference), default=score)
        return min(max(0, 3 - math.floor(math.log10(score)), 1 - math.floor(math.log10(difference))), 12)

    def _table(self) -> Table:
        columns = [Column("name", "Block")]
        if metric := self.metric:
            decimals = self._decimals() if metric.decimals is None else metric.decimals
            plain = {metric.key: metric.heading, f"{metric.key}_sd": "SD"}
            signed = {"difference": "Difference", "low": "95% from", "high": "to"}
            columns += [Column(key, heading, f"{{:.{decimals}f}}".format) for key, heading in plain.items()]
            columns += [Column(key, heading, f"{{:+.{decimals}f}}".format) for key, heading in signed.items()]
            columns += [Column("verdict", "Verdict"), Column("lr", "LR", "{:g}".format)]
        return Table([*columns, *_COST_COLUMNS, Column("error", "Error")], list(map(self._plain, self.rows)))

    def _plot(self, path: storage.StrPath) -> None:
        (plot_scores if self.baseline else plot_costs)(self, path)
