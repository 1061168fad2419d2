"""Hooks on a block's layers run, as they would on any module's."""

import pytest
import torch
from torch import nn

from tests.helpers import BLOCKS, pair, sample

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
@pytest.mark.parametrize("name", BLOCKS)
def test_every_layer_with_weights_is_called(name, kind, kernels_everywhere):
    block, _ = pair(name)
    layers = {path: layer for path, layer in block.named_modules() if hasattr(layer, "weight")}
    called = set()
    for path, layer in layers.items():
        getattr(layer, f"register_{kind}_hook")(lambda *_, path=path: called.add(path))
    block(sample().requires_grad_()).sum().backward()
    assert called == set(layers)


@pytest.mark.parametrize("name", BLOCKS)
def test_what_a_hook_keeps_is_the_layers_own_result(name, kernels_everywhere):
    block, _ = pair(name)
    kept = []
    for layer in block.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear):
            layer.register_forward_hook(lambda layer, args, y: kept.append((y, y.clone())))
    with torch.no_grad():
        block(sample())
    assert all(torch.equal(now, then) for now, then in kept)
