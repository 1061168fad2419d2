"""Run machine code on every thread of a team.

A second thread pool would compete with torch's, whose workers spin for milliseconds after each operator.
So kernels join torch's OpenMP team where there is one. Elsewhere they keep a pool of their own.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from attnzoo import compat

Function = Callable[[int], None]

_openmp_parallel = getattr(ctypes.CDLL(compat.native_library()), "GOMP_parallel", None)
if _openmp_parallel is not None:
    _openmp_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _openmp_parallel.restype = None


def run_on_team(function: Function, argument: int, threads: int) -> None:
    """Call `function(argument)` on up to `threads` threads. Any one call must be able to do all of the work."""
    if threads == 1:
        function(argument)
    elif _openmp_parallel is not None:
        _openmp_parallel(function, argument, threads, 0)
    else:
        _pool.run(function, argument, threads)


class _Pool:
    """Not ThreadPoolExecutor, which refuses work once the main thread has ended."""

    def __init__(self) -> None:
        self.forget_threads()

    def forget_threads(self) -> None:
        self._calls: SimpleQueue[tuple[Future[None], Function, int]] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def run(self, function: Function, argument: int, threads: int) -> None:
        while len(self._threads) < threads - 1:
            self._threads.append(threading.Thread(target=self._serve, name="attnzoo", daemon=True))
            self._threads[-1].start()
        futures: list[Future[None]] = [Future() for _ in range(threads - 1)]
        try:
            for future in futures:
                self._calls.put((future, function, argument))
            function(argument)
        finally:
            _finish(futures)

    def _serve(self) -> None:
        while True:
            future, function, argument = self._calls.get()
            if future.set_running_or_notify_cancel():
                function(argument)
                future.set_result(None)


def _finish(futures: list[Future[None]]) -> None:
    """Even after Ctrl-C, no thread may outlive the tensors that it writes to."""
    try:
        for future in futures:
            if not future.cancel():
                future.result()
    except KeyboardInterrupt:
        _finish(futures)
        raise


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget_threads)
