import json

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import spandrel
import torch
from PIL import Image
from spandrel.architectures.Compact import Compact
from spandrel.architectures.DnCNN import DnCNN
from spandrel.architectures.ESRGAN import ESRGAN
from spandrel.architectures.RCAN import RCAN
from spandrel.architectures.SAFMN import SAFMN
from spandrel.architectures.SwinIR import SwinIR
from torch import nn

import attnzoo
from attnzoo import sr
from attnzoo.cli import main

NETWORKS = {
    "unshuffled": lambda: ESRGAN(in_nc=12, num_filters=8, num_blocks=1, scale=4, shuffle_factor=2),
    "multiple of 8": lambda: SAFMN(dim=8, n_blocks=1, upscaling_factor=2),
    "at least 16": lambda: SwinIR(
        embed_dim=12, depths=[2], num_heads=[2], window_size=8, upscale=3, upsampler="pixelshuffledirect"
    ),
    "changes its input": lambda: RCAN(scale=2, n_resgroups=1, n_resblocks=1, n_feats=16),
    "scale 1": lambda: DnCNN(in_nc=3, out_nc=3, nc=4, nb=17, act_mode="R"),
}
SHORT = {"steps": 4, "validate_steps": 2, "batch_size": 2, "patch": 10, "progress": False, "device": "cpu"}


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 0.1
        self.head, self.body, self.tail = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 12, 1)

    def forward(self, x):
        x = self.head(x)
        return nn.functional.pixel_shuffle(self.tail(x + self.scale * self.body(x)), 2)


@pytest.fixture
def run(capsys):
    def run(line):
        status, (out, err) = main([*line.split(), "--json"]), capsys.readouterr()
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def checkpoint(tmp_path):
    torch.save({"params_ema": NETWORKS["multiple of 8"]().state_dict()}, tmp_path / "net.pth")
    return tmp_path / "net.pth"


@pytest.mark.parametrize("name", NETWORKS)
def test_output_is_spandrels_at_any_size_and_after_saving(name, tmp_path):
    weights = {key: value.clone() for key, value in NETWORKS[name]().state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "theirs.safetensors")
    theirs = spandrel.ModelLoader().load_from_file(tmp_path / "theirs.safetensors").eval()
    sr.save_model(sr.load_model(tmp_path / "theirs.safetensors"), tmp_path / "ours")
    ours = sr.load_model(tmp_path / "ours")
    for size in ((5, 7), (16, 24), (19, 33)):
        x = torch.rand(1, 3, *size)
        torch.testing.assert_close(ours(x).clamp(0, 1), theirs(x))
    pixels = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
    assert all(np.array_equal(sr.upscale(form, pixels), sr.upscale(ours, pixels)) for form in (theirs, theirs.model))


@pytest.mark.parametrize("channels", [1, 4])
def test_grey_and_rgba_networks_take_rgb(channels, tmp_path):
    theirs = Compact(num_in_ch=channels, num_out_ch=channels, num_feat=4, num_conv=1, upscale=2)
    torch.save(theirs.state_dict(), tmp_path / "net.pth")
    x = torch.rand(2, 3, 6, 5)
    if channels == 1:
        want = torch.cat([theirs(plane) for plane in x.split(1, 1)], 1)
    else:
        want = theirs(torch.cat([x, torch.ones(2, 1, 6, 5)], 1))[:, :3]
    torch.testing.assert_close(sr.load_model(tmp_path / "net.pth")(x), want)


def test_injected_network_starts_at_its_score_trains_resumes_upscales_and_exports(
    run, checkpoint, photographs, tmp_path, monkeypatch
):
    own = run(f"eval {checkpoint} --data {photographs}")
    assert run(f"eval {checkpoint} --inject rema -R 1/2 --data {photographs}") == own
    line = f"train {checkpoint} --inject rema -R 1/2 --data {photographs} --val {photographs} --device cpu --lr 0.01"
    line += " --steps 4 --batch-size 2 --set patch=10 --set validate_steps=2 --out"
    whole, rate = run(f"{line} {tmp_path}/whole"), sr.Recipe.rate
    assert whole["psnr"] > own["psnr"]
    for stop in (1, 2):
        with monkeypatch.context() as patch:
            patch.setattr(sr.Recipe, "rate", lambda r, step, stop=stop: 1 / 0 if step == stop else rate(r, step))
            assert main(f"{line} {tmp_path}/stopped --resume".split()) == 1
        if stop == 1:
            assert run(f"eval {tmp_path}/stopped/best.safetensors --data {photographs}")["images"] == own["images"]
    assert main(f"{line} {tmp_path}/stopped --resume -o order=rsam_rcam".split()) == 1
    resumed = run(f"{line} {tmp_path}/stopped --resume")
    torch.testing.assert_close(*(safetensors.torch.load_file(r["last"]) for r in (whole, resumed)), rtol=0, atol=0)
    assert run(f"eval {whole['best']} --data {photographs}")["psnr"] == whole["psnr"]
    run(f"upscale {whole['best']} {photographs}/0001.png {tmp_path}/large.png")
    assert Image.open(tmp_path / "large.png").size == (162, 142)

    model, x = sr.load_model(whole["last"]), torch.rand(1, 3, 21, 34)
    with attnzoo.disabled(model):
        plain = model(x)
    assert not torch.allclose(plain, model(x), atol=1e-4)
    if torch.__version__ < "2.14":
        pytest.skip("this torch cannot export the host's own adaptive max pooling")
    program = torch.onnx.export(model, (x,), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    torch.testing.assert_close(torch.tensor(session.run(None, {"image": x.numpy()})[0]), model(x), atol=1e-4, rtol=1e-4)


def test_profile_sites_and_compare_take_a_checkpoint(run, checkpoint, photographs, tmp_path):
    result = run(f"profile {checkpoint} --inject se --input 1,3,13,13")
    assert result["baseline"]["params"] == sum(p.numel() for p in NETWORKS["multiple of 8"]().parameters())
    assert result["params"] > result["baseline"]["params"] and run(f"sites {checkpoint} --inject rema")
    line = f"compare {checkpoint} --blocks se --data {photographs} --steps 1 --seeds 2 --set patch=8 --input 1,3,9,9"
    rows = run(f"{line} --seconds 0.005 --device cpu --out {tmp_path}/trials")["results"]
    assert [len(set(row["psnr_by_seed"])) for row in rows] == [2, 2]


def test_several_sets_make_one_table(run, photographs, tmp_path):
    Image.open(photographs / "0000.png").save(tmp_path / "a.png")
    first, second = run(f"eval bicubic --scale 2 --data {photographs} --data {tmp_path}")["sets"]
    assert (len(first["images"]), second["psnr"]) == (8, first["images"][0]["psnr"])


def test_module_of_your_own(run, photographs, tmp_path):
    model = attnzoo.inject(Own(), "se")
    result = sr.train(model, photographs, tmp_path, val=photographs, lr=0.01, **SHORT)
    assert result.best_step == 4 and sr.evaluate(model, photographs).psnr == result.psnr
    with pytest.raises(ValueError, match="only your code can build"):
        sr.load_model(result.best)
    assert sr.evaluate(sr.load_model(result.best, Own()), photographs).psnr == result.psnr
    line = f"eval tests.sr.test_any_network:Own --load {result.best} --data {photographs}"
    assert run(line)["psnr"] == result.psnr


def test_our_network_saves_with_injected_blocks(tmp_path):
    model = attnzoo.inject(sr.create_model("tiny_sr", channels=4, blocks=1, attention=None), "cbam", identity=False)
    sr.save_model(model.eval(), tmp_path / "m")
    x = torch.rand(1, 3, 8, 8)
    torch.testing.assert_close(sr.load_model(tmp_path / "m")(x), model(x))


def test_files_and_modules_that_are_no_such_network(checkpoint, tmp_path):
    torch.save(Own().state_dict(), tmp_path / "unknown.pth")
    torch.save(Own(), tmp_path / "code.pth")
    (tmp_path / "cut.pth").write_bytes(checkpoint.read_bytes()[:999])
    (tmp_path / "page.pt").write_text("<html>")
    for name, message in {
        "unknown.pth": "spandrel finds no network",
        "code.pth": "more than weights",
        "cut.pth": "damaged",
        "page.pt": "damaged",
    }.items():
        with pytest.raises(ValueError, match=message):
            sr.load_model(tmp_path / name)
    with pytest.raises(ValueError, match=r"into \(1, 3, 62, 62\)"):
        sr.upscale(nn.Conv2d(3, 3, 3), np.zeros((9, 9), np.uint8))
