"""Which device to use, and how much room it has."""

from pathlib import Path

import psutil
import torch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def as_device(device: torch.device | str | None) -> torch.device:
    """`device`, if this machine has it. None means the accelerator if there is one, else the CPU."""
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    name = str(best if device is None else device)
    if name.partition(":")[0] not in ("cpu", best.type):
        choices = "cpu" if best.type == "cpu" else f"cpu or {best.type}"
        raise ValueError(f"The device {name!r} is not available here. Use {choices}.")
    return torch.device(name)


def free_bytes(device: torch.device) -> float:
    """The memory that new tensors could take."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type not in ("cpu", "mps"):
        return float("inf")
    free = psutil.virtual_memory().available
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(free, int(limit) - psutil.Process().memory_info().rss) if limit.isdigit() else free
