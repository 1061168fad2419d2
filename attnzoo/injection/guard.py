"""Keep attention in place when other tools rework a model.

A hook alone would fail silently twice: torch.compile does not look at hooks when it reuses compiled
code, and tools such as SyncBatchNorm conversion replace the layer that carries the hook. So that
layer's parent and grandparent get a subclass, which the compiler does notice and which sees each
replacement.
"""

import copyreg
import dataclasses
import functools
from typing import Any, cast

import torch
from torch import nn

from attnzoo.injection.attachment import CHILD, attachments, hang

_COUNT = "_attnzoo_carriers"
FROZEN = "_attnzoo_frozen"


class Guard:
    """Mixed into the class of a host module. Its name, forward and state stay the same."""

    _modules: dict[str, Any]
    _unguarded: type

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and _count_carriers(self) < self.__dict__.get(_COUNT, 0):
            raise RuntimeError(_order_of_calls(f"A layer of {type(self).__name__} that carried attention is gone"))
        return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def add_module(self, name: str, module: nn.Module | None) -> None:
        _pass_on(self._modules.get(name), module, name)
        super().add_module(name, module)  # type: ignore[misc]
        _recount(self)

    def __setattr__(self, name: str, value: Any) -> None:
        replacing = name in self.__dict__.get("_modules", ())
        if replacing:
            _pass_on(self._modules[name], value, name)
        super().__setattr__(name, value)
        if replacing:
            _recount(self)

    def __delattr__(self, name: str) -> None:
        _pass_on(self._modules.get(name), None, name)
        super().__delattr__(name)

    def train(self, mode: bool = True) -> Any:
        super().train(mode)  # type: ignore[misc]
        if FROZEN in self.__dict__:
            hold_statistics(self)
        return self

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError("torch.jit.script cannot compile an injected model. Use torch.export or torch.jit.trace.")

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle finds classes by name, and this one shares its name with the host's.
        build, arguments, *state = cast(tuple[Any, ...], super().__reduce_ex__(max(protocol, 2)))
        if build is copyreg.__newobj__:  # type: ignore[attr-defined]
            return _new_guarded, (self._unguarded,), *state
        return build, arguments, *state


def guard(module: nn.Module) -> None:
    """Give `module` the subclass."""
    if not isinstance(module, Guard):
        module.__class__ = _guarded_class(cast(Any, type(module)))
    _recount(module)


def unguard(module: nn.Module) -> None:
    """Undo `guard`."""
    module.__dict__.pop(_COUNT, None)
    if "_unguarded" in vars(type(module)):
        module.__class__ = module._unguarded  # type: ignore[assignment]


def hold_statistics(module: Any) -> None:
    """Put the host's normalisation layers, but not the attention's, in eval mode."""
    if getattr(module, "track_running_stats", False):
        module.training = False
    for name, child in module.named_children():
        if name != CHILD:
            hold_statistics(child)


@functools.cache
def _guarded_class(base: type) -> type:
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (Guard, base), {**names, "_unguarded": base})


def _new_guarded(base: type) -> Any:
    return object.__new__(_guarded_class(base))


def _count_carriers(module: Any) -> int:
    return sum(child is not None and CHILD in child._modules for child in module._modules.values())


def _recount(module: Any) -> None:
    module.__dict__[_COUNT] = _count_carriers(module)


def _pass_on(old: nn.Module | None, new: Any, name: str) -> None:
    """Give `new` the attention that ran on the output of `old`."""
    if old is None or new is old:
        return
    lost = [(path.count(".") + bool(path), attachment) for path, _, attachment in attachments(old)]
    carriers = list(attachments(new)) if lost and isinstance(new, nn.Module) else []
    for _, carrier, carried in carriers:
        hang(carried, carrier)  # a converter may copy children but not hooks
    if carriers or not lost:
        return
    depth, attachment = lost[0]
    at_output = depth <= attachment.place.levels
    if not at_output and (new is None or isinstance(new, nn.Identity)):
        return  # a whole residual block is being dropped
    if not at_output or len(lost) > 1 or not isinstance(new, nn.Module):
        raise RuntimeError(_order_of_calls(f"{name!r} carries attention, which this change would lose"))
    attachment.place = dataclasses.replace(attachment.place, levels=attachment.place.levels - depth)
    hang(attachment, new)


def _order_of_calls(problem: str) -> str:
    return f"{problem}. Change or fuse the model first and call attnzoo.inject after, or call attnzoo.eject first."
