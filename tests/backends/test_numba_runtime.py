"""The CPU kernels' threads and cache."""

import concurrent.futures
import functools
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import attnzoo
from attnzoo.backends.numba import threads
from tests.helpers import EXACT, output_and_gradients, pair, sample

pytestmark = pytest.mark.usefixtures("kernels_everywhere")

PRODUCT = (
    "import torch, attnzoo; from attnzoo.ops.gating import scale; attnzoo.SE, attnzoo.backend('numba');"
    "print(scale(torch.ones(1, 2, 3, 3), torch.full((1, 2, 1, 1), 3.0)).sum().item())"
)


def run_python(code, cache, folder=None, **variables):
    settings = os.environ | {"NUMBA_CACHE_DIR": str(cache), **variables}
    done = subprocess.run([sys.executable, "-c", code], env=settings, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("name", ["rema", "cbam", "ca", "ghost"])
def test_without_openmp_the_threads_are_kept(name, monkeypatch, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    monkeypatch.setattr(threads, "_openmp_parallel", None)
    block, equations = pair(name, 18)
    teams = []
    for x in (sample(3, 18, 21, 75), sample(2, 18, 2, 3)):
        torch.testing.assert_close(*(output_and_gradients(f, block, x) for f in (block, equations)), **EXACT)
        teams.append({thread for thread in threading.enumerate() if thread.name == "attnzoo"})
    assert teams[0] == teams[1] and len(teams[0]) == 2


def test_calls_from_several_threads_at_once():
    block, equations = pair("rema", 18)
    inputs = [sample(2, 18, 9 + index, 11) for index in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        got = list(pool.map(functools.partial(output_and_gradients, block, block), inputs))
    torch.testing.assert_close(got, [output_and_gradients(equations, block, x) for x in inputs], **EXACT)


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
    torch.testing.assert_close(next(iter(loader)), want, **EXACT)


@pytest.mark.slow
def test_cpu_without_avx512(tmp_path):
    code = (
        "import torch, attnzoo; from tests.helpers import pair;"
        "attnzoo.backend('numba'); torch.set_grad_enabled(False);"
        "block, equations = pair('rsam', 21, torch.float32); x = torch.randn(2, 21, 9, 10);"
        "print((block(x) - equations(x)).abs().max().item())"
    )
    assert float(run_python(code, tmp_path, ATEN_CPU_CAPABILITY="default", NUMBA_CPU_NAME="generic")) < 1e-5
    # Variants that shared an index could be mixed up by processes that compile at once.
    assert len(list(tmp_path.rglob("*.nbi"))) == len(list(tmp_path.rglob("*.nbc"))) > 0


def test_a_damaged_cache_is_rebuilt(tmp_path):
    assert run_python(PRODUCT, tmp_path) == "54.0"
    (index,), (code,) = tmp_path.rglob("*.nbi"), tmp_path.rglob("*.nbc")
    written = code.stat().st_mtime_ns
    assert run_python(PRODUCT, tmp_path) == "54.0" and code.stat().st_mtime_ns == written
    index.write_bytes(b"")
    assert run_python(PRODUCT, tmp_path) == "54.0"
    content = code.read_bytes()
    start = content.index(b"\x7fELF") + 64 if b"\x7fELF" in content else len(content) // 2
    code.write_bytes(content[:start] + bytes(200) + content[start + 200 :])  # still a valid pickle
    assert run_python(PRODUCT, tmp_path) == "54.0"


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_a_full_disk_means_no_cache(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096));"
    assert run_python(limit + PRODUCT, tmp_path, PYTHONDONTWRITEBYTECODE="1") == "54.0"


@pytest.mark.slow
def test_an_edited_helper_is_compiled_again(tmp_path):
    package = shutil.copytree(
        Path(attnzoo.__file__).parent, tmp_path / "attnzoo", ignore=shutil.ignore_patterns("__pycache__")
    )
    assert run_python(PRODUCT, tmp_path / "cache", tmp_path) == "54.0"
    helper = package / "backends/numba/simd.py"
    helper.write_text(helper.read_text(encoding="utf-8").replace("builder.fmul", "builder.fadd"), encoding="utf-8")
    assert run_python(PRODUCT, tmp_path / "cache", tmp_path) == "72.0"
