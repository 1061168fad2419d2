"""Hosts that differ by one detail from those in test_grids.py and test_placement.py."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import attnzoo
from tests.helpers import tiny_resnet
from tests.injection.test_sites import Net, carriers, conv


def token_host(arrange=lambda tokens: tokens):
    body = Net(lambda m, x: x + m.mlp(x), mlp=nn.Linear(4, 4))
    return Net(lambda m, x: m.body(arrange(m.embed(x).flatten(2).mT)), embed=nn.Conv2d(3, 4, 2, 2), body=body)


def maps_seen(model):
    attnzoo.inject(model, "cbam", example_input=(1, 3, 8, 8))
    seen, (block,) = [], attnzoo.injected(model).values()
    block.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    return seen


def test_tokens_of_padding_lie_outside_the_grid():
    model, x = token_host(lambda tokens: F.pad(tokens, (0, 0, 1, 2))), torch.randn(1, 3, 6, 10)
    seen = maps_seen(model)
    model(x)
    mlp = model.body.mlp
    torch.testing.assert_close(seen, [F.conv2d(model.embed(x), mlp.weight[..., None, None], mlp.bias)])


def test_a_map_that_passed_a_disabled_block_is_not_waiting():
    model = token_host()
    seen = maps_seen(model)
    with attnzoo.disabled(model):
        model.body(model.embed(torch.randn(1, 3, 4, 12)).flatten(2).mT)
    model.body(model.embed(torch.randn(1, 3, 12, 4)).flatten(2).mT)
    assert [x.shape for x in seen] == [(1, 4, 6, 2)]


def test_a_strided_choice_of_rows_and_columns_is_a_smaller_grid():
    model = token_host()
    model.function = lambda m, x: m.body(m.embed(x)[..., ::2, ::2].flatten(2).mT)
    seen = maps_seen(model)
    model(torch.randn(1, 3, 10, 14))
    assert [x.shape for x in seen] == [(1, 4, 3, 4)]


@pytest.mark.parametrize(("stem", "below", "is_skip"), [(1, 2, True), (1, 1, False), (0, 2, False)])
def test_a_pooling_head_and_the_raw_input_are_no_skips(stem, below, is_skip):
    def forward(m, x):
        x = m.stem(x)
        return m.head(torch.cat([x, F.interpolate(m.below(F.avg_pool2d(x, 2)), scale_factor=2)], 1))

    layers = {
        name: nn.Sequential(*(conv() for _ in range(count))) for name, count in (("stem", stem), ("below", below))
    }
    model = Net(forward, **layers, head=nn.Conv2d(8, 4, 1))
    sites = attnzoo.find_sites(model, "se", where="skip", example_input=(1, 4, 8, 8))
    assert [(site.before, site.channels) for site in sites] == [("head", 4)] * is_skip


@pytest.mark.parametrize("exclude", ["body.0", "body.0.bn"])
def test_excluding_the_adding_module_or_the_layer_before_the_block(exclude):
    assert carriers(tiny_resnet(), exclude=exclude) == ["body.1.bn"]
