"""attnzoo.profile beside stock fvcore.

python -m benchmarks.profiler
"""

import gc
import logging
import statistics
import time
import warnings

import psutil
import torch
import torchvision
from fvcore.nn import FlopCountAnalysis
from spandrel.architectures.RCAN import RCAN

import attnzoo


def seconds(function):
    gc.collect()  # or a full collection lands on whichever run comes next
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def race(*functions):
    rounds = [[seconds(function) for function in functions] for _ in range(6)]
    return map(statistics.median, zip(*rounds[1:], strict=True))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rcan = RCAN().eval()
    small, large = race(
        lambda: attnzoo.profile(rcan, (1, 3, 48, 48)), lambda: attnzoo.profile(rcan, (1, 3, 2160, 3840))
    )
    print(f"RCAN at 48 × 48: {small:.3f} s; at 4K: {large:.3f} s")
    for size in ((48, 48), (2160, 3840)):
        attnzoo.profile(rcan, (1, 3, *size))
        print(f"After {size}: {psutil.Process().memory_info().rss / 2**20:.0f} MiB")
    for name, model, size in (("ResNet-50", torchvision.models.resnet50().eval(), 224), ("RCAN", rcan, 48)):
        x = torch.zeros(1, 3, size, size)
        ours, stock = race(
            lambda m=model, x=x: attnzoo.profile(m, x), lambda m=model, x=x: FlopCountAnalysis(m, x).total()
        )
        print(f"{name}: {ours:.3f} s against fvcore's {stock:.3f} s, {stock / ours:.1f}×")
