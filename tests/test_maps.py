import numpy as np
import pytest
import timm.layers
import torch
from torch import nn

import attnzoo
from attnzoo.maps.plots import plot_maps
from tests.helpers import BLOCKS, inject_random, randomise, snapshot, tiny_resnet


@pytest.mark.parametrize("identity", [False, True])
@pytest.mark.parametrize("name", ["se", "cbam", "ca", "bam", "csam", "rcam", "eca", "cca", "pa", "esa", "lka"])
def test_the_gates_are_what_the_block_multiplies_by(name, identity):
    block, x = randomise(attnzoo.create(name, 8, identity=identity)).eval(), torch.randn(2, 8, 5, 6)
    product = x
    for gate in attnzoo.attention_maps(block, x)[""].values():
        product = product * gate
    torch.testing.assert_close(product, block(x))


def test_every_block_with_a_gate_is_drawn(tmp_path):
    model = nn.Sequential(*(attnzoo.create(name, 8) for name in BLOCKS)).train()
    before = snapshot(model)
    maps = attnzoo.attention_maps(model, torch.randn(1, 8, 6, 7))
    assert snapshot(model) == before
    assert [BLOCKS[int(path)] for path in maps] == [name for name in BLOCKS if name != "ghost"]
    assert list(maps[str(BLOCKS.index("rema"))]) == [
        "rcam.channel_gate",
        "rsam.main.gate",
        "rsam.up.gate",
        "rsam.down.gate",
    ]
    plot_maps(maps, np.zeros((6, 7, 3)), tmp_path / "maps.pdf")
    assert (tmp_path / "maps.pdf").read_bytes().startswith(b"%PDF")


def test_timm_layers():
    x = torch.randn(1, 3, 6, 6)
    assert isinstance(attnzoo.create("timm:eca", 8), timm.layers.EcaModule)
    host = tiny_resnet()
    before = host(x)
    assert torch.equal(attnzoo.inject(host, "timm:cbam", rd_ratio=0.5)(x), before)
    maps = attnzoo.attention_maps(inject_random(tiny_resnet(), "timm:se"), x)
    assert [gate.shape for gates in maps.values() for gate in gates.values()] == [(1, 8, 1, 1)] * 2
    with pytest.raises(TypeError, match="Unknown option 'ratio'"):
        attnzoo.create("timm:ese", 8, ratio=2)
    with pytest.raises(ValueError, match="No attention gate ran"):
        attnzoo.attention_maps(tiny_resnet(), x)
