"""Compile kernels and run them on torch's own threads.

A second thread pool would compete with torch's, whose workers spin for milliseconds after each
operator. Joining torch's OpenMP team avoids that and follows `torch.set_num_threads`, which is 1
in a forked DataLoader worker.

A kernel is a function of one `job`. Every thread calls it, unpacks its arguments from `job[0]`
and takes task numbers from `next_task(job)` until none is left.
"""

import ctypes
import functools
import hashlib
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba.core import types
from numba.core.registry import cpu_target

from attnzoo.kernels.simd import intrinsic

_INLINED: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
helper: Any = numba.njit(error_model="numpy", **_INLINED)

_ELEMENTS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.int16: types.int16,
    torch.int32: types.int32,
}

_openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _openmp_parallel is not None:
    _openmp_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _openmp_parallel.restype = None


class Fixed(int):
    """An argument that is compiled into the kernel, as bools are. Each value compiles anew."""


class Strided(NamedTuple):
    """A tensor with the steps, in elements, along the five loops of a gating kernel."""

    data: Any
    sample: int
    part: int
    outer: int
    middle: int
    inner: int
    """Compiled in: 0 where the tensor is broadcast, 1, PADDED (1, with room for whole vectors) or ABSENT."""


ABSENT, PADDED = -1, 2
Argument = torch.Tensor | Strided | int


@intrinsic
def next_task(typing: Any, job: Any) -> Any:
    """A task number that no other thread gets. The counter lies just before the arguments."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        int64 = ir.IntType(64)
        counter = builder.gep(builder.bitcast(values[0], int64.as_pointer()), [int64(-1)])
        return builder.atomic_rmw("add", counter, int64(1), "monotonic")

    return types.int64(job), emit


class Launcher:
    """A call of `kernel` with `job[0] == (tasks, *arguments)`, ready to repeat on other tensors."""

    def __init__(self, kernel: Callable[[Any], None], tasks: int, *arguments: Argument) -> None:
        self._words = array("q", (0, tasks))
        self._pointers = []
        kinds: list[Any] = [int]
        for argument in arguments:
            if isinstance(argument, int):
                self._words.append(argument)
                kinds.append(int if type(argument) is int else int(argument))
            else:
                self._pointers.append(len(self._words))
                self._words.extend((0, *argument[1:]) if isinstance(argument, Strided) else (0,))
                kinds.append((argument.data.dtype, argument.inner) if isinstance(argument, Strided) else argument.dtype)
        self._compiled = _compile(kernel, tuple(kinds))

    def __call__(self, *tensors: torch.Tensor) -> None:
        words = self._words[:]
        for place, tensor in zip(self._pointers, tensors, strict=True):
            words[place] = tensor.data_ptr()
        job = words.buffer_info()[0] + words.itemsize
        threads = torch.get_num_threads()
        if threads == 1 or words[1] == 1:
            self._compiled(job)
        elif _openmp_parallel is not None:
            # Always the whole team: OpenMP ends and restarts threads when its size changes.
            _openmp_parallel(self._compiled, job, threads, 0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(self._compiled, [job] * threads))


def launch(kernel: Callable[[Any], None], tasks: int, *arguments: torch.Tensor | int) -> None:
    """Run `kernel` once. Tensors arrive as pointers."""
    Launcher(kernel, tasks, *arguments)(*(value for value in arguments if not isinstance(value, int)))


@functools.cache
def _compile(kernel: Callable[[Any], None], kinds: tuple[Any, ...]) -> Any:
    signature = types.void(types.CPointer(types.Tuple([_numba_type(kind) for kind in kinds])))
    # Processes that fill one of numba's cache indexes at once can leave it pointing at each other's code.
    # The index is named after the function, so each variant and processor gets a name of its own.
    variant = repr((signature, cpu_target.target_context.codegen().magic_tuple()))
    kernel = FunctionType(kernel.__code__, kernel.__globals__)
    kernel.__qualname__ += "_" + hashlib.sha256(variant.encode()).hexdigest()[:16]
    try:
        compiled: Any = numba.cfunc(signature, cache=True, error_model="numpy")(kernel)
    except RuntimeError:  # no writable folder for the cache
        compiled = numba.cfunc(signature, error_model="numpy")(kernel)
    function: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)
    function.machine_code = compiled
    return function


def _numba_type(kind: Any) -> types.Type:
    if kind is int:
        return types.int64
    if isinstance(kind, int):
        return types.literal(kind)
    if isinstance(kind, tuple):
        return types.NamedTuple([_numba_type(kind[0]), *[types.int64] * 4, types.literal(kind[1])], Strided)
    return types.CPointer(_ELEMENTS[kind])
