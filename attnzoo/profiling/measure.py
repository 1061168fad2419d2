"""Time one step, and weigh its memory."""

import contextlib
import functools
import itertools
import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import attnzoo
from attnzoo import compat
from attnzoo.utils.devices import free_bytes

Step = Callable[[], Any]

# A burst is timed as a whole, so that the clock and the wait for the device cost little.
_BURST_SECONDS = 2e-3


@contextlib.contextmanager
def memory_limit(device: torch.device) -> Iterator[None]:
    """Make running out of CPU memory an error. Linux would promise the memory, then kill the process."""
    process = psutil.Process()
    if device.type != "cpu" or not hasattr(psutil, "RLIMIT_DATA"):
        yield
        return
    soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    limit = process.memory_info().data + int(0.9 * free_bytes(device))
    process.rlimit(psutil.RLIMIT_DATA, (limit if soft == psutil.RLIM_INFINITY else min(soft, limit), hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft, hard))


def time_bursts(step: Step, device: torch.device, seconds: float) -> list[float]:
    """Seconds a call, once for each burst of calls, for about `seconds`."""
    deadline = time.perf_counter() + seconds
    first = _time_burst(step, device, 1)
    if first > seconds:
        return [first]
    calls = max(1, round(_BURST_SECONDS / first))
    times = [_time_burst(step, device, calls)]  # the first call only refills the caches
    while time.perf_counter() < deadline:
        times.append(_time_burst(step, device, calls))
    return times


def _time_burst(step: Step, device: torch.device, calls: int) -> float:
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls
    began = time.perf_counter()
    for _ in range(calls):
        step()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - began) / calls


class _Replay(NamedTuple):
    graph: torch.cuda.CUDAGraph
    step: Step
    """Holds the weights and inputs, whose addresses the graph reads."""

    def run(self) -> None:
        self.graph.replay()


def as_cuda_graphs(steps: Sequence[Step], device: torch.device) -> list[Step]:
    """Replays of `steps`, which cost no launches."""
    # Left to itself, torch captures every device's graphs on a stream of the first one that it saw.
    side = torch.cuda.Stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        for _ in range(3):
            steps[0]()
    torch.cuda.current_stream(device).wait_stream(side)
    replays, pool = [], torch.cuda.graph_pool_handle()
    for step in steps:
        replays.append(_Replay(torch.cuda.CUDAGraph(), step))
        with torch.cuda.graph(replays[-1].graph, pool=pool, stream=side):
            step()
    return [replay.run for replay in replays]


def cache_bytes(device: torch.device) -> int:
    """How much must pass through a GPU's cache to clear it. A CPU's cache is part of what is measured."""
    return (
        2 * getattr(torch.cuda.get_device_properties(device), "L2_cache_size", 128 << 20)
        if device.type == "cuda"
        else 0
    )


@contextlib.contextmanager
def float32_precision(tf32: bool) -> Iterator[None]:
    """Have CUDA's float32 products use TF32 or not. By default its convolutions do and its matrix products do not."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    settings: list[Any] = [cudnn.conv, cudnn.rnn, matmul]  # type: ignore[attr-defined]
    before = [setting.fp32_precision for setting in settings]
    # The older switches set the newer ones too, and torch refuses to read them if the two disagree.
    cudnn.allow_tf32 = matmul.allow_tf32 = tf32
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before[0] == "tf32", before[2] == "tf32"
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """The most memory that tensors made by `step` hold at once. MPS keeps no such record."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    return max(itertools.accumulate(compat.cpu_allocations(step), initial=0))


def saved_bytes(module: nn.Module, forward: Step) -> int:
    """The memory that `forward` keeps for backward, the input included and the weights not."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    own = {tensor.untyped_storage().data_ptr() for tensor in (*module.parameters(), *module.buffers())}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in own)


@functools.cache
def copy_rate(device: torch.device, size: int) -> float:
    """Bytes a second, read plus written, when copying `size` bytes. A CPU's caches make it depend on the size."""
    if device.type != "cpu":  # a small copy would measure the cache, or the launch
        size = max(2 * cache_bytes(device), 1 << 28)
    source = torch.ones(max(size // 4, 1), device=device)
    target = torch.ones_like(source)
    return 2 * source.nbytes / min(time_bursts(lambda: target.copy_(source), device, 0.05))


@functools.cache
def product_rate(device: torch.device, dtype: torch.dtype, tf32: bool) -> float:
    """Multiply-accumulates a second: the better of a matrix product and a 1 × 1 convolution."""
    size = 4096 if device.type == "cuda" else 512
    a, b = (
        torch.randn(2 * size, size, device=device, dtype=dtype),
        torch.randn(size, size, device=device, dtype=dtype),
    )
    image, kernel = a.view(1, -1, 32, size).permute(0, 3, 1, 2), b[:, :, None, None]
    steps = (lambda: a @ b, lambda: F.conv2d(image, kernel))
    with float32_precision(tf32):
        return 2 * size**3 / min(min(time_bursts(step, device, 0.1)) for step in steps for _ in range(2))


def describe(device: torch.device) -> dict[str, Any]:
    """The hardware and versions that a figure belongs to."""
    return {
        "device": _name_of(device),
        "device_type": device.type,
        "threads": torch.get_num_threads(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda if device.type == "cuda" else None,
        "hip": torch.version.hip if device.type == "cuda" else None,
        "triton": getattr(sys.modules.get("triton"), "__version__", None) if device.type == "cuda" else None,
        "attnzoo": attnzoo.__version__,
    }


def _name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return f"{torch.backends.mps.get_name()} GPU" if torch.backends.mps.is_available() else "Apple GPU"
    return _processor() if device.type == "cpu" else device.type.upper()


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
