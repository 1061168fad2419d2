import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from attnzoo import sr
from attnzoo.sr.data import Batches
from attnzoo.sr.pairs import find_pairs
from attnzoo.sr.run_folder import RunFolder
from attnzoo.utils import storage
from attnzoo.utils.processes import Processes

MODEL = {"scale": 2, "channels": 8, "blocks": 1}
SETTINGS = {"steps": 12, "validate_steps": 4, "batch_size": 4, "patch": 12}


def train(data, out, model=MODEL, **changes):
    return sr.train("tiny_sr", data, out, model_options=model, device="cpu", progress=False, **SETTINGS | changes)


def command(data, out, **changes):
    options = [f"-m{key}={value}" for key, value in MODEL.items()]
    options += [f"--set={key}={value}" for key, value in (SETTINGS | changes).items()]
    return ["-m", "attnzoo", "train", "tiny_sr", "--data", str(data), "--out", str(out), "--device", "cpu", *options]


def tensors(path):
    return safetensors.torch.load_file(path)


def assert_same_run(a, b, **tolerance):
    for name in ("last.safetensors", "best.safetensors"):
        torch.testing.assert_close(tensors(a / name), tensors(b / name), **tolerance or {"rtol": 0, "atol": 0})


def test_a_short_run_beats_bicubic(photographs, tmp_path):
    result = train(photographs, tmp_path, steps=400, validate_steps=200, lr=5e-3, val=photographs)
    scores = sr.evaluate(sr.load_model(result.best), photographs)
    assert scores.psnr == pytest.approx(result.psnr, abs=1e-3)
    assert scores.psnr > sr.evaluate(sr.Bicubic(2), photographs).psnr + 0.3
    assert [event.step for event in EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("psnr")] == [200, 400]
    assert not (tmp_path / "cache").exists()


def test_stopped_at_any_write_resumes_to_the_same_weights(photographs, tmp_path, monkeypatch):
    model, write = {**MODEL, "attention": "cbam"}, storage.write
    train(photographs, tmp_path / "whole", model)
    for stop_at in range(6):
        left = iter(range(stop_at, -1, -1))

        def stopping(*args, left=left):
            if next(left) == 0:
                raise KeyboardInterrupt
            write(*args)

        monkeypatch.setattr(storage, "write", stopping)
        with pytest.raises(KeyboardInterrupt):
            train(photographs, tmp_path / str(stop_at), model)
        monkeypatch.undo()
        train(photographs, tmp_path / str(stop_at), model, resume=True)
        assert_same_run(tmp_path / "whole", tmp_path / str(stop_at))


def test_killed_process_resumes_to_the_same_weights(photographs, tmp_path):
    run = [sys.executable, *command(photographs, tmp_path / "killed", steps=200), "--resume"]
    with subprocess.Popen(run, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "killed/best.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert storage.describe(tmp_path / "killed/last.safetensors", "sr")["training"]["step"] < 200
    train(photographs, tmp_path / "killed", steps=200, resume=True)
    train(photographs, tmp_path / "whole", steps=200)
    assert_same_run(tmp_path / "whole", tmp_path / "killed")


def test_two_processes_train_and_validate_as_one(photographs, tmp_path):
    one = train(photographs, tmp_path / "one", val=photographs)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    arguments = [*command(photographs, tmp_path / "two"), "--val", str(photographs), "--json"]
    output = subprocess.run(
        [*launch, *arguments], stdout=subprocess.PIPE, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert json.loads(output.stdout)["psnr"] == pytest.approx(one.psnr, abs=1e-2)
    assert_same_run(tmp_path / "one", tmp_path / "two", rtol=1e-3, atol=1e-4)


def test_loss_that_is_not_finite_keeps_the_last_good_checkpoint(photographs, tmp_path, monkeypatch):
    rate = sr.Recipe.rate
    monkeypatch.setattr(sr.Recipe, "rate", lambda recipe, step: 1e30 if step == 5 else rate(recipe, step))
    with pytest.raises(FloatingPointError, match="at step 7"):
        train(photographs, tmp_path)
    assert storage.describe(tmp_path / "last.safetensors", "sr")["training"]["step"] == 4
    assert all(tensor.abs().max() < 10 for tensor in tensors(tmp_path / "last.safetensors").values())


def test_no_run_is_overwritten(photographs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = train(photographs, None), train(photographs, None, seed=1)
    assert [str(run.best.parent) for run in (first, second)] == ["runs/tiny_sr-x2", "runs/tiny_sr-x2-2"]
    before = first.last.read_bytes()
    assert before != second.last.read_bytes()
    with pytest.raises(FileExistsError, match="already holds a run"):
        train(photographs, first.last.parent)
    with pytest.raises(ValueError, match=r"lr was 0\.002 and is now 0\.1"):
        train(photographs, first.last.parent, resume=True, lr=0.1)
    with pytest.raises(FileExistsError, match="not empty"):
        train(photographs, tmp_path, resume=True)
    with RunFolder("busy").claimed(False), pytest.raises(FileExistsError, match="Another run"):
        train(photographs, "busy")
    assert train(photographs, first.last.parent, resume=True) == first and first.last.read_bytes() == before


def test_damaged_image_is_named_and_the_folder_can_be_used_again(photographs, tmp_path):
    data = shutil.copytree(photographs, tmp_path / "data")
    (data / "0003.png").write_text("?")
    with pytest.raises(ValueError, match=r"0003\.png is damaged"):
        train(data, tmp_path / "run")
    (data / "0003.png").unlink()
    assert train(data, tmp_path / "run").steps == 12


@pytest.mark.parametrize("patch", [10, 60])
def test_patches_line_up_under_augmentation_and_mirroring(photographs, tmp_path, patch, recwarn):
    recipe = sr.RECIPES["quick"].override(patch=patch)
    batches = Batches(find_pairs(photographs, 2), tmp_path, recipe, 2, range(8))
    batches.prepare(Processes("cpu"), progress=False)
    assert any("8 of 8 images are smaller" in str(warning.message) for warning in recwarn) == (patch == 60)
    for low, high in zip(
        *((batch * 255).round().byte().permute(0, 2, 3, 1).numpy() for batch in batches[3]), strict=True
    ):
        assert low.shape == (patch, patch, 3)
        assert (
            np.abs(sr.downscale(high, 2).astype(int) - low)[2:-2, 2:-2].max() <= 2
        )  # a turn swaps the order of the two roundings


def test_the_papers_recipes():
    rema, gran = (sr.RECIPES[name].resolve(images=800, scale=4) for name in ("rema", "gran"))
    assert (rema.steps, rema.batch_size, rema.patch, rema.eps, rema.augment) == (240_000, 1, 64, 1e-6, False)
    assert [rema.rate(step) for step in (39_999, 40_000)] == [1e-4, 5e-5]
    assert (gran.batch_size, gran.patch, gran.eps, gran.rate(400_000)) == (12, 48, 1e-8, 2.5e-5)
    assert sr.RECIPES["rema"].override(steps=5).epochs is None
    with pytest.raises(TypeError, match="Did you mean 'batch_size'"):
        sr.RECIPES["rema"].override(batchsize=2)


def test_the_chosen_gpu_is_used(photographs, tmp_path, monkeypatch):
    train(photographs, tmp_path / "first", steps=1)  # an earlier run must not decide
    seen = []

    def move(module, device):
        seen.append(device)
        raise KeyboardInterrupt

    monkeypatch.setattr("attnzoo.utils.processes.as_device", torch.device)
    monkeypatch.setattr(torch.accelerator, "device_index", lambda index: seen.append(index) or contextlib.nullcontext())
    monkeypatch.setattr(sr.Network, "to", move)
    with pytest.raises(KeyboardInterrupt):
        sr.train("tiny_sr", photographs, tmp_path / "second", model_options=MODEL, device="cuda:1")
    assert seen == [1, torch.device("cuda:1")]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="cannot all use cuda:1"):
        Processes("cuda:1")


def test_each_run_has_its_own_precision_and_validates_as_eval_does(photographs, tmp_path):
    plain, half = (train(photographs, tmp_path / p, steps=3, val=photographs, precision=p) for p in ("fp32", "bf16"))
    assert plain.psnr != half.psnr
    assert half.psnr == pytest.approx(sr.evaluate(sr.load_model(half.best), photographs).psnr, abs=1e-5)


def test_what_a_kill_leaves_of_a_checkpoint_is_removed(photographs, tmp_path):
    for resume in (False, True):
        for name in (".tmpAb12Cd", ".0a1b2c3d.partial.safetensors"):
            (tmp_path / name).write_bytes(b"half")
        train(photographs, tmp_path, steps=1, resume=resume)
        assert {path.name for path in tmp_path.glob(".*")} <= {".lock"}


def test_replaced_image_of_equal_size_is_refused(photographs, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in ("0000", "0001"):
        Image.open(photographs / f"{name}.png").save(data / f"{name}.bmp")
    train(data, tmp_path / "run", steps=1)
    Image.open(data / "0001.bmp").rotate(180).save(data / "0001.bmp")
    with pytest.raises(ValueError, match="the set of images was"):
        train(data, tmp_path / "run", steps=1, resume=True)


def test_blank_image_is_never_held_out(photographs, tmp_path):
    data = shutil.copytree(photographs, tmp_path / "data")
    Image.new("RGB", (40, 40), "white").save(data / "0.png")
    result = train(data, tmp_path / "run", steps=1)
    with pytest.warns(UserWarning, match="Blank"):
        assert result.psnr == sr.evaluate(sr.load_model(result.best), data).images[1]["psnr"]


def test_batches_keep_each_images_depth(tmp_path):
    deep = np.random.default_rng(0).integers(0, 4096, (16, 16), np.uint16)
    Image.fromarray(deep).save(tmp_path / "a.png")
    Image.new("RGB", (16, 16), "white").save(tmp_path / "b.png")
    recipe = sr.RECIPES["quick"].override(patch=8, augment=False)
    batches = Batches(find_pairs(tmp_path, 2), tmp_path / "cache", recipe, 2, range(2))
    batches.prepare(Processes("cpu"), progress=False)
    dark, white = sorted(batches[0][1], key=torch.sum)
    assert np.array_equal((dark[0] * 65535).round(), deep) and white.min() == 1


def test_run_of_version_1_keeps_its_protocol_over_two_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "formats/run_folder-v1", tmp_path / "copy"))
    network = {"scale": 2, "channels": 4, "blocks": 1, "attention": "cbam"}
    for _ in range(2):
        result = train("images", "stopped", network, steps=8, batch_size=2, patch=8, resume=True)
    want = sr.evaluate(sr.load_model(result.last), "images", protocol="y-rounded").images[0]["psnr"]
    assert EventAccumulator("stopped/logs").Reload().Scalars("psnr")[-1].value == pytest.approx(want, abs=1e-5)
