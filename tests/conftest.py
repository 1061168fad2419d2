import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from attnzoo.primitives import conv3, enlarged, layout, pointwise, routing, stencil

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def kernels_everywhere(monkeypatch):
    """Small test maps take the paths that large ones do."""
    monkeypatch.setattr(routing, "SMALLEST_MAP", 1)
    for primitive in (conv3, enlarged, layout, pointwise, stencil):
        monkeypatch.setattr(primitive, "_pays", lambda *_: True)


@pytest.fixture(scope="session")
def data():
    """The folder of reference data that docs/contributing.md describes."""
    if not os.environ.get("ATTNZOO_TEST_DATA"):
        pytest.skip("ATTNZOO_TEST_DATA is not set")
    return Path(os.environ["ATTNZOO_TEST_DATA"])
