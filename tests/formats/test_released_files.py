"""Files in each released format. Every later release must open them; never write them again."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import attnzoo
from attnzoo import sr
from attnzoo.sr import checkpoints
from tests.formats.hybrid import Hybrid, Placements
from tests.helpers import randomise, tiny_resnet

HERE = Path(__file__).parent
EXPECTED = safetensors.torch.load_file(HERE / "expected.safetensors")


def test_injection_with_every_block():
    model = attnzoo.load(tiny_resnet(2, 19), HERE / "injection-v1.safetensors")
    assert len({type(block) for block in attnzoo.injected(model).values()}) == 19
    torch.testing.assert_close(model(EXPECTED["input"]), EXPECTED["injection"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["injection-v2.safetensors", "state_dict-v2.pt"])
def test_version_2(name):
    model = attnzoo.load(tiny_resnet(2, 19), HERE / name)
    torch.testing.assert_close(model(EXPECTED["input"]), EXPECTED["injection"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_attention_only(version):
    host = attnzoo.eject(attnzoo.load(tiny_resnet(2, 19), HERE / "injection-v1.safetensors"))
    model = attnzoo.load(host, HERE / f"attention_only-v{version}.safetensors")
    torch.testing.assert_close(model(EXPECTED["input"]), EXPECTED["injection"], rtol=1e-4, atol=1e-4)


def test_pickled_model():
    model = torch.load(HERE / "pickled-v1.pt", weights_only=False)
    torch.testing.assert_close(model(EXPECTED["input"]), EXPECTED["injection"], rtol=1e-4, atol=1e-4)


def test_state_dict():
    model = randomise(attnzoo.load(tiny_resnet(2, 19), HERE / "injection-v1.safetensors"))
    model.load_state_dict(torch.load(HERE / "state_dict-v1.pt"))
    torch.testing.assert_close(model(EXPECTED["input"]), EXPECTED["injection"], rtol=1e-4, atol=1e-4)


def test_stopped_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "run_folder-v1", tmp_path / "copy"))
    network = {"scale": 2, "channels": 4, "blocks": 1, "attention": "cbam"}
    recipe = {"steps": 8, "validate_steps": 4, "batch_size": 2, "patch": 8}
    sr.train("tiny_sr", "images", "stopped", model_options=network, resume=True, device="cpu", progress=False, **recipe)
    got, want = (sr.load_model(path).state_dict() for path in ("stopped/last.safetensors", "finished.safetensors"))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["rema_srnet", "gran", "unet_sr", "tiny_sr"])
def test_network(name):
    torch.testing.assert_close(sr.load_model(HERE / f"{name}-v1.safetensors")(EXPECTED["input"]), EXPECTED[name])


def test_training_state():
    model, state, moments = checkpoints.read(HERE / "run-v1.safetensors")
    assert state["step"] == sr.Recipe(**state["recipe"]).steps == 2
    assert [moments[f"{i}.exp_avg"].shape for i, _ in enumerate(model.parameters())] == [
        p.shape for p in model.parameters()
    ]


@pytest.mark.parametrize("identity", [True, False])
def test_state_dict_of_a_host_that_has_more_sites_now(identity):
    saved = torch.load(Path(__file__).parent / "hybrid_state_dict-v1.pt")[identity]
    state = saved["state_dict"]
    for _ in range(2):  # and again from what the opened model saves
        model = attnzoo.inject(Hybrid().eval(), "cbam", identity=identity)
        assert len(attnzoo.injected(model)) == 2
        with pytest.warns(UserWarning, match="no site at mlp"):
            model.load_state_dict(state)
        torch.testing.assert_close(model(saved["x"]), saved["y"])
        state = model.state_dict()

    fewer = attnzoo.inject(Hybrid(), "cbam", identity=identity, exclude="mlp").state_dict()
    with pytest.raises(RuntimeError, match="Missing key"):
        attnzoo.inject(Hybrid(), "cbam", identity=identity).load_state_dict(fewer)


def test_grid_skip_and_stack():
    x, y = safetensors.torch.load_file(HERE / "placements_expected.safetensors").values()
    model = attnzoo.load(Placements().eval(), HERE / "placements-v2.safetensors")
    torch.testing.assert_close(model(x), y)
