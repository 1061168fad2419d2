"""A throwaway twin of a model, with stand-ins for its tensors."""

import collections
import contextlib
import copy
import functools
import itertools
import random
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.tracing.outside import ATOMS, DEEPEST, LARGEST_COPY, LONGEST, Outside, attributes, is_helper, slots

_T = TypeVar("_T")

_STREAMS = (random.Random, np.random.RandomState, np.random.Generator, itertools.count, bytearray)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DataParallel, DistributedDataParallel or a YOLO object."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, got {type(model).__name__}.")
    if "predictor" in vars(model) and "model" in model._modules:
        return unwrap(model.get_submodule("model"))  # Ultralytics' YOLO, whose call and train() are not a module's
    inner = _wrapped(model)
    return model if inner is None else unwrap(inner)


def weightless_copy(model: nn.Module) -> nn.Module:
    """A copy whose parameters are on the meta device. Buffers keep their values, which may show a causal mask."""
    twins = {id(weight): nn.Parameter(weight.to("meta"), requires_grad=False) for weight in model.parameters()}
    return copy.deepcopy(model, twins)


def _wrapped(module: nn.Module) -> nn.Module | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module._modules["module"]
    return compat.compiled_original(module)


class Shadow:
    """Copies the modules, in eval mode, with their containers, helper objects and closures.

    Unlike deepcopy, this reads no weights, shares locks and open files, and points a hook that was
    written for the model at the twin. Calls go to `call(path, module, *args, **kwargs)` in place of
    torch's own dispatch. What the code also names from `outside` stays the same object.
    """

    def __init__(
        self, model: nn.Module, stand_in: Callable[[Tensor], Tensor], call: Callable[..., object], outside: Outside
    ) -> None:
        self._stand_in = stand_in
        self._outside = outside
        self._depth = 0
        originals = list(model.named_modules())
        self._modules: list[nn.Module] = [object.__new__(type(module)) for _, module in originals]
        self._twins: dict[int, Any] = {}
        for (_, module), twin in zip(originals, self._modules, strict=True):
            self._twins[id(module)] = twin
            outside.watch(type(module))
        for (path, module), twin in zip(originals, self._modules, strict=True):
            self._fill(twin, module)
            twin.__dict__["training"] = False
            compat.redirect_calls(twin, functools.partial(call, path, twin))
            if (inner := _wrapped(twin)) is not None:
                twin.__dict__["forward"] = inner
        self.model = self._modules[0]

    def release(self) -> None:
        """Break the twins' reference cycles, so that whatever they cached is freed now."""
        for twin in self._modules:
            twin.__dict__.clear()
        self._twins.clear()

    def twin(self, value: _T) -> _T:
        """What stands for `value` in the run."""
        kind = type(value)
        if issubclass(kind, ATOMS) and not issubclass(kind, Tensor):
            return value
        if id(value) in self._twins:
            return self._twins[id(value)]
        if value in self._outside and not self._outside.is_in_module(value):
            return value
        return self._twins.setdefault(id(value), self._copy(value))

    def _copy(self, value: Any) -> object:
        kind = type(value)
        if issubclass(kind, Tensor):
            return self._stand_in(value)
        if issubclass(kind, dict):
            return self._copy_dict(value)
        if issubclass(kind, list | collections.deque):
            twin = self._twins[id(value)] = copy.copy(value)
            for index, item in enumerate(value if len(value) <= LONGEST else ()):
                if (replacement := self.twin(item)) is not item:
                    twin[index] = replacement
            return twin
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            items = [self.twin(item) for item in value]
            return value if all(a is b for a, b in zip(items, value, strict=True)) else tuple.__new__(kind, items)
        if issubclass(kind, set):
            return copy.copy(value)
        if issubclass(kind, np.ndarray):
            return value.copy("K") if value.size <= LARGEST_COPY else np.broadcast_to(value, value.shape)  # read-only
        if kind in _STREAMS:
            return copy.deepcopy(value)
        if kind is torch.Generator:
            return torch.Generator(value.device).set_state(value.get_state())
        if kind is weakref.ref:
            return (
                weakref.ref(self._twins[id(value())]) if isinstance(self._twins.get(id(value())), nn.Module) else value
            )
        return self._copy_object(value) if is_helper(value) else self._copy_callable(value)

    def _copy_dict(self, value: dict[object, object]) -> dict[object, object]:
        if type(value) in (dict, collections.OrderedDict):
            twin = self._twins[id(value)] = value.copy()
        else:
            # Not `copy.copy`, which trips over a dict whose attributes are its items.
            plain: Any = next(k for k in type(value).__mro__ if k.__module__ in ("builtins", "collections"))
            twin = self._twins[id(value)] = plain.__new__(type(value))
            if attributes(value) is value:
                object.__setattr__(twin, "__dict__", twin)
            else:
                self._fill(twin, value)
            if isinstance(value, collections.defaultdict):
                twin.default_factory = value.default_factory
            for key, item in plain.items(value):
                plain.__setitem__(twin, key, self.twin(item))
            return twin
        if 0 < len(value) <= LONGEST:
            twin.update({key: self.twin(item) for key, item in value.items()})
            for key in [key for key in value if isinstance(key, nn.Module | Tensor)]:
                twin[self.twin(key)] = twin.pop(key)
        return twin

    def _copy_object(self, value: object) -> object:
        is_module = isinstance(value, nn.Module)
        if self._depth >= DEEPEST and not is_module:
            return value
        self._outside.watch(type(value))
        try:
            base: Any = types.SimpleNamespace if isinstance(value, types.SimpleNamespace) else object
            twin = self._twins[id(value)] = base.__new__(type(value))
        except TypeError:  # written in C
            return value
        self._depth += not is_module
        self._fill(twin, value)
        self._depth -= not is_module
        return twin

    def _fill(self, twin: object, value: object) -> None:
        attributes(twin).update({name: self.twin(item) for name, item in list(attributes(value).items())})
        for slot, content in slots(value):
            slot.__set__(twin, self.twin(content))

    def _copy_callable(self, value: Any) -> object:
        kind = type(value)
        if kind is types.MethodType:
            return types.MethodType(self.twin(value.__func__), self.twin(value.__self__))
        if kind is types.BuiltinMethodType and isinstance(value.__self__, list | dict | set | collections.deque):
            return getattr(self.twin(value.__self__), value.__name__)
        if kind is functools.partial:
            twin = functools.partial(self.twin(value.func), *self.twin(value.args), **self.twin(value.keywords))
            twin.__dict__.update(value.__dict__)
            return twin
        if kind is types.FunctionType and (value.__closure__ or value.__defaults__ or value.__kwdefaults__):
            return self._copy_function(value)
        self._outside.watch(value)
        return value

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        self._outside.watch_globals(function)
        cells = function.__closure__ or ()
        fresh = [cell for cell in cells if id(cell) not in self._twins and cell not in self._outside]
        self._twins.update({id(cell): types.CellType() for cell in fresh})
        closure = tuple(self._twins.get(id(cell), cell) for cell in cells)
        twin = types.FunctionType(function.__code__, function.__globals__, function.__name__, None, closure)
        self._twins[id(function)] = twin
        twin.__defaults__, twin.__kwdefaults__ = self.twin(function.__defaults__), self.twin(function.__kwdefaults__)
        twin.__dict__.update(function.__dict__)
        for cell in fresh:
            with contextlib.suppress(ValueError):  # not yet assigned
                self._twins[id(cell)].cell_contents = self.twin(cell.cell_contents)
        return twin
