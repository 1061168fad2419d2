import json
import subprocess
import sys

import pytest
import timm
import torchvision
from PIL import Image

import attnzoo
from attnzoo.cli import main
from tests.helpers import BLOCKS, inject_random

COMMANDS = ["list", "sites", "profile", "bench", "compare", "maps", "train", "eval", "upscale"]
TINY = "tests.helpers:tiny_resnet"


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        result = main(line.split())
        out, err = capsys.readouterr()
        assert result == status, err
        return err if status else json.loads(out) if "--json" in line else out

    return run


def test_help_has_examples_and_does_not_load_torch():
    code = f"""
import sys
from attnzoo.cli import main
assert [main([*words, "--help"]) for words in [[], *([name] for name in {COMMANDS})]] == [0] * 10
assert "torch" not in sys.modules
"""
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(f"Example: attnzoo {name}" in out for name in COMMANDS)


def test_list(run):
    rows = {row["name"]: row for row in run("list --json")}
    assert sorted(rows) == BLOCKS and all(row["paper"] and row["flops"] for row in rows.values())
    assert (rows["rema"]["params"], rows["rema"]["options"]["R"]) == (284_425, 1.0)
    assert "R=0.0625" in run("list")


def test_profile_counts_without_allocating(run, monkeypatch):
    monkeypatch.setattr("attnzoo.injection.install.free_bytes", lambda device: 0 if device.type == "cpu" else 1e99)
    result = run("profile resnet50 --inject rema -R 1.2 --input 1,3,224,224 --json")
    assert (result["baseline"]["params"], result["baseline"]["macs"]) == (25_557_032, 4_089_184_256)
    assert round((result["params"] - result["baseline"]["params"]) / 1e9, 1) == 1.8
    assert result["flops"] == 2 * result["macs"] + result["elementwise"]
    table = run(f"profile {TINY} --inject se")
    assert all(word in table for word in ("Params", "MACs", "FLOPs", "baseline", "2 blocks add", "body"))
    assert run("profile torchvision:resnet18 --by operator --format csv").startswith("operator,params,macs")
    assert run("profile rema_srnet -m scale=2 --output-size 720,1280 --json")["input_shapes"] == [[1, 3, 360, 640]]


def test_sites(run):
    rows = run("sites maxvit_rmlp_pico_rw_256 --inject rema --exclude stages.3 --json")
    assert {row["skipped"] for row in rows} == {None, "excluded"} and {row["layout"] for row in rows} == {
        "NCHW",
        "NHWC",
    }
    vit = "sites vit_tiny_patch16_224 -m depth=1"
    assert [row["skipped"] for row in run(f"{vit} --inject cbam --json")] == [None, None]
    assert "excluded" in run(f"{vit} --inject cbam --exclude blocks.0.mlp")
    assert len(run("sites gran -m small=true --json")) == 4 + 2 + 1


def test_bench(run, tmp_path):
    options = "--input 1,3,16,16 --seconds 0.005 --mode inference --memory-format contiguous --device cpu --json"
    result = run(f"bench {TINY} tiny_sr --inject se -R 2 --where output --save {tmp_path}/a.svg {options}")
    assert [row["name"] for row in result["results"]] == [TINY, "tiny_sr", f"{TINY} + se", "tiny_sr + se"]
    assert (tmp_path / "a.svg").exists() and len(run(f"bench se cbam -R 2 {options}")["results"]) == 2


def test_compare_with_a_block_of_your_own(run, tmp_path, monkeypatch, own_registry):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_blocks.py").write_text(
        "import attnzoo, torch\nattnzoo.register('mine')(lambda channels: torch.nn.Conv2d(channels, channels, 1))"
    )
    line = f"compare {TINY} --blocks se,mine -R 1/2,2 --input 1,3,8,8 --seconds 0.005 --save {tmp_path}/a.png --json"
    rows = run(f"--import {tmp_path}/own_blocks.py {line}")["results"]
    added = {"none": 0, "se R=0.5": 2 * 76, "se R=2": 2 * 280, "mine": 2 * 73}
    assert {row["name"]: row["added_params"] for row in rows} == added and all(row["median_ms"] for row in rows)


def test_compare_tries_places_and_a_budget(run):
    line = f"compare {TINY} --blocks rema,eca,pa --where branch,output --budget params=0.04 --input 1,3,8,8"
    rows = run(f"{line} --seconds 0 --json")["results"]
    assert [row["name"] for row in rows if not row["error"]] == ["none", "eca", "eca where=output"]
    assert "smallest possible cost" in rows[1]["error"] and rows[3]["median_ms"] is None


def test_a_plus_stacks_blocks(run):
    where = "--where after --target body --input 1,3,8,8 --json"
    rows = run(f"compare {TINY} --blocks se+eca -R 1/2 --seconds 0 {where}")["results"]
    assert (rows[1]["name"], rows[1]["added_params"]) == ("se+eca R=0.5 where=after", 76 + 3)
    result = run(f"profile {TINY} --inject se+eca -R 1/2 {where}")
    assert result["params"] - result["baseline"]["params"] == 76 + 3


def test_compare_says_what_it_did_not_count(run, monkeypatch):
    monkeypatch.setattr(attnzoo.SE, "forward", lambda self, x: x.sort().values)
    rows = run(f"compare {TINY} --blocks se --input 1,3,8,8 --seconds 0.005 --json")["results"]
    assert [row["uncounted"] for row in rows] == ["", "sort"]


def test_compare_trains_over_seeds(run, photographs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = f"compare tiny_sr -m scale=2 -m channels=4 -m blocks=1 --blocks se --data {photographs} --steps 3 --seeds 2"
    rows = run(f"{line} --input 1,3,8,8 --seconds 0.005 --device cpu --json")["results"]
    assert [len(set(row["psnr_by_seed"])) for row in rows] == [2, 2] and all(row["verdict"] for row in rows)
    monkeypatch.delattr("attnzoo.sr.train")  # the same command finds its trials again
    assert run(f"{line} --input 1,3,8,8 --seconds 0.005 --device cpu --json")["results"] == rows


def test_train_eval_upscale_maps(run, photographs, tmp_path):
    best = run(f"train gran --small --scale 3 --data demo --steps 2 --out {tmp_path}/run --device cpu --json")["best"]
    scores = run(f"eval {best} --data {photographs} --protocol rgb --json")
    assert len(scores["images"]) == 8 and scores["scale"] == 3 and scores["psnr"] > 0
    assert run(f"upscale {best} {photographs}/0000.png {tmp_path}/a.png").strip() == f"{tmp_path}/a.png"
    assert Image.open(tmp_path / "a.png").size == (243, 210)
    assert len(run(f"maps {best} {photographs}/0003.png --save {tmp_path}/maps.png --json")) == 8
    assert run(f"profile {best} --json")["attention"]["params"] > 0
    assert "enlarges × 3" in run(f"eval {best} --data {photographs} --scale 2", 1)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ("resnet18 -m in_chans=1 --size 32,64", "1x1x8x16"),
        ("resnet18 --input 1,3,64,32", "1x1x16x8"),
        ("vit_tiny_patch16_224 -m depth=1 -m in_chans=1 -m img_size=(32,48)", "1x1x2x3"),
    ],
)
def test_maps_of_grey_and_non_square_inputs(run, photographs, tmp_path, monkeypatch, model, shape):
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained, **options: create(name, **options)
    )  # no download
    rows = run(f"maps {model} {photographs}/0000.png --inject cbam --blocks 1 --save {tmp_path}/m.png --json")
    assert rows[1]["shape"] == shape


def test_maps_of_a_saved_classifier(run, photographs, tmp_path):
    attnzoo.save(inject_random(torchvision.models.resnet18()), tmp_path / "m")
    rows = run(f"maps torchvision:resnet18 {photographs}/0000.png --load {tmp_path}/m --save {tmp_path}/m.png --json")
    assert [row["shape"] for row in rows[:2]] == ["1x64x1x1", "1x1x56x56"] and (tmp_path / "m.png").exists()


def test_unreadable_image_fails_the_command(run, tmp_path):
    (tmp_path / "bad.png").touch()
    Image.new("RGB", (3, 3)).save(tmp_path / "good.png")
    assert "bad.png" in run(f"upscale bicubic {tmp_path} {tmp_path}/out --scale 2", 1)
    assert Image.open(tmp_path / "out/good.png").size == (6, 6)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("profile resnet81", 1, "Did you mean 'resnet18'"),
        ("profile torchvision:resnet81", 1, "Did you mean 'resnet18'"),
        ("profile nowhere:model", 1, "nowhere"),
        (f"profile {TINY} --inject rma", 1, "Did you mean 'rema'"),
        (f"profile {TINY} -R 2", 1, "Add --inject"),
        (f"profile {TINY} --inject se -R -1", 1, "positive finite number, got -1"),
        (f"profile {TINY} --inject se -o R", 1, "KEY=VALUE"),
        (f"profile {TINY} --input 1,3,x", 1, "positive integers"),
        (f"profile {TINY} --input 1,4,8,8", 1, "does not run on (1, 4, 8, 8)"),
        (f"profile {TINY} --format jsn", 1, "Did you mean 'json'"),
        ("profile missing.safetensors", 1, "no file missing.safetensors"),
        ("profile", 2, "Missing argument"),
        ("proflie", 2, "No such command"),
        ("bench se --save out.txt", 1, "must end in"),
        (f"compare {TINY} --blocks cbam --target nowhere --seconds 0", 1, "matches no module"),
        (f"compare {TINY} --data .", 1, "whole number of times"),
        (f"compare {TINY} --blocks se -o scale=2", 1, "Unknown option 'scale'"),
        (f"compare {TINY} --budget 0.25", 2, "like macs=0.25"),
        (f"compare {TINY} --budget macs=1 -R 1", 1, "Give one"),
        ("eval bicubic --data .", 1, "needs a scale"),
        ("eval bicubic --scale 2 --data nowhere", 1, "no folder nowhere"),
        ("upscale gran a.png b.png", 1, "no trained weights"),
        ("train tiny_sr --data demo --set crop=middle", 1, "Choose from: random, center"),
        ("train tiny_sr --data demo --resume", 1, "Pass --out"),
    ],
)
def test_a_mistake_gives_one_line(run, line, status, message):
    (error,) = run(line, status).splitlines()
    assert error.startswith("error: ") and message in error


def test_file_named_like_a_loaded_module(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "json.py").touch()
    assert "Rename the file" in run(f"--import {tmp_path}/json.py list", 1)


def test_missing_extra_gives_its_install_line(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert 'pip install ".[plot]"' in run("bench se --save a.png", 1)


def test_ratio_may_be_a_fraction(run):
    for ratio in ("-R 1/2", "-o R=1/2"):
        result = run(f"profile {TINY} --inject se {ratio} --json")
        assert result["params"] - result["baseline"]["params"] == 2 * 76
    for command in (f"profile {TINY}", "bench se", f"compare {TINY}", f"maps {TINY} a.png", "train gran --data demo"):
        assert "such as 0.5 or 1/16; got '1/0'" in run(f"{command} -R 1/0", 2)
