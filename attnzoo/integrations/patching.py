"""Wrap functions of libraries that offer no hook, as soon as the user imports them."""

import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_INTEGRATIONS = {
    "accelerate": "accelerate",
    "diffusers.models.modeling_utils": "diffusers",
    "peft": "peft",
    "torch_pruning": "torch_pruning",
    "transformers.modeling_utils": "pretrained",
}

Original = Callable[..., Any]


def around(owner: object, name: str, parameters: str = "") -> Callable[[Original], Original]:
    """Replace a function or method with the decorated one, which gets the original first.

    `parameters` names those that a private function must begin with, or `_` for any name.
    """

    def replace(wrapper: Original) -> Original:
        found = inspect.getattr_static(owner, name)
        original = getattr(found, "__func__", found)
        pairs = zip(parameters.split(), [*inspect.signature(original).parameters, None], strict=False)
        if any(ours not in ("_", theirs) for ours, theirs in pairs):
            raise AttributeError(f"{name} takes other arguments")

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, type(found)(wrapped) if isinstance(found, classmethod | staticmethod) else wrapped)
        return wrapper

    return replace


def follow_imports() -> None:
    """Load each library's integration once the library is loaded. This imports no library itself."""
    sys.meta_path.insert(0, _Finder())
    for name in [name for name in _INTEGRATIONS if sys.modules.get(name)]:
        _integrate(name)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _INTEGRATIONS:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = functools.partial(_execute, spec.loader.exec_module, name)  # type: ignore[method-assign]
        return spec


def _execute(execute: Callable[[ModuleType], None], name: str, module: ModuleType) -> None:
    execute(module)
    if module.__name__ == name:  # a zip file has one loader for all its modules
        _integrate(name)


def _integrate(name: str) -> None:
    try:
        importlib.import_module(f"attnzoo.integrations.{_INTEGRATIONS[name]}")
    except (ImportError, AttributeError) as error:  # which must not break the user's own import
        library = name.partition(".")[0]
        message = f"attnzoo does not support this version of {library}, which may lose injected attention ({error})."
        warnings.warn(f"{message} Upgrade both.", stacklevel=2)
