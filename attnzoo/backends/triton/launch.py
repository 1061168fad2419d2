"""Start a kernel on its tensors' device and that device's current stream."""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from triton import JITFunction


def launch(kernel: "JITFunction", programs: int, device: torch.device, warps: int = 4, **arguments: object) -> None:
    """Run `programs` instances of `kernel`."""
    # Left to guess a budget of registers, ptxas spills a few values to keep within it.
    options = {"num_warps": warps} if torch.version.hip else {"num_warps": warps, "maxnreg": 255}
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[(programs,)](**arguments, **options)
    else:
        kernel[(programs,)](**arguments, **options)


def block_for(extent: int, most: int) -> int:
    """The smallest power of two that covers `extent`, up to `most`."""
    return min(1 << (extent - 1).bit_length(), most)
