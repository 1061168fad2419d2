"""The trainer of classifiers does what its recipe says."""

import copy
import math

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import nn

from attnzoo.comparing.class_folders import read_class_folders
from attnzoo.comparing.finetuning import Recipe, Trainer
from attnzoo.utils.processes import Processes

CPU = torch.device("cpu")
CONFIG = {"input_size": (3, 8, 8), "mean": (0.5,) * 3, "std": (0.5,) * 3, "crop_pct": 1.0}


class Watched(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(128, 2))
        self.batches = []

    def forward(self, x):
        self.batches.append(x)
        return super().forward(x)


@pytest.fixture
def folders(tmp_path):
    """Class 0 is red and class 1 green, and every image is brighter on the right."""
    random = np.random.default_rng(0)
    for part in ("train", "test"):
        for label in range(2):
            (folder := tmp_path / part / str(label)).mkdir(parents=True)
            for index in range(5):
                pixels = random.integers(0, 30, (8, 8, 3), np.uint8)
                pixels[:, 4:] += 100
                pixels[:, :, label] += 100
                Image.fromarray(pixels).save(folder / f"{index}.png")
    return read_class_folders(tmp_path, None, Processes("cpu")).final


def trainer(**settings):
    recipe = Recipe.of({"steps": 20, "batch_size": 2, "precision": "fp32", **settings})
    return Trainer(Watched(), recipe, CONFIG, CPU)


@pytest.mark.parametrize("frozen", [False, True])
def test_fitting_equals_a_plain_loop(folders, frozen):
    model = Watched()
    plain = copy.deepcopy(model).train(not frozen)
    trainer(frozen_statistics=frozen).fit(model, folders.training, {"head": 0.002, "norms": 0.01}, seed=0)

    adam = torch.optim.AdamW([{"params": plain[3].parameters()}, {"params": plain[1].parameters()}])
    for step, x in enumerate(model.batches):
        for group, peak in zip(adam.param_groups, (0.002, 0.01), strict=True):
            group["lr"] = peak * min((step + 1) / 2, 1) * math.cos(math.pi * step / 40) ** 2
        adam.zero_grad()
        F.cross_entropy(plain(x), x.mean((2, 3)).argmax(1)).backward()
        adam.step()
    assert len(model.batches) == 20
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("flip", [False, True])
def test_flips(folders, flip):
    trainer(flip=flip).fit(model := Watched(), folders.training, {"head": 1e-3}, seed=0)
    x = torch.cat(model.batches).mean((1, 2))
    assert set((x[:, 0] > x[:, -1]).tolist()) == {False, flip}


def test_the_seed_decides_the_order(folders):
    orders = []
    for seed in (0, 0, 1):
        trainer(steps=5).fit(model := Watched(), folders.training, {"head": 1e-3}, seed)
        orders.append(torch.cat(model.batches).mean((2, 3)).argmax(1).tolist())
    assert orders[0] == orders[1] != orders[2]


def test_scores_are_means_over_all_images_in_eval_mode(folders, tmp_path):
    model = Watched()
    scores = trainer().score(model, folders.scoring)  # in batches of 4, 4 and 2
    images = torchvision.datasets.ImageFolder(tmp_path / "test", timm.data.create_transform(**CONFIG))
    x, labels = torch.utils.data.default_collate(list(images))
    logits = model.eval()(x)
    want = 100 * (logits.argmax(1) == labels).float().mean().item(), F.cross_entropy(logits, labels).item()
    assert scores == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize(("examples", "steps"), [(100, 125), (3201, 201)])
def test_default_length_is_two_passes(examples, steps):
    assert Recipe.of({}).resolve(examples, 8, CPU).steps == steps
