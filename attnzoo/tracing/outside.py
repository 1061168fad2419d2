"""State that a model's code reaches without going through the model, and how to put it back.

A twin has its own attributes, but runs the same code, and so shares the global variables, class
attributes, default arguments and caches that this code names.
"""

import argparse
import collections
import contextlib
import enum
import functools
import operator
import site
import sys
import types
from collections.abc import Callable, Collection, Iterator, Set
from typing import Any

import numpy as np
from torch import Tensor, nn

ATOMS = (type(None), int, float, str, bytes, Tensor, enum.Enum)
LARGEST_COPY = 2**24
"""In elements. Anything larger is a data set or a weight, and no counter or cache."""
DEEPEST = 8
"""How many helper objects deep state is followed. Further on lies the rest of the program."""
LONGEST = 10_000
"""Nor is it followed into the items of a longer container."""

# Names in an installed package soon lead to all of it. The user's own code is followed to its end.
_MOST_INSTALLED_CALLS = 4
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_LIBRARIES = (sys.stdlib_module_names - {"__main__"}) | {"torch", "numpy", "attnzoo"}
_RECORDS = (nn.Module, types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_DEFINITIONS = (type, types.ModuleType, types.FunctionType)
_ABSENT = object()


def is_helper(value: object) -> bool:
    """Whether `value` keeps its state in attributes, and is no logger, lock, queue or other resource."""
    kind = type(value)
    if issubclass(kind, _DEFINITIONS) or hasattr(kind, "__del__"):
        return False
    return issubclass(kind, _RECORDS) or not _is_library(kind.__module__)


def attributes(value: object) -> dict[str, object]:
    """The object's own table, without asking its `__getattr__`."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def slots(value: object) -> Iterator[tuple[types.MemberDescriptorType, object]]:
    """The descriptor and content of each slot that is filled."""
    for kind in type(value).__mro__:
        for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    yield slot, slot.__get__(value)


class Outside:
    """Follows the names in a model's code, and remembers what each one leads to."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._undo: list[Callable[[], object]] = []
        self._caches: list[tuple[functools._lru_cache_wrapper[object], int]] = []
        self._classes: dict[type, int] = {}
        self._names = {"forward": 0, "__call__": 0}
        self._calls: dict[int, int] = {}
        """As in the two tables above: through how many calls in installed packages each thing was reached."""
        self._waiting: collections.deque[tuple[object, int, int]] = collections.deque()
        self._in_modules: set[int] = set()

    def __contains__(self, value: object) -> bool:
        return id(value) in self._seen

    def is_in_module(self, value: object) -> bool:
        """Whether `value` was found as part of a module. Code may name the model itself."""
        return id(value) in self._in_modules

    def watch(self, value: object) -> None:
        """Remember `value`, and all that it leads to."""
        self._waiting.append((value, 0, 0))
        self._drain()

    def watch_globals(self, function: types.FunctionType) -> None:
        """Remember what `function` names, apart from its closure and defaults."""
        self._follow_names(function, 0)
        self._drain()

    def restore(self, stand_ins_survive: Callable[[], bool]) -> None:
        """Undo every change since each thing was first seen."""
        for undo in reversed(self._undo):
            undo()
        for cache, misses in self._caches:
            # Single entries cannot be taken out, so older ones go only if a meta tensor is among them.
            if cache.cache_info().misses > misses and (not misses or stand_ins_survive()):
                cache.cache_clear()

    def _drain(self) -> None:
        while self._waiting:
            value, depth, calls = self._waiting.popleft()
            if not issubclass(type(value), ATOMS) and self._is_nearer(value, calls):
                is_module = issubclass(type(value), nn.Module)
                depth += is_helper(value) and not is_module
                if depth <= DEEPEST:
                    held = list(self._remember(value, calls))
                    self._waiting.extend((inner, depth, calls) for inner in held)
                    if is_module or self.is_in_module(value):
                        self._in_modules.update(map(id, held))

    def _is_nearer(self, value: object, calls: int) -> bool:
        """Whether this is the shortest way to `value` yet, which it then becomes."""
        if calls >= self._calls.get(id(value), _MOST_INSTALLED_CALLS + 1):
            return False
        self._seen[id(value)], self._calls[id(value)] = value, calls
        return True

    def _remember(self, value: Any, calls: int) -> Iterator[object]:
        """Arrange to restore `value` itself, and yield what it holds."""
        kind = type(value)
        if kind is types.FunctionType:
            self._follow_names(value, calls)
            if _is_library(value.__globals__.get("__name__")):
                yield getattr(value, "__wrapped__", None)
            else:
                yield from (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
        elif issubclass(kind, type):
            self._remember_class(value, calls)
        elif kind is types.CellType:
            with contextlib.suppress(ValueError):  # not yet assigned
                self._undo.append(functools.partial(setattr, value, "cell_contents", value.cell_contents))
                yield value.cell_contents
        elif kind in (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod):
            yield from (getattr(value, name, None) for name in ("__func__", "__self__"))
        elif kind is property:
            yield from (value.fget, value.fset)
        elif kind is functools.partial:
            yield from (value.func, value.args, value.keywords)
        elif kind is _CACHE:
            self._caches.append((value, value.cache_info().misses))
            yield value.__wrapped__
        elif issubclass(kind, np.ndarray):
            if value.flags.writeable and value.size <= LARGEST_COPY and kind is not np.memmap:
                self._undo.append(functools.partial(np.copyto, value, value.copy()))
        elif issubclass(kind, dict):
            self._undo.append(functools.partial(_restore_dict, value, dict(dict.items(value))))
            yield from list(dict.values(value)) if dict.__len__(value) <= LONGEST else ()
        elif issubclass(kind, list | set | collections.deque | tuple):
            items = list(value)
            if not issubclass(kind, tuple):
                self._undo.append(functools.partial(_restore_items, value, items))
            yield from items if len(items) <= LONGEST else ()
        if is_helper(value):
            yield from (kind, attributes(value))
            for slot, content in slots(value):
                self._undo.append(functools.partial(slot.__set__, value, content))
                yield content

    def _remember_class(self, kind: type, calls: int) -> None:
        self._waiting.extend((base, 0, calls) for base in kind.__bases__)
        if not _is_library(kind.__module__) and not issubclass(kind, enum.Enum):
            self._classes[kind] = calls
            self._undo.append(functools.partial(_restore_class, kind, dict(vars(kind))))
            self._follow_members(kind, self._names.keys())

    def _follow_members(self, kind: type, names: Set[str]) -> None:
        members, calls = vars(kind), self._classes[kind]
        self._waiting.extend((members[name], 0, max(calls, self._names[name])) for name in names & members.keys())

    def _follow_names(self, function: types.FunctionType, calls: int) -> None:
        calls += function.__code__.co_filename.startswith(_INSTALLED)
        if _is_library(function.__globals__.get("__name__")) or not self._is_nearer(function.__code__, calls):
            return
        names = set(_names_in(function.__code__))
        spaces = [function.__globals__]
        for space in spaces:  # grows, for `package.module.variable`
            saved = {name: space.get(name, _ABSENT) for name in names}
            self._undo.append(functools.partial(_restore_variables, space, saved))
            for value in saved.values():
                if not issubclass(type(value), types.ModuleType):
                    self._waiting.append((value, 0, calls))
                elif not _is_library(vars(value).get("__name__")) and all(vars(value) is not s for s in spaces):
                    spaces.append(vars(value))
        # Any name may be a method or attribute of any class, since types are not known before the run.
        if nearer := {name for name in names if calls < self._names.get(name, calls + 1)}:
            self._names.update(dict.fromkeys(nearer, calls))
            for kind in self._classes:
                self._follow_members(kind, nearer)


_CACHE = type(functools.cache(len))


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _is_definition(value: object) -> bool:
    """An import during the run defines and registers things, and would not do so a second time."""
    return issubclass(type(value), _DEFINITIONS)


def _restore_variables(space: dict[str, object], saved: dict[str, object]) -> None:
    for name, old in saved.items():
        if (new := space.get(name, _ABSENT)) is not old and not _is_definition(new):
            if old is _ABSENT:
                del space[name]
            else:
                space[name] = old


def _restore_class(kind: type, saved: dict[str, object]) -> None:
    for name in saved.keys() | vars(kind).keys():
        old, new = saved.get(name, _ABSENT), vars(kind).get(name, _ABSENT)
        if new is not old and not _is_definition(new) and not name.startswith("__"):
            delattr(kind, name) if old is _ABSENT else setattr(kind, name, old)


def _restore_dict(table: dict[object, object], saved: dict[object, object]) -> None:
    now = dict(dict.items(table))
    if not (_are_same(now, saved) and _are_same(now.values(), saved.values())):
        plain: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
        plain.clear(table)
        for key, value in (saved | {key: value for key, value in now.items() if _is_definition(value)}).items():
            plain.__setitem__(table, key, value)


def _restore_items(container: list[object] | set[object] | collections.deque[object], saved: list[object]) -> None:
    if not _are_same(container, saved):
        container.clear()
        container.update(saved) if isinstance(container, set) else container.extend(saved)


def _are_same(a: Collection[object], b: Collection[object]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
