"""With every Triton kernel forced on, each operation equals plain torch."""

import copy

import pytest
import torch
import torch.nn.functional as F

import attnzoo
from attnzoo.ops import dispatch, gating
from attnzoo.ops.layout import dense
from tests.backends import operations
from tests.helpers import inject_random, output_and_gradients, pair, tiny_resnet

# A kernel that failed its check would warn, and then pass these tests as plain torch.
pytestmark = pytest.mark.filterwarnings("error:attnzoo's Triton")

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
both_formats = pytest.mark.parametrize("channels_last", [False, True])

CASES = {
    "over space": lambda shape: operations.gated_statistics(shape, (1,), (2, 3), (2, 3)),
    "over channels": lambda shape: operations.gated_statistics(shape, (1,), (2, 3), (1,)),
    "rows and columns": lambda shape: operations.gated_statistics(shape, (1, 2), (1, 3), (2,)),
    "strips": operations.strips,
    "gated sum": operations.gated_sum,
    "enlarged": lambda shape: operations.enlarged(shape, 11, 2),
}


def assert_close_to_float64(case, shape, dtype, channels_last, device):
    case.weights.to(dtype)
    x = dense(torch.randn(shape).to(dtype), channels_last)
    exact = operations.results(case.plain, copy.deepcopy(case.weights).double(), x.double())
    case.weights.to(device)
    found = operations.kernel_results(case, x.to(device), "triton")
    plain = operations.results(case.plain, case.weights, x.to(device))
    assert [tensor.dtype for tensor in found] == [tensor.dtype for tensor in plain]
    with torch.no_grad():
        outputs = case.ours(case.weights, x.to(device))
    torch.testing.assert_close(outputs, found[: len(outputs)], rtol=0, atol=0)
    ours, theirs = operations.errors(found, exact), operations.errors(plain, exact)
    # In half precision, rounding moves a few values across a ReLU's corner or past a maximum.
    floors = [2 * torch.finfo(dtype).eps] * len(ours)
    if dtype != torch.float32 and case.forms & {"enlarged", "rectified"}:
        floors[len(outputs) :] = [0.08] * (len(ours) - len(outputs))
    assert all(a <= max(3 * b, floor) for a, b, floor in zip(ours, theirs, floors, strict=True)), (ours, theirs)


@every_dtype
@both_formats
@pytest.mark.parametrize("name", CASES)
def test_odd_sizes(name, dtype, channels_last, device):
    shape = (2, 19, 5, 7)
    assert_close_to_float64(CASES[name](shape), shape, dtype, channels_last, device)


@both_formats
@pytest.mark.parametrize("name", ["over space", "over channels", "strips"])
@pytest.mark.parametrize("shape", [(1, 261, 9, 9), (1, 3, 67, 131), (3, 1, 1, 1), (1, 5, 1, 9)])
def test_maps_that_programs_share_and_maps_of_one(name, shape, channels_last, device):
    assert_close_to_float64(CASES[name](shape), shape, torch.float32, channels_last, device)


@both_formats
@pytest.mark.parametrize("shape", [(2, 5, 37), (2, 6, 3, 5, 7)])
def test_other_ranks(shape, channels_last, device):
    assert_close_to_float64(operations.strips(shape), shape, torch.float32, channels_last, device)


@pytest.mark.parametrize(
    ("shape", "outputs", "scale"),
    [((1, 3, 1, 1), 1, 2), ((2, 3, 3, 2), 70, 1), ((1, 4, 4, 5), 5, 3), ((2, 4, 1, 6), 5, 4), ((1, 2, 3, 3), 3, 9)],
)
def test_enlarged_at_other_scales(shape, outputs, scale, device):
    assert_close_to_float64(operations.enlarged(shape, outputs, scale), shape, torch.float32, True, device)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(("shape", "outputs", "bias"), [((2, 19, 5, 7), 37, True), ((1, 3, 1, 9), 2, False)])
def test_rectified(shape, outputs, bias, dtype, device):
    case = operations.convolution("rectified", shape, outputs, 3, True, bias=bias)
    assert_close_to_float64(case, shape, dtype, True, device)


@both_formats
@pytest.mark.parametrize("axes", [(1,), (2, 3)])
def test_nan_infinity_and_ties(axes, channels_last, device):
    x = dense(torch.randint(-2, 2, (2, 19, 6, 7), device=device).float(), channels_last).requires_grad_()
    grads = [torch.autograd.grad(peak.sum(), x) for peak in (gating.mean_and_max(x, axes)[1], x.amax(axes))]
    torch.testing.assert_close(*grads)
    x = x.detach()
    x[0, 3, 2, 2], x[1, 0, 0, 0], x[1, 5] = torch.nan, torch.inf, -torch.inf
    torch.testing.assert_close(gating.mean_and_max(x, axes), [x.mean(axes, True), x.amax(axes, True)], equal_nan=True)


@pytest.mark.parametrize("name", ["se", "eca", "ca", "bam", "csam", "cbam", "rema", "triplet"])
@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16], ids=str)
def test_blocks(name, autocast, device):
    block, equations = pair(name, 12, torch.float32)
    block.to(device)
    x = torch.randn(2, 12, 5, 6, device=device)
    want = output_and_gradients(equations, block, x)
    with dispatch.recording() as chosen:
        mixed = torch.autocast(device.type, autocast, enabled=autocast is not None)
        got = output_and_gradients(mixed(lambda x: block(x).float()), block, x)
    assert any(form.backend == "triton" for form in chosen)
    for ours, theirs in zip(got[:2], want[:2], strict=True):
        assert (ours - theirs).norm() < (0.08 if autocast else 1e-5) * theirs.norm()


@pytest.mark.parametrize(("name", "shape"), [("rsam", (1, 3, 2, 2, 3)), ("ca", (1, 3, 2, 3, 4)), ("rsam", (1, 3, 5))])
def test_blocks_at_other_ranks(name, shape, device):
    block, equations = pair(name, shape[1], torch.float32, spatial_dims=len(shape) - 2)
    block.to(device)
    x = torch.randn(shape, device=device)
    with dispatch.recording() as chosen:
        got = output_and_gradients(block, block, x)
    names = {form.name for form in chosen if form.backend == "triton"}
    assert "share" in names and ("enlarged" in names) == (name == "rsam" and len(shape) == 5)
    torch.testing.assert_close(got, output_and_gradients(equations, block, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["cbam", "rema"])
def test_an_injected_resnet_trains_with_the_reference_forms_losses(name, device):
    injected = inject_random(tiny_resnet(), name).to(device).train()
    x, target, losses = torch.randn(2, 3, 6, 7, device=device), torch.randn(2, 4, 6, 7, device=device), []
    for backend in ("triton", "reference"):
        model = copy.deepcopy(injected)
        optimiser = torch.optim.SGD(model.parameters(), 0.05)
        with attnzoo.backend(backend):
            for _ in range(3):
                optimiser.zero_grad()
                losses.append(F.mse_loss(model(x), target))
                losses[-1].backward()
                optimiser.step()
    torch.testing.assert_close(losses[:3], losses[3:], rtol=1e-4, atol=0)
    assert losses[2] < losses[0]


def test_under_torch_compile(device):
    block, equations = pair("rsam", 8, torch.float32)
    block.to(device)
    x = torch.randn(2, 8, 5, 6, device=device)
    compiled = torch.compile(block, backend="inductor" if device.type == "cuda" else "aot_eager", fullgraph=True)
    with dispatch.recording() as chosen:
        got = output_and_gradients(compiled, block, x)
    assert ("triton", "enlarged") in {(form.backend, form.name) for form in chosen}
    torch.testing.assert_close(got, output_and_gradients(equations, block, x), rtol=1e-4, atol=1e-4)


def test_offsets_past_two_to_the_31(device):
    """Only the last programs run, so only a few pages of these maps are ever touched."""
    if device.type == "cuda":
        pytest.skip("tests/test_cuda.py runs whole maps of this size")
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    shape, run, set_index = (3, 4, 1 << 14, 1 << 14), InterpretedFunction.run, interpreter_builder.set_grid_idx
    x, gate = torch.empty(shape, dtype=torch.float16), torch.rand(3, 4, 1, 1).half()
    x[2, :, -1] = torch.randn(4, 1 << 14)

    def run_last(kernel, grid, **arguments):
        with pytest.MonkeyPatch.context() as patch:
            if grid[0] > 1 << 20:
                patch.setattr(
                    interpreter_builder,
                    "set_grid_dim",
                    lambda *_, every=interpreter_builder.set_grid_dim, n=grid[0]: every(n, 1, 1),
                )
                patch.setattr(
                    interpreter_builder, "set_grid_idx", lambda i, j, k, n=grid[0]: set_index(n - 1 - i, j, k)
                )
                grid = (2,)
            return run(kernel, grid=grid, **arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpretedFunction, "run", run_last)
        y = gating.scale(x, gate)
    torch.testing.assert_close(y[2, :, -1, -512:], x[2, :, -1, -512:] * gate[2, :, 0])
