"""Compare blocks with the user's own training and scoring."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from attnzoo.blocks.options import flag, positive_int, positive_number
from attnzoo.comparing.candidates import PLAIN, Candidate, Entries, as_candidates
from attnzoo.comparing.comparison import Comparison, Metric
from attnzoo.comparing.costs import Metering
from attnzoo.comparing.fingerprints import digest, function_digests
from attnzoo.comparing.hosts import Hosts
from attnzoo.comparing.study import Study
from attnzoo.comparing.trials import Trial
from attnzoo.utils import storage
from attnzoo.utils.processes import Processes

Score = Callable[[Any, int], float]
"""Takes a model, of whichever class `build` returns, and a seed."""

_REMEDY = "Choose another folder. If a change in the scoring cannot change a score, pass check_score=False."


def compare(
    build: Callable[[], nn.Module],
    blocks: Entries,
    *,
    score: Score | None = None,
    seeds: int | Sequence[int] = 3,
    higher_is_better: bool = True,
    baselines: Mapping[str, Score] | None = None,
    out: storage.StrPath | None = None,
    settings: object = None,
    check_score: bool = True,
    example_input: object = None,
    device: str | None = None,
    mode: str = "inference",
    seconds: float = 0.5,
    progress: bool = True,
    **options: object,
) -> Comparison:
    """Train and score a model with each of `blocks` and without, and say which of them beat the baseline.

    For one seed, every candidate gets the same host weights, and the same random numbers in `score`. The caller's
    generators are left as they were. Under `accelerate launch` the trials spread over the processes.

    Args:
        build: Returns the model without attention. Each trial gets a copy.
        blocks: The candidates: blocks or lists of blocks as `inject` takes them, or a `Candidate` with options
            and placement of its own. A mapping gives them names.
        score: `score(model, seed)` trains the model and returns a number. A trial that raises, or whose score
            is not finite, is marked, and the rest go on. Without `score`, only costs are compared.
        seeds: How many, or which.
        higher_is_better: False for a loss or an error rate.
        baselines: Other ways to train the plain model, by name. A winner has to beat them all.
        out: A folder that keeps the trials, so that the same call resumes. It refuses another model, other
            `settings`, and a `score` whose code or variables have changed.
        settings: Whatever else decides the scores, such as the version of files that `score` reads.
        check_score: False resumes although `score` or its variables have changed.
        example_input: As in `inject`. Costs are for this input.
        device: Where to time the models. `score` puts its model wherever it likes.
        mode: What to time, "inference" or "training".
        seconds: Time to spend on each timing, or 0 for none.
        progress: Whether to report each trial on standard error.
        **options: Keywords of `inject` for all the candidates that take them, such as `targets` or `budget`.

    Returns:
        A row for each baseline and candidate, with its scores, costs and verdict. Print it for a table.
    """
    metric = Metric(higher_is_better=flag("higher_is_better", higher_is_better))
    candidates, seeds = as_candidates(blocks, example_input=example_input, **options), as_seeds(seeds)
    scorers = _scorers(score, baselines or {}, candidates)
    metering = Metering(example_input, mode, seconds and positive_number("seconds", seconds))
    study = Study(Hosts(build), metering, Processes(device), progress)
    if out is not None:
        facts = study.facts(settings=digest(settings))
        for name, function in scorers.items() if check_score else ():
            facts |= function_digests("score" if name == PLAIN.name else f"the baseline {name!r}", function)
        study.keep_in(out, facts, _REMEDY)
    rows = study.measure(candidates, [Candidate(None, name=name) for name in scorers] or [PLAIN])
    if score is None:
        return study.report(rows)

    def work(model: nn.Module, trial: Trial) -> float:
        return scorers[trial.settings["baseline"]](model, trial.seed)

    for row in rows:
        row.plan(seeds, {"baseline": row.name if row.is_baseline else PLAIN.name})
    study.run([trial for row in rows for trial in row.trials], work)
    return study.report(rows, metric)


def as_seeds(seeds: int | Sequence[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(positive_int("seeds", seeds)))
    listed = list(seeds)
    is_valid = all(isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**32 for seed in listed)
    if not listed or not is_valid or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must be a count, or different integers from 0 to 2**32 - 1; got {seeds!r}.")
    return [int(seed) for seed in listed]


def _scorers(score: Score | None, baselines: Mapping[str, Score], candidates: Sequence[Candidate]) -> dict[str, Score]:
    """What scores each baseline. The first also scores the candidates."""
    if score is None:
        if baselines:
            raise ValueError("baselines are other ways to train. Pass score= too.")
        return {}
    names = [PLAIN.name, *baselines, *(candidate.name for candidate in candidates)]
    if taken := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two rows are called {taken[0]!r}. Give one of them another name.")
    scorers = {PLAIN.name: score, **baselines}
    if not all(map(callable, scorers.values())):
        raise TypeError("score, and each of the baselines, must be a function (model, seed) -> number.")
    return scorers
