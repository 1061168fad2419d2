import csv
import json

import pytest
import torch
from torch import nn

import attnzoo
from tests.helpers import snapshot, tiny_resnet

QUICK = {"seconds": 0.004, "rounds": 2, "device": "cpu"}


class Greedy(nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, x):
        return x + x.new_ones(10**12)[0]


def test_every_combination_with_its_memory(tmp_path):
    timings = attnzoo.benchmark(["se", "timm:se"], (2, 16, 32, 32), dtypes=("fp32", torch.bfloat16), **QUICK)
    assert len({(row.name, row.mode, row.dtype, row.format) for row in timings}) == len(timings.rows) == 16
    for row in timings:
        size = 2 * 16 * 32 * 32 * (4 if row.dtype == "fp32" else 2)
        assert row.median_ms > 0 and row.iqr_ms >= 0 and row.over_floor > 0 and row.peak_bytes >= size
        assert size <= row.saved_bytes < 1.1 * size if row.mode == "training" else row.saved_bytes is None
    for name in ("t.json", "t.csv", "t.png"):
        timings.save(tmp_path / name)
    saved = json.loads((tmp_path / "t.json").read_text())
    assert saved["machine"]["torch"] == torch.__version__ and len(saved["results"]) == 16
    first = next(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert (float(first["median_ms"]), first["torch"]) == (timings.rows[0].median_ms, torch.__version__)
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_is_left_as_it_was():
    model = tiny_resnet().train()
    before = (snapshot(model), torch.get_rng_state().tolist())
    timings = attnzoo.benchmark(model, **QUICK)
    assert {row.shape for row in timings} == {(1, 3, 224, 224)}
    assert (snapshot(model), torch.get_rng_state().tolist()) == before


def test_goes_on_past_running_out_of_memory():
    timings = attnzoo.benchmark([Greedy, "se"], (1, 4, 4, 4), modes="inference", formats="contiguous", **QUICK)
    assert [(row.error, row.median_ms is None) for row in timings] == [("out of memory", True), (None, False)]
    assert "out of memory" in str(timings)


@pytest.mark.parametrize(
    ("subjects", "options", "message"),
    [
        (["se", "cbm"], {}, "Did you mean 'cbam'"),
        ("se", {"dtypes": "fp8"}, "Unknown dtype"),
        ("se", {"shapes": [(1, 4, 4, 4), (1, 4, 4)]}, "4 dimensions, got 3"),
        ("se", {"device": "tpu"}, "not available here"),
        ("se", {"cuda_graphs": True, "device": "cpu"}, "needs a CUDA device"),
        ("se", {"seconds": 0}, "positive"),
        (["se", "se"], {}, "same name"),
        (nn.ReLU(), {"R": 2}, "options are for blocks"),
    ],
)
def test_mistakes(subjects, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attnzoo.benchmark(subjects, **options)
