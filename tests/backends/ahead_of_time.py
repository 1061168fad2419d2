"""Compile the Triton kernels that blocks launch, for a GPU that need not be there. Prints each build's spills.

python -m tests.backends.ahead_of_time sm_80 bfloat16
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):  # so that the back end takes CPU tensors
    import attnzoo.blocks

import triton
from triton.backends.compiler import GPUTarget

from attnzoo.backends.triton import checks, rectified

TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (75, 80, 90)} | {
    "gfx942": GPUTarget("hip", "gfx942", 64)
}
CALLS = [
    ("cbam", {}, (2, 64, 16, 16), torch.channels_last),
    ("cbam", {}, (2, 19, 23, 25), torch.contiguous_format),
    ("ca", {}, (2, 76, 17, 19), torch.channels_last),
    ("rsam", {"R": 1.2}, (2, 64, 16, 16), torch.channels_last),
    ("rsam", {"scale": 4}, (2, 64, 16, 16), torch.channels_last),
]


def spilled_bytes(cubin):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.cubin").write_bytes(cubin)
        usage = subprocess.run(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], capture_output=True, text=True, check=True
        )
    return sum(int(re.search(rf"{kind}:(\d+)", usage.stdout)[1]) for kind in ("STACK", "LOCAL"))


def compile_all(target, dtype):
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[target], get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    builds, run = {}, triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **arguments):
        build = run(kernel, *args, warmup=True, **arguments)
        builds[build.hash] = build

    with (
        attnzoo.backend("triton"),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch.version, "hip", "7" if target == "gfx942" else None),
        mock.patch.object(checks, "passes", lambda *args: True),
        mock.patch.object(rectified, "_has_matrix_units", lambda device: target != "sm_75"),
    ):
        for name, options, shape, memory_format in CALLS:
            x = torch.zeros(shape, dtype=dtype).contiguous(memory_format=memory_format).requires_grad_()
            y = attnzoo.create(name, shape[1], dtype=dtype, **options)(x)
            y.backward(y.detach())
    return [
        (b.name, spilled_bytes(b.asm["cubin"]) if "cubin" in b.asm else 0 * len(b.asm["hsaco"]))
        for b in builds.values()
    ]


if __name__ == "__main__":
    print(json.dumps(compile_all(sys.argv[1], getattr(torch, sys.argv[2]))))
