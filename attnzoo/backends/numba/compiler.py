"""Compile a kernel, or take it from a cache that can be trusted.

A kernel is a function of (job, task, worker). Each thread of a team runs a loop around it, which takes
task numbers until none is left. `worker` numbers the threads that got a task.
"""

import contextlib
import ctypes
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from llvmlite import ir
from numba.core import types
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature

from attnzoo.backends.numba.simd import HAS_AVX512, Definition, intrinsic
from attnzoo.backends.numba.threads import Function

Kernel = Callable[[Any, int, int], None]

_SETTINGS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
helper: Any = numba.njit(forceinline=True, **_SETTINGS)
merged: Any = numba.njit(inline="always", **_SETTINGS)
"""For a helper with one caller, which saves compiling it twice."""
routine: Any = numba.njit(forceinline=False, **_SETTINGS)
"""For a helper that is too large to copy into its callers. It starts with `never_inline()`."""

HEADER = 2
"""Words before the number of tasks and the job: the counters of tasks and of workers."""
_TASKS, _WORKERS = -1, -2

_kernel: Any = None  # each copy of `_loop` gets its own


@intrinsic
def never_inline(typing: TypingContext) -> Definition:
    """Keep the calling function whole. Copies of it in unrolled loops would take LLVM many seconds."""
    return types.void(), lambda context, builder, *_: builder.function.attributes.add("noinline")


@intrinsic
def _take_number(typing: TypingContext, call: types.CPointer, counter: types.Type) -> Definition:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        int64 = ir.IntType(64)
        address = builder.gep(builder.bitcast(values[0], int64.as_pointer()), [values[1]])
        return builder.atomic_rmw("add", address, int64(1), "monotonic")

    return types.int64(call, types.int64), emit


def _loop(call: Any) -> None:
    tasks, job = call[0]
    task = _take_number(call, _TASKS)
    worker = _take_number(call, _WORKERS) if task < tasks else 0
    while task < tasks:
        _kernel(job, task, worker)
        task = _take_number(call, _TASKS)


def compile_kernel(kernel: Kernel, job: types.Type) -> Function:
    """Machine code that takes the address of (tasks, job)."""
    signature = types.void(types.CPointer(types.Tuple([types.int64, job])))
    # numba would notice edits only in this file. And processes that fill one of its indexes at once can leave
    # it pointing at each other's code. The index is named after the function, so the name says everything.
    processor = (cpu_target.target_context.codegen().magic_tuple(), HAS_AVX512)
    identity = repr((kernel.__module__, kernel.__name__, signature, processor, numba.__version__, _sources()))
    loop = FunctionType(_loop.__code__, {**globals(), "_kernel": merged(kernel)})
    loop.__qualname__ = f"{kernel.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:20]}"
    try:
        compiled = _through_cache(loop, signature)
    except (OSError, RuntimeError):  # the disk is full, or has no folder that can be written to
        compiled = numba.cfunc(signature, error_model="numpy")(loop)
    function: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)
    function.machine_code = compiled
    return function


@functools.cache
def _sources() -> str:
    return _digest(sorted(Path(__file__).parent.glob("[!_]*.py")))


def _digest(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _through_cache(loop: FunctionType, signature: Signature) -> Any:
    """numba runs whatever machine code it finds, so its files count only beside their checksum."""
    folder, pattern = Path(FunctionCache(loop).cache_path), f"*{loop.__qualname__}*.nb[ic]"
    seal, files = folder / f"{loop.__qualname__}.sha256", sorted(folder.glob(pattern))
    if not seal.is_file() or seal.read_bytes() != _digest(files).encode():
        for file in files:
            file.unlink(missing_ok=True)
    compiled = numba.cfunc(signature, cache=True, error_model="numpy")(loop)
    if not compiled.cache_hits:
        with contextlib.suppress(OSError):
            seal.write_text(_digest(sorted(folder.glob(pattern))))
    return compiled
