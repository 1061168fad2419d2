import pytest

from attnzoo.sr.pairs import find_pairs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DIV2K = """DIV2K_train_HR/0001.png DIV2K_valid_HR/0801.png DIV2K_train_HR_sub/0001_s001.png
    DIV2K_train_LR_bicubic/X2/0001x2.png DIV2K_train_LR_bicubic/X4/0001x4.png DIV2K_train_LR_unknown/X4/0001x4.png
    DIV2K_train_LR_bicubic/X4_sub/0001_s001.png DIV2K_valid_LR_bicubic/X4/0801x4.png"""
SELF_EX = " ".join(
    f"image_SRF_{scale}/img_001_SRF_{scale}_{kind}.png" for scale in (2, 4) for kind in ("HR", "LR", "bicubic", "SRCNN")
)


def unpack(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("names", "high", "low"),
    [
        (DIV2K, "DIV2K_valid_HR/0801.png", "DIV2K_valid_LR_bicubic/X4/0801x4.png"),
        (SELF_EX, "image_SRF_4/img_001_SRF_4_HR.png", "image_SRF_4/img_001_SRF_4_LR.png"),
        (
            SELF_EX.replace("image_SRF_2/", "").replace("image_SRF_4/", ""),
            "img_001_SRF_4_HR.png",
            "img_001_SRF_4_LR.png",
        ),
        ("GTmod12/a.png original/a.png LRbicx2/a.png LRbicx4/a.png", "GTmod12/a.png", "LRbicx4/a.png"),
        ("HR/a.png LR_bicubic/X2/ax2.png LR_bicubic/X4/ax4.png bin/HR/a.pt", "HR/a.png", "LR_bicubic/X4/ax4.png"),
        ("S/S/HR/HR/a.bmp S/S/LR_x4/a.png S/preview.png __MACOSX/S/._a.png", "S/S/HR/HR/a.bmp", None),
        ("S/S/HR/a.bmp S/S/LR_x4/a.png README.txt", "S/S/HR/a.bmp", "S/S/LR_x4/a.png"),
        ("Set5_HR/a.png Set5_LR_x4/a_x4.png", "Set5_HR/a.png", "Set5_LR_x4/a_x4.png"),
        ("X2/HR/a.png X4/HR/a.png X4/LR/a.png", "X4/HR/a.png", "X4/LR/a.png"),
        ("train/gt/a.png train/lq/a.png val/gt/b.png val/lq/b.png", "val/gt/b.png", "val/lq/b.png"),
        ("a.png ax2.png ax4.png", "a.png", "ax4.png"),
        ("Canon_001_HR.png Canon_001_LR4.png", "Canon_001_HR.png", "Canon_001_LR4.png"),
    ],
)
def test_archives_as_they_unpack(names, high, low, tmp_path):
    (pair,) = find_pairs(unpack(tmp_path, names), 4, low and tmp_path)
    assert (pair.high, pair.low) == (tmp_path / high, low and tmp_path / low)


def test_training_takes_the_training_split(tmp_path):
    (pair,) = find_pairs(unpack(tmp_path, DIV2K), 4, tmp_path, training=True)
    assert (pair.high.name, pair.low) == ("0001.png", tmp_path / "DIV2K_train_LR_bicubic/X4/0001x4.png")
    (pair,) = find_pairs(tmp_path / "DIV2K_train_HR_sub", 4, tmp_path / "DIV2K_train_LR_bicubic")
    assert pair.low.parent.name == "X4_sub"


def test_ordinary_names_are_all_kept(tmp_path):
    names = "a.png a_2.png box2.png tide_low.png poster_1920x4.png original/a.png"
    assert len(find_pairs(unpack(tmp_path, names), 4)) == 5


def test_twins_of_one_name_go_by_format(tmp_path):
    unpack(tmp_path, "HR/a.jpg HR/a.png LR/a.jpg LR/a.png")
    assert [(pair.high.name, pair.low.name) for pair in find_pairs(tmp_path, 2, tmp_path)] == [
        ("a.jpg", "a.jpg"),
        ("a.png", "a.png"),
    ]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("HR/a.jpg HR/a.png LR/a.png", r"could be the × 4 twin of a\.jpg or a\.png"),
        ("HR/a.bmp LR/a.jpg LR/a.png", "more than one × 4 twin"),
        ("Set5/HR/a.png Set14/HR/a.png", "among Set14, Set5"),
        ("DIV2K_HR/a.png Flickr2K_HR/a.png", "several folders of high-resolution images"),
        ("LR_bicubic/X4/ax4.png", "holds no high-resolution image"),
        ("HR/a.png LR_bicubic/X2/ax2.png", "holds no × 4 image"),
        ("img_001_SRF_2_HR.png img_001_SRF_3_HR.png", "another scale"),
        ("a.png", "no × 4 twin of a"),
    ],
)
def test_doubt_is_an_error(names, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        find_pairs(unpack(tmp_path, names), 4, tmp_path)
