"""What could make a comparison's table wrong without a word: leaked images and stale trials."""

import collections
import dataclasses
import datetime
import re
import shutil

import pytest
import torch
from torch import nn

import attnzoo
from attnzoo.comparing.class_folders import read_class_folders
from attnzoo.utils.processes import Processes
from tests.comparing.test_classifiers import fill
from tests.helpers import tiny_resnet


@dataclasses.dataclass(slots=True)
class Config:
    lr: float


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = tiny_resnet(blocks=1)

    def forward(self, x, factor):
        return self.body(x) * factor


@pytest.fixture
def data(tmp_path):
    for seed, split in enumerate(["train", "val", "test"]):
        fill(tmp_path / split, 2, seed)
    return tmp_path


def test_copies_of_images_that_train_or_choose_are_not_scored(data):
    shutil.copy(data / "train/red/0.png", data / "val/red/copy.png")
    shutil.copy(data / "train/red/1.png", data / "test/red/copy.png")
    shutil.copy(data / "val/blue/0.png", data / "test/blue/copy.png")
    with pytest.warns(UserWarning, match="1 validation images"), pytest.warns(UserWarning, match="2 test images"):
        found = read_class_folders(data, None, Processes("cpu"))
    for split in (found.search, found.final):
        assert sorted(example.path.name for example in split.scoring) == ["0.png"] * 3 + ["1.png"] * 3


@pytest.mark.parametrize(("val", "kind"), [("test", "test"), ("train", "validation")])
def test_validation_images_must_be_their_own(data, val, kind):
    with pytest.raises(ValueError, match=f"All the {kind} images are among the others"):
        read_class_folders(data, data / val, Processes("cpu"))


@pytest.mark.parametrize(
    "make",
    [Config, datetime.date.fromordinal, lambda n: re.compile(str(n)), slice, lambda n: collections.UserList([n])],
)
def test_changed_settings_do_not_resume_old_trials(tmp_path, make):
    def run(settings):
        options = {"seeds": 1, "seconds": 0, "progress": False, "example_input": (1, 3, 8, 8), "out": tmp_path}
        attnzoo.compare(lambda: tiny_resnet(blocks=1), "se", score=lambda model, seed: 1, settings=settings, **options)

    run(make(1))
    run(make(1))
    with pytest.raises(ValueError, match="settings is different"):
        run(make(2))


def test_a_model_that_needs_more_than_a_tensor_is_counted_and_not_timed():
    row = attnzoo.compare(Scaled, "se", example_input=(torch.zeros(1, 3, 8, 8), 2.0), progress=False)["se"]
    assert row.costs.added_params > 0
    assert row.costs.median_ms is None


@pytest.mark.parametrize("bad", [{"mode": "train"}, {"seeds": None}])
def test_bad_arguments_are_named(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        attnzoo.compare(tiny_resnet, "se", seconds=0, **bad)
