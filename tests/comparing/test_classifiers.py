import json
import shutil

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

import attnzoo
from attnzoo.cli import main
from attnzoo.comparing.class_folders import read_class_folders
from attnzoo.comparing.classifier_hosts import data_config, with_classes
from attnzoo.comparing.finetuning import Trainer
from attnzoo.utils.processes import Processes
from tests.helpers import tiny_resnet

CLASSES = ["blue", "green", "red"]


def network(num_classes=7):
    shape = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8), "stem_width": 4, "stem_type": "deep"}
    return timm.models.ResNet(timm.models.BasicBlock, num_classes=num_classes, **shape)


class Flattening(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head = tiny_resnet(blocks=1), torch.nn.Linear(4 * 8 * 8, 5)

    def forward(self, x):
        return self.head(self.features(x).view(len(x), -1))


def fill(folder, count, seed=0):
    generator = np.random.default_rng(seed)
    for label, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = generator.integers(0, 120, (14, 16, 3), dtype=np.uint8)
            pixels[:, :, 2 - label] += 100
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


@pytest.fixture
def data(tmp_path):
    fill(tmp_path / "data/train", 10)
    fill(tmp_path / "data/test", 4, seed=1)
    return tmp_path / "data"


@pytest.fixture
def run(capsys, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(options, status=0, model="network"):
        line = f"compare {__name__}:{model} --data {data} --blocks se --steps 4 --batch-size 6 --seconds 0 --json"
        with attnzoo.backend("reference"):
            result = main([*line.split(), "--device=cpu", "--set=precision=fp32", *options.split()])
        out, err = capsys.readouterr()
        assert result == status, err
        return err if status else json.loads(out)

    return run


def accuracy(model, folder, config):
    images = torchvision.datasets.ImageFolder(folder, timm.data.create_transform(**config))
    x, labels = next(iter(torch.utils.data.DataLoader(images, len(images))))
    return 100 * (model.eval()(x).argmax(1) == labels).double().mean().item()


def test_pretrained_comparison(run, data, tmp_path):
    options = "--pretrained --seeds 2 --set lr=1e-3,1e-1"
    result = run(f"{options} --out first --save plot.png")
    rows = {row["name"]: row for row in result["results"]}
    assert list(rows) == ["head only", "head and norms", "everything", "se"]
    for row in rows.values():
        assert [trial["lr"] for trial in row["search"]] == [1e-3, 1e-1]
        assert row["lr"] == min(row["search"], key=lambda trial: trial["loss"])["lr"]

    about = json.loads((tmp_path / "first/chosen.json").read_text())
    assert about["classes"] == CLASSES and about["transform"]["input_size"] == [3, 32, 32]
    for name, file in [(result["chosen"], result["saved"]), *((name, row["file"]) for name, row in rows.items())]:
        model = attnzoo.load(network(3), file)
        assert accuracy(model, data / "test", about["transform"]) == pytest.approx(rows[name]["accuracy_by_seed"][0])
        assert bool(attnzoo.injected(model)) == (name == "se")

    torch.manual_seed(0)
    start = network().state_dict()
    for name, expected in {"head only": "", "head and norms": "b", "everything": "bc", "se": "b"}.items():
        state = attnzoo.load(network(3), rows[name]["file"]).state_dict()
        keys = {"b": "bn1.weight", "c": "conv1.0.weight", "statistics": "bn1.running_mean"}
        assert "".join(kind for kind, key in keys.items() if not torch.equal(state[key], start[key])) == expected

    # Other labels on the test images change the scores, and no choice.
    for old, new in [("red", "_"), ("blue", "red"), ("_", "blue")]:
        (data / "test" / old).rename(data / "test" / new)
    assert "the set of images is different" in run(f"{options} --out first", 1)
    second = run(f"{options} --out second")
    assert [row["search"] for row in second["results"]] == [row["search"] for row in rows.values()]
    assert (tmp_path / second["saved"]).read_bytes() == (tmp_path / result["saved"]).read_bytes()


def test_from_scratch_and_resumed(run, monkeypatch):
    options = "--seeds 1 --size 8 --steps 12 --set lr=1e-2,1e30"
    result = run(options, model="Flattening")
    assert [row["accuracy"] for row in result["results"]] == [100, 100]
    assert [(row["name"], row["lr"]) for row in result["results"]] == [("everything", 1e-2), ("se", 1e-2)]
    assert result["winner"] is None and "one seed" in result["summary"]
    monkeypatch.delattr(Trainer, "fit")
    assert run(options, model="Flattening") == result
    assert "No trial of the baseline finished" in run(f"{options} --set flip=false", 1, "Flattening")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: (data / "test/red/1.png").write_bytes((data / "test/red/1.png").read_bytes()[:99]), "1.png is d"),
        (lambda data: (data / "train/empty").mkdir(), "no images in"),
        (lambda data: [shutil.rmtree(data / "train" / name) for name in CLASSES[1:]], "only one class"),
        (lambda data: (data / "test/red").rename(data / "test/pink"), "no class like"),
        (lambda data: [path.unlink() for path in list(data.glob("train/red/*"))[1:]], "Too few images"),
        (lambda data: [shutil.rmtree(path) for path in data.glob("test/*")], "test is empty"),
        (lambda data: [shutil.rmtree(path) for path in data.iterdir()], "data is empty"),
        (shutil.rmtree, "no folder"),
    ],
)
def test_bad_data_stops_before_training(run, data, tmp_path, spoil, message):
    spoil(data)
    (error,) = run("--pretrained", 1).splitlines()
    assert message in error and not (tmp_path / "runs").exists()


def test_layouts(data, tmp_path):
    def sizes(folder, val=None):
        found = read_class_folders(folder, val, Processes("cpu"))
        parts = [found.search.training, found.search.scoring, found.final.scoring]
        assert found.classes == CLASSES and len({e.path for part in parts for e in part}) == sum(map(len, parts))
        assert not set(found.final.training) & set(found.final.scoring)
        return [len(part) for part in (*parts, found.final.training)]

    (data / "train/.ipynb_checkpoints").mkdir()
    (data / "train/red/Thumbs.db").touch()
    assert sizes(data) == sizes(tmp_path) == [24, 6, 12, 30]
    assert sizes(data / "train") == [18, 6, 6, 24]
    (data / "test").rename(data / "Val")
    assert sizes(data) == [24, 6, 12, 30]
    fill(data / "test", 1, seed=2)
    assert sizes(data) == [30, 12, 3, 30]
    shutil.copy(data / "train/red/0.png", data / "test/red/copy.png")
    with pytest.warns(UserWarning, match="1 test images are copies"):
        sizes(data)


def test_other_hosts_get_a_head_and_a_size_that_they_take(data):
    folders = read_class_folders(data, None, Processes("cpu"))
    vit = torchvision.models.VisionTransformer(48, 16, 1, 1, 8, 8)
    assert data_config(with_classes(vit, 3), None, folders)["input_size"] == (3, 48, 48)
    with pytest.raises(ValueError, match="fails on images of 32 pixels"):
        data_config(vit, 32, folders)
