"""Parity, autocast, determinism and compilation on a GPU. None of this needs fvcore."""

import copy
import os

import pytest
import torch

import attnzoo
from attnzoo.ops import dispatch, gating
from tests import literal
from tests.helpers import BLOCKS, FORMATS, inject_random, output_and_gradients, randomise, tiny_resnet

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic mode asks for it

pytestmark = pytest.mark.cuda
every_block = pytest.mark.parametrize("name", BLOCKS)


@every_block
@pytest.mark.parametrize("memory_format", FORMATS)
def test_matches_the_equations_on_the_cpu(name, memory_format):
    block = randomise(attnzoo.create(name, 24, dtype=torch.float64))
    on_gpu = copy.deepcopy(block).cuda()
    x = torch.randn(2, 24, 19, 22, dtype=torch.float64).contiguous(memory_format=memory_format)
    want = output_and_gradients(lambda x: getattr(literal, name)(block, x), block, x)
    got = output_and_gradients(on_gpu, on_gpu, x.cuda())
    torch.testing.assert_close(got, want, rtol=1e-8, atol=1e-8, check_device=False)


@every_block
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(name, dtype):
    block, x = attnzoo.create(name, 32, device="cuda"), torch.randn(4, 32, 33, 40, device="cuda")
    want = block(x)
    got = output_and_gradients(torch.autocast("cuda", dtype)(lambda x: block(x).float()), block, x)
    assert (got[0] - want).norm() / want.norm() < 10 * torch.finfo(dtype).eps
    assert all(tensor.isfinite().all() for tensor in got)


@every_block
def test_deterministic_mode(name, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    block, x = attnzoo.create(name, 32, device="cuda"), torch.randn(4, 32, 33, 40, device="cuda")
    torch.testing.assert_close(*(output_and_gradients(block, block, x) for _ in range(2)), rtol=0, atol=0)


def test_injection_follows_the_device_and_compiles():
    model, x = inject_random(tiny_resnet().cuda(), "rema"), torch.randn(2, 3, 16, 16, device="cuda")
    torch.testing.assert_close(torch.compile(model, fullgraph=True)(x), model(x), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_benchmark(cuda_graphs):
    timings = attnzoo.benchmark(["se", "rema"], (2, 16, 32, 32), device="cuda", cuda_graphs=cuda_graphs, seconds=0.02)
    assert all(row.median_ms > 0 and row.peak_bytes > 0 for row in timings)


@pytest.mark.parametrize("name", ["cbam", "ca", "rema"])
@pytest.mark.filterwarnings("error:attnzoo's Triton")
def test_default_back_end_on_a_side_stream_and_in_a_cuda_graph(name):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    block = randomise(attnzoo.create(name, 64, device=device, dtype=torch.bfloat16)).eval()
    x = torch.randn(32, 64, 56, 56, device=device, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    grad, graph, side = torch.randn_like(x), torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side), dispatch.recording() as chosen:
        for _ in range(2):
            output_and_gradients(block, block, x, grad)
    print(name, "chose", sorted(form.name for form in chosen))
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=side):
        got = output_and_gradients(block, block, x, grad)
    x.normal_()
    with torch.cuda.device(device):
        graph.replay()
    with attnzoo.backend("reference"):
        want = output_and_gradients(block, block, x, grad)
    assert all((a - b).float().norm() < 0.1 * b.float().norm() for a, b in zip(got[:2], want[:2], strict=True))


@pytest.mark.parametrize("memory_format", FORMATS)
def test_more_than_two_to_the_31_elements(memory_format):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB")
    x = torch.empty(3, 64, 4096, 3072, device="cuda", dtype=torch.float16, memory_format=memory_format).normal_(1)
    with attnzoo.backend("triton"):
        mean, peak = gating.mean_and_max(x, (2, 3))
        y = gating.scale(x, mean)
    torch.testing.assert_close([mean[2:], peak[2:]], [x[2:].mean((2, 3), True), x[2:].amax((2, 3), True)])
    torch.testing.assert_close(y[2:, :, -8:], x[2:, :, -8:] * mean[2:])
