import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

import attnzoo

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
