import numpy as np
import pytest
from scipy import stats

from attnzoo.comparing.candidates import Candidate
from attnzoo.comparing.comparison import Comparison, Metric, Result
from attnzoo.comparing.costs import Costs
from attnzoo.comparing.trials import Trial


def judged(baselines, candidates, higher_is_better=True):
    """A comparison of these scores, by row and seed. None is a failed trial."""
    rows = []
    for block, table in ((None, baselines), ("se", candidates)):
        for index, scores in enumerate(table):
            row = Result(Candidate(block, name=f"{block}{index}"), Costs())
            row.trials = [
                Trial(row.candidate, seed, score=score, error="broke" if score is None else None)
                for seed, score in enumerate(scores)
            ]
            rows.append(row)
    return Comparison(rows, {}, Metric(higher_is_better=higher_is_better))


def simulate(spreads, seeds, gain=0.0, baselines=1, runs=300):
    """Scores whose seeds differ far more than their rows do. The last row has the gain."""
    generator = np.random.default_rng(0)
    for _ in range(runs):
        scores = generator.normal(size=(len(spreads), seeds)) * np.array(spreads)[:, None]
        scores += 20 * generator.normal(size=seeds)
        scores[-1] += gain
        yield judged(scores[:baselines], scores[baselines:])


@pytest.mark.parametrize(
    ("spreads", "seeds", "baselines"),
    [([1] * 4, 3, 1), ([1] * 13, 2, 1), ([1] * 6, 5, 3), ([1, 1, 1, 1, 10, 10], 3, 1)],
)
def test_noise_rarely_names_a_winner(spreads, seeds, baselines):
    comparisons = list(simulate(spreads, seeds, baselines=baselines))
    assert np.mean([comparison.winner is not None for comparison in comparisons]) <= 0.05
    assert all(c.summary().startswith("Nothing beats the") for c in comparisons if c.winner is None)


@pytest.mark.parametrize(("spreads", "seeds", "gain"), [([1] * 4, 3, 6), ([1] * 4, 10, 2.5), ([1, 100, 1], 5, 7)])
def test_a_planted_gain_is_found(spreads, seeds, gain):
    rows = [comparison.rows[-1] for comparison in simulate(spreads, seeds, gain, runs=200)]
    assert np.mean([row.verdict == "better" for row in rows]) >= 0.95
    assert np.mean([row.interval.low < gain < row.interval.high for row in rows]) >= 0.95


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_one_candidate_has_the_paired_t_interval(higher_is_better):
    baseline, candidate = [70.1, 72.4, 68.0, 71.2], [71.0, 73.6, 68.9, 72.5]
    row = judged([baseline], [candidate], higher_is_better).rows[1]
    assert row.interval == pytest.approx(stats.ttest_rel(candidate, baseline).confidence_interval(0.96))
    assert row.difference == pytest.approx(1.075) and row.verdict == ("better" if higher_is_better else "worse")


def test_a_winner_has_to_beat_every_baseline():
    weak, strong, block = [63.5, 63.9, 63.7], [72.3, 72.6, 72.3], [70.4, 70.6, 70.5]
    assert judged([weak], [block]).winner.name == "se0"
    comparison = judged([weak, strong], [block])
    assert comparison["se0"].verdict == "worse" and comparison["se0"].difference == pytest.approx(-1.9)
    assert comparison.table().splitlines()[-1].split()[:4] == ["se0", "70.50", "0.10", "-1.90"]
    assert comparison.summary().startswith("Nothing beats the strongest baseline (None1)")
    assert judged([weak, strong], [block], higher_is_better=False).baseline.name == "None0"


def test_too_little_evidence_gives_no_verdict():
    assert "one seed" in judged([[1.0]], [[9.0]]).summary()
    assert judged([[1.0, 1.1]], [[2.0, 2.3]])["se0"].verdict == "within noise"
    assert judged([[1.0, 2.0, 3.0]], [[1.0 + 1e-7, 2.0 + 1e-7, 3.0 + 1e-7]]).winner is None
    assert judged([[1.0, 1.0, 1.0]], [[9.0, 9.0, None]])["se0"].verdict == "failed"
    lost = judged([[1.0, 1.0, 1.0], [None] * 3], [[9.0, 9.0, 9.0]])
    assert lost.winner is None and "baseline failed (None1)" in lost.summary()
