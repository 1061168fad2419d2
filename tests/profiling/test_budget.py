import json

import pytest
import torch

import attnzoo
from attnzoo.cli import main
from tests.helpers import snapshot, tiny_resnet

SHAPE = (1, 3, 8, 8)


def host():
    return tiny_resnet(channels=32, blocks=1)


def share(model, cost):
    return getattr(attnzoo.profile(model, SHAPE), cost) / getattr(attnzoo.profile(host(), SHAPE), cost) - 1


def test_budget_picks_the_largest_ratio_and_that_is_saved(tmp_path):
    model = attnzoo.inject(host(), "rema", budget={"macs": 0.5, "params": 9}, example_input=SHAPE)
    attnzoo.save(model, tmp_path / "m")
    (site,) = attnzoo.utils.storage.describe(tmp_path / "m", "injection")["sites"]
    assert site["options"].keys() == {"R", "identity"}
    wider = attnzoo.inject(host(), "rema", R=site["options"]["R"] + 0.001, example_input=SHAPE)
    assert share(model, "macs") <= 0.5 < share(wider, "macs")
    x = torch.randn(SHAPE)
    assert torch.equal(attnzoo.load(host(), tmp_path / "m")(x), model(x))


def test_budget_of_parameters_by_the_equation(capsys):
    # SE of width h on 32 channels has 65 h + 32 parameters.
    params = sum(p.numel() for p in tiny_resnet(channels=32, blocks=1).parameters())
    width = int((0.05 * params - 32) // 65)
    line = "profile tests.helpers:tiny_resnet -m channels=32 -m blocks=1 --inject se --budget params=5% --json"
    assert main([*line.split(), "--input", "1,3,8,8"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["params"] - params == 65 * width + 32 and int(32 * result["options"]["R"]) == width


def test_a_gate_does_not_grow_without_end_under_a_budget_of_macs():
    (block,) = attnzoo.injected(attnzoo.inject(host(), "se", budget={"macs": 9}, example_input=SHAPE)).values()
    assert block.mlp.fc1.out_features == 4 * 32


@pytest.mark.parametrize(
    ("block", "keywords", "message"),
    [
        ("se", {"budget": {"params": 0.001}}, "smallest possible cost is 292 parameters, which is 0.01"),
        ("pa", {"budget": {"macs": 0.001}}, "smallest possible cost is 65.54 k MACs"),
        ("se", {"budget": {"mac": 0.1}}, "Did you mean 'macs'"),
        ("se", {"budget": {"macs": -1}}, "positive finite"),
        ("se", {"budget": 0.25}, "shares of the host's cost"),
        ("se", {"budget": {"macs": 1}, "R": 1}, "Give one"),
    ],
)
def test_a_budget_that_cannot_be_met_changes_nothing(block, keywords, message):
    model = host()
    before = snapshot(model)
    with pytest.raises((ValueError, TypeError), match=message):
        attnzoo.inject(model, block, example_input=SHAPE, **keywords)
    assert snapshot(model) == before
