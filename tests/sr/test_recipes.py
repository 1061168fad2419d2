"""Each setting of a recipe has the effect that it names."""

import copy
import math

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from attnzoo import sr
from attnzoo.sr import run

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)


def as_batch(image):
    return torch.tensor(image).permute(2, 0, 1)[None] / 255


class Watched(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 12, 1), nn.PixelShuffle(2))
        self.batches = []

    def forward(self, x):
        if self.training and torch.is_grad_enabled() and not x.is_meta:
            self.batches.append(x)
        return super().forward(x)


@pytest.fixture
def train(tmp_path):
    (data := tmp_path / "data").mkdir()
    Image.fromarray(PIXELS).save(data / "a.png")

    def train(model, **settings):
        settings = {"patch": 8, "batch_size": 1, "augment": False} | settings
        return sr.train(model, data, tmp_path / "run", val=data, device="cpu", progress=False, **settings)

    return train


def warm_up_then_cosine(step):
    """Over 60 steps, of which 5% are 3."""
    return min((step + 1) / 3, 1) * math.cos(math.pi * step / 120) ** 2


@pytest.mark.parametrize(
    ("settings", "power", "factor"),
    [
        ({"loss": "l1"}, 1, warm_up_then_cosine),
        ({"loss": "l2", "halve_steps": 25}, 2, lambda step: 0.5 ** (step // 25)),
    ],
)
def test_a_run_equals_a_plain_loop(train, settings, power, factor):
    model = Watched()
    plain = copy.deepcopy(model)
    train(model, steps=60, lr=0.01, eps=1e-3, **settings)

    adam = torch.optim.Adam(plain.parameters(), eps=1e-3)
    for step in range(60):
        adam.param_groups[0]["lr"] = 0.01 * factor(step)
        adam.zero_grad()
        (plain(as_batch(sr.downscale(PIXELS, 2))) - as_batch(PIXELS)).abs().pow(power).mean().backward()
        adam.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)


def seen_by(model):
    return {patch.mul(255).round().byte().numpy().tobytes() for batch in model.batches for patch in batch}


def as_bytes(patches):
    return {patch.transpose(2, 0, 1).tobytes() for patch in patches}


def test_augmentation_shows_all_eight_turns_and_flips(train):
    train(model := Watched(), steps=2, batch_size=48, augment=True)
    low = sr.downscale(PIXELS, 2)
    assert seen_by(model) == as_bytes(np.rot90(image, turns) for image in (low, low[::-1]) for turns in range(4))


def test_patches_come_from_every_position(train):
    train(model := Watched(), steps=2, batch_size=24, patch=7)
    low = sr.downscale(PIXELS, 2)
    assert seen_by(model) == as_bytes(low[top : top + 7, left : left + 7] for top in (0, 1) for left in (0, 1))


@pytest.mark.parametrize(("best_by", "best_step"), [("psnr", 1), ("psnr+ssim", 2)])
def test_the_best_checkpoint_is_the_one_that_scored_best(train, monkeypatch, best_by, best_step):
    scores = [(20.0, 0.5), (30.0, 0.5), (29.9, 0.9), (25.0, 0.9)]  # the first is before any step
    model, weights = Watched(), []

    def scripted(rows):
        weights.append(model[0].weight.detach().clone())
        return scores[len(weights) - 1]

    monkeypatch.setattr(run, "means", scripted)
    result = train(model, steps=3, validate_steps=1, best_by=best_by)
    assert (result.best_step, result.psnr, result.ssim) == (best_step, *scores[best_step])
    for path, step in ((result.best, best_step), (result.last, 3)):
        (saved,) = (tensor for key, tensor in load_file(path).items() if key.endswith("0.weight"))
        assert [torch.equal(saved, weight) for weight in weights] == [index == step for index in range(4)]
