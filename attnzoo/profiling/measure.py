"""Time one step, and weigh its memory."""

import contextlib
import functools
import itertools
import platform
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import attnzoo
from attnzoo import compat
from attnzoo.devices import free_bytes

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


def as_cuda_graphs(steps: list[Step]) -> list[Step]:
    """Replays of `steps`, which cost no launches."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            steps[0]()
    torch.cuda.current_stream().wait_stream(side)
    graphs: list[torch.cuda.CUDAGraph] = []
    for step in steps:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=graphs[0].pool() if len(graphs) > 1 else None):
            step()
    return [graph.replay for graph in graphs]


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
    """Bytes a second, read plus written, when copying `size` bytes. Caches make it depend on the size."""
    source = torch.ones(max(size // 4, 1), device=device)
    target = torch.ones_like(source)
    return 2 * source.nbytes / min(time_bursts(lambda: target.copy_(source), device, 0.05))


@functools.cache
def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Multiply-accumulates a second: the better of a matrix product and a 1 × 1 convolution."""
    size = 4096 if device.type == "cuda" else 512
    a, b = (
        torch.randn(2 * size, size, device=device, dtype=dtype),
        torch.randn(size, size, device=device, dtype=dtype),
    )
    image, kernel = a.view(1, -1, 32, size).permute(0, 3, 1, 2), b[:, :, None, None]
    steps = (lambda: a @ b, lambda: F.conv2d(image, kernel))
    return 2 * size**3 / min(min(time_bursts(step, device, 0.1)) for step in steps for _ in range(2))


def describe(device: torch.device) -> dict[str, Any]:
    """The hardware and versions that a figure belongs to."""
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "device_type": device.type,
        "threads": torch.get_num_threads(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda if device.type == "cuda" else None,
        "attnzoo": attnzoo.__version__,
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
