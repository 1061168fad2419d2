"""A throwaway twin of a model, with stand-ins for its tensors."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DataParallel or DistributedDataParallel."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, got {type(model).__name__}.")
    inner = _wrapped(model)
    return model if inner is None else unwrap(inner)


def weightless_copy(model: nn.Module) -> nn.Module:
    """A copy whose parameters are on the meta device. Buffers keep their values, which may show a causal mask."""
    twins = {id(weight): nn.Parameter(weight.to("meta"), requires_grad=False) for weight in model.parameters()}
    return copy.deepcopy(model, twins)


def _wrapped(module: nn.Module) -> nn.Module | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module._modules["module"]
    return module._modules.get("_orig_mod")


class Shadow:
    """Copies the modules and their containers, in eval mode, and shares all other attributes.

    Unlike deepcopy, this reads no weights and is not stopped by a lock or an open file. Calls go to
    `call(path, module, *args, **kwargs)` in place of torch's own dispatch, so no hook fires.
    """

    def __init__(self, model: nn.Module, stand_in: Callable[[Tensor], Tensor], call: Callable[..., Any]) -> None:
        self._stand_in = stand_in
        self._twins: dict[int, Any] = {}
        self._modules: list[nn.Module] = []
        originals = list(model.named_modules())
        for _, module in originals:
            self._modules.append(object.__new__(type(module)))
            self._twins[id(module)] = self._modules[-1]
        for (path, module), twin in zip(originals, self._modules, strict=True):
            state = twin.__dict__
            for name, value in module.__dict__.items():
                state[name] = value.copy() if "_hook" in name and isinstance(value, dict) else self._twin(value)
            state.update(training=False, _compiled_call_impl=functools.partial(call, path, twin))
            if (inner := _wrapped(twin)) is not None:
                state["forward"] = inner
        self.model = self._modules[0]

    def release(self) -> None:
        """Break the twins' reference cycles, so that whatever they cached is freed now."""
        for twin in self._modules:
            twin.__dict__.clear()
        self._twins.clear()

    def _twin(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if id(value) in self._twins:
            return self._twins[id(value)]
        twin: Any
        if isinstance(value, Tensor):
            twin = self._twins[id(value)] = self._stand_in(value)
        elif isinstance(value, dict):
            twin = self._twins[id(value)] = copy.copy(value)
            for key, item in value.items():
                if (replacement := self._twin(item)) is not item:
                    twin[key] = replacement
        elif type(value) is list:
            twin = self._twins[id(value)] = []
            twin.extend(map(self._twin, value))
        elif type(value) is tuple:
            twin = tuple(map(self._twin, value))
        elif type(value) is set:
            twin = set(value)
        elif isinstance(value, types.MethodType):
            twin = types.MethodType(value.__func__, self._twin(value.__self__))
        elif type(value) is functools.partial:
            twin = functools.partial(self._twin(value.func), *self._twin(value.args), **self._twin(value.keywords))
        else:
            twin = value
        return twin
