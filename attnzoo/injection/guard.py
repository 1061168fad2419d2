"""Keep attention in place when other tools rework a model.

A hook alone would fail silently: torch.compile does not look at hooks when it reuses compiled code,
tools such as SyncBatchNorm conversion replace the layer that carries the hook, and a direct call of
`forward` skips it. So that layer's parent and grandparent get a subclass, which the compiler does
notice and which sees each replacement. So does the carrier, unless it is one of torch's own layers,
which other tools find by their exact type.
"""

import copyreg
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import nn

from attnzoo import compat
from attnzoo.injection import masks
from attnzoo.injection.attachment import CHILD, attachment_of, attends_in_forward, hang, has_hook
from attnzoo.injection.bypass import watching
from attnzoo.injection.replacement import order_of_calls, pass_on

_COUNT = "_attnzoo_carriers"
_CARRIED = "_attnzoo_carried"
_TO_WATCH = "_attnzoo_to_watch"
FROZEN = "_attnzoo_frozen"

# Watching for a bypass ends sooner if every block has been seen to run.
_WATCHED_CALLS = 16


class Guard:
    """Mixed into the class of a host module. Its name, signature and state stay the same."""

    _modules: dict[str, Any]
    _unguarded: type
    _attnzoo_ears = None
    training: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            if _lacks_carriers(self) and not _recover(self):
                raise RuntimeError(order_of_calls(f"A layer of {type(self).__name__} that carried attention is gone"))
            if (to_watch := self.__dict__.get(_TO_WATCH)) and to_watch[self.training] and _can_watch(self):
                with watching(cast(nn.Module, self)) as idle:
                    output = super().__call__(*args, **kwargs)  # type: ignore[misc]
                to_watch[self.training] = max(to_watch[self.training] - 1, 0) if idle else 0
                return output
        return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        if not torch.compiler.is_compiling() and _lacks_carriers(self):
            _recover(self)
        return super().named_children()  # type: ignore[misc]

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        if not torch.compiler.is_compiling() and compat.is_fx_tracing():
            # FX sees a layer but not its hook. Its rewrites match exact types, and leave a subclass alone.
            for child in filter(attachment_of, self._modules.values()):
                guard(child)
        return super().named_modules(*args, **kwargs)  # type: ignore[misc]

    def add_module(self, name: str, module: nn.Module | None) -> None:
        _replace(self, name, module)
        super().add_module(name, module)  # type: ignore[misc]
        _recount(self)

    def __setattr__(self, name: str, value: Any) -> None:
        replacing = name in self.__dict__.get("_modules", ())
        if replacing:
            _replace(self, name, value)
        super().__setattr__(name, value)
        if replacing:
            _recount(self)

    def __delattr__(self, name: str) -> None:
        _replace(self, name, None)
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
            return _new_guarded, (self._unguarded, hasattr(type(self).forward, "attends")), *state  # type: ignore[attr-defined]
        return build, arguments, *state


def guard(module: nn.Module) -> None:
    """Give `module` the subclass."""
    wraps_forward = CHILD in module._modules or module.__dict__.get("_attnzoo_ears") is not None
    if not isinstance(module, Guard):
        module.__class__ = _guarded_class(cast(Any, type(module)), wraps_forward)
    elif wraps_forward and "_unguarded" in vars(type(module)):
        module.__class__ = _guarded_class(module._unguarded, True)
    _recount(module)


def guard_carrier(carrier: nn.Module) -> None:
    """Make `carrier.forward` run its block, if its class may change."""
    if not type(carrier).__module__.startswith("torch."):
        guard(carrier)


def unguard(module: nn.Module) -> None:
    """Undo `guard`."""
    masks.deafen(module)
    for name in (_COUNT, _CARRIED, _TO_WATCH):
        module.__dict__.pop(name, None)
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
def _guarded_class(base: type[nn.Module], wraps_forward: bool) -> type:
    if base.__module__.startswith("ultralytics."):  # on injecting, and on opening a checkpoint
        importlib.import_module("attnzoo.integrations.ultralytics")
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    forward = {"forward": _guarded_forward(base)} if wraps_forward else {}
    metaclass: type = type(base)
    return metaclass(base.__name__, (Guard, base), {**names, "_unguarded": base, **forward})


def _guarded_forward(base: type[nn.Module]) -> Callable[..., Any]:
    def attended(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = base.forward(self, *args, **kwargs)
        if CHILD in self._modules and attends_in_forward(self):
            return self._modules[CHILD].attend(output)
        return output

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return masks.run(attended, self, args, kwargs)

    for function in (attended, forward):  # the compiler limits recompilations by code object
        function.__code__ = function.__code__.replace(co_name=f"{base.__name__}_{function.__name__}")
    functools.update_wrapper(forward, base.forward)
    forward.attends = True  # type: ignore[attr-defined]
    return forward


def _new_guarded(base: type, wraps_forward: bool = False) -> Any:
    return object.__new__(_guarded_class(base, wraps_forward))


def _can_watch(module: Any) -> bool:
    return not compat.is_compiled(module) and not compat.is_fx_tracing()


def _lacks_carriers(module: Any) -> bool:
    count = module.__dict__.get(_COUNT, 0)
    return count and sum(child is not None and CHILD in child._modules for child in module._modules.values()) < count


def _recount(module: Any) -> None:
    carried = {name: attachment for name, child in module._modules.items() if (attachment := attachment_of(child))}
    module.__dict__.update({_COUNT: len(carried), _CARRIED: carried, _TO_WATCH: [_WATCHED_CALLS, _WATCHED_CALLS]})


def _recover(module: Any) -> bool:
    """torch's quantisation swaps layers unannounced, and copies their hooks but not their children."""
    for name, attachment in module.__dict__.get(_CARRIED, {}).items():
        if (child := module._modules.get(name)) is not None and CHILD not in child._modules and has_hook(child):
            hang(attachment, child)
    return not _lacks_carriers(module)


def _replace(parent: Any, name: str, new: Any) -> None:
    for path in pass_on(parent, name, new):
        guard_carrier(new.get_submodule(path))
        if path:
            guard(new.get_submodule(path.rpartition(".")[0]))
