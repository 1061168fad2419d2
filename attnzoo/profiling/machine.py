"""The hardware and versions that a figure belongs to."""

import contextlib
import platform
import sys
from pathlib import Path
from typing import TypedDict

import torch

import attnzoo


class _Conditions(TypedDict, total=False):
    cuda_graphs: bool
    """In a benchmark."""
    input: str
    """In a comparison, as is `mode`."""
    mode: str


class Machine(_Conditions):
    device: str
    device_type: str
    threads: int
    cpu_capability: str
    system: str
    python: str
    torch: str
    cuda: str | None
    hip: str | None
    triton: str | None
    attnzoo: str


def describe(device: torch.device) -> Machine:
    """This machine now. Triton's version shows only once something has used it."""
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
