"""The documentation's snippets and the quick examples run."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_snippets(page, run_page):
    run_page(page)


@every_page
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("paper_tables", r"ab_1  22\.89  22\.89"),
        ("ablations", "rema6-inception-x4"),
        pytest.param(
            "segment_3d",
            r"Dice after: 0\.9",
            marks=[pytest.mark.slow, pytest.mark.skipif(not find_spec("monai"), reason="no MONAI")],
        ),
        pytest.param("finetune", r"After: ((?:9\d|100)%)\nReloaded: \1", marks=pytest.mark.download),
    ],
)
def test_example(name, expected, tmp_path, request):
    if request.node.get_closest_marker("download"):
        request.getfixturevalue("resnet18_weights")
    result = subprocess.run(
        [sys.executable, ROOT / f"examples/{name}.py"], capture_output=True, text=True, cwd=tmp_path
    )
    assert result.returncode == 0 and re.search(expected, result.stdout), result.stdout + result.stderr
