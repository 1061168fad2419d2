"""One harmless run of a model."""

import contextlib
import random
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.tracing.inputs import Inputs
from attnzoo.tracing.operators import Exports, Interceptor, Observer, to_meta
from attnzoo.tracing.outside import LARGEST_COPY, Outside
from attnzoo.tracing.shadow import Shadow

_ObserverT = TypeVar("_ObserverT", bound=Observer)

# Buffers this small keep their values: models read strides and flags from them.
_LARGEST_REAL_BUFFER = 16


class DryRunError(ValueError):
    """The model does not run on the inputs that were given or guessed."""


def dry_run(
    model: nn.Module, candidates: Iterable[Inputs], new_observer: Callable[[], _ObserverT], remedy: str
) -> tuple[_ObserverT, Inputs]:
    """Run `model` in eval mode on the first of `candidates` that it accepts.

    The run uses the meta device, so it costs the same at any size. A model whose control flow
    depends on values (a detector's NMS, say) is then run for real, still on a twin.
    """
    _check_runnable(model)
    failures: list[tuple[Inputs, Exception]] = []
    for inputs in candidates:
        for real in (False, True):
            observer = new_observer()
            error = _attempt(model, inputs, observer, real)
            if error is None:
                return observer, inputs
            if real or not _wants_values(error):
                failures.append((inputs, error))
                break
    inputs, error = failures[0]
    others = f", nor on {len(failures) - 1} other guesses" if len(failures) > 1 else ""
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    raise DryRunError(f"{type(model).__name__} does not run on {inputs}{others} ({cause}). {remedy}") from error


def real_run(model: nn.Module, inputs: Inputs, observer: Observer) -> bool:
    """Run a twin on real values. Returns whether the model accepted them."""
    return _attempt(model, inputs, observer, real=True) is None


def _check_runnable(model: nn.Module) -> None:
    for path, module in model.named_modules():
        where = repr(path) if path else "The model"
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"{where} is TorchScript. Pass the model as it was before scripting or tracing.")
        if any(map(nn.parameter.is_lazy, (*module._parameters.values(), *module._buffers.values()))):
            raise ValueError(f"{where} is a lazy module with no weights yet. Run the model once first.")


def _wants_values(error: Exception) -> bool:
    message = str(error).lower()
    return isinstance(error, NotImplementedError) or "meta" in message or "incompatible tensor type" in message


def _attempt(model: nn.Module, inputs: Inputs, observer: Observer, real: bool) -> Exception | None:
    device = next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))
    constants = [tensor for tensor in inputs.tensors() if not tensor.is_meta]
    own: list[Tensor] = []

    def copy_of(tensor: Tensor, target: torch.device) -> Tensor:
        own.append(_invent(tensor, target) if tensor.is_meta else tensor.detach().to(target, copy=True))
        return own[-1]

    def stand_in(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            twin = to_meta(tensor) if not real else copy_of(tensor, device) if tensor.is_meta else tensor.detach()
            return compat.as_parameter(twin)
        if not tensor.is_meta:
            constants.append(tensor)
        if real and tensor.numel() > LARGEST_COPY and not tensor.is_meta:
            return tensor.detach()
        if real:
            return copy_of(tensor, device if tensor.is_meta else tensor.device)
        small = tensor.numel() <= _LARGEST_REAL_BUFFER and not tensor.is_meta
        return copy_of(tensor, torch.device("cpu")) if small else to_meta(tensor)

    failure = None
    outside, calls = Outside(), _Calls(observer, real)
    with _isolated(device), contextlib.ExitStack() as undo:
        made: list[weakref.ref[Tensor]] = []
        undo.callback(outside.restore, lambda: any(reference() is not None for reference in made))
        shadow = Shadow(model, stand_in, calls, outside)
        undo.callback(shadow.release)
        observer.prepare(shadow.model)
        twins = inputs.map(lambda tensor: copy_of(tensor, device) if real else to_meta(tensor))
        twins = twins.map_objects(shadow.twin)  # such as a cache of keys and values, which the model extends
        interceptor = Interceptor(observer, own)
        made = interceptor.made
        observer.start(twins.tensors(), constants)
        try:
            # Below autograd, composite operators reach the interceptor whole.
            with compat.below_autograd(), interceptor, Exports(interceptor) if real else contextlib.nullcontext():
                shadow.model(*twins.args, **twins.kwargs)
        except Exception as error:  # whatever the model's own code raises
            traceback.clear_frames(error.__traceback__)
            failure = NotImplementedError("A hook needs values.") if calls.skipped_a_hook else error
        del twins
    return failure


class _Calls:
    """Calls a twin module as torch would, with its own hooks but no global ones."""

    def __init__(self, observer: Observer, real: bool) -> None:
        self._observer = observer
        self._real = real
        self.skipped_a_hook = False

    def __call__(self, path: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._observer.enter(path)
        for key, hook in list(compat.forward_pre_hooks(module).items()):
            if compat.hook_takes_keywords(module, key):
                args, kwargs = self._try(hook, module, args, kwargs) or (args, kwargs)
            elif (result := self._try(hook, module, args)) is not None:
                args = result if isinstance(result, tuple) else (result,)
        self._observer.receive(module, args, kwargs)
        output = module.forward(*args, **kwargs)
        hooks = dict(compat.forward_hooks(module))
        for key in [key for key, hook in hooks.items() if getattr(hook, "part_of_model", False)]:
            output = hooks.pop(key)(module, args, output)
        # A block runs before other hooks, so this is the output that it would see.
        output = self._observer.leave(path, module, args, output)
        for key, hook in hooks.items():
            keywords = [kwargs] if compat.hook_takes_keywords(module, key) else []
            if (result := self._try(hook, module, args, *keywords, output)) is not None:
                output = result
        return output

    def _try(self, hook: Callable[..., Any], *arguments: object) -> Any:
        """A hook that reads values most likely logs them, so the run goes on without it if it can."""
        try:
            return hook(*arguments)
        except Exception as error:
            if self._real or not _wants_values(error):
                raise
            self.skipped_a_hook = True
            return None


def _invent(tensor: Tensor, device: torch.device) -> Tensor:
    values = torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
    return values.uniform_(0, 1 / values[0].numel() if values.ndim > 1 else 1) if values.is_floating_point() else values


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """No gradients, warnings, compiling or fused attention; random states are put back."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if compat.is_compiler_imported():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.no_grad())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield
