"""The Python snippets of release 0.1's documentation, copied unchanged, still run."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch

import attnzoo
from attnzoo import sr
from tests.variants import slow

PAGES = Path(__file__).parent / "docs-0.1"


@pytest.mark.parametrize("page", [slow("benchmarks.md"), slow("injection.md"), "profiling.md"])
def test_page(page, run_page):
    run_page(PAGES / page)


@pytest.mark.download
def test_readme(run_page):
    assert len(attnzoo.injected(run_page(PAGES / "README.md")["model"])) == 8


def test_blocks_and_the_users_own(run_page):
    run_page(PAGES / "blocks.md")
    runpy.run_path("my_blocks.py")
    x = torch.randn(1, 4, 5, 6)
    assert torch.equal(attnzoo.create("mine", 4, identity=True)(x), x)


def test_super_resolution(run_page):
    Path("runs/first").mkdir(parents=True)
    shutil.copy(PAGES.parent / "run_folder-v1/stopped/best.safetensors", "runs/first")
    assert isinstance(run_page(PAGES / "super-resolution.md")["untrained"], sr.Network)
