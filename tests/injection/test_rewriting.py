"""Tools that rewrite a model keep its attention, or say why they cannot."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.fx.experimental.optimization import fuse
from torch.utils.checkpoint import checkpoint

import attnzoo
from tests.helpers import BLOCKS, Residual, inject_random, tiny_resnet
from tests.injection.test_sites import Net

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

X = torch.randn(4, 3, 12, 10, generator=torch.Generator().manual_seed(0))


def assert_keeps_attention(got, model, x=X):
    """`got` is several times nearer to the model's output than the bare host's is."""
    with attnzoo.disabled(model):
        bare = model(x)
    assert (got - model(x)).norm() < (bare - model(x)).norm() / 3


class Quantisable(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
        self.stem, self.sum = nn.Conv2d(3, 8, 1), nn.quantized.FloatFunctional()
        self.conv, self.bn, self.relu = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()

    def forward(self, x):
        x = self.stem(self.enter(x))
        return self.leave(self.sum.add(x, self.relu(self.bn(self.conv(x)))))


@pytest.mark.parametrize("tool", [fuse, quantize_fx.fuse_fx])
@pytest.mark.parametrize("options", [{}, {"where": "output"}, {"targets": "*.conv2"}])
def test_fx_fusing(tool, options):
    model = inject_random(tiny_resnet(), **options)
    fused = copy.deepcopy(tool(copy.deepcopy(model)))
    torch.testing.assert_close(fused(X), model(X), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"where": "output"}, {"targets": "*.conv1"}])
def test_fx_quantisation(options):
    model = inject_random(tiny_resnet(), **options)
    prepared = quantize_fx.prepare_fx(copy.deepcopy(model), quantization.get_default_qconfig_mapping(), (X,))
    torch.testing.assert_close(prepared(X), model(X), rtol=1e-4, atol=1e-4)
    quantised = quantize_fx.convert_fx(prepared)
    assert quantised.stem.weight().is_quantized
    assert_keeps_attention(quantised(X), model)


@pytest.mark.parametrize("name", ["se", "gc"])
def test_dynamic_quantisation(name):
    host = torchvision.models.VisionTransformer(8, 4, 1, 2, 16, 32).encoder.layers[0].eval()
    x = torch.randn(2, 5, 16)
    model = inject_random(host, name, example_input=x)
    quantised = quantization.quantize_dynamic(model, {nn.Linear})
    assert attnzoo.injected(quantised).keys() == attnzoo.injected(model).keys()
    assert quantised.mlp[3].weight().is_quantized
    assert_keeps_attention(quantised(x), model, x)


@pytest.mark.parametrize("aware", [False, True])
@pytest.mark.parametrize(
    ("target", "fused"), [("conv", []), ("bn", []), ("bn", ["conv", "bn"]), ("relu", ["conv", "bn", "relu"])]
)
def test_eager_quantisation(target, fused, aware):
    model = inject_random(Quantisable().eval(), "rema", targets=target)
    twin = copy.deepcopy(model).train(aware)
    if fused:
        twin = (quantization.fuse_modules_qat if aware else quantization.fuse_modules)(twin, fused)
    twin.qconfig = quantization.get_default_qat_qconfig() if aware else quantization.get_default_qconfig()
    twin = (quantization.prepare_qat if aware else quantization.prepare)(twin).eval()
    twin(X)
    quantised = quantization.convert(twin)
    assert len(attnzoo.injected(quantised)) == 1 and quantised.conv.weight().is_quantized
    assert_keeps_attention(quantised(X), model)


@pytest.mark.parametrize("fuse_modules", [quantization.fuse_modules, quantization.fuse_modules_qat])
@pytest.mark.parametrize(("target", "fused"), [("conv", ["conv", "bn"]), ("bn", ["conv", "bn", "relu"])])
def test_fusing_across_a_block_is_refused(target, fused, fuse_modules):
    model = inject_random(Quantisable(), targets=target).train(fuse_modules is quantization.fuse_modules_qat)
    with pytest.raises(RuntimeError, match="between its layers"):
        fuse_modules(model, fused)


def prune(model, x, ratio=0.25):
    pruning = pytest.importorskip("torch_pruning")
    importance = pruning.importance.MagnitudeImportance()
    pruning.pruner.MagnitudePruner(model, x, importance, pruning_ratio=ratio, ignored_layers=[model.head]).step()
    return {block.channels for block in model.modules() if isinstance(block, attnzoo.Block)}


@pytest.mark.parametrize("injected", [True, False])
@pytest.mark.parametrize("name", [name for name in BLOCKS if name != "ghost"])
def test_channel_pruning(name, injected):
    model = tiny_resnet(64)
    if injected:
        inject_random(model, name, targets="*.conv2")
    else:
        model.body.append(attnzoo.create(name, 64))
    assert 48 in prune(model, X)
    assert model(X).shape == (4, 4, 12, 10) and model.head.in_channels == 48


@pytest.mark.parametrize("name", ["se", "gc"])
def test_pruning_channels_that_carry_nothing_keeps_the_result(name):
    layers = {"stem": nn.Linear(3, 16), "fc1": nn.Linear(16, 8), "fc2": nn.Linear(8, 16), "head": nn.Linear(16, 2)}
    model = inject_random(Net(lambda m, x: m.head((y := m.stem(x)) + m.fc2(m.fc1(y).relu())), **layers), name)
    x, dead = torch.randn(2, 5, 3), [1, 6, 7]
    with torch.no_grad():
        model.fc2.weight[dead] = model.fc2.bias[dead] = model.fc1.weight[:, dead] = model.head.weight[:, dead] = 0
    want, pruning = model(x), pytest.importorskip("torch_pruning")
    graph = pruning.DependencyGraph().build_dependency(model, (x,))
    graph.get_pruning_group(model.stem, pruning.prune_linear_out_channels, dead).prune()
    assert model.head.in_features == 13
    torch.testing.assert_close(model(x), want)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
        self.first, self.join = self.stage(3, 8), nn.quantized.FloatFunctional()
        self.below = nn.Sequential(nn.MaxPool2d(2), self.stage(8, 16), self.stage(16, 16), nn.Upsample(scale_factor=2))
        self.last, self.head = self.stage(24, 8), nn.Conv2d(8, 2, 1)

    def stage(self, *widths):
        return nn.Sequential(nn.Conv2d(*widths, 3, padding=1), nn.BatchNorm2d(widths[1]), nn.ReLU())

    def forward(self, x):
        skip = self.first(self.enter(x))
        return self.leave(self.head(self.last(self.join.cat([self.below(skip), skip], 1))))


@pytest.mark.parametrize("fused", [[], ["last.0", "last.1"], ["last.0", "last.1", "last.2"]])
def test_eager_quantisation_of_a_block_on_a_skip(fused):
    model = inject_random(UNet().eval(), "gc", where="skip")
    twin = quantization.fuse_modules(model, fused) if fused else copy.deepcopy(model)
    torch.testing.assert_close(twin(X), model(X))
    twin.qconfig = quantization.get_default_qconfig()
    twin = quantization.prepare(twin)
    twin(X)
    assert_keeps_attention(quantization.convert(twin)(X), model)


def test_pruning_around_a_block_on_a_skip():
    model, dead = inject_random(UNet().eval(), ["se", "cbam"], where="skip"), [1, 6]
    with torch.no_grad():
        model.last[0].weight[:, dead] = 0
    want, pruning = model(X), pytest.importorskip("torch_pruning")
    graph = pruning.DependencyGraph().build_dependency(model, (X,))
    graph.get_pruning_group(model.below[2][0], pruning.prune_conv_out_channels, dead).prune()
    torch.testing.assert_close(model(X), want)
    assert prune(model, X) == {6} and model(X).shape == want.shape


def test_fx_traces_a_host_that_takes_any_keywords():
    class Host(Residual):
        def forward(self, x, *, unused=1, **others):
            return super().forward(x)

    model = inject_random(Host(3).eval())
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(X), model(X))


class Checkpointed(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        return x + (checkpoint(self.branch.forward, x, use_reentrant=False) if self.training else self.branch(x))


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1)

    def forward(self, x):
        return self.conv(x).tanh()


def test_calling_forward_directly_runs_the_block():
    model = inject_random(Checkpointed(Branch()).eval(), "se")
    assert torch.equal(model(X), model.train()(X))
    root = inject_random(Residual(3).eval(), "se", where="output")
    assert torch.equal(root.forward(X), root(X))
    torch.testing.assert_close(torch.fx.symbolic_trace(root)(X), root(X))
    assert not torch.allclose(root(X), attnzoo.eject(root).forward(X))


def test_a_bypassed_layer_is_an_error():
    class ReadsWeights(nn.Module):
        def __init__(self, conv):
            super().__init__()
            self.conv = conv

        def forward(self, x):
            return F.conv2d(x, self.conv.weight, self.conv.bias)

    model = inject_random(Checkpointed(nn.Conv2d(3, 3, 1)).eval(), "se")
    model(X)
    with pytest.raises(RuntimeError, match="used the weights of 'branch' without calling"):
        model.train()(X)
    model.branch = ReadsWeights(model.branch)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="used the weights of 'conv' without calling"):
            model.eval()(X)


def test_a_dropped_branch_is_no_error():
    class Dropping(Residual):
        def forward(self, x):
            return x if self.training else super().forward(x)

    assert inject_random(Dropping(3).eval()).train()(X) is X
