"""Compare blocks by training, without ranking noise."""

import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from attnzoo.messages import import_extra
from attnzoo.profiling.comparison import Candidate, Comparison

_SIGNIFICANCE = 0.05


def compare_quality(
    comparison: Comparison, fit: Callable[[Candidate, Path, int], float], first_seed: int, seeds: int
) -> None:
    """Add to each candidate's row the PSNR that `fit(candidate, folder, seed)` trains it to, for each seed."""
    trained = []
    for candidate, row in zip(comparison.candidates, comparison.rows, strict=True):
        if row.get("error"):
            continue
        scores = []
        try:
            for seed in range(first_seed, first_seed + seeds):
                with tempfile.TemporaryDirectory() as folder:
                    out = Path(folder, f"{candidate.name} seed {seed}".replace(":", " "))
                    scores.append(fit(candidate, out, seed))
        except FloatingPointError:
            row["error"] = f"training diverged with seed {seed}"
            continue
        row |= {"psnr": statistics.fmean(scores), "psnr_sd": statistics.stdev(scores), "psnr_by_seed": scores}
        trained.append(row)
    for row, verdict in zip(trained, verdicts([row["psnr_by_seed"] for row in trained]), strict=True):
        row["verdict"] = verdict


def verdicts(scores: Sequence[Sequence[float]]) -> list[str]:
    """Which candidates the seeds can tell from the one with the highest mean, by Tukey's test at 5%."""
    if len(scores) < 2:
        return [""] * len(scores)
    top = max(range(len(scores)), key=lambda index: statistics.fmean(scores[index]))
    lower = list(import_extra("scipy.stats", "sr").tukey_hsd(*scores).pvalue[top] < _SIGNIFICANCE)
    alone = sum(lower) == len(scores) - 1
    return ["lower" if is_lower else "best" if alone else "within noise" for is_lower in lower]
