"""Start a kernel on its tensors' device and that device's current stream."""

from typing import Any

import torch


def launch(kernel: Any, programs: int, device: torch.device, warps: int = 4, **arguments: Any) -> None:
    """Run `programs` instances of `kernel`."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[(programs,)](**arguments, num_warps=warps)
    else:
        kernel[(programs,)](**arguments, num_warps=warps)


def block_for(extent: int, most: int) -> int:
    """The smallest power of two that covers `extent`, up to `most`."""
    return min(1 << (extent - 1).bit_length(), most)
