"""The documentation's snippets and the quick examples run."""

import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from attnzoo import registry
from attnzoo.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_snippets(page, tmp_path, monkeypatch):
    """A Python block that starts with `# name.py` is saved as that file. Other blocks run in order."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = {}
    for language, code in re.findall(r"```(python|console)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        if language == "console":
            for line in re.findall(r"^\$ attnzoo (.*)", code, re.MULTILINE):
                assert main(shlex.split(line, comments=True)) == 0, line
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        else:
            try:
                exec(compile(code, page.name, "exec"), names)
            except OSError as error:
                if "pretrained=True" not in code:
                    raise
                pytest.skip(f"cannot download the weights: {error}")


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
            "segment_3d", r"Dice after: 0\.9", marks=pytest.mark.skipif(not find_spec("monai"), reason="no MONAI")
        ),
        pytest.param("finetune", r"After: ((?:9\d|100)%)\nReloaded: \1", marks=pytest.mark.download),
    ],
)
def test_example(name, expected, tmp_path):
    result = subprocess.run(
        [sys.executable, ROOT / f"examples/{name}.py"], capture_output=True, text=True, cwd=tmp_path
    )
    if result.returncode and "huggingface_hub" in result.stderr:
        pytest.skip("cannot download the weights")
    assert result.returncode == 0 and re.search(expected, result.stdout), result.stdout + result.stderr
