"""The GPU back end on a machine with no GPU. Triton reads its mode at import, so each check has its own process."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

import attnzoo
from benchmarks import gpu
from tests.variants import slow

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
EACH_KERNEL_ONCE = "(test_odd_sizes and float32) or (test_rectified and bfloat16)"


def run_python(*arguments, **variables):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


@needs_triton
@pytest.mark.parametrize(
    ("file", "keywords"),
    [
        ("test_kernels.py", EACH_KERNEL_ONCE),
        slow("test_kernels.py", f"not ({EACH_KERNEL_ONCE})"),
        ("test_first_use.py", ""),
    ],
    ids=["each kernel", "other kernel variants", "first use"],
)
def test_in_the_interpreter(file, keywords):
    path = f"tests/backends/triton/{file}"
    report = run_python("-m", "pytest", "-q", "-x", path, "-k", keywords, TRITON_INTERPRET="1")
    assert "passed" in report and "skipped" not in report


@needs_triton
@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        slow("sm_75", "float16"),
        slow("sm_80", "bfloat16"),
        ("sm_90", "float16"),
        slow("sm_90", "float32"),
        slow("gfx942", "bfloat16"),
    ],
)
def test_every_kernel_compiles_without_spills(target, dtype):
    builds = json.loads(run_python("-m", "tests.backends.ahead_of_time", target, dtype).splitlines()[-1])
    assert {name for name, _ in builds} == {"spread", "reduce", "blend", "gather"} | (
        {"convolve"} if dtype != "float32" else set()
    )
    assert [(name, spilled) for name, spilled in builds if spilled] == []


@needs_triton
def test_passes_over_the_map_meet_their_targets():
    code = (
        "from benchmarks.traffic import *\n"
        "for block, targets in TARGETS.items():\n"
        "    for training, target in enumerate(targets):\n"
        "        for format in FORMATS:\n"
        "            count = passes(*block, bool(training), format)\n"
        "            assert 3 <= round(count, 1) <= target, (block, training, format, count)"
    )
    run_python("-c", code)


def test_without_triton_the_reference_form_runs():
    code = (
        "import sys; sys.modules['triton'] = None; import torch, attnzoo; from attnzoo.ops import dispatch\n"
        "with attnzoo.backend('triton'), dispatch.recording() as chosen: attnzoo.RSAM(8)(torch.randn(1, 8, 5, 5))\n"
        "print([form.name for form in chosen if form.backend == 'triton'])"
    )
    assert run_python("-c", code, TRITON_INTERPRET="1").strip() == "[]"


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a build of torch with CUDA's autocast")
def test_cuda_autocast_enlarges_in_half_precision(request):
    dtypes = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape == (1, 8, 12, 12):
                dtypes.add(result.dtype)
            return result

    request.addfinalizer(lambda: torch.set_autocast_enabled("cuda", False))
    torch.set_autocast_enabled("cuda", True)  # the context manager would notice that there is no GPU
    with FakeTensorMode(), torch.no_grad(), Watch():
        attnzoo.RSAM(8, device="cuda")(torch.empty(1, 8, 6, 6, device="cuda"))
    assert dtypes == {torch.float16}


def test_the_gpu_command_measures_resumes_and_writes_its_table(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "SITES", [(16, 4, 4)])
    monkeypatch.setitem(gpu.TIMED, "gates", ["se"])
    monkeypatch.setattr(torch, "compile", lambda module, **options: module)
    gpu.time_part("gates", tmp_path, "cpu", batch=2, seconds=0.005)
    measured = (tmp_path / "gates.json").read_text()
    gpu.time_part("gates", tmp_path, "cpu", batch=2, seconds=0.005)
    assert (tmp_path / "gates.json").read_text() == measured

    page = tmp_path / "gpu.md"
    page.write_text(gpu.PAGE.read_text(encoding="utf-8"), encoding="utf-8")
    for _ in range(2):
        gpu.write_table(tmp_path, page)
    result, text = json.loads(measured)["se"]["training"], page.read_text(encoding="utf-8")
    (line,) = (line for line in text.splitlines() if line.startswith("| se | training"))
    assert f"{result['peer'] / result['ours']:.2f}×" in line and "reference" in line and result["caption"] in text
