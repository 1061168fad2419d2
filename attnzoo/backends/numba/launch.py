"""Hand a job to a kernel.

A job is a NamedTuple, perhaps of others. Tensors arrive as pointers. Bools, `Fixed` integers and None are
compiled in, so each value compiles anew.
"""

import functools
import struct
from array import array
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from numba.core import types
from torch import Tensor

from attnzoo.backends.numba.compiler import HEADER, Kernel, compile_kernel
from attnzoo.backends.numba.threads import Function, run_on_team

Pointer = Any
"""A tensor in a job, or just its dtype in the job of a `Launcher`. Inside a kernel, its address."""

_ELEMENTS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.bfloat16: types.uint16,
    torch.int16: types.int16,
    torch.int32: types.int32,
}


class Fixed(int):
    """An integer that is compiled into the kernel."""


class Launcher:
    """A job that is ready to run many times, on other tensors."""

    def __init__(self, kernel: Kernel, tasks: int, job: tuple[object, ...]) -> None:
        self._words = array("q", [*[0] * HEADER, tasks])
        self._places: list[int] = []
        self._function = _compiled(kernel, self._add(job))
        # The whole team or none: OpenMP ends and restarts threads when the team's size changes.
        self._threads = 1 if tasks == 1 else torch.get_num_threads()

    def _add(self, value: Any) -> Hashable:
        """Append the words of `value`, and return what the compiler must know about it."""
        kind = type(value)
        if kind is int:
            self._words.append(value)
            return int
        if isinstance(value, tuple):
            return (kind, *[self._add(item) for item in value])
        if kind is float:
            self._words.frombytes(struct.pack("d", value))
            return float
        if value is None or isinstance(value, int):
            self._words.append(value or 0)
            return value
        self._places.append(len(self._words))
        self._words.append(0 if kind is torch.dtype else value.data_ptr())
        return value if kind is torch.dtype else value.dtype

    def __call__(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Run the job. `tensors` take the places of its dtypes, in order."""
        words = self._words[:]
        if tensors is not None:
            for place, tensor in zip(self._places, tensors, strict=True):
                words[place] = tensor.data_ptr()
        run_on_team(self._function, words.buffer_info()[0] + HEADER * words.itemsize, self._threads)


def launch(kernel: Kernel, tasks: int, job: tuple[object, ...]) -> None:
    """Run `kernel` once for each task."""
    Launcher(kernel, tasks, job)()


def workers_for(tasks: int) -> int:
    """A bound on the kernel's `worker`."""
    return min(tasks, torch.get_num_threads())


@functools.cache
def _compiled(kernel: Kernel, kind: Hashable) -> Function:
    return compile_kernel(kernel, _numba_type(kind))


def _numba_type(kind: Any) -> types.Type:
    if isinstance(kind, tuple):
        items = [_numba_type(item) for item in kind[1:]]
        if any(isinstance(item, types.Literal) for item in items):  # `from_types` would forget the value
            return types.NamedTuple(items, kind[0])
        return types.BaseTuple.from_types(items, kind[0])
    if isinstance(kind, torch.dtype):
        return types.CPointer(_ELEMENTS[kind])
    if isinstance(kind, int):
        return types.literal(int(kind))
    return {int: types.int64, float: types.float64, None: types.none}[kind]
