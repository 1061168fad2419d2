"""A command's options reach the function that it calls, and its failures give the usual statuses."""

import json
from unittest import mock

import pytest
from PIL import Image

import attnzoo
from attnzoo import sr
from attnzoo.cli import main


def test_bench(monkeypatch):
    monkeypatch.setattr(attnzoo, "benchmark", benchmark := mock.Mock())
    options = "--mode training --dtype fp32,bf16 --memory-format channels_last --compile --cuda-graphs --seconds 3"
    assert main(f"bench se --input 1,4,5 --input 2,8,3,3 --device cpu -R 1/4 {options}".split()) == 0
    assert benchmark.call_args.args == ({"se": "se"}, ((1, 4, 5), (2, 8, 3, 3)))
    settings = {"modes": ["training"], "dtypes": ["fp32", "bf16"], "formats": ["channels_last"], "device": "cpu"}
    assert benchmark.call_args.kwargs == dict(settings, compiled=(False, True), cuda_graphs=True, seconds=3, R=0.25)


def test_upscale(tmp_path, monkeypatch):
    monkeypatch.setattr(sr, "upscale_files", upscale := mock.Mock(return_value=[]))
    assert main(["upscale", "bicubic", "in", "out", "--scale=2", "--tile=9", "--suffix=.bmp", "--max-pixels=7"]) == 0
    assert upscale.call_args.kwargs == {"suffix": ".bmp", "tile": 9, "max_pixels": 7, "overwrite": False}


def test_upscale_replaces_a_result_only_when_told_to(tmp_path):
    source, target = tmp_path / "small.png", tmp_path / "large.png"
    Image.new("RGB", (3, 3)).save(source)
    Image.new("RGB", (1, 1)).save(target)
    for flags, size in (([], (1, 1)), (["--overwrite"], (6, 6))):
        main(["upscale", "bicubic", str(source), str(target), "--scale=2", *flags])
        with Image.open(target) as image:
            assert image.size == size


def test_eval_scores_by_the_chosen_protocol(photographs, capsys):
    assert main(["eval", "bicubic", "--scale=2", f"--data={photographs}", "--protocol=rgb", "--json"]) == 0
    rgb, y = (sr.evaluate(sr.Bicubic(2), photographs, protocol=protocol).psnr for protocol in ("rgb", "y"))
    assert json.loads(capsys.readouterr().out)["psnr"] == pytest.approx(rgb) != y


def test_failures(monkeypatch, capsys):
    monkeypatch.delenv("ATTNZOO_DEBUG", raising=False)
    monkeypatch.setattr(attnzoo, "benchmark", mock.Mock(side_effect=RuntimeError("two\n  lines")))
    assert main(["bench", "se"]) == 1 and capsys.readouterr().err == "error: RuntimeError: two lines\n"
    monkeypatch.setenv("ATTNZOO_DEBUG", "1")
    with pytest.raises(RuntimeError, match="two"):
        main(["bench", "se"])
