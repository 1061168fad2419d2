"""How far each candidate is from the best baseline, with intervals that hold for all of them at once."""

import enum
from typing import NamedTuple

import numpy as np

# The 5% that an interval may miss, split between its two ends and its two estimates of the noise.
_RISK_OWN, _RISK_POOLED = 0.005, 0.02
# Scores this close, relative to their size, differ by float32's rounding.
_ROUNDING = 1e-6


class Verdict(str, enum.Enum):
    BASELINE = "baseline"
    BETTER = "better"
    WORSE = "worse"
    WITHIN_NOISE = "within noise"
    UNKNOWN = "unknown"
    """There were not two seeds on which every baseline finished."""
    FAILED = "failed"

    def __str__(self) -> str:
        return self.value


class Interval(NamedTuple):
    low: float
    high: float

    def verdict(self) -> Verdict:
        return Verdict.BETTER if self.low > 0 else Verdict.WORSE if self.high < 0 else Verdict.WITHIN_NOISE


def gains(candidates: np.ndarray, baselines: np.ndarray) -> list[Interval]:
    """A 95% interval for each candidate's mean less the highest of the baselines' means.

    Each array has a row for each of its kind and a column for each of at least two seeds. Higher is better.
    """
    lows, highs = [], []
    for baseline in baselines:
        means = (candidates - baseline).mean(1)
        # To win, a candidate must clear every baseline. To lose, one is enough, so that end has more ways to err.
        lows.append(means - _margins(candidates, baseline, len(candidates)))
        highs.append(means + _margins(candidates, baseline, len(candidates) * len(baselines)))
    return [Interval(float(low), float(high)) for low, high in zip(np.min(lows, 0), np.min(highs, 0), strict=True)]


def _margins(candidates: np.ndarray, baseline: np.ndarray, tests: int) -> np.ndarray:
    """Student's t on the differences, seed by seed, with Bonferroni's allowance for the number of `tests`.

    A few seeds say little about one candidate's noise, so it is also estimated from all candidates together, though
    never as less than its own. The narrower margin counts, or one erratic candidate would hide the others' gains.
    """
    from scipy import stats  # which takes a second

    count, seeds = candidates.shape
    own = (candidates - baseline).var(1, ddof=1)
    scores = np.vstack([baseline, candidates])
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    freedom = count * (seeds - 1)
    pooled = np.maximum(own, 2 * (residuals**2).sum() / freedom)
    alone = stats.t.isf(_RISK_OWN / tests, seeds - 1) * np.sqrt(own / seeds)
    together = stats.t.isf(_RISK_POOLED / tests, freedom) * np.sqrt(pooled / seeds)
    rounding = _ROUNDING * np.maximum(np.abs(candidates).max(1), np.abs(baseline).max())
    # Coarse scores, such as accuracies, can differ by the same step on every seed by chance.
    return np.maximum(np.where(np.sqrt(own) > rounding, np.minimum(alone, together), together), rounding)
