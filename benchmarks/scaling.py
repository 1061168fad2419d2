"""Time and memory a pixel in training, at the benchmark's sizes and at ten times the pixels.

python -m benchmarks.scaling
"""

import math

import attnzoo

SHAPES = [(1, 64, 256, 256), (1, 64, 512, 512), (1, 64, 810, 810)]

if __name__ == "__main__":
    print("Block", *(f"{shape[2]} × {shape[3]}" for shape in SHAPES), sep=" | ")
    for name in ("rema", "cbam", "csam", "bam", "ca", "se", "ghost"):
        options = {"scale": 4} if name == "rema" else {}
        rows = attnzoo.benchmark(name, SHAPES, modes="training", formats="contiguous", rounds=2, **options).rows
        per_pixel = [(1e6 * r.median_ms / math.prod(r.shape[2:]), r.peak_bytes / math.prod(r.shape[2:])) for r in rows]
        print(name, *(f"{nanoseconds:.0f} ns, {size:.0f} B" for nanoseconds, size in per_pixel), sep=" | ")
