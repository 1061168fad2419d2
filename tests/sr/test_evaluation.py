import shutil
import tracemalloc

import numpy as np
import pytest
import skimage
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
    scores = sr.evaluate(sr.Bicubic(scale), data / "data" / name, protocol="y-rounded")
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
    assert metrics.score(result, truth, "y", 2)[0] == pytest.approx(20 * np.log10(255 / (5 * 219 / 255)))
    psnr, ssim = metrics.score(result, truth, "y-rounded", 2)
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


@pytest.mark.parametrize(
    ("name", "scale", "y", "rounded"),
    [
        ("Set5", 2, "33.68 0.9304", "33.64 0.9293"),
        ("Set5", 3, "30.40 0.8690", "30.39 0.8678"),
        ("Set5", 4, "28.43 0.8113", "28.42 0.8102"),
        ("Set14", 4, "26.09 0.7049", "25.99 0.7024"),
    ],
)
def test_bicubic_under_both_conventions(data, name, scale, y, rounded):
    for options, want in (({}, y), ({"protocol": "y-rounded"}, rounded)):
        scores = sr.evaluate(sr.Bicubic(scale), data / "data" / name, **options)
        assert f"{scores.psnr:.2f} {scores.ssim:.4f}" == want


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("height", [55, 56, 95, 131])
def test_strips_give_scikit_images_score_of_the_whole(height, dtype, monkeypatch):
    monkeypatch.setattr(metrics, "_STRIP_PIXELS", 1)
    photo = skimage.data.astronaut()
    pair = [images.at_depth(part, dtype) for part in (photo[:height, :70], photo[1 : height + 1, :70])]
    a, b = (skimage.color.rgb2ycbcr(image)[2:-2, 2:-2, 0] for image in pair)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 255}
    want = (
        skimage.metrics.peak_signal_noise_ratio(a, b, data_range=255),
        skimage.metrics.structural_similarity(a, b, **options),
    )
    assert metrics.score(*pair, "y", 2) == pytest.approx(want, abs=1e-9)


def test_a_large_image_is_scored_in_little_memory():
    truth = np.zeros((3000, 1500, 3), np.uint8)
    metrics.score(truth[:20], truth[:20], "y", 2)
    tracemalloc.start()
    metrics.score(truth, truth, "y", 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25 * 3000 * 1500


def test_grey_goes_through_the_network_as_rgb(photographs, tmp_path):
    tinted = torch.nn.Sequential(sr.Bicubic(2), torch.nn.Conv2d(3, 3, 1))
    for mode in ("L", "RGB"):
        (tmp_path / mode).mkdir()
        Image.open(photographs / "0003.png").convert(mode).save(tmp_path / mode / "a.png")
    assert sr.evaluate(tinted, tmp_path / "L") == sr.evaluate(tinted, tmp_path / "RGB")


def test_twelve_bit_samples_keep_their_levels(photographs, tmp_path):
    grey, scores = np.asarray(Image.open(photographs / "0003.png")), []
    for pixels in (grey, grey.astype(np.uint16) * 16):
        Image.fromarray(pixels).save(tmp_path / "a.png")
        scores.append(sr.evaluate(sr.Bicubic(2), tmp_path).psnr)
    assert scores[1] == pytest.approx(scores[0] + 20 * np.log10(65535 / (255 * 16)), abs=0.2)


@pytest.mark.parametrize("offset", [0, 0.004])
def test_blank_image_is_left_out_of_the_mean(offset, photographs, tmp_path):
    model, folder = sr.Bicubic(2), shutil.copytree(photographs, tmp_path / "data")
    model.register_forward_hook(lambda _, args, y: y - offset)
    want = sr.evaluate(model, folder)
    Image.new("RGB", (40, 40), "white").save(folder / "blank.png")
    with pytest.warns(UserWarning, match=r"left out of the mean: blank\.png"):
        got = sr.evaluate(model, folder)
    assert (got.psnr, got.ssim, len(got.images)) == (want.psnr, want.ssim, 9)


@pytest.mark.parametrize("protocol", ["y", "y-rounded"])
def test_finished_results_score_as_the_network_does(protocol, photographs, tmp_path):
    (folder := tmp_path / "visualization" / photographs.name).mkdir(parents=True)
    for pair in sr.pairs.find_pairs(photographs, 3):
        result = sr.upscale(sr.Bicubic(3), pair.load(3)[0])
        Image.fromarray(result.squeeze()).convert("RGB").save(folder / f"{pair.high.stem}x3_Mine.png")
    want = sr.evaluate(sr.Bicubic(3), photographs, protocol=protocol)
    assert sr.evaluate(tmp_path, photographs, scale=3, protocol=protocol) == want
    shutil.copy(folder / "0000x3_Mine.png", folder / "0000x3_Theirs.png")
    with pytest.raises(ValueError, match="more than one result of 0000"):
        sr.evaluate(folder, photographs, scale=3)
    (folder / "0000x3_Theirs.png").replace(folder / "0007x3_Mine.png")
    with pytest.raises(ValueError, match=r"0007x3_Mine\.png has the shape"):
        sr.evaluate(folder, photographs, scale=3)
