"""Attention still takes effect after the things that users do to a model."""

import copy
import subprocess
import sys

import onnxruntime
import pytest
import timm
import torch
import torch.distributed as dist
import torchvision
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import attnzoo
from tests.helpers import BLOCKS, Residual, inject_random, output_and_gradients, tiny_resnet
from tests.variants import slow, slow_except

X = torch.randn(2, 3, 12, 10, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    model = inject_random(tiny_resnet(), "cbam")
    with attnzoo.disabled(model):
        baseline = model(X)
    assert (model(X) - baseline).abs().max() > 0.01
    return model


def sequential_host():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)))

        def forward(self, x):
            return x + self.body(x)

    return Block().eval()


def test_deepcopy_is_independent(model):
    want, twin = model(X), copy.deepcopy(model)
    attnzoo.eject(model)
    assert torch.equal(twin(X), want) and not torch.equal(model(X), want)


def test_torch_save_loads_in_a_new_process(model, tmp_path):
    torch.save((model, X, model(X).detach()), tmp_path / "model.pt")
    code = "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False); assert torch.allclose(m(x), y)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True)


def test_to(model):
    want = model(X)
    torch.testing.assert_close(model.to(torch.float64, memory_format=torch.channels_last)(X.double()).float(), want)


def test_replica_uses_its_own_block(model):
    carrier = model.body[0].bn
    replica = carrier._replicate_for_data_parallel()
    replica._parameters = dict(carrier._parameters)
    replica._modules["attnzoo"] = copy.deepcopy(carrier.attnzoo)
    replica.attnzoo.enabled = False
    x = torch.randn(1, 8, 4, 4)
    assert torch.equal(replica(x), carrier.forward(x)) and not torch.equal(carrier(x), replica(x))


@pytest.mark.parametrize("host", [tiny_resnet, sequential_host])
@pytest.mark.parametrize("where", ["branch", slow("output")])
def test_compile_after_the_baseline_was_compiled(host, where):
    torch.compiler.reset()
    baseline = nn.Sequential(host())
    compiled_baseline = torch.compile(baseline, fullgraph=True, backend="aot_eager")
    before = compiled_baseline(X)
    model = inject_random(copy.deepcopy(baseline), where=where)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(X), model(X))
    assert not torch.allclose(compiled(X), before)
    with attnzoo.disabled(compiled):
        torch.testing.assert_close(compiled(X), before)
    inject_random(compiled_baseline, where=where)
    torch.testing.assert_close(compiled_baseline(X), baseline(X))
    assert not torch.allclose(compiled_baseline(X), before)
    torch.testing.assert_close(attnzoo.eject(compiled_baseline)(X), before)


@pytest.mark.parametrize("name", slow_except(BLOCKS, "cbam", "rema"))
def test_every_block_compiles_without_a_graph_break(name):
    torch.compiler.reset()
    model = inject_random(tiny_resnet(blocks=1), name).train()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    got, want = (output_and_gradients(function, model, X) for function in (compiled, model))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_inductor_at_two_sizes():
    torch.compiler.reset()
    model = inject_random(tiny_resnet(blocks=1), "rema", scale=3)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for x in (X, torch.randn(3, 3, 14, 16)):
        got, want = (output_and_gradients(function, model, x) for function in (compiled, model))
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_torch_operators(strict):
    model = inject_random(tiny_resnet(), "rema")
    program = torch.export.export(model, (X,), strict=strict)
    torch.testing.assert_close(program.module()(X), model(X))
    assert not [node for node in program.graph.nodes if str(node.target).startswith("attnzoo.")]


@pytest.mark.parametrize("name", slow_except(BLOCKS, "cbam", "rema"))
def test_onnx_at_another_size(name, tmp_path):
    model = inject_random(tiny_resnet(blocks=1), name, **({"scale": 4} if name in ("rema", "rsam") else {}))
    free = torch.export.Dim.DYNAMIC
    example = torch.randn(2, 3, 32, 40)
    torch.onnx.export(
        model, (example,), tmp_path / "m.onnx", dynamic_shapes=[{0: free, 2: free, 3: free}], verbose=False
    )
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for x in (torch.randn(3, 3, 37, 23), torch.randn(1, 3, 7, 9)):
        (got,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        torch.testing.assert_close(torch.from_numpy(got), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", BLOCKS)
def test_jit_trace_and_fx(name):
    model = inject_random(tiny_resnet(blocks=1), name, where="output")
    other = torch.randn(1, 3, 19, 17)
    traced = torch.jit.trace(model, X)
    torch.testing.assert_close(traced(other), model(other), rtol=1e-4, atol=1e-4)
    unknown_to_core_ml = {"aten::view_as", "aten::movedim"}
    assert not unknown_to_core_ml & {node.kind() for node in traced.inlined_graph.nodes()}
    model = inject_random(tiny_resnet(blocks=1), name)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(other), model(other))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_jit_script_says_what_to_use(model):
    with pytest.raises(RuntimeError, match=r"Use torch\.export"):
        torch.jit.script(model)


@pytest.mark.parametrize("name", ["rema", "cbam"])
@pytest.mark.parametrize("reentrant", [True, False, "wrapper"])
def test_gradient_checkpointing(name, reentrant, kernels_everywhere):
    model = inject_random(tiny_resnet(), name)
    want = output_and_gradients(model, model, X, torch.ones(2, 4, 12, 10))
    x = X.clone().requires_grad_()
    if reentrant == "wrapper":
        apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, Residual | nn.BatchNorm2d))
        y = model(x)
    else:
        y = checkpoint(model, x, use_reentrant=reentrant)
    y.sum().backward()
    torch.testing.assert_close([y, x.grad, *(p.grad for p in model.parameters())], want)


@pytest.mark.parametrize("host", [tiny_resnet, sequential_host])
@pytest.mark.parametrize("convert", [nn.SyncBatchNorm.convert_sync_batchnorm, timm.layers.freeze_batch_norm_2d])
def test_batch_norm_conversion_before_or_after(host, convert):
    model = inject_random(host())
    want = model(X)
    torch.testing.assert_close(convert(model).eval()(X), want)
    assert not any(type(module) is nn.BatchNorm2d and hasattr(module, "attnzoo") for module in model.modules())
    converted = convert(host()).eval()
    assert not torch.allclose(converted(X), inject_random(converted)(X))


def test_fusing_a_sequential_keeps_its_attention():
    model = inject_random(sequential_host())
    want = model(X)
    model.body[1] = nn.utils.fuse_conv_bn_eval(*model.body[1])
    assert len(attnzoo.injected(model)) == 1
    torch.testing.assert_close(model(X), want)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fusing_batch_norm_into_the_convolution(model):
    fused = torch.ao.quantization.fuse_modules(model, [["body.0.conv2", "body.0.bn"]])
    torch.testing.assert_close(fused(X), model(X))


def test_replacing_a_residual_block_is_refused_unless_it_is_dropped(model):
    with pytest.raises(RuntimeError, match="this change would lose"):
        model.body[0] = nn.Conv2d(8, 8, 1)
    model.body[0] = nn.Identity()
    assert len(attnzoo.injected(model)) == 1 and model(X).shape == (2, 4, 12, 10)


def test_removing_a_carrier_is_never_silent(model):
    with pytest.raises(RuntimeError, match=r"fuse the model first and call attnzoo\.inject after"):
        del model.body[0].bn
    model.body[0]._modules["bn"] = nn.Identity()
    with pytest.raises(RuntimeError, match="carried attention is gone"):
        model(X)


def test_feature_extractor():
    model, x = inject_random(torchvision.models.resnet18().eval()), torch.randn(1, 3, 32, 32)
    extractor = torchvision.models.feature_extraction.create_feature_extractor(model, ["fc"])
    torch.testing.assert_close(extractor(x)["fc"], model(x))


def train_in_parallel(rank, folder, *names):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for name in names:
        torch.manual_seed(0)
        model = inject_random(tiny_resnet(), name)
        whole = copy.deepcopy(model)
        whole(X).square().mean().backward()
        sharded = copy.deepcopy(model)
        for part in (*sharded.body, sharded):
            fully_shard(part, mesh=mesh)
        for wrapped in (nn.parallel.DistributedDataParallel(model), sharded):
            for _ in range(2):  # DDP reports unused parameters on the second pass
                wrapped.zero_grad()
                wrapped(X[rank : rank + 1]).square().mean().backward()
            grads = [p.grad.full_tensor() if wrapped is sharded else p.grad for p in wrapped.parameters()]
            torch.testing.assert_close(grads, [p.grad for p in whole.parameters()], rtol=1e-4, atol=1e-4)
            with pytest.raises(RuntimeError, match=r"Call attnzoo\.inject first, then wrap"):
                attnzoo.inject(wrapped, "se", where="output")
            attnzoo.save(wrapped, f"{folder}/{rank}")
            torch.testing.assert_close(attnzoo.load(tiny_resnet(), f"{folder}/{rank}")(X), whole(X))
    dist.destroy_process_group()


@pytest.mark.parametrize("names", [["cbam", "rema"], slow(BLOCKS)], ids=["two", "all"])
def test_ddp_and_fsdp2_match_one_process(names, tmp_path):
    code = f"import sys; from {__name__} import train_in_parallel as run; run(int(sys.argv[1]), *sys.argv[2:])"
    workers = [subprocess.Popen([sys.executable, "-c", code, str(rank), tmp_path, *names]) for rank in range(2)]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
