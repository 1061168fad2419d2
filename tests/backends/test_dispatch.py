"""The dispatcher picks the expected forms, and none where it could change the answer."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

import attnzoo
from attnzoo.ops import dispatch, gating
from attnzoo.ops.convolution import convolve
from attnzoo.ops.enlarged import convolve_enlarged
from tests.helpers import FORMATS, laid_out, output_and_gradients, pair
from tests.variants import slow_except

GATES = {"share", "defer", "scale"}
EXPECTED = {
    "rema": {"winograd", "enlarged", "stencil", "share", "mean_and_max", "gated_sum", "mean", "scale"},
    "cbam": {*GATES, "mean_and_max", "stencil"},
    "csam": {*GATES, "mean", "mean_and_max", "stencil"},
    "bam": {*GATES, "mean_and_max", "stencil"},
    "ca": {*GATES, "means"},
    "se": {"share", "mean", "scale"},
    "ghost": {"stencil"},
}


def kernels_of(function, *args):
    with dispatch.recording() as chosen:
        function(*args)
    return {form.name for form in chosen if form.backend == "numba"}


def run_python(code, **variables):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize("name", EXPECTED)
def test_kernels_run_by_default_on_large_maps(name):
    block, equations = pair(name, 64, torch.float32)
    x = torch.randn(2, 64, 48, 48).contiguous(memory_format=torch.channels_last)
    assert kernels_of(output_and_gradients, block, block, x) >= EXPECTED[name]
    got = output_and_gradients(block, block, x)
    for ours, theirs in zip(got, output_and_gradients(equations, block, x), strict=True):
        assert (ours - theirs).norm() <= 5e-3 * theirs.norm()  # a ReLU input near zero may change sides
    torch.testing.assert_close(got[0], equations(x), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("memory_format", slow_except(FORMATS, torch.contiguous_format))
@pytest.mark.parametrize("shape", [(8, 16, 2048), (1, 32, 12, 16, 17)])
@pytest.mark.parametrize("name", EXPECTED)
def test_kernels_run_by_default_on_large_signals_and_volumes(name, shape, memory_format):
    block, equations = pair(name, shape[1], torch.float32, spatial_dims=len(shape) - 2)
    x = laid_out(torch.randn(shape), memory_format)
    expected = EXPECTED[name]
    if name == "rema":
        expected = expected - ({"stencil"} if len(shape) == 5 else {"stencil", "enlarged", "winograd"})
    if name == "ghost":  # its depthwise layers get a third of the channels
        x = laid_out(torch.cat([x, x]), memory_format)
    if name == "ca" and len(shape) == 3:  # a signal is its own strip
        expected = {"share", "scale"}
    with dispatch.recording() as chosen:
        got = output_and_gradients(block, block, x)
    assert {form.name for form in chosen} >= expected
    for ours, theirs in zip(got, output_and_gradients(equations, block, x), strict=True):
        assert (ours - theirs).norm() <= 5e-3 * theirs.norm()


@pytest.mark.parametrize(("answer", "asked"), [(False, 1), (None, 3)])
def test_only_a_lasting_decline_is_remembered(answer, asked):
    trials, op = [], dispatch.Op(torch.neg, describe=lambda x: x.shape)
    op.register(dispatch.Form("triton", "never", torch.abs, trial=lambda *_: trials.append(1) or answer))
    assert [op(torch.ones(1)).item() for _ in range(3)] == [-1] * 3
    assert len(trials) == asked


def test_kernels_run_under_autocast_and_on_wide_small_maps():
    x = torch.randn(2, 64, 48, 48).bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        assert kernels_of(attnzoo.CBAM(64), x) == EXPECTED["cbam"]
    with torch.no_grad():
        assert kernels_of(attnzoo.REMA(256, R=1.2), torch.randn(1, 256, 7, 7)) >= {"winograd", "enlarged"}


def test_small_maps_do_not_import_a_compiler():
    code = (
        "import sys, torch, attnzoo, attnzoo.blocks\n"
        "for name in attnzoo.blocks.BUILT_IN:\n"
        "    for shape in (2, 16, 32, 32), (2, 64, 16, 16), (1, 512, 7, 7):\n"
        "        if shape[1] < 512 or name not in ('rema', 'rsam', 'rcam'):\n"
        "            attnzoo.create(name, shape[1])(torch.randn(shape, requires_grad=True)).sum().backward()\n"
        "            assert 'numba' not in sys.modules, (name, shape)"
    )
    assert run_python(code).stderr == ""


def test_backend_selects_and_restores():
    block, x = attnzoo.SE(4), torch.randn(1, 4, 3, 3, dtype=torch.float64, requires_grad=True)
    block.double()
    with attnzoo.backend("numba"):
        with pytest.raises(KeyError), attnzoo.backend("reference"), dispatch.recording() as chosen:
            attnzoo.RCAM(64)(torch.randn(2, 64, 48, 48))
            raise KeyError
        assert not chosen
        assert kernels_of(block, x) == EXPECTED["se"]
    assert not kernels_of(block, x)
    with pytest.raises(ValueError, match="numba"):
        attnzoo.backend("nmuba")


def test_the_variable_selects_a_back_end():
    code = "import sys, torch, attnzoo; attnzoo.REMA(64)(torch.randn(1, 64, 64, 64)); assert 'numba' not in sys.modules"
    assert run_python(code, ATTNZOO_BACKEND="reference").returncode == 0
    assert "ATTNZOO_BACKEND" in run_python(code, ATTNZOO_BACKEND="fast").stderr


def test_a_missing_private_name_selects_the_reference_form():
    code = (
        "import sys, torch; del torch._C._will_engine_execute_node; import attnzoo\n"
        "attnzoo.CBAM(64)(torch.randn(2, 64, 64, 64, requires_grad=True)).sum().backward()\n"
        "assert 'numba' not in sys.modules"
    )
    assert run_python(code).stderr == ""


def _set(name, make):
    return lambda layer: setattr(layer, name, nn.Parameter(make(getattr(layer, name).data)))


def _patch(name):
    def patch(layer):
        stock = getattr(layer, name)
        setattr(layer, name, lambda *args: 2 * stock(*args))

    return patch


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


SPOILERS = {
    "meta bias": _set("bias", lambda bias: bias.to("meta")),
    "short bias": _set("bias", lambda bias: bias[:0]),
    "bias of another dtype": _set("bias", torch.Tensor.float),
    "subclass weight": _set("weight", lambda weight: TwoTensor(weight, weight.clone())),
    "narrow weight": _set("weight", lambda weight: weight[:, :1].clone()),
    "sparse weight": _set("weight", torch.Tensor.to_sparse),
    "negative view": _set("weight", lambda weight: torch.complex(weight, weight).conj().imag),
    "patched forward": _patch("forward"),
    "patched _conv_forward": _patch("_conv_forward"),
    "subclass": lambda layer: setattr(layer, "__class__", Doubled),
    "hook": lambda layer: layer.register_forward_hook(lambda module, args, y: 2 * y),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    "backward hook": lambda layer: layer.register_full_backward_hook(lambda *_: None),
    "reflected padding": lambda layer: setattr(layer, "padding_mode", "reflect"),
    "dilation": lambda layer: setattr(layer, "dilation", (1, 2)),
    "more padding": lambda layer: setattr(layer, "padding", (4, 4)),
    "stride": lambda layer: setattr(layer, "stride", (2, 2)),
}
CALLS = {
    "winograd": (3, 6, torch.channels_last, convolve),
    "enlarged": (3, 6, torch.channels_last, lambda x, layer: convolve_enlarged(x, layer, 2)[0]),
    "stencil": (7, 1, torch.contiguous_format, convolve),
    "pointwise": (1, 6, torch.contiguous_format, convolve),
}


def prepare(kernel):
    size, outputs, memory_format, call = CALLS[kernel]
    layer = nn.Conv2d(3, outputs, size, padding=size // 2, dtype=torch.float64)
    x = torch.randn(1, 3, 8, 8, dtype=torch.float64).contiguous(memory_format=memory_format).requires_grad_()
    with attnzoo.backend("numba"):
        assert kernels_of(call, x, layer) == {kernel}
    return call, x, layer


def outcome(backend, function, *args):
    with attnzoo.backend(backend), dispatch.recording() as chosen:
        try:
            result = function(*args)
            result = repr(result.tolist() if type(result) is torch.Tensor and not result.is_meta else result)
        except (RuntimeError, TypeError) as error:
            result = str(error)
    return result, {form.name for form in chosen if form.backend == "numba"}


@pytest.mark.parametrize("kernel", CALLS)
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_layer_that_no_kernel_may_read_gives_torchs_result_or_error(kernel, spoiler):
    call, x, layer = prepare(kernel)
    SPOILERS[spoiler](layer)
    ours, theirs = (outcome(backend, call, x, layer) for backend in ("numba", "reference"))
    assert not ours[1]
    assert ours == theirs or spoiler == "meta bias"  # torch itself reads no defined values there


@pytest.mark.parametrize("kernel", CALLS)
@pytest.mark.parametrize("size", [0, 8])
def test_a_weight_whose_memory_was_freed_is_not_read(kernel, size, monkeypatch):
    call, x, layer = prepare(kernel)
    layer.weight.untyped_storage().resize_(size)
    monkeypatch.setattr(torch.nn.functional, "conv2d", lambda x, *args: x)  # torch's own may crash on it
    assert not outcome("numba", call, x, layer)[1]


@pytest.mark.parametrize("kernel", CALLS)
def test_global_hooks_patched_classes_and_modes_see_the_layer(kernel, monkeypatch):
    call, x, layer = prepare(kernel)
    seen, stock = [], nn.Conv2d.forward

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.extend(["mode"] * (function is torch.conv2d))
            return function(*args, **(kwargs or {}))

    with attnzoo.backend("numba"):
        with nn.modules.module.register_module_forward_hook(lambda *_: seen.append("hook")):
            call(x, layer)
        with Watch():
            call(x, layer)
        monkeypatch.setattr(nn.Conv2d, "forward", lambda self, x: seen.append("class") or stock(self, x))
        call(x, layer)
    assert seen == ["hook", "mode", "class"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda gate: gate[:, :2],
        lambda gate: gate[:1],
        lambda gate: gate[0],
        lambda gate: gate.to("meta"),
        lambda gate: gate.long(),
        lambda gate: gate.cdouble(),
        lambda gate: TwoTensor(gate, gate.clone()),
        lambda gate: 2.0,
    ],
)
def test_a_gate_that_no_kernel_may_read_gives_torchs_result_or_error(spoil):
    x, gate = torch.randn(2, 5, 3, 3, dtype=torch.float64), torch.rand(2, 5, 1, 1, dtype=torch.float64)
    assert outcome("numba", gating.scale, x, gate)[1] == {"scale"}
    assert outcome("numba", gating.scale, x, spoil(gate)) == outcome("reference", gating.scale, x, spoil(gate))


def test_compiled_graphs_keep_the_rewrites_and_the_convolution_kernels():
    graphs = []

    def record(graph, inputs):
        graphs.append("".join(module.code for module in graph.modules() if hasattr(module, "code")))
        return graph

    block, equations = pair("rema", 64, torch.float32)
    x = torch.randn(1, 64, 32, 32)
    y = torch.compile(block, backend=record, fullgraph=True)(x)
    torch.testing.assert_close(y, equations(x), rtol=1e-5, atol=2e-5)
    assert "numba.enlarged" in graphs[0] and "numba.winograd" in graphs[0]
    assert graphs[0].count("interpolate(") == 4  # RCAM's resize back is gone
