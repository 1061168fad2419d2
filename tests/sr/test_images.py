import struct
from pathlib import Path

import numpy as np
import psutil
import pytest
import pyvips
import skimage.data
import tifffile
from PIL import Image, PngImagePlugin

from attnzoo import sr
from attnzoo.sr import images

PHOTO = skimage.data.astronaut()[::2, ::2][:, :200].copy()
RED = (230, 30, 30)


def enlarge(source, target):
    (outcome,) = sr.upscale_files(sr.Bicubic(2), source, target)
    return outcome


def png_with(path, colour, **chunks):
    info = PngImagePlugin.PngInfo()
    for name, values in chunks.items():
        info.add(name.encode(), b"".join(struct.pack(">I", round(value * 1e5)) for value in values))
    Image.new("RGB", (8, 8), colour).save(path, pnginfo=info)
    return path


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_damaged_jpeg_is_refused(mode, progressive, tmp_path):
    Image.fromarray(PHOTO).convert(mode).save(path := tmp_path / "a.jpg", quality=90, progressive=progressive)
    data, noise = path.read_bytes(), np.random.default_rng(0).bytes(700)
    for start in (len(data) // 3, len(data) // 2):
        for middle in (bytes(4096), noise, bytes(len(data) - start - 2)):
            path.write_bytes(data[:start] + middle + data[start + len(middle) :])
            with pytest.raises(ValueError, match=r"a\.jpg is damaged"):
                images.read(path)
        path.write_bytes(data[:start] + b"\xff\xd9")
        with pytest.raises(ValueError, match="is damaged"):
            images.read(path)


def test_harmless_jpeg_quirks_are_read(tmp_path):
    Image.fromarray(PHOTO).save(path := tmp_path / "a.jfif", "JPEG")
    data, want = path.read_bytes(), images.read(path).pixels
    scan = data.index(b"\xff\xda")
    quirks = {
        "padded data": data[:-2] + bytes(40) + data[-2:],
        "gap in the header": data[:scan] + b"ab" + data[scan:],
        "trailer": data + b"video" * 99,
        "scan parameters": data[: scan + 12] + b"\0" + data[scan + 13 :],
    }
    for name, quirky in quirks.items():
        path.write_bytes(quirky)
        assert np.array_equal(images.read(path).pixels, want), name


@pytest.mark.parametrize("suffix", [".png", ".webp", ".avif", ".tif"])
def test_several_frames_are_refused(suffix, tmp_path):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    first.save(path := tmp_path / f"a{suffix}", save_all=True, append_images=[second])
    with pytest.raises(ValueError, match="frames or pages"):
        images.read(path)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.avif", "RGB", {"quality": 95, "speed": 10}),
        pytest.param(
            "a.tif", "YCbCr", {}, marks=pytest.mark.skipif(Image.__version__ < "13", reason="needs Pillow 13")
        ),
        ("a.tif", "YCbCr", {"compression": "tiff_lzw"}),
        ("a.tif", "YCbCr", {"compression": "jpeg", "quality": 95}),
        ("a.tif", "LAB", {}),
        ("a.tif", "LAB", {"compression": "tiff_lzw"}),
        ("really_a_png.bmp", "RGB", {"format": "PNG"}),
    ],
)
def test_other_encodings_give_the_same_colours(name, mode, options, tmp_path):
    Image.fromarray(PHOTO).convert(mode).save(tmp_path / name, **options)
    assert abs(images.read(tmp_path / name).pixels * 1.0 - PHOTO).mean() < 3


def test_png_with_much_metadata(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_text("history", "edited " * 300_000, zip=True)
    Image.fromarray(PHOTO).save(tmp_path / "a.png", pnginfo=info)
    assert np.array_equal(images.read(tmp_path / "a.png").pixels, PHOTO)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp", ".avif", ".bmp"])
def test_file_cut_short_is_named(suffix, tmp_path):
    Image.fromarray(PHOTO[:64, :64]).save(path := tmp_path / f"a{suffix}")
    data = path.read_bytes()
    for size in (0, 3, 9, 40, len(data) // 2):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=f"a{suffix} is damaged"):
            images.read(path)


@pytest.mark.parametrize("tile", [None, (64, 64)])
def test_tiff_with_private_tags_is_read_whole_or_refused(tile, tmp_path):
    tags = [(33550, "d", 3, (1, 1, 0), True), (65000, "s", 0, "x", True)]
    tifffile.imwrite(path := tmp_path / "a.tif", PHOTO, tile=tile, compression="zlib", extratags=tags)
    assert np.array_equal(images.read(path).pixels, PHOTO)
    path.write_bytes(path.read_bytes()[:-9000])
    with pytest.raises(ValueError, match="is damaged"):
        images.read(path)


def test_png_with_a_hole_is_refused(tmp_path):
    Image.fromarray(PHOTO).save(path := tmp_path / "a.png")
    data = path.read_bytes()
    for start in range(5000, len(data) - 600, 9000):
        path.write_bytes(data[:start] + bytes(512) + data[start + 512 :])
        with pytest.raises(ValueError, match="is damaged"):
            images.read(path)


def test_deep_lab_tiff(tmp_path):
    lab = pyvips.Image.new_from_array(PHOTO, interpretation="srgb").icc_import(input_profile="srgb")
    lab.colourspace("labs").tiffsave(str(tmp_path / "a.tif"))
    assert abs(images.read(tmp_path / "a.tif").pixels / 257 - PHOTO).mean() < 0.5


@pytest.mark.parametrize("order", [1, -1])
def test_tiff_thumbnail_is_passed_over(order, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for pixels, reduced in [(PHOTO, 0), (PHOTO[::8, ::8], 1)][::order]:
            file.write(pixels, subfiletype=reduced)
    assert np.array_equal(images.read(tmp_path / "a.tif").pixels, PHOTO)


@pytest.mark.parametrize("suffix", [".bmp", ".gif"])
def test_colours_survive_a_format_without_profiles(suffix, tmp_path):
    wide = pyvips.Image.new_from_array(np.full((8, 8, 3), RED, np.uint8), interpretation="srgb").icc_transform("p3")
    wide.pngsave(str(tmp_path / "profile.png"))
    p3 = (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
    png_with(tmp_path / "primaries.png", tuple(wide.numpy()[0, 0]), cHRM=p3)
    for name in ("profile", "primaries"):
        outcome = enlarge(tmp_path / f"{name}.png", tmp_path / f"{name}{suffix}")
        assert Image.open(outcome.target).convert("RGB").getpixel((4, 4)) == pytest.approx(RED, abs=3)
        assert "converted to sRGB" in outcome.message


def test_gamma_is_kept_or_applied(tmp_path):
    source = png_with(tmp_path / "linear.png", (128, 55, 0), gAMA=[1])
    kept = Image.open(enlarge(source, tmp_path / "a.png").target)
    assert kept.info["gamma"] == 1 and kept.getpixel((4, 4)) == (128, 55, 0)
    assert Image.open(enlarge(source, tmp_path / "a.tif").target).getpixel((4, 4)) == (188, 128, 0)
    usual = enlarge(png_with(tmp_path / "usual.png", (9, 55, 0), gAMA=[0.45455]), tmp_path / "b.tif")
    assert Image.open(usual.target).getpixel((4, 4)) == (9, 55, 0) and not usual.message


@pytest.mark.parametrize("target", [".png", ".jpg", ".tif", ".bmp"])
@pytest.mark.parametrize("source", [".png", ".jpg", ".tif", ".bmp"])
def test_resolution_is_kept(source, target, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / f"in{source}", dpi=(300, 300))
    written = Image.open(enlarge(tmp_path / f"in{source}", tmp_path / f"out{target}").target)
    assert tuple(map(float, written.info["dpi"])) == pytest.approx((300, 300), abs=0.1)


def test_what_a_format_loses_is_told(tmp_path):
    Image.new("RGBA", (8, 8), (200, 0, 0, 100)).save(tmp_path / "alpha.png")
    Image.fromarray(np.full((8, 8), 999, np.uint16)).save(tmp_path / "deep.png")
    assert "no partial transparency" in enlarge(tmp_path / "alpha.png", tmp_path / "a.gif").message
    assert enlarge(tmp_path / "deep.png", tmp_path / "a.bmp").message == "reduced to 8 bits"


@pytest.mark.parametrize(("suffix", "width"), [(".webp", 8192), (".avif", 8193), (".jpg", 32751), (".gif", 32768)])
def test_result_too_large_for_its_format_is_refused_before_the_network_runs(suffix, width, tmp_path):
    Image.new("L", (width, 1)).save(tmp_path / "wide.png")
    model = sr.Bicubic(2)
    model.register_forward_hook(lambda *_: pytest.fail("the network ran"))
    (outcome,) = sr.upscale_files(model, tmp_path / "wide.png", tmp_path / f"out{suffix}")
    assert outcome.status == "failed" and "holds at most" in outcome.message


def test_no_file_is_open_or_mapped_when_it_is_replaced(photographs, tmp_path, monkeypatch):
    replace, process, replaced, held = Path.replace, psutil.Process(), set(), []

    def as_on_windows(source, target):
        in_use = {file.path for file in process.open_files()}
        in_use |= {region.path for region in getattr(process, "memory_maps", list)()}
        held.extend(in_use & {str(source.resolve()), str(target.resolve())})
        replaced.add(target.suffix)
        return replace(source, target)

    def train(**changes):
        model = {"scale": 2, "channels": 4, "blocks": 1}
        sr.train("tiny_sr", photographs, tmp_path / "run", model_options=model, steps=2, validate_steps=1, **changes)

    rate = sr.Recipe.rate
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sr.Recipe, "rate", lambda recipe, step: rate(recipe, step) / (1 - step))
        train()
    monkeypatch.setattr(Path, "replace", as_on_windows)
    train(resume=True)
    sr.save_model(sr.load_model(tmp_path / "run/last.safetensors"), tmp_path / "run/last.safetensors")
    for suffix in images.SUFFIXES:
        assert enlarge(photographs / "0000.png", tmp_path / f"a{suffix}").status == "written"
    assert not held and replaced >= {".safetensors", *images.SUFFIXES}
