"""Signals and volumes in the tools around the blocks."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import attnzoo
from attnzoo import registry
from tests.helpers import BLOCKS, EXACT, FORMATS, laid_out, output_and_gradients, pair, sample

SHAPES = {1: ((2, 6, 17), (3, 6, 24)), 3: ((2, 6, 4, 5, 6), (3, 6, 7, 4, 9))}
other_ranks = pytest.mark.parametrize("dims", SHAPES)


@other_ranks
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", BLOCKS)
def test_traces_hold_for_other_sizes(name, dims):
    (block, equations), (x, other) = pair(name, spatial_dims=dims), (sample(*shape) for shape in SHAPES[dims])
    for traced in torch.fx.symbolic_trace(block), torch.jit.trace(block, x, check_trace=False):
        torch.testing.assert_close(traced(other), equations(other), **EXACT)


def test_volumes_compile_whole_and_export():
    model = nn.Sequential(*(pair(name, spatial_dims=3)[0] for name in ("rsam", "ca", "ema")))
    x = sample(*SHAPES[3][0])
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


@other_ranks
@pytest.mark.parametrize("name", BLOCKS)
def test_the_profiler_counts_the_products_of_the_equations(name, dims):
    (block, equations), shape = pair(name, dtype=torch.float32, spatial_dims=dims), SHAPES[dims][0]
    with FlopCounterMode(display=False) as counter:
        equations(torch.randn(shape))
    report = attnzoo.profile(block, shape)
    assert 2 * report.macs == counter.get_total_flops()
    assert not report.uncounted


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("name", ["rcam", "rsam", "cbam", "ghost", "esa"])
@pytest.mark.parametrize("depth", [1, 2, 4])
def test_volumes_thinner_than_a_kernel_train_in_bfloat16(name, depth, memory_format):
    """Torch's own weight gradients are wrong there."""
    block, _ = pair(name, 8, torch.float32, spatial_dims=3)
    x = laid_out(torch.randn(2, 8, depth, 8, 22), memory_format)
    in_bf16 = torch.autocast("cpu", torch.bfloat16)(lambda x: block(x).float())
    got, want = (torch.cat([g.flatten() for g in output_and_gradients(f, block, x, x)[2:]]) for f in (in_bf16, block))
    assert (got - want).norm() < 0.1 * want.norm()


@other_ranks
def test_ghostify(dims):
    conv = {1: nn.Conv1d, 3: nn.Conv3d}[dims]
    model = nn.Sequential(conv(6, 8, 3, padding=1), conv(8, 10, 3, 2, 1), conv(10, 8, 3, padding=2, dilation=2))
    x = torch.randn(SHAPES[dims][1])
    ghosted = attnzoo.ghostify(copy.deepcopy(model), norm=True)
    assert [type(layer) for layer in ghosted] == [conv, attnzoo.Ghost, conv]
    assert ghosted(x).shape == model(x).shape


def test_benchmark_builds_blocks_for_each_rank():
    seen = set()

    def watched(channels, spatial_dims):
        block = attnzoo.CBAM(channels, spatial_dims=spatial_dims)
        block.register_forward_pre_hook(lambda _, args: seen.add((args[0].ndim, args[0].stride(1) == 1)))
        return block

    timings = attnzoo.benchmark(watched, [(2, 4, 9), (2, 4, 3, 3, 3)], modes="inference", seconds=0.001, device="cpu")
    assert len(timings.rows) == 4 and seen == {(3, False), (3, True), (5, False), (5, True)}


class Told(nn.Identity):
    def __init__(self, channels, spatial_dims):
        super().__init__()
        self.told = spatial_dims


class ToldOfSome(Told):
    ranks = (1, 3)


class Volumetric(nn.Identity):
    ranks = (3,)


class Pooling(nn.Identity):
    needs_2d = False


@pytest.mark.parametrize(
    ("factory", "ranks", "spatial"),
    [
        (Told, {1, 2, 3}, True),
        (ToldOfSome, {1, 3}, True),
        (Volumetric, {3}, True),
        (Pooling, {2}, False),
        (lambda channels: nn.Identity(), {2}, True),
        (functools.partial(attnzoo.SE, R=1), {1, 2, 3}, False),
        (functools.partial(attnzoo.CBAM, spatial_dims=3), {3}, True),
    ],
)
def test_a_block_declares_its_ranks(factory, ranks, spatial):
    entry = registry.entry(factory)
    assert (entry.ranks, entry.spatial) == (ranks, spatial)
    for dims in 1, 2, 3:
        if dims in ranks:
            block, x = attnzoo.create(factory, 4, spatial_dims=dims, identity=True), torch.randn(1, 4, *[3] * dims)
            assert torch.equal(block(x), x)
            assert all(part.told == dims for part in block.modules() if isinstance(part, Told))
        else:
            with pytest.raises(ValueError, match=f"not {dims}-D ones"):
                attnzoo.create(factory, 4, spatial_dims=dims)


@pytest.mark.parametrize("ranks", [3, (), (2, 4), "2"])
def test_bad_ranks_are_refused_on_registering(ranks):
    with pytest.raises(ValueError, match="must hold some of 1, 2 and 3"):
        attnzoo.register("odd")(type("Odd", (nn.Identity,), {"ranks": ranks}))
