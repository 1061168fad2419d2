"""Real networks. benchmarks/hosts.py runs the same checks on those from other libraries."""

import json
import os
from pathlib import Path

import pytest
import torch
import torchvision

import attnzoo
from benchmarks.hosts import check_labelled
from tests.helpers import check_host

_DATA = os.environ.get("ATTNZOO_TEST_DATA")
HOSTS = json.loads((Path(_DATA) / "hosts.json").read_text())["hosts"] if _DATA else []
INSTALLED = [host for host in HOSTS if host["imports"][0].split(".")[0] in ("torchvision", "timm", "spandrel")]


@pytest.mark.parametrize("host", INSTALLED, ids=lambda host: host["name"])
def test_labelled_host(host):
    assert check_labelled(host) == (host["channels_first_adds"], host["other_layout_adds"], host["outer_adds"])


@pytest.mark.parametrize(("name", "block", "sites"), [("resnet18", "ca", 8), ("convnext_tiny", "cbam", 18)])
def test_torchvision_classifier(name, block, sites):
    assert check_host(torchvision.models.get_model(name), (torch.randn(2, 3, 64, 64),), block) == sites


def test_detector_needs_no_example():
    options = {"weights_backbone": None, "min_size": 64, "max_size": 64}
    sites = attnzoo.find_sites(torchvision.models.detection.fasterrcnn_resnet50_fpn(**options), "cbam")
    assert len(sites) == 16 and all(site.name.startswith("backbone.body.") and not site.skipped for site in sites)
