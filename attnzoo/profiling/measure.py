"""Time one step, and the machine's rates that bound it."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

Step = Callable[[], object]

# A burst is timed as a whole, so that the clock and the wait for the device cost little.
_BURST_SECONDS = 2e-3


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
