import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import attnzoo
from attnzoo import sr
from attnzoo.comparing.fingerprints import digest
from attnzoo.comparing.upscalers import own_network
from tests.comparing import launched
from tests.helpers import snapshot, tiny_resnet

QUICK = {"seconds": 0, "example_input": (1, 3, 6, 6), "progress": False}


def block_of(model):
    return next((type(block).__name__ for block in attnzoo.injected(model).values()), None)


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_candidates_get_the_same_weights_and_random_numbers():
    seen = {}

    def score(model, seed):
        host = [weight.tolist() for name, weight in model.named_parameters() if "attnzoo" not in name]
        order = [batch.tolist() for batch in DataLoader(range(9), 3, shuffle=True)]
        seen.setdefault(seed, []).append(json.dumps([host, order, random.random(), np.random.rand()]))
        return 0.0

    before = generators()
    attnzoo.compare(tiny_resnet, ["se", "cbam"], score=score, seeds=[4, 7], **QUICK)
    assert generators() == before
    assert {seed: (len(runs), len(set(runs))) for seed, runs in seen.items()} == {4: (3, 1), 7: (3, 1)}
    assert seen[4] != seen[7]


def test_our_networks_keep_their_weights_whichever_block_they_have():
    for name in sr.list_models():
        hosts = own_network(name, {"small": True, "scale": 2})
        plain, attended = hosts.plain(3).state_dict(), hosts.model(attnzoo.Candidate("se"), 3).state_dict()
        assert len(attended) > len(plain) and all(torch.equal(attended[key], plain[key]) for key in plain)


def test_candidates_vary_and_the_callers_model_is_left_alone(tmp_path):
    model = tiny_resnet()
    before = snapshot(model)
    blocks = {
        "narrow": "se",
        "wide": attnzoo.Candidate("se", R=2),
        "last": {"block": "eca", "targets": "body.1", "where": "output"},
    }

    def score(model, seed):
        model.stem.weight.data.zero_()
        return seed + len(attnzoo.injected(model))

    options = QUICK | {"seconds": 0.005, "R": 0.5, "baselines": {"strong": lambda model, seed: seed + 1.5}}
    result = attnzoo.compare(lambda: model, blocks, score=score, **options)
    assert snapshot(model) == before
    assert [(row.name, row.costs.added_params, row.difference, row.verdict) for row in result] == [
        ("none", 0, -1.5, "baseline"),
        ("strong", 0, None, "baseline"),
        ("narrow", 2 * 76, 0.5, "better"),
        ("wide", 2 * 280, 0.5, "better"),
        ("last", 3, -0.5, "worse"),
    ]
    assert "narrow, wide beat the strongest baseline (strong)" in str(result) and "Median ms" in result.table()
    result.save(tmp_path / "plot.svg")
    assert "strong" in (tmp_path / "plot.svg").read_text()


def test_a_model_that_branches_on_values_is_counted():
    class Branching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = tiny_resnet(blocks=1)

        def forward(self, x):
            y = self.net(x)
            return y if y.sum() > 0 else -y

    assert attnzoo.compare(Branching, [("se", {"R": 0.5})], **QUICK)["se R=0.5"].costs.added_params == 76


def test_a_trial_that_fails_is_marked_and_tried_again(tmp_path, monkeypatch):
    def score(model, seed):
        if os.environ.get("BROKEN") and seed == 1:
            return {"SE": lambda: 1 / 0, "ECA": lambda: torch.tensor(torch.nan), "CA": str}.get(block_of(model), int)()
        return 0.0

    monkeypatch.setenv("BROKEN", "1")
    blocks = ["se", "eca", "ca", attnzoo.Candidate("se", targets="nowhere"), "cbam"]
    result = attnzoo.compare(tiny_resnet, blocks, score=score, out=tmp_path, **QUICK)
    assert [row.verdict for row in result] == ["baseline", *["failed"] * 4, "within noise"]
    messages = ["Seed 1: ZeroDivisionError", "The score is nan", "must return a number", "matches no module"]
    assert all(message in row.error for message, row in zip(messages, result.rows[1:], strict=False))
    assert result["se"].scores == {0: 0, 2: 0} and "1 / 0" in result["se"].trials[1].traceback
    monkeypatch.delenv("BROKEN")
    assert not attnzoo.compare(tiny_resnet, ["se"], score=score, out=tmp_path, **QUICK)["se"].error


def test_a_store_never_mixes_comparisons(tmp_path):
    data, config, log = DataLoader(TensorDataset(torch.zeros(4))), {"lr": 0.1}, []

    def score(model, seed):
        log.append(block_of(model))
        return len(data) * config["lr"]

    def run(build=tiny_resnet, blocks="se", **changes):
        return attnzoo.compare(build, blocks, **{"score": score, "seeds": 2, "out": tmp_path, **QUICK, **changes})

    run()
    run(blocks=["eca", attnzoo.Candidate("se", name="renamed"), attnzoo.Candidate("se", R=1)], seeds=3)
    assert [log.count(block) for block in (None, "SE", "ECA")] == [3, 6, 3]
    for change, named in [
        ({"build": lambda: tiny_resnet(channels=4)}, "the model"),
        ({"build": lambda: tiny_resnet().apply(lambda layer: getattr(layer, "reset_parameters", int)())}, "the model"),
        ({"settings": {"data": 2}}, "settings"),
        ({"score": lambda model, seed: 1.0}, "score"),
    ]:
        with pytest.raises(ValueError, match=f"another comparison: {named} is different"):
            run(**change)
    config["lr"] = 0.2
    with pytest.raises(ValueError, match="config, which score reads, is different"):
        run()
    config["lr"], data.dataset.tensors[0][2] = 0.1, 1
    with pytest.raises(ValueError, match="data, which score reads, is different"):
        run()
    assert run(check_score=False)["se"].score == 0.4 and len(log) == 12
    with pytest.raises(FileExistsError, match="not empty"):
        run(out=tmp_path / "trials")


def test_a_hash_follows_values_and_not_addresses():
    def make(size, code="x + 1"):
        table, loop = {"a": np.arange(size), "b": {"x", "y"}, "c": torch.ones(()).bfloat16()}, []
        loop.append(loop)
        helper = eval(f"lambda x: {code}", {"__name__": "__main__"})
        return lambda: (table, helper, loop)

    assert digest(make(3)) == digest(make(3))
    assert len({digest(make(3)), digest(make(4)), digest(make(3, "x + 2")), digest(make(3, "x - 1"))}) == 4


def test_killed_and_shared_out_comparisons_give_the_same_table(tmp_path):
    def start(*launcher, out, **variables):
        variables |= {"TRIAL_LOG": str(tmp_path / f"{out}.log"), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, *launcher, "-m", "tests.comparing.launched", tmp_path / out]
        status = subprocess.run(command, env=os.environ | variables, cwd=Path(__file__).parents[2], timeout=300)
        return status.returncode, sorted((tmp_path / f"{out}.log").read_text().split())

    whole = launched.run(None).to_dict()["results"]
    assert len({score for row in whole for score in row["score_by_seed"]}) == 9
    status, ran = start(out="killed", KILL_AFTER="4")
    assert status != 0 and len(ran) == 4
    two = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert start(*two, out="killed") == (0, [*"000", *"11", *ran])
    for rank in (0, 1):
        assert json.loads((tmp_path / f"killed-{rank}.json").read_text())["results"] == whole


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"blocks": []}, "nothing to compare"),
        ({"blocks": ["se", "se"]}, "Two candidates"),
        ({"blocks": ["cbma"]}, "Did you mean 'cbam'"),
        ({"blocks": ["eca"], "R": 1}, "Unknown option 'R'"),
        ({"seeds": 0}, "at least 1"),
        ({"seeds": [1, 1]}, "different integers"),
        ({"build": tiny_resnet()}, "lambda: model"),
        ({"targets": "nowhere"}, "matches no module"),
        ({"baselines": {"se": max}}, "Two rows"),
    ],
)
def test_a_mistake_stops_before_any_trial(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attnzoo.compare(**{"build": tiny_resnet, "blocks": ["se"], "score": pytest.fail, **QUICK, **keywords})


def test_plotted_times_leave_out_the_machines_drift(tmp_path):
    result = attnzoo.compare(tiny_resnet, ["se"], **QUICK)
    for row, (median, added) in zip(result, [(21.0, 0.0), (19.7, 0.6)], strict=True):
        row.costs.median_ms, row.costs.added_ms = median, added
    result.save(tmp_path / "plot.svg")
    labels = (tmp_path / "plot.svg").read_text()
    assert "<!-- 21.6 -->" in labels and "<!-- 19.7 -->" not in labels
