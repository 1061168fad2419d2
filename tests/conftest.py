import os
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

import attnzoo
from attnzoo import registry
from attnzoo.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


if os.environ.get("PYTEST_XDIST_WORKER"):  # workers that each took every core would spin against each other
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def kernels_everywhere():
    """Small test maps take the paths that large ones do."""
    with attnzoo.backend("numba"):
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of reference data that docs/contributing.md describes."""
    if not os.environ.get("ATTNZOO_TEST_DATA"):
        pytest.skip("ATTNZOO_TEST_DATA is not set")
    return Path(os.environ["ATTNZOO_TEST_DATA"])


@pytest.fixture(scope="session")
def resnet18_weights():
    """Decides, before any of our code runs, whether pretrained weights can be had. Later failures are real."""
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download the weights: {error}")


@pytest.fixture
def own_registry(monkeypatch):
    """Blocks that a test registers are forgotten afterwards."""
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))


@pytest.fixture
def run_page(request, tmp_path, monkeypatch, own_registry):
    """Runs a page's Python and console blocks in order. One that starts with `# name.py` is saved as that file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(page):
        blocks = re.findall(r"```(python|console)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        if any("pretrained=True" in code for _, code in blocks):
            request.getfixturevalue("resnet18_weights")
        names = {}
        for language, code in blocks:
            if language == "console":
                for line in re.findall(r"^\$ attnzoo (.*)", code, re.MULTILINE):
                    assert main(shlex.split(line, comments=True)) == 0, line
            elif file := re.match(r"# (\w+\.py)\n", code):
                Path(file[1]).write_text(code, encoding="utf-8")
            else:
                exec(compile(code, page.name, "exec"), names)
        return names

    return run


@pytest.fixture(scope="session")
def photographs(tmp_path_factory):
    """A folder of small real photographs, one of them grey."""
    import skimage.data

    folder = tmp_path_factory.mktemp("photographs")
    sources = [skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee(), skimage.data.camera()]
    for index in range(8):
        top = 60 + 90 * (index // 4)
        Image.fromarray(np.asarray(sources[index % 4][top : top + 70 + index, 170:251])).save(
            folder / f"{index:04}.png"
        )
    return folder
