"""The CUDA tests, then the GPU benchmark. Needs torch, timm, pytest, hypothesis, psutil and rich; not fvcore.

python -m benchmarks.gpu [FOLDER]    # writes FOLDER/eager-fp32.json and so on
"""

import subprocess
import sys
from pathlib import Path

import torch

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device. `python -m benchmarks.blocks` times the CPU.")
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/gpu")
    folder.mkdir(parents=True, exist_ok=True)
    bench = ["benchmarks.blocks", "--device", "cuda", "--seconds", "0.06"]
    commands = [
        ["pytest", "-q", "tests/test_cuda.py"],
        [*bench, "--save", folder / "eager-fp32.json"],
        [*bench, "--dtype", "bf16", "--save", folder / "eager-bf16.json"],
        # Compiling takes most of the time, so it gets one shape and two blocks.
        [*bench, "rema4", "cbam", "--compile", "--input", "16,64,48,48", "--save", folder / "compiled.json"],
    ]
    sys.exit(max(subprocess.run([sys.executable, "-m", *command]).returncode for command in commands))
