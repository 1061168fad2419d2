"""Hashes of models, functions and data, which are the same in every process that has the same ones."""

import argparse
import contextlib
import dataclasses
import datetime
import dis
import enum
import functools
import hashlib
import numbers
import os
import re
import site
import sys
import sysconfig
import types
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

from attnzoo.utils import storage

UNCHECKED = "unchecked"

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
# Their `repr` tells all.
_LITERAL = (str, bytes, bytearray, numbers.Number, range, slice, enum.Enum, torch.dtype, uuid.UUID)
_LITERAL_TIMES = (datetime.date, datetime.time, datetime.timedelta)
# Libraries' objects whose attributes are data or settings. Others, such as loggers, count by their class alone.
_OPEN = (nn.Module, data.Dataset, data.DataLoader, data.Sampler, argparse.Namespace, types.SimpleNamespace)
_TRANSFORMS = ("torchvision.transforms.", "timm.data.")


def digest(value: object) -> str:
    """A short hash of `value`, and of the user's code and objects that it leads to."""
    hashed = hashlib.sha256()
    for piece in _pieces(value, {}):
        hashed.update(piece.data if isinstance(piece, np.ndarray) else ascii(piece).encode() + b",")
    return hashed.hexdigest()[:16]


def model_digest(model: nn.Module) -> str:
    """A hash of a model's layers and weights, on whichever device they are."""
    layers = [
        (path, type(layer).__name__, [item for item in vars(layer).items() if item[0][0] != "_" and _is_plain(item[1])])
        for path, layer in model.named_modules()
    ]
    code = list(dict.fromkeys(type(layer) for layer in model.modules()))
    return digest([layers, code, model.state_dict(), [weight.requires_grad for weight in model.parameters()]])


def function_digests(name: str, function: Callable[..., object]) -> dict[str, str]:
    """A hash for `function`'s code, and one for each variable that it reads, so that a change can be named.

    A list that is empty now is taken for a log, and is not checked.
    """
    if not isinstance(function, types.FunctionType):
        return {name: digest(function)}
    return {name: digest([function.__code__, function.__defaults__, function.__kwdefaults__])} | {
        f"{key}, which {name} reads,": UNCHECKED if isinstance(value, list) and not value else digest(value)
        for key, value in _variables(function).items()
    }


def _pieces(value: object, seen: dict[int, object]) -> Iterator[object]:
    if value is None or isinstance(value, _LITERAL + _LITERAL_TIMES):
        yield value
    elif isinstance(value, re.Pattern):
        yield value.pattern, value.flags
    elif isinstance(value, os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, Tensor):
        yield value.dtype, tuple(value.shape)
        if not value.is_meta:
            values = value.dequantize() if value.is_quantized else value.to_dense()
            yield storage.gathered(values).flatten().view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.dtype.str, value.shape
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    elif isinstance(value, set | frozenset):
        yield sorted(map(digest, value))
    elif id(value) not in seen:
        seen[id(value)] = value  # held, so that no other object takes its address
        parts = _parts(value)
        yield type(value).__name__, len(parts)
        for part in parts:
            yield from _pieces(part, seen)
        if isinstance(value, list | tuple | Mapping):  # Python shares equal ones, or not, as it pleases
            del seen[id(value)]


def _parts(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Sequence):
        return list(value)
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.ModuleType):
        file = getattr(value, "__file__", None)
        return [value.__name__, Path(file).read_bytes() if file and _is_users(value.__name__) else None]
    if isinstance(value, types.FunctionType) and _is_users(value.__module__):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, _variables(value)]
    if isinstance(value, type) and _is_users(value.__module__):
        return [value.__bases__, {key: item for key, item in vars(value).items() if _is_member(key, item)}]
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return [value.__qualname__, getattr(value, "__wrapped__", None)]
    kind = type(value)
    is_open = isinstance(value, _OPEN) or kind.__module__.startswith(_TRANSFORMS) or dataclasses.is_dataclass(value)
    if is_open or _is_users(kind.__module__):
        return [kind, getattr(value, "__dict__", None), *_slots(value)]
    if hasattr(value, "__array__"):  # images and data frames
        array = np.asarray(value)
        return [array.tolist() if array.dtype.hasobject else array]
    return [kind, getattr(value, "__wrapped__", None)]


def _slots(value: object) -> list[object]:
    """The attributes that are not in `__dict__`, as in a dataclass with `slots=True`."""
    members = (member for kind in type(value).__mro__ for member in vars(kind).values())
    return [
        getattr(value, member.__name__, None) for member in members if isinstance(member, types.MemberDescriptorType)
    ]


def _is_member(key: str, value: object) -> bool:
    return isinstance(value, types.FunctionType) or not key.startswith("_")


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, str | numbers.Number)


def _is_users(module: str | None) -> bool:
    """Whether a module is the user's own code, and not an installed library's."""
    package = (module or "").partition(".")[0]
    if package in ("__main__", "attnzoo") or package in sys.stdlib_module_names:
        return package == "__main__"
    return not (getattr(sys.modules.get(package), "__file__", None) or "").startswith(_INSTALLED)


def _variables(function: types.FunctionType) -> dict[str, object]:
    """The global and enclosing variables that `function` names."""
    scope = function.__globals__
    found = {name: scope[name] for name in _global_names(function.__code__) if name in scope}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return found


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
