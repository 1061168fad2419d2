"""Intercept each operator of a dry run."""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any, Final, Literal

import torch
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.compat import OpOverload

_META = torch.device("meta")
_FIRST_ARGUMENT: Final = "first argument"
_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


class Observer:
    """What a dry run reports to. Operators arrive as the model calls them: `linear`, not `addmm`."""

    def prepare(self, twin: nn.Module) -> None:
        """The twin is built, and may be changed."""

    def start(self, inputs: list[Tensor], constants: list[Tensor]) -> None:
        """The run begins. `constants` are the real buffers and example tensors."""

    def enter(self, path: str) -> None:
        """A module is called."""

    def receive(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Its pre-hooks have run, and these are its arguments."""

    def leave(self, path: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        """The module returns. The model goes on with what this returns."""
        return output

    def knows(self, operator: OpOverload) -> bool:
        """If false for a composite operator, its parts are reported instead."""
        return True

    def operator(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        """An operator has run."""


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    """The tensors among an operator's arguments or results."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, Tensor))


def to_meta(tensor: Tensor) -> Tensor:
    """A weightless tensor of the same shape and layout."""
    if tensor.layout is not torch.strided or tensor.is_quantized:
        return torch.empty(tensor.shape, device=_META)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


class Interceptor(compat.EagerDispatchMode):
    """Runs operators for an `Observer`, and keeps writes away from tensors that outlive the run."""

    def __init__(self, observer: Observer, own: Iterable[Tensor]) -> None:
        super().__init__()
        self.observer = observer
        self.made: list[weakref.ref[Tensor]] = []
        self._writable = _storages(own)
        self._copies: dict[int, torch.UntypedStorage] = {}
        self._originals: list[Tensor] = []
        self._known_results: dict[Hashable, _Layout | Literal["first argument"]] = {}

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Collection[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not self.observer.knows(func) and _is_composite(func):
            with self:
                return compat.decompose(func, args, kwargs)
        on_meta = [tensor.is_meta for tensor in tensors_in((*args, *kwargs.values()))]
        output = self._on_meta(func, args, kwargs) if any(on_meta) else self._for_real(func, args, kwargs)
        self.made.extend(weakref.ref(tensor) for tensor in tensors_in([output]) if tensor.is_meta)
        self.observer.operator(func, args, kwargs, output)
        return output

    def is_foreign(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory was there before the run."""
        return compat.has_storage(tensor) and compat.storage_id(tensor) not in self._writable

    def _for_real(self, func: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        for tensor in tensors_in(compat.written(func, args, kwargs)):
            if self.is_foreign(tensor) and compat.storage_id(tensor) not in self._copies:
                self._originals.append(tensor)  # or its number could pass to another storage
                self._copies[compat.storage_id(tensor)] = copied = tensor.untyped_storage().clone()
                self._writable |= _storages([tensor.new_empty(0).set_(copied)])
        if self._copies:
            args, kwargs = compat.tree_map_only(Tensor, self._in_copy, (args, kwargs))
        inputs = _storages(tensors_in((*args, *kwargs.values())))
        output = func(*args, **kwargs)
        self._writable |= _storages(tensors_in([output])) - inputs
        return output

    def _in_copy(self, tensor: Tensor) -> Tensor:
        """The run goes on reading what it wrote, as a PixelCNN does after masking its weights in place."""
        copied = self._copies.get(compat.storage_id(tensor)) if compat.has_storage(tensor) else None
        if copied is None:
            return tensor
        return tensor.new_empty(0).set_(copied, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _on_meta(self, func: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if func.is_view and compat.operator_name(func) != "to":
            return func(*args, **kwargs)
        # Most meta kernels are written in Python, and networks repeat the same few calls.
        key = (func, _signature(args), _signature(kwargs.items()))
        known = self._known_results.get(key)
        if known == _FIRST_ARGUMENT:
            return args[0]
        if known is not None:
            return torch.empty_strided(known[0], known[1], dtype=known[2], device=_META)
        first = args[0] if args else None
        before = _signature([first])
        if compat.is_mutable(func) and not all(x.is_meta for x in tensors_in(compat.written(func, args, kwargs))):
            raise NotImplementedError("The model writes meta values into a real tensor.")
        moved = [_moved(value, func) for value in args]
        output = func(*moved, **{name: _moved(value, func) for name, value in kwargs.items()})
        if output is first:
            if _signature([output]) == before:
                self._known_results[key] = _FIRST_ARGUMENT
        elif isinstance(output, Tensor) and not compat.is_mutable(func) and output.is_meta:
            self._known_results[key] = (output.shape, output.stride(), output.dtype)
        return output


class Exports(torch.overrides.TorchFunctionMode):
    """Hands NumPy a copy of a tensor that outlives the run, since its writes pass no operator."""

    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()
        self._interceptor = interceptor

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Collection[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in (Tensor.numpy, Tensor.__array__) and self._interceptor.is_foreign(args[0]):
            args = (args[0].clone(), *args[1:])
        return func(*args, **(kwargs or {}))


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    return {compat.storage_id(tensor) for tensor in tensors if compat.has_storage(tensor)}


_is_composite = functools.cache(compat.is_composite)


def _signature(values: Iterable[object]) -> tuple[object, ...]:
    return tuple(
        # A real tensor's values may decide the result, so it matches nothing.
        (value.shape, value.stride(), value.dtype, value.is_meta or object())
        if isinstance(value, Tensor)
        else _signature(value)
        if isinstance(value, list | tuple)
        else (type(value), value)
        for value in values
    )


def _moved(value: object, func: OpOverload) -> object:
    """Real constants follow the activations to the meta device. Indices may stay where they are."""
    if isinstance(value, Tensor):
        return value if value.is_meta or (value.is_cpu and value.ndim == 0) else to_meta(value)
    if isinstance(value, list | tuple) and not compat.operator_name(func).startswith("index"):
        return [_moved(item, func) for item in value]
    return _META if isinstance(value, torch.device) else value
