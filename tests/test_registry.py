import subprocess
import sys

import pytest
import torch
from torch import nn

import attnzoo
from tests.helpers import tiny_resnet


class Halve(nn.Module):
    def __init__(self, channels, factor=0.5):
        super().__init__()
        self.factor = nn.Parameter(torch.full((channels, 1, 1), factor))

    def forward(self, x):
        return x.mul_(self.factor) if not torch.is_grad_enabled() else x * self.factor


@pytest.fixture
def mine(own_registry):
    attnzoo.register("mine")(Halve)


@pytest.mark.parametrize(
    ("block", "options", "error", "message"),
    [
        ("rma", {}, ValueError, "Did you mean 'rema'"),
        ("CBAM", {}, ValueError, "Did you mean 'cbam'"),
        ("rema", {"r": 1}, TypeError, "Did you mean 'R'"),
        ("rema", {"scael": 2}, TypeError, "Did you mean 'scale'"),
        ("rema", {"scale": 1.5}, ValueError, "scale must be an integer of at least 1, got 1.5"),
        ("rema", {"order": "paralel"}, ValueError, "Did you mean 'parallel'"),
        ("rcam", {"scale": 4}, TypeError, "Unknown option 'scale'"),
        ("csam", {"channel": False, "R": 2}, ValueError, "channel=False drops"),
        ("ghost", {"kernels": (2,)}, ValueError, "odd sizes"),
        ("ghost", {"kernels": 3}, ValueError, "sequence"),
        ("ghost", {"stride": 2, "identity": True}, ValueError, "stride=1"),
        ("se", {"identity": "false"}, ValueError, "True or False"),
        ("timm:nope", {}, ValueError, "timm has no attention layer 'nope'"),
        (nn.Identity(), {}, TypeError, "not a Identity instance"),
    ],
)
def test_mistakes_are_named(block, options, error, message):
    with pytest.raises(error, match=message):
        attnzoo.create(block, 8, **options)


def test_registered_block_works_everywhere(mine, tmp_path):
    assert "mine" in attnzoo.list_blocks()
    x = torch.randn(1, 8, 3, 3)
    assert torch.equal(attnzoo.create("mine", 8, factor=0.25)(x), x / 4)
    assert attnzoo.create("mine", 8, dtype=torch.float64).factor.dtype == torch.float64
    with torch.no_grad():
        assert torch.equal(attnzoo.create("mine", 8, identity=True)(x.clone()), x)
    model, image = attnzoo.inject(tiny_resnet(), "mine", identity=False, factor=0.1), torch.randn(1, 3, 5, 5)
    attnzoo.save(model, tmp_path / "mine.safetensors")
    assert torch.equal(attnzoo.load(tiny_resnet(), tmp_path / "mine.safetensors")(image), model(image))


def test_a_name_is_taken_once(mine):
    attnzoo.register("mine")(Halve)
    with pytest.raises(ValueError, match="already names"):
        attnzoo.register("se")(Halve)
    with pytest.raises(ValueError, match="Give the block a name"):
        attnzoo.register(Halve)


def test_every_public_name_resolves():
    assert all(callable(getattr(attnzoo, name)) for name in attnzoo.__all__)


def test_a_first_block_imports_nothing_heavy_and_prints_nothing():
    code = (
        "import sys, attnzoo; assert 'torch' not in sys.modules; attnzoo.create('rema', 8);"
        "assert not {'numba', 'timm', 'fvcore', 'torch._dynamo'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
