"""The kernels give the equations' answer under everything that autograd and torch.func can ask."""

import copy
import functools
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import attnzoo
from attnzoo.kernels import launch
from attnzoo.primitives.conv3 import conv3
from attnzoo.primitives.resampling import mean_of_resized, resize
from attnzoo.profiling.measure import saved_bytes
from tests import literal
from tests.helpers import BLOCKS, FORMATS, output_and_gradients, randomise

pytestmark = pytest.mark.usefixtures("kernels_everywhere")
every_block = pytest.mark.parametrize("name", BLOCKS)
exact = {"rtol": 1e-9, "atol": 1e-9}


def pair(name, channels=6, dtype=torch.float64, **options):
    block = randomise(attnzoo.create(name, channels, dtype=dtype, **options)).eval()
    return block, lambda x: getattr(literal, name)(block, x)


def sample(*shape):
    return torch.randn(shape or (2, 6, 5, 7), dtype=torch.float64)


@pytest.mark.parametrize("name", ["rema", "cbam", "csam", "bam", "ca", "se", "ghost"])
def test_kernels_run_by_default_on_large_maps(name, monkeypatch):
    monkeypatch.undo()
    launched = []
    run = launch.Launcher.__call__
    monkeypatch.setattr(launch.Launcher, "__call__", lambda *args: launched.append(run(*args)))
    block, equations = pair(name, 64, torch.float32)
    x = torch.randn(2, 64, 48, 48)
    got = output_and_gradients(block, block, x)
    assert launched
    for ours, theirs in zip(got, output_and_gradients(equations, block, x), strict=True):
        assert (ours - theirs).norm() <= 5e-3 * theirs.norm()  # a ReLU input near zero may change sides
    torch.testing.assert_close(got[0], equations(x), rtol=1e-5, atol=2e-5)


@every_block
@pytest.mark.parametrize("memory_format", FORMATS)
def test_second_derivative(name, memory_format):
    block, equations = pair(name)
    x = sample().contiguous(memory_format=memory_format).requires_grad_()

    def penalty_gradients(function):
        first = torch.autograd.grad(function(x).sin().sum(), [x, *block.parameters()], create_graph=True)
        penalty = sum(grad.square().sum() for grad in first)
        return [*first, *torch.autograd.grad(penalty, [x, *block.parameters()])]

    torch.testing.assert_close(penalty_gradients(block), penalty_gradients(equations), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("name", ["cbam", "csam", "bam"])
@pytest.mark.parametrize("memory_format", FORMATS)
def test_tied_maxima_share_the_gradient_as_in_torch(name, memory_format):
    block, equations = pair(name, 20, identity=True)
    nn.init.zeros_(block.mlp.fc2.weight)  # equal channel gates keep the ties
    if block.mlp.fc2.bias is not None:
        nn.init.zeros_(block.mlp.fc2.bias)
    x = torch.randint(-2, 2, (1, 20, 95, 91)).double().contiguous(memory_format=memory_format)
    torch.testing.assert_close(*(output_and_gradients(f, block, x) for f in (block, equations)), **exact)


def test_tied_phases_take_a_valid_subgradient():
    block, equations = pair("rsam", scale=4)
    nn.init.zeros_(block.up.conv.weight)
    nn.init.ones_(block.up.conv.bias)
    x = sample()
    names = ["y", "x", *dict(block.named_parameters())]
    got, want = (dict(zip(names, output_and_gradients(f, block, x), strict=True)) for f in (block, equations))
    # Whichever of the tied phases and channels is chosen, the total is the same.
    torch.testing.assert_close(got.pop("up.conv.bias").sum(), want.pop("up.conv.bias").sum(), **exact)
    del got["up.conv.weight"], want["up.conv.weight"]
    torch.testing.assert_close(got, want, **exact)


@every_block
def test_torch_func_and_forward_mode(name):
    block, equations = pair(name)
    xs, tangent = sample(3, 1, 6, 4, 5), sample(1, 6, 4, 5)

    def derivatives(function):
        with torch.autograd.forward_ad.dual_level():
            dual = function(torch.autograd.forward_ad.make_dual(xs[0], tangent))
            forward = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return [
            forward,
            torch.func.vmap(torch.func.grad(lambda x: function(x).square().sum()))(xs),
            torch.func.jvp(function, (xs[0],), (tangent,))[1],
            torch.autograd.functional.jacobian(lambda x: function(x)[0, :2, 0], xs[0], vectorize=True),
        ]

    torch.testing.assert_close(derivatives(block), derivatives(equations), **exact)


@every_block
@pytest.mark.parametrize("memory_format", FORMATS)
def test_inference_mode_then_training(name, memory_format):
    block, equations = pair(name, 19)
    x = sample(1, 19, 11, 13).contiguous(memory_format=memory_format)
    with torch.inference_mode():
        torch.testing.assert_close(block(x), equations(x), **exact)
    y = block(x)  # the input needs no gradient
    for _ in range(2):
        got = torch.autograd.grad(y.square().sum(), [*block.parameters()], retain_graph=True) if y.requires_grad else ()
    want = torch.autograd.grad(equations(x).square().sum(), [*block.parameters()]) if got else ()
    torch.testing.assert_close(got, want, **exact)


@every_block
def test_autocast(name):
    block, equations = pair(name, 16, torch.float32)
    x = torch.randn(2, 16, 12, 12)
    reference = output_and_gradients(equations, block, x)
    errors = []
    for function in (block, equations):
        result = output_and_gradients(
            torch.autocast("cpu", torch.bfloat16)(lambda x, f=function: f(x).float()), block, x
        )
        errors.append([(a - b).norm() / b.norm() for a, b in zip(result[:2], reference[:2], strict=True)])
    assert all(ours < 3 * theirs + 0.01 for ours, theirs in zip(*errors, strict=True))


@every_block
@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "rework",
    [lambda layer: prune.l1_unstructured(layer, "weight", 0.4), nn.utils.weight_norm, parametrizations.weight_norm],
)
def test_pruned_and_weight_normalised_layers(name, rework):
    block, equations = pair(name)
    for layer in list(block.modules()):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            rework(layer)
    randomise(block)  # as an optimiser step would, this leaves a cached `weight` stale
    x = sample()
    torch.testing.assert_close(*(output_and_gradients(f, block, x) for f in (block, equations)), **exact)


def test_layer_whose_pruning_was_made_permanent():
    block, equations = pair("rsam")
    prune.remove(prune.l1_unstructured(block.up.conv, "weight", 0.4), "weight")  # now the bias comes first
    x = sample()
    torch.testing.assert_close(*(output_and_gradients(f, block, x) for f in (block, equations)), **exact)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 23), st.integers(1, 23)),
    outputs=st.integers(1, 70),
    relu=st.booleans(),
)
def test_winograd_equals_a_convolution(shape, outputs, relu):
    layer = nn.Conv2d(shape[1], outputs, 3, padding=1, dtype=torch.float64)
    x = sample(*shape).contiguous(memory_format=torch.channels_last)
    got = output_and_gradients(lambda x: conv3(layer, x, relu), layer, x)
    want = output_and_gradients(lambda x: layer(x).relu() if relu else layer(x), layer, x)
    torch.testing.assert_close(got, want, **exact)


@given(height=st.integers(1, 60), width=st.integers(1, 60))
def test_mean_of_resized(height, width):
    x = sample(1, 2, (height + 1) // 2, (width + 1) // 2)
    want = resize(x, (height, width)).mean((2, 3), keepdim=True)
    torch.testing.assert_close(mean_of_resized(x, (height, width)), want, **exact)


@every_block
@pytest.mark.parametrize(("threads", "openmp"), [(1, True), (5, True), (3, False)])
def test_any_number_of_threads(name, threads, openmp, monkeypatch, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    if not openmp:
        monkeypatch.setattr(launch, "_openmp_parallel", None)
    block, equations = pair(name, 18)
    for x in (sample(1, 18, 21, 75), sample(2, 18, 2, 1)):
        torch.testing.assert_close(*(output_and_gradients(f, block, x) for f in (block, equations)), **exact)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_in_a_forked_data_loader_worker():
    block, _ = pair("rema")
    x = sample()
    with torch.no_grad():
        want = block(x)
    collate = torch.no_grad()(lambda _: block(x))
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=collate, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(next(iter(loader)), want, **exact)


def test_cpu_without_avx512_and_an_empty_cache(tmp_path):
    settings = {"ATEN_CPU_CAPABILITY": "default", "NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    code = (
        "import torch; from tests.blocks.test_equations import assert_literal;"
        "assert_literal('rsam', {}, (1, 40, 60, 61), torch.contiguous_format);"
        "assert_literal('ghost', {}, (1, 40, 60, 61), torch.contiguous_format)"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)
    # Variants that shared an index could be mixed up by processes that compile at once.
    assert len(list(tmp_path.rglob("*.nbi"))) == len(list(tmp_path.rglob("*.nbc"))) > 0


@pytest.mark.parametrize(
    ("name", "options", "most"),
    [
        *(("rema", {"scale": scale}, 1 / scale) for scale in (2, 4, 8)),
        *((name, {}, 0.6) for name in ("cbam", "csam", "bam", "ca")),
        *((name, {}, 1) for name in ("se", "ghost")),
    ],
)
def test_memory_saved_for_backward(name, options, most):
    block, equations = pair(name, 64, torch.float32, **options)
    x = torch.randn(1, 64, 32, 32, requires_grad=True)
    assert saved_bytes(block, lambda: block(x)) <= most * saved_bytes(block, lambda: equations(x))


def test_copies_share_no_state():
    block, equations = pair("rema")
    x = sample()
    block(x)
    twin = randomise(copy.deepcopy(block))
    torch.testing.assert_close(twin(x), literal.rema(twin, x), **exact)
    torch.testing.assert_close(block(x), equations(x), **exact)
