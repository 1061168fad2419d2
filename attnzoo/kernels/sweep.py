"""The loops of a gating kernel: one pass over a feature map, in memory order.

A task is a band of rows (a part) of one sample. Inside it run three loops: H, W, C for a
channels-last map, and C, H, W otherwise, with H and W merged where every operand allows. Gates and
statistics are broadcast against the map, so the same kernel pools over space, channels or rows.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnzoo.kernels.launch import ABSENT, PADDED, Launcher, Strided, helper, next_task
from attnzoo.kernels.simd import LANES

# Keeps a part's per-pixel statistics in the first-level cache.
_PIXELS_PER_PART = 4096

Shape = tuple[int, ...]


def plan(x: Tensor, *shapes: Shape | None) -> "Sweep":
    """The pass over `x` with gates and statistics of these shapes."""
    return _cached(x.shape, x.shape[1] > 1 and x.stride(1) == 1, x.dtype, shapes, torch.get_num_threads())


class Sweep:
    """A planned pass. Everything but the addresses is worked out once: small maps take microseconds."""

    def __init__(
        self, shape: Shape, channels_last: bool, dtype: torch.dtype, shapes: Sequence[Shape | None], threads: int
    ) -> None:
        samples, _, height, width = self.shape = shape
        self.channels_last = channels_last
        self.format = torch.channels_last if channels_last else torch.contiguous_format
        self.merged = not channels_last and all(s is None or s[2] * s[3] in (1, height * width) for s in shapes)
        wanted = threads // math.gcd(samples, threads)
        if self.merged and any(s is not None and s[2] * s[3] > 1 for s in shapes):
            wanted = max(wanted, height * width // _PIXELS_PER_PART)
        self.rows = (height + wanted - 1) // wanted
        if self.merged:  # parts start on whole vectors, so no two threads write to one cache line
            self.rows = _round_up(self.rows, LANES // math.gcd(width, LANES))
        self.parts = (height + self.rows - 1) // self.rows
        self._launchers: dict[Any, Launcher] = {}

    def accumulator(self, like: Tensor, shape: Shape, initial: float = 0.0) -> Tensor:
        """A result of `shape`, perhaps behind a new first axis to reduce over.

        Parts that would collide each get a copy. The innermost loop is padded to whole vectors: a
        masked store stalls the load that follows it.
        """
        samples, channels, height, width = shape
        inner = channels if self.channels_last else height * width if self.merged else width
        pitch = inner if inner == 1 else _round_up(inner, LANES)
        if self.channels_last:
            strides = (height * width * pitch, 1, width * pitch, pitch)
        elif self.merged:
            strides = (channels * pitch, pitch, width, 1)
        else:
            strides = (channels * height * pitch, height * pitch, pitch, 1)
        copies, size = self.parts if height == 1 else 1, samples * strides[0]
        memory = like.new_full((copies * size,), initial)
        if copies == 1 and pitch == inner:
            return memory.as_strided(shape, strides)
        return memory.as_strided((copies, *shape), (size, *strides))

    def run(self, kernel: Callable[[Any], None], *tensors: Tensor | None) -> None:
        """Run `kernel` with `job[0] == (tasks, parts, *loops, *last part's loops, *tensors)`."""
        dense = [t if t is None or t.ndim == 5 else t.contiguous(memory_format=self.format) for t in tensors]
        x: Any = dense[0]
        key = (kernel, *[tensor is None for tensor in tensors])
        if (launcher := self._launchers.get(key)) is None:
            last_rows = self.shape[2] - (self.parts - 1) * self.rows
            loops = (*self._loops(self.rows), *self._loops(last_rows))
            operands = [Strided(x, 0, 0, 0, 0, ABSENT) if t is None else self._operand(t) for t in dense]
            launcher = self._launchers[key] = Launcher(
                kernel, self.shape[0] * self.parts, self.parts, *loops, *operands
            )
        launcher(*[x if tensor is None else tensor for tensor in dense])

    def _operand(self, tensor: Tensor) -> Strided:
        steps = [step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
        sample, channel, row, column = steps[-4:]
        part = steps[0] if tensor.ndim == 5 and not row else row * self.rows
        planar = (channel, 0, column or row) if self.merged else (channel, row, column)
        outer, middle, inner = (row, column, channel) if self.channels_last else planar
        return Strided(tensor, sample, part, outer, middle, PADDED if inner and tensor.ndim == 5 else inner)

    def _loops(self, rows: int) -> tuple[int, int, int]:
        _, channels, _, width = self.shape
        if self.channels_last:
            return rows, width, channels
        return (channels, 1, rows * width) if self.merged else (channels, rows, width)


def _round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


_cached = functools.lru_cache(maxsize=512)(Sweep)


@helper
def next_part(job: Any) -> tuple[int, int, int, int, int]:
    """The next task's sample (-1 when none is left) and part, and the lengths of its three loops."""
    task, parts = next_task(job), job[0][1]
    sample, part = task // parts if task < job[0][0] else -1, task % parts
    outer, middle, inner = job[0][5:8] if part == parts - 1 else job[0][2:5]
    return sample, part, outer, middle, inner


@helper
def offset(operand: Strided, at: tuple[int, int, int, int]) -> int:
    """Where the innermost loop starts in `operand`."""
    return at[0] * operand.sample + at[1] * operand.part + at[2] * operand.outer + at[3] * operand.middle
