import shutil

import numpy as np
import pytest
import pyvips
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from torch import nn

from attnzoo import sr
from attnzoo.sr import images


class Nearest(nn.Upsample):
    """Its result can be checked exactly."""

    def __init__(self):
        super().__init__(scale_factor=2)
        self.scale = 2


def as_seen(path):
    """How Pillow shows a file: upright, on white, 8-bit RGB."""
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I"):
        grey, transparent = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray((np.where(grey == transparent, 65535, grey) >> 8).astype(np.uint8))
    return (
        np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")))[..., :3] * 1.0
    )


def test_reference_files_look_like_their_input(data, tmp_path):
    written = 0
    for folder in ("exif", "pillow", "pngsuite"):
        for outcome in sr.upscale_files(Nearest(), data / "images" / folder, tmp_path / folder):
            assert outcome.status == ("skipped" if outcome.source.name == "LICENSE" else "written"), outcome
            if outcome.target:
                seen = as_seen(outcome.target)
                error = abs(
                    (seen[::2, ::2] + seen[1::2, ::2] + seen[::2, 1::2] + seen[1::2, 1::2]) / 4
                    - as_seen(outcome.source)
                )
                # Alpha is enlarged bicubically, whatever the model.
                inexact = outcome.target.suffix in (".jpg", ".gif") or images.read(outcome.source).has_alpha
                assert error.mean() < (3 if inexact else 0.6), outcome
                assert images.read(outcome.target).pixels.dtype == images.read(outcome.source).pixels.dtype
                written += 1
    assert written == len([path for path in (data / "images").glob("*/*") if path.name != "LICENSE"])


@pytest.mark.parametrize("suffix", [".png", ".TIF"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_depth_and_channels_are_kept(channels, dtype, suffix, tmp_path):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (5, 7, channels), dtype)
    if channels in (2, 4):
        pixels[..., -1] = 200
    meaning = {(True, 1): "b-w", (True, 2): "grey16", (False, 1): "srgb", (False, 2): "rgb16"}
    source = pyvips.Image.new_from_array(pixels, interpretation=meaning[channels < 3, pixels.itemsize])
    source.write_to_file(str(tmp_path / f"in{suffix}"))
    sr.upscale_files(Nearest(), tmp_path / f"in{suffix}", tmp_path / f"out{suffix}")
    result = np.atleast_3d(pyvips.Image.new_from_file(str(tmp_path / f"out{suffix}")).numpy())
    assert result.dtype == dtype and np.array_equal(result, pixels.repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".webp"])
@pytest.mark.parametrize("kind", ["rotated", "cmyk", "palette", "deep", "alpha"])
def test_any_input_to_any_format(kind, suffix, photographs, tmp_path):
    image, source = Image.open(photographs / "0000.png"), tmp_path / "in[1].png"
    if kind == "rotated":
        exif = image.getexif()
        exif[0x0112] = 6
        image.save(source := source.with_suffix(".jpg"), exif=exif)
    elif kind == "cmyk":
        image.convert("CMYK").save(source := source.with_suffix(".jpg"))
    elif kind == "deep":
        Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257).save(source)
    else:
        if kind == "alpha":
            image.putalpha(100)
        (image.quantize() if kind == "palette" else image).save(source)
    (outcome,) = sr.upscale_files(Nearest(), source, tmp_path / f"out{suffix}")
    assert abs(as_seen(outcome.target) - as_seen(source).repeat(2, 0).repeat(2, 1)).mean() < 2
    assert ("on white" in outcome.message) == (kind == "alpha" and suffix in (".jpg", ".bmp"))


def test_colour_profile_is_kept(photographs, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.open(photographs / "0000.png").save(tmp_path / "in.jpg", icc_profile=profile)
    sr.upscale_files(Nearest(), tmp_path / "in.jpg", tmp_path / "out.png")
    assert Image.open(tmp_path / "out.png").info["icc_profile"] == profile


def test_hidden_colours_do_not_bleed():
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[:, :4], pixels[:, 4:] = (255, 0, 0, 255), (0, 255, 0, 0)
    result = sr.upscale(sr.Bicubic(4), pixels)
    assert result[result[..., 3] > 0, 1].max() == 0


@given(height=st.integers(1, 400), width=st.integers(1, 400), tile=st.integers(96, 200))
def test_tiles_leave_no_trace_in_a_local_model(height, width, tile):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width), np.uint8)
    model, seen = sr.Bicubic(2), []
    whole = sr.upscale(model, pixels, tile=0)
    model.register_forward_pre_hook(lambda _, args: seen.append(max(args[0].shape[2:])))
    assert np.array_equal(sr.upscale(model, pixels, tile=tile), whole) and max(seen) <= tile


def test_global_pooling_leaves_no_seam():
    class Pooled(Nearest):
        def forward(self, x):
            return super().forward(x.mean((2, 3), keepdim=True).expand_as(x))

    ramp = np.tile(np.linspace(0, 255, 400).astype(np.uint8), (3, 1))
    row = sr.upscale(Pooled(), ramp, tile=120)[0].astype(int)
    assert np.ptp(row) > 150 and abs(np.diff(row)).max() <= 2


def test_bad_files_are_named_and_the_rest_go_on(photographs, tmp_path):
    source = shutil.copytree(photographs, tmp_path / "in")
    (source / "0001.png").write_bytes((source / "0001.png").read_bytes()[:-2000])
    (source / "0002.png").write_text("not an image")
    (source / "notes.txt").touch()
    frames = [Image.new("L", (4, 4), shade) for shade in (0, 255)]
    frames[0].save(source / "moving.gif", save_all=True, append_images=frames[1:])
    Image.new("L", (200, 200)).save(source / "large.png")
    outcomes = {o.source.name: o for o in sr.upscale_files(Nearest(), source, tmp_path / "out", max_pixels=10_000)}
    failed = {"0001.png": "damaged", "0002.png": "damaged", "moving.gif": "2 frames", "large.png": "over the limit"}
    assert {name for name, outcome in outcomes.items() if outcome.status == "failed"} == set(failed)
    assert all(name in outcomes[name].message and cause in outcomes[name].message for name, cause in failed.items())
    assert outcomes["notes.txt"].status == "skipped" and len(list((tmp_path / "out").iterdir())) == 6


def test_nothing_is_overwritten(photographs, tmp_path):
    source = shutil.copytree(photographs, tmp_path / "in")
    (tmp_path / "link.png").symlink_to(source / "0000.png")
    for pair in ((source, source), (source / "0000.png", source), (source / "0000.png", tmp_path / "link.png")):
        with pytest.raises(ValueError, match="is an input"):
            sr.upscale_files(Nearest(), *pair, overwrite=True)
    sr.upscale_files(Nearest(), source, tmp_path / "out")
    with pytest.raises(FileExistsError, match="--overwrite"):
        sr.upscale_files(Nearest(), source, tmp_path / "out")
    shutil.copy(source / "0000.png", source / "0000.tif")
    with pytest.raises(ValueError, match="2 inputs would all become"):
        sr.upscale_files(Nearest(), source, tmp_path / "other", suffix="png")
    assert all((source / path.name).read_bytes() == path.read_bytes() for path in photographs.iterdir())


@pytest.mark.parametrize("image", [np.zeros((4, 4, 3)), torch.zeros(4, 4, 3), np.zeros((3, 8, 8), np.uint8)])
def test_wrong_arrays(image):
    with pytest.raises(ValueError, match="image must be"):
        sr.upscale(Nearest(), image)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("CUDNN_STATUS_ALLOC_FAILED"), MemoryError()]
)
def test_image_that_exhausts_memory_is_marked_and_the_rest_go_on(error, photographs, tmp_path):
    class Hungry(Nearest):
        def forward(self, x):
            if x.shape[2] == 72:
                raise self.error
            return super().forward(x)

    model = Hungry()
    model.error = error
    outcomes = sr.upscale_files(model, photographs, tmp_path)
    assert [outcome.status for outcome in outcomes] == ["written"] * 2 + ["failed"] + ["written"] * 5
    assert "Lower --tile" in outcomes[2].message
    model.error = RuntimeError("a bug")
    with pytest.raises(RuntimeError, match="a bug"):
        sr.upscale_files(model, photographs, tmp_path, overwrite=True)
