"""Which device to use, and how much room it has."""

from pathlib import Path

import torch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# From torch's allocators on each system, cuBLAS, cuDNN, MPS and C++.
_OUT_OF_MEMORY = (
    "out of memory",
    "allocate memory",
    "not enough memory",
    "alloc_failed",
    "allocation_failed",
    "invalid buffer size",
    "bad_alloc",
    "bad allocation",
)


def as_device(device: torch.device | str | None) -> torch.device:
    """`device`, if this machine has it. None means the accelerator if there is one, else the CPU."""
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    name = str(best if device is None else device)
    if name.partition(":")[0] not in ("cpu", best.type):
        choices = "cpu" if best.type == "cpu" else f"cpu or {best.type}"
        raise ValueError(f"The device {name!r} is not available here. Use {choices}.")
    return torch.device(name)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that memory ran out. Most libraries raise a plain RuntimeError for that."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error).lower() for words in _OUT_OF_MEMORY)


def free_bytes(device: torch.device) -> float:
    """The memory that new tensors could take."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type not in ("cpu", "mps"):
        return float("inf")
    import psutil  # which blocks alone should not wait for

    free = psutil.virtual_memory().available
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(free, int(limit) - psutil.Process().memory_info().rss) if limit.isdigit() else free
