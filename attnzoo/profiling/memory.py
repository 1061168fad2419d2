"""Weigh the memory of one step, and keep it from taking too much."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import psutil
import torch
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.utils.devices import free_bytes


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


def peak_bytes(step: Callable[[], object], device: torch.device) -> int | None:
    """The most memory that tensors made by `step` hold at once. MPS keeps no such record."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    return max(itertools.accumulate(compat.cpu_allocations(step), initial=0))


def saved_bytes(module: nn.Module, forward: Callable[[], object]) -> int:
    """The memory that `forward` keeps for backward, the input included and the weights not."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    own = {tensor.untyped_storage().data_ptr() for tensor in (*module.parameters(), *module.buffers())}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in own)
