"""Keep attention in place when other tools rework a model.

A hook alone would fail silently: torch.compile does not look at hooks when it reuses compiled code,
tools such as SyncBatchNorm conversion replace the layer that carries the hook, and a direct call of
`forward` skips it. So that layer's parent and grandparent get a subclass, which the compiler does
notice and which sees each replacement. So does the carrier, unless it is one of torch's own layers,
which other tools find by their exact type.
"""

import copyreg
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, SupportsIndex, cast

import torch
from torch import nn

from attnzoo import compat
from attnzoo.injection import bypass, ears, masks, replacement
from attnzoo.injection.attachment import CHILD, attachment_of, attachments, attends_in_forward

FROZEN = "_attnzoo_frozen"


if TYPE_CHECKING:
    _Host = nn.Module
else:
    _Host = object  # so that the host's own methods come before nn.Module's


class Guard(_Host):
    """Mixed into the class of a host module. Its name, signature and state stay the same."""

    _unguarded: type
    _attnzoo_ears: ears.Ears | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            replacement.require_carriers(self)
            if compat.is_fx_tracing():
                if self._attnzoo_ears is not None and self._attnzoo_ears.tells_parent:
                    # If FX keeps this module whole, it has no parent left to tell. Hearing refuses the masks.
                    self._attnzoo_ears.hear(self, args, kwargs, ears.Heard())
            elif bypass.is_watched(self):
                with bypass.watching(self):
                    return super().__call__(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        if not torch.compiler.is_compiling():
            replacement.recover(self)
        return super().named_children()

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        if not torch.compiler.is_compiling() and compat.is_fx_tracing():
            # FX sees a layer but not its hook. Its rewrites match exact types, and leave a subclass alone.
            for child in self._modules.values():
                if child is not None and attachment_of(child):
                    guard(child)
        return super().named_modules(*args, **kwargs)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        _replace(self, name, module)
        super().add_module(name, module)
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

    def train(self, mode: bool = True) -> "Guard":
        super().train(mode)
        if FROZEN in self.__dict__:
            hold_statistics(self)
        return self

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError("torch.jit.script cannot compile an injected model. Use torch.export or torch.jit.trace.")

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Pickle finds classes by name, and this one shares its name with the host's.
        build, arguments, *state = cast(tuple[Any, ...], super().__reduce_ex__(max(int(protocol), 2)))
        if build is copyreg.__newobj__:  # type: ignore[attr-defined]
            return _new_guarded, (self._unguarded, hasattr(type(self).forward, "attends")), *state
        return build, arguments, *state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if bypass.COUNTDOWN not in self.__dict__:  # pickled by 0.1, which followed no masks
            places = [dataclasses.replace(found.place, path=path) for path, _, found in attachments(self)]
            for module in [self, *ears.listen(self, places)]:
                guard(module)


def guard(module: nn.Module) -> None:
    """Give `module` the subclass."""
    wraps_forward = CHILD in module._modules or ears.EARS in module.__dict__
    if not isinstance(module, Guard):
        module.__class__ = _guarded_class(cast(type, type(module)), wraps_forward)
    elif wraps_forward and "_unguarded" in vars(type(module)):
        module.__class__ = _guarded_class(module._unguarded, True)
    _recount(module)


def guard_carrier(carrier: nn.Module) -> None:
    """Make `carrier.forward` run its block, if its class may change."""
    if not type(carrier).__module__.startswith("torch."):
        guard(carrier)


def unguard(module: nn.Module) -> None:
    """Undo `guard`."""
    for name in (ears.EARS, bypass.COUNTDOWN, replacement.COUNT, replacement.CARRIED):
        module.__dict__.pop(name, None)
    if "_unguarded" in vars(type(module)):
        module.__class__ = module._unguarded  # type: ignore[assignment]


def hold_statistics(module: nn.Module) -> None:
    """Put the host's normalisation layers, but not the attention's, in eval mode."""
    if getattr(module, "track_running_stats", False):
        module.training = False
    for name, child in module.named_children():
        if name != CHILD:
            hold_statistics(child)


@functools.cache
def _guarded_class(base: type, wraps_forward: bool) -> type:
    if base.__module__.startswith("ultralytics."):  # on injecting, and on opening a checkpoint
        importlib.import_module("attnzoo.integrations.ultralytics")
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    forward = {"forward": _guarded_forward(base)} if wraps_forward else {}
    metaclass: type = type(base)
    return metaclass(base.__name__, (Guard, base), {**names, "_unguarded": base, **forward})


def _guarded_forward(base: type[nn.Module]) -> Callable[..., Any]:
    def attended(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        attachment = attachment_of(self)
        if attachment is None or not attends_in_forward(self):
            return base.forward(self, *args, **kwargs)
        args, kwargs = attachment.intercept(args, kwargs)
        return attachment.attend(base.forward(self, *args, **kwargs))

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return masks.run(attended, self, args, kwargs)

    for function in (attended, forward):  # the compiler limits recompilations by code object
        function.__code__ = function.__code__.replace(co_name=f"{base.__name__}_{function.__name__}")
    functools.update_wrapper(forward, base.forward)
    forward.attends = True  # type: ignore[attr-defined]
    return forward


def _new_guarded(base: type, wraps_forward: bool = False) -> nn.Module:
    return object.__new__(_guarded_class(base, wraps_forward))


def _recount(module: nn.Module) -> None:
    replacement.count_carriers(module)
    bypass.watch(module)


def _replace(parent: nn.Module, name: str, new: object) -> None:
    for path in replacement.pass_on(parent, name, new):
        assert isinstance(new, nn.Module)
        guard_carrier(new.get_submodule(path))
        if path:
            guard(new.get_submodule(path.rpartition(".")[0]))
