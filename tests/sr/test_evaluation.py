import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from attnzoo import sr
from attnzoo.sr import images, metrics


@pytest.mark.parametrize(
    ("name", "scale", "psnr", "ssim"),
    [
        ("Set5", 2, 33.66, 0.9299),
        ("Set5", 3, 30.39, 0.8682),
        ("Set5", 4, 28.42, 0.8104),
        ("Set14", 2, 30.24, None),
        ("Set14", 3, 27.55, None),
        ("Set14", 4, 26.00, None),
    ],
)
def test_bicubic_gives_the_published_scores(data, name, scale, psnr, ssim):
    scores = sr.evaluate(sr.Bicubic(scale), data / "data" / name)
    assert scores.psnr == pytest.approx(psnr, abs=0.03)
    assert ssim is None or scores.ssim == pytest.approx(ssim, abs=0.001)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_downscaling_reproduces_matlab(data, scale):
    pairs = sr.pairs.find_pairs(data / "data/Set5", scale, data / "data/Set5")
    assert len(pairs) == 5
    for pair in pairs:
        matlab, high = pair.load(scale)
        assert np.array_equal(sr.downscale(high, scale), matlab)


@pytest.mark.parametrize("scale", [2, 3, 8])
def test_bicubic_is_torchs_antialiased_one_away_from_borders(scale):
    x, border = torch.rand(1, 3, 12, 15, dtype=torch.float64), 2 * scale
    want = F.interpolate(x, scale_factor=scale, mode="bicubic", antialias=True)
    torch.testing.assert_close(*(y[..., border:-border, border:-border] for y in (sr.Bicubic(scale)(x), want)))


def test_scores_worked_out_by_hand():
    truth = np.full((20, 20, 1), 100, np.uint8)
    result = truth + 5
    result[:2] = 0  # the border that "y" removes
    psnr, ssim = metrics.score(result, truth, "y", 2)
    assert psnr == pytest.approx(20 * np.log10(255 / 5))
    assert ssim == pytest.approx((2 * 100 * 105 + 2.55**2) / (100**2 + 105**2 + 2.55**2))
    white, black = np.full((20, 20, 3), 255, np.uint8), np.zeros((20, 20, 3), np.uint8)
    assert metrics.score(white, black, "y", 2)[0] == pytest.approx(20 * np.log10(255 / 219))
    assert metrics.score(white, black, "rgb", 2)[0] == 0


def test_rgb_protocol_scores_the_centre_crop(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (301, 100, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    high = pixels[21:276, :99]
    error = sr.upscale(sr.Bicubic(3), sr.downscale(high, 3)).astype(float) - high
    assert sr.evaluate(sr.Bicubic(3), tmp_path, protocol="rgb").psnr == pytest.approx(
        10 * np.log10(255**2 / np.mean(error**2))
    )


def test_div2k_layout_and_files_as_people_save_them(photographs, tmp_path):
    want = sr.evaluate(sr.Bicubic(2), photographs).psnr
    high, low = tmp_path / "DIV2K_train_HR", tmp_path / "LR" / "X2"
    high.mkdir()
    low.mkdir(parents=True)
    for index, path in enumerate(sorted(photographs.iterdir())):
        Image.open(path).save(high / (path.stem + (".BMP", ".PNG", ".tif")[index % 3]))
        images.write(
            images.Picture(twin := sr.pairs.Pair(path, None).load(2)[0], twin.shape[2]), low / f"{path.stem}x2.png"
        )
    (high / "Thumbs.db").touch()
    (high / "._0001.png").touch()
    with pytest.warns(UserWarning, match="Thumbs.db"):
        assert sr.evaluate(sr.Bicubic(2), tmp_path, low_res=low.parent).psnr == want
        shutil.copy(low / "0001x2.png", low / "0004x2.png")
        with pytest.raises(ValueError, match=r"0004x2\.png has the shape"):
            sr.evaluate(sr.Bicubic(2), high, low_res=low)
        (low / "0004x2.png").unlink()
        with pytest.raises(ValueError, match="no × 2 twin of 0004"):
            sr.evaluate(sr.Bicubic(2), high, low_res=low)
