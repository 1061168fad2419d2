"""These tests run on a GPU, or on the CPU if TRITON_INTERPRET=1 was set before Triton was imported."""

import dataclasses
import os

import pytest
import torch

import attnzoo

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(params=["cpu" if INTERPRETED else pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    pytest.importorskip("triton")
    if INTERPRETED:
        guard_memory(monkeypatch)
        patch_once_a_launch(monkeypatch)
    with attnzoo.backend("triton"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device("cpu") if INTERPRETED else torch.device("cuda", torch.cuda.device_count() - 1)


def patch_once_a_launch(monkeypatch):
    """The interpreter patches Triton's language again for each nested call, which takes most of its time."""
    from triton.runtime import interpreter

    patch, run, seen = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def fresh_run(*args, **arguments):
        seen.clear()
        return run(*args, **arguments)

    def patch_new_module(function):
        if function.__module__ not in seen:
            seen.add(function.__module__)
            return patch(function)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", fresh_run)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_new_module)
    builder = interpreter.interpreter_builder  # it would also look for overflows, and then report none
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


def guard_memory(monkeypatch):
    """Fail on any load or store that is not wholly inside one of the kernel's tensors of that type."""
    import numpy as np
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    tensors, run = [], InterpretedFunction.run

    def watched_run(kernel, *args, **arguments):
        leaves = torch.utils._pytree.tree_leaves((args, arguments))
        tensors[:] = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        return run(kernel, *args, **arguments)

    def guarded(name, mask_at):
        access = getattr(InterpreterBuilder, name)

        def checked(builder, pointers, *rest, **options):
            addresses = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape).astype(bool)]
            if addresses.size:
                low, high = int(addresses.min()), int(addresses.max())
                assert any(t.data_ptr() <= low and high < t.data_ptr() + t.nbytes for t in tensors), (
                    f"{name} out of bounds"
                )
            return access(builder, pointers, *rest, **options)

        monkeypatch.setattr(InterpreterBuilder, name, checked)

    monkeypatch.setattr(InterpretedFunction, "run", watched_run)
    guarded("create_masked_load", 0)
    guarded("create_masked_store", 1)
