"""The kernels give the equations' answer under everything that autograd and torch.func can ask."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from attnzoo.profiling.memory import saved_bytes
from tests import literal
from tests.helpers import BLOCKS, EXACT, FORMATS, output_and_gradients, pair, randomise, sample

pytestmark = pytest.mark.usefixtures("kernels_everywhere")
every_block = pytest.mark.parametrize("name", BLOCKS)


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
    torch.testing.assert_close(*(output_and_gradients(f, block, x) for f in (block, equations)), **EXACT)


def test_tied_phases_take_a_valid_subgradient():
    block, equations = pair("rsam", scale=4)
    nn.init.zeros_(block.up.conv.weight)
    nn.init.ones_(block.up.conv.bias)
    x = sample()
    names = ["y", "x", *dict(block.named_parameters())]
    got, want = (dict(zip(names, output_and_gradients(f, block, x), strict=True)) for f in (block, equations))
    # Whichever of the tied phases and channels is chosen, the total is the same.
    torch.testing.assert_close(got.pop("up.conv.bias").sum(), want.pop("up.conv.bias").sum(), **EXACT)
    del got["up.conv.weight"], want["up.conv.weight"]
    torch.testing.assert_close(got, want, **EXACT)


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

    torch.testing.assert_close(derivatives(block), derivatives(equations), **EXACT)


@every_block
@pytest.mark.parametrize("memory_format", FORMATS)
def test_inference_mode_then_training(name, memory_format):
    block, equations = pair(name, 19)
    x = sample(1, 19, 11, 13).contiguous(memory_format=memory_format)
    with torch.inference_mode():
        torch.testing.assert_close(block(x), equations(x), **EXACT)
    y = block(x)  # the input needs no gradient
    for _ in range(2):
        got = torch.autograd.grad(y.square().sum(), [*block.parameters()], retain_graph=True) if y.requires_grad else ()
    want = torch.autograd.grad(equations(x).square().sum(), [*block.parameters()]) if got else ()
    torch.testing.assert_close(got, want, **EXACT)


@pytest.mark.parametrize("name", ["cbam", "rema"])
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
    torch.testing.assert_close(*(output_and_gradients(f, block, x) for f in (block, equations)), **EXACT)


def test_layer_whose_pruning_was_made_permanent():
    block, equations = pair("rsam")
    prune.remove(prune.l1_unstructured(block.up.conv, "weight", 0.4), "weight")  # now the bias comes first
    x = sample()
    torch.testing.assert_close(*(output_and_gradients(f, block, x) for f in (block, equations)), **EXACT)


@every_block
@pytest.mark.parametrize("reentrant", [False, True])
def test_residual_addition_after_a_checkpoint(name, reentrant):
    block, equations = pair(name)
    x, results = sample(), []
    for function in (lambda x: checkpoint(block, x, use_reentrant=reentrant), equations):
        block.zero_grad()
        leaf = x.clone().requires_grad_()
        y = function(leaf)
        y += leaf  # autograd hands the same gradient to both, and may add to it in place
        (y.sin() + function(y)).sum().backward()
        results.append([y, leaf.grad, *(parameter.grad for parameter in block.parameters())])
    torch.testing.assert_close(*results, **EXACT)


@every_block
def test_gradients_of_only_some_tensors(name):
    block, equations = pair(name)
    x = sample().contiguous(memory_format=torch.channels_last).requires_grad_()
    ours, theirs = block(x).square().sum(), equations(x).square().sum()
    # A pass that ends at the weights must leave nothing behind for the next one.
    for wanted in ([*block.parameters()][-1:] or [x], [x], [x]):
        torch.testing.assert_close(
            *(torch.autograd.grad(y, wanted, retain_graph=True) for y in (ours, theirs)), **EXACT
        )
    block.requires_grad_(False)
    torch.testing.assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (block, equations)), **EXACT)


@pytest.mark.parametrize("name", ["cbam", "rema"])
def test_saved_tensors_that_come_back_changed(name):
    block, equations = pair(name)
    x = sample()

    def reordered(tensor):
        return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, reordered):
        got = output_and_gradients(block, block, x)
    torch.testing.assert_close(got, output_and_gradients(equations, block, x), **EXACT)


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
    torch.testing.assert_close(twin(x), literal.rema(twin, x), **EXACT)
    torch.testing.assert_close(block(x), equations(x), **EXACT)
