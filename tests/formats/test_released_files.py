"""Files that release 0.1 wrote. Every later release must open them; never write them again."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

import attnzoo
from attnzoo import sr
from attnzoo.sr import checkpoints
from tests.helpers import tiny_resnet

HERE = Path(__file__).parent
EXPECTED = safetensors.torch.load_file(HERE / "expected.safetensors")


def test_injection_with_every_block():
    model = attnzoo.load(tiny_resnet(2, 19), HERE / "injection-v1.safetensors")
    assert len({type(block) for block in attnzoo.injected(model).values()}) == 19
    torch.testing.assert_close(model(EXPECTED["input"]), EXPECTED["injection"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["rema_srnet", "gran", "unet_sr", "tiny_sr"])
def test_network(name):
    torch.testing.assert_close(sr.load_model(HERE / f"{name}-v1.safetensors")(EXPECTED["input"]), EXPECTED[name])


def test_training_state():
    model, state, moments = checkpoints.read(HERE / "run-v1.safetensors")
    assert state["step"] == sr.Recipe(**state["recipe"]).steps == 2
    assert [moments[f"{i}.exp_avg"].shape for i, _ in enumerate(model.parameters())] == [
        p.shape for p in model.parameters()
    ]
