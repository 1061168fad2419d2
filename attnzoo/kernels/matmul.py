"""Small matrix products inside a kernel, on data that is already in the core's cache."""

from typing import Any

import torch

from attnzoo.kernels.launch import helper
from attnzoo.kernels.simd import LANES, load, registers, store, zeros

# Rows × vectors of running sums that fit in registers, for 24, 16 or 8 rows.
if torch.backends.cpu.get_cpu_capability() == "AVX512":
    HELD_24, HELD_16, HELD_8_BY_3 = (24, 1), (16, 1), (8, 3)
else:
    HELD_24, HELD_16, HELD_8_BY_3 = (6, 1), (4, 1), (4, 1)

_MOST_BYTES_OF_SUMS = 256 << 20


def vectors_in(channels: int) -> int:
    return (channels + LANES - 1) // LANES


def workers_for_sums(size: int) -> int:
    """How many threads may each keep `size` bytes of a weight's gradient."""
    return max(1, min(torch.get_num_threads(), _MOST_BYTES_OF_SUMS // size))


@helper
def multiply(out: Any, a: Any, b: Any, sizes: Any, held: Any, add: bool) -> None:
    """out[row, vector] (+)= Σ a[row, slab, depth] · b[vector, slab, depth], with scalar a and vector b.

    Each operand is (pointer, start, *steps along its indices). `sizes` are the numbers of rows,
    vectors, slabs and depths. Rows and vectors are rounded up to whole `held` blocks.
    """
    rows, vectors, slabs, depth = sizes
    for vector in range(0, vectors, held[1]):
        for row in range(0, rows, held[0]):
            sums = registers(24, zeros(out[0]))
            for slab in range(slabs):
                a_at, b_at = a[1] + row * a[2] + slab * a[3], b[1] + vector * b[2] + slab * b[3]
                for d in range(depth):
                    for v in range(held[1]):
                        factor = load(b[0], b_at + v * b[2] + d * b[4], LANES)
                        for r in range(held[0]):
                            sums[v * held[0] + r] += a[0][a_at + r * a[2] + d * a[4]] * factor
            for v in range(held[1]):
                for r in range(held[0]):
                    at = out[1] + (row + r) * out[2] + (vector + v) * out[3]
                    store(
                        out[0], at, LANES, sums[v * held[0] + r] + (load(out[0], at, LANES) if add else zeros(out[0]))
                    )
