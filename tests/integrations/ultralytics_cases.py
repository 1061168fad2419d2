import importlib
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import attnzoo
from tests.helpers import inject_random

X = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
QUICK = {"imgsz": 64, "batch": 2, "nbs": 2, "workers": 0, "plots": False, "amp": False, "device": "cpu", "val": False}

NETWORK = """
nc: 1
scales: {{n: [1, 0.25, 1024]}}
backbone:
  - [-1, 1, Conv, [32, 3, 4]]
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, C2f, [64, True]]
  - {row}
head:
  - [[-1], 1, {head}]
"""
HEADS = {"detect": "Detect, [nc]", "segment": "Segment, [nc, 8, 32]"}

# Nothing here imports attnzoo, and the learning rate leaves the blocks as they were.
TRAIN_AGAIN = f"""
import sys, torch
from ultralytics import YOLO
model = YOLO(sys.argv[1])
before = {{key: value.clone() for key, value in model.model.named_parameters() if ".block." in key}}
model.train(data="data.yaml", epochs=1, optimizer="SGD", lr0=0.0, warmup_epochs=0, project=sys.argv[2], **{QUICK})
after = {{key: value for key, value in model.model.named_parameters() if ".block." in key}}
assert any("attnzoo" in key for key in before) and any("attnzoo" not in key for key in before)
torch.testing.assert_close(after, before)
"""


@pytest.fixture
def YOLO(tmp_path, monkeypatch):
    """Builds a tiny network, in a folder with two labelled images."""
    if not os.environ.get("YOLO_OFFLINE"):
        pytest.skip("test_ultralytics.py runs these offline")
    monkeypatch.chdir(tmp_path)
    ultralytics = importlib.import_module("ultralytics")
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for index in range(2):
        pixels = np.random.default_rng(index).integers(0, 255, (64, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"images/{index}.png")
        (tmp_path / f"labels/{index}.txt").write_text("0 .2 .2 .8 .2 .8 .8 .2 .8\n")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [a]\n")

    def build(task="detect", row="[-1, 1, nn.Identity, []]"):
        if task not in HEADS:
            return ultralytics.YOLO(task)
        (tmp_path / "tiny.yaml").write_text(NETWORK.format(row=row, head=HEADS[task]))
        return ultralytics.YOLO("tiny.yaml", task=task)

    return build


def gate_of(model):
    (block,) = attnzoo.injected(model).values()
    return block.mlp.fc2.weight.detach().clone()


def features(model):
    return model.model.model[:3].eval()(X)


@pytest.mark.parametrize("task", HEADS)
def test_train_resume_validate_and_export(YOLO, task, tmp_path):
    model = inject_random(YOLO(task), "cbam")
    start = gate_of(model)
    model.add_callback("on_model_save", lambda trainer: trainer.epoch or shutil.copy(trainer.last, "stopped.pt"))
    model.train(data="data.yaml", epochs=2, project=tmp_path / "runs", **QUICK)
    assert 0 < (gate_of(model) - start).norm() < start.norm() / 10

    resumed = YOLO("stopped.pt")
    resumed.train(resume=True)
    assert resumed.trainer.start_epoch == 1 and (gate_of(resumed) - start).norm() < start.norm() / 10

    want = features(model)
    assert model.val(data="data.yaml", imgsz=64, plots=False, project=tmp_path / "runs").speed["inference"] > 0
    exported = model.export(format="onnx", imgsz=64, simplify=False)
    session = onnxruntime.InferenceSession(exported)
    torch.testing.assert_close(features(model.fuse()), want, rtol=1e-3, atol=1e-4)
    got, want = session.run(None, {"images": X.numpy()})[0], torch.utils._pytree.tree_leaves(model.model(X))[0]
    torch.testing.assert_close(torch.from_numpy(got), want, rtol=1e-4, atol=1e-4)
    assert "ReduceMean" in [node.op_type for node in onnx.load(exported).graph.node]


def test_yaml_rows_and_injection_train_on_in_a_new_process(YOLO, tmp_path):
    importlib.import_module("attnzoo.integrations.ultralytics")
    model = inject_random(YOLO(row="[-1, 1, attnzoo.REMA, [64, {R: 0.5}]]"), "se", targets="model.2")
    block = model.model.model[3].block
    assert (block.channels, block.rsam.main.conv.out_channels) == (16, 8)
    model.save("with.pt")
    subprocess.run([sys.executable, "-c", TRAIN_AGAIN, "with.pt", tmp_path / "runs"], check=True)


def test_other_ways_to_start(YOLO, tmp_path):
    source = inject_random(YOLO(), "se")
    assert torch.equal(gate_of(YOLO().load(source.model)), gate_of(source))
    source.train(data="data.yaml", epochs=1, pretrained=False, project=tmp_path / "runs", **QUICK)
    assert gate_of(source).abs().max() < 0.01
    with pytest.raises(RuntimeError, match="unfreeze_host"):
        attnzoo.freeze_host(source).train(data="data.yaml")


def test_predict_sees_a_later_injection(YOLO):
    model = YOLO()
    model.model.train()(X)
    before = model.predict(X, embed=[2])[0]
    assert not torch.equal(inject_random(model, "gc").predict(X, embed=[2])[0], before)
    with attnzoo.disabled(model):
        assert torch.equal(model.predict(X, embed=[2])[0], before)
