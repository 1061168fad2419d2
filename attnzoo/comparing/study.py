"""The work of one comparison: shared out over the processes, stored as it finishes, and never done twice."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from attnzoo.comparing.candidates import PLAIN, Candidate
from attnzoo.comparing.comparison import Comparison, Metric, Result
from attnzoo.comparing.costs import Costs, Meter, Metering
from attnzoo.comparing.fingerprints import digest, model_digest
from attnzoo.comparing.hosts import Hosts, seeded
from attnzoo.comparing.store import Store
from attnzoo.comparing.trials import Outcome, Trial, Work, candidate_key, describe_error
from attnzoo.profiling.machine import Machine, describe
from attnzoo.utils import storage
from attnzoo.utils.processes import Processes
from attnzoo.utils.progress import progress_bar, track
from attnzoo.utils.tables import printable


class _Measured(NamedTuple):
    costs: Costs
    error: str | None = None


class Study:
    """Every process makes the same calls, and gets the same answers."""

    def __init__(self, hosts: Hosts, metering: Metering, processes: Processes, progress: bool = True) -> None:
        self.hosts, self.processes = hosts, processes
        self.store: Store | None = None
        self._metering, self._progress = metering, progress
        self._meter = Meter(hosts, metering, processes.device)
        self._machine = describe(processes.device)

    def facts(self, **own: object) -> dict[str, object]:
        """All that must be the same for two trials to belong together."""
        facts = {**own, "the model": model_digest(self.hosts.plain())}
        for other in self.processes.meet(lambda: facts):
            if differing := [name for name in facts if other.get(name) != facts[name]]:
                raise ValueError(f"The processes disagree about {differing[0]}. Give each of them the same.")
        return facts

    def keep_in(
        self, path: storage.StrPath | None, facts: Mapping[str, object], remedy: str = "Choose another folder."
    ) -> Path:
        """Store the work in `path`, or in a folder under runs/ that the same facts will find again."""
        folder = Path("runs", f"compare-{digest(facts)[:8]}") if path is None else Path(path)
        self.store = self.processes.from_main(lambda: Store.open(folder, facts, remedy))
        self.note(f"Trials are kept in {folder}.")
        return folder

    def note(self, message: str) -> None:
        if self._progress and self.processes.is_main:
            print(printable(message), file=sys.stderr)

    def measure(self, candidates: Sequence[Candidate], baselines: Sequence[Candidate] = (PLAIN,)) -> list[Result]:
        """A row with the costs of each baseline and candidate. One that the host cannot take is marked."""
        self._machine, found = self.processes.from_main(lambda: self._measure([PLAIN, *candidates]))
        plain, *others = found
        rows = [Result(baseline, dataclasses.replace(plain.costs)) for baseline in baselines]
        for candidate, (costs, error) in zip(candidates, others, strict=True):
            if error is not None:
                rows.append(Result(candidate, costs, error=error))
                continue
            sized = candidate.sized() if costs.R is None else candidate.sized(R=costs.R)
            if costs.R is not None and "R" not in candidate.options:
                sized.name += f" R={costs.R:g}"
            rows.append(Result(sized, costs))
        if all(row.error for row in rows[len(baselines) :]):
            raise ValueError(rows[len(baselines)].error)
        return rows

    def run(
        self, trials: Sequence[Trial], work: Work, label: str = "Trials", is_kept: Callable[[Trial], bool] | None = None
    ) -> None:
        """Give each trial its outcome. A stored one is not run again, unless it failed or is not `is_kept`."""
        # In the order of their seeds, so that each seed's host is built once.
        trials = sorted(trials, key=lambda trial: trial.seed)
        keys = [trial.key() for trial in trials]
        stored = self._shared(lambda: self._stored(trials, keys, is_kept))
        waiting = [index for index in range(len(trials)) if index not in stored]
        if stored:
            self.note(f"{label}: {len(stored)} of {len(trials)} are already stored.")
        # Each round starts with the next process, so that none gets every trial of a slow candidate.
        count, rank = self.processes.count, self.processes.rank
        mine = [index for turn, index in enumerate(waiting) if (turn + turn // count) % count == rank]

        def run_mine() -> dict[int, Outcome]:
            with self.processes.apart(), progress_bar(self._progress and self.processes.is_main) as bar:
                for index in bar.track(mine, description=label):
                    self._run(trials[index], keys[index], work, f"{label}, {index + 1} of {len(trials)}")
            return {index: trials[index].outcome() for index in mine}

        for index, outcome in (stored | self._shared(run_mine)).items():
            trials[index].restore(outcome)

    def report(self, rows: list[Result], metric: Metric | None = None) -> Comparison:
        return Comparison(rows, self._machine, metric)

    def _shared(self, work: Callable[[], dict[int, Outcome]]) -> dict[int, Outcome]:
        return {index: outcome for share in self.processes.meet(work) for index, outcome in share.items()}

    def _stored(
        self, trials: Sequence[Trial], keys: Sequence[str], is_kept: Callable[[Trial], bool] | None
    ) -> dict[int, Outcome]:
        found = {}
        for index, (trial, key) in enumerate(zip(trials, keys, strict=True)):
            record = self.store and self.store.get("trials", key)
            if record and record.get("score") is not None and (is_kept is None or is_kept(trial)):
                found[index] = Outcome._make(map(record.get, Outcome._fields))
        return found

    def _run(self, trial: Trial, key: str, work: Work, heading: str) -> None:
        trial.run(self.hosts, work)
        if self.store:
            record = {"name": trial.candidate.name, "seed": trial.seed, "settings": trial.settings}
            self.store.put("trials", key, record | trial.outcome()._asdict())
        if self._progress:
            outcome = f"failed. {trial.error}" if trial.score is None else f"{trial.score:.4g} in {trial.seconds:.0f} s"
            print(printable(f"{heading} ({trial.describe()}): {outcome}"), file=sys.stderr)

    def _measure(self, candidates: Sequence[Candidate]) -> tuple[Machine, list[_Measured]]:
        machine = describe(self.processes.device)
        with seeded(0):
            machine["input"] = "x".join(map(str, next(iter(self._meter.host.input_shapes), ())))
            machine["mode"] = self._metering.mode
            found = [self._costs(candidate, machine) for candidate in track(candidates, "Costs", self._progress)]
        machine["triton"] = describe(self.processes.device)["triton"]
        return machine, found

    def _costs(self, candidate: Candidate, machine: Machine) -> _Measured:
        metering = dataclasses.replace(self._metering, example_input=self._meter.host.input_shapes)
        key = digest([candidate_key(candidate), metering, machine])
        if self.store and (stored := self.store.get("costs", key)):
            return _Measured(Costs(**stored))
        try:
            costs = self._meter.costs(candidate)
        except Exception as error:
            if candidate.block is None:
                raise
            return _Measured(Costs(), describe_error(error))
        if self.store:
            self.store.put("costs", key, dataclasses.asdict(costs))
        return _Measured(costs)
