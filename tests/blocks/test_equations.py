import copy

import pytest
import timm.layers
import torch
from timm.models.ghostnet import GhostModule

import attnzoo
from tests import literal
from tests.helpers import BLOCKS, FORMATS, laid_out, output_and_gradients, randomise

COUNTS = [
    ("rema", {}, 284_425),
    ("rema", {"R": 0.5}, 121_097),
    ("rema", {"R": 1.2}, 358_741),
    ("rsam", {}, 114_953),
    ("rcam", {}, 169_472),
    ("se", {}, 580),
    ("cbam", {}, 680),
    ("ca", {}, 1_688),
    ("bam", {}, 565),
    ("csam", {}, 679),
    ("ghost", {}, 2_170),
    ("ghost", {"kernels": (3,), "norm": True}, 2_464),
    ("bottleneck_am", {}, 1_173),
    ("eca", {}, 3),
    ("simam", {}, 0),
    ("pa", {}, 4_160),
    ("esa", {}, 11_680),
    ("cca", {}, 580),
    ("triplet", {}, 300),
    ("ema", {}, 48),
    ("gc", {}, 653),
    ("lka", {}, 9_024),
    ("eca", {"kernel": 7}, 7),
]
VARIANTS = [
    *((name, {}) for name in BLOCKS),
    *((name, {"identity": True}) for name in BLOCKS),
    *(("rsam", {"scale": scale, "R": 1.2}) for scale in (1, 3, 4, 5, 8)),
    *(("rema", {"order": o, "identity": i}) for o in ("rsam_rcam", "rcam_rsam") for i in (False, True)),
    ("csam", {"channel": False}),
    ("bottleneck_am", {"dilation": 2, "R": 0.5}),
    ("ema", {"groups": 1}),
    ("ghost", {"kernels": (3,), "norm": True}),
    ("ghost", {"kernels": (1, 7, 3), "out_channels": 29, "stride": 2}),
]
SHAPES = [(2, 20, 5, 7), (1, 3, 1, 1), (3, 37, 9, 1), (1, 16, 1, 40), (2, 1, 6, 6), (1, 32, 18, 35)]
OTHER_RANKS = {1: [(3, 20, 37), (1, 3, 1)], 3: [(2, 6, 3, 4, 5), (1, 3, 1, 1, 1), (1, 5, 9, 1, 2)]}


@pytest.mark.parametrize(("name", "options", "count"), COUNTS)
def test_parameter_count(name, options, count):
    assert sum(p.numel() for p in attnzoo.create(name, 64, **options).parameters()) == count


def assert_literal(name, options, shape, memory_format):
    block = randomise(attnzoo.create(name, shape[1], spatial_dims=len(shape) - 2, dtype=torch.float64, **options))
    twin = copy.deepcopy(block)
    x = laid_out(torch.randn(shape, dtype=torch.float64), memory_format)
    got = output_and_gradients(block, block, x)
    want = output_and_gradients(lambda x: getattr(literal, name)(twin, x), twin, x)
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-9)
    for ours, theirs in zip(block.buffers(), twin.buffers(), strict=True):
        if ours.is_floating_point():
            torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("backend", ["numba", "auto", "reference"])
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_output_and_gradients_match_the_equations(name, options, backend):
    with attnzoo.backend(backend):
        for shape in SHAPES:
            for memory_format in FORMATS:
                assert_literal(name, options, shape, memory_format)


@pytest.mark.parametrize("backend", ["numba", "reference"])
@pytest.mark.parametrize("dims", OTHER_RANKS)
@pytest.mark.parametrize(("name", "options"), [v for v in VARIANTS if v[1].get("scale", 1) <= 4], ids=str)
def test_signals_and_volumes_match_the_equations(name, options, dims, backend):
    with attnzoo.backend(backend):
        for shape in OTHER_RANKS[dims]:
            for memory_format in FORMATS:
                assert_literal(name, options, shape, memory_format)


@pytest.mark.parametrize("name", ["cbam", "ghost", "esa"])
@pytest.mark.parametrize("shape", [(19, 5, 300), (1, 3, 16, 19, 33)])
def test_signals_and_volumes_of_several_tiles(name, shape, kernels_everywhere):
    for memory_format in FORMATS:
        assert_literal(name, {}, shape, memory_format)


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("name", BLOCKS)
def test_maps_large_enough_to_be_split_among_threads(name, memory_format):
    assert_literal(name, {}, (1, 19, 131, 167), memory_format)


def test_se_equals_timm():
    theirs = randomise(timm.layers.SEModule(64, rd_channels=4))
    ours = attnzoo.SE(64)
    ours.mlp.load_state_dict({key: value.squeeze() for key, value in theirs.state_dict().items()})
    x = torch.randn(2, 64, 9, 7)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("out_channels", "stride"), [(64, 1), (24, 2)])
def test_ghost_equals_timm(out_channels, stride, training, kernels_everywhere):
    theirs = randomise(GhostModule(64, out_channels, stride=stride)).train(training)
    ours = attnzoo.Ghost(64, out_channels=out_channels, stride=stride, kernels=(3,), norm=True).train(training)
    for index, (conv, part) in enumerate(
        [(ours.primary, theirs.primary_conv), (ours.cheap[0], theirs.cheap_operation)]
    ):
        conv.load_state_dict(part[0].state_dict())
        ours.norms[index].load_state_dict(part[1].state_dict())
    x = torch.randn(2, 64, 9, 7)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    ("name", "channels", "R", "layer", "width"),
    [
        ("rsam", 100, 0.29, "main.conv", 29),
        ("rsam", 3, 0.01, "main.conv", 1),
        ("se", 64, 0.001, "mlp.fc1", 4),
        ("se", 3, 0.001, "mlp.fc1", 3),
        ("se", 64, 3, "mlp.fc1", 192),
        ("ca", 3, 0.001, "reduce", 8),
    ],
)
def test_elastic_width(name, channels, R, layer, width):
    assert len(attnzoo.create(name, channels, R=R).get_submodule(layer).weight) == width
