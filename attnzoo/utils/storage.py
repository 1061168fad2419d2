"""The file format: safetensors, with a versioned JSON description in its metadata."""

import contextlib
import json
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from attnzoo.utils.messages import first_few

FORMAT_VERSION = 2

StrPath = str | os.PathLike[str]

_METADATA_KEY = "attnzoo"
_OPENED_BY = {
    "injection": "an injected model: open it with attnzoo.load(host, path), or name its host and add --load",
    "sr": "a super-resolution network: open it with attnzoo.sr.load_model(path)",
}


def check_writable(path: StrPath) -> None:
    """Raise if no file can be made at `path`."""
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}. Create it first.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Give a file name.")


@contextlib.contextmanager
def atomic(path: StrPath) -> Iterator[Path]:
    """A temporary name to write to. It replaces `path` on success, so no reader sees half a file.

    A file that was there keeps its permissions, and a symbolic link keeps pointing at it.
    """
    path = Path(path).resolve() if Path(path).is_symlink() else Path(path)
    check_writable(path)
    temporary = path.with_name(f".{secrets.token_hex(4)}.partial{path.suffix}")
    try:
        temporary.touch(0o600 if path.exists() else 0o666)
        mode = (path if path.exists() else temporary).stat().st_mode
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)  # safetensors makes its files private
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: StrPath, text: str) -> None:
    """Write `text` and a final newline atomically."""
    with atomic(path) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


def write(path: StrPath, kind: str, description: Mapping[str, object], tensors: Mapping[str, Tensor]) -> None:
    """Write `tensors` and their `description` atomically."""
    if unfit := [name for name, value in tensors.items() if not isinstance(value, Tensor) or value.is_meta]:
        raise ValueError(f"Cannot save {first_few(unfit)}: safetensors holds only tensors that have values.")
    header = json.dumps({"format_version": FORMAT_VERSION, "kind": kind, **description}, default=_plain_number)
    dense, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = gathered(tensor)
        storage = tensor.untyped_storage().data_ptr()
        dense[name] = tensor.clone() if storage in storages else tensor  # tied weights
        storages.add(storage)
    with atomic(path) as temporary:
        safetensors.torch.save_file(dense, temporary, {_METADATA_KEY: header})


def gathered(tensor: Tensor) -> Tensor:
    """All of `tensor`, dense and on the CPU, even if FSDP2 has sharded it."""
    return whole(tensor).cpu().contiguous()


def whole(tensor: Tensor) -> Tensor:
    """All of `tensor`, on its own device."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def read(path: StrPath, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and the tensors, on the CPU. Nothing in the file is executed."""
    with _opened(path) as file:
        description = _description(path, file.metadata(), kind)
    return description, read_tensors(path)


def read_tensors(path: StrPath, wanted: Callable[[str], bool] | None = None) -> dict[str, Tensor]:
    """The tensors of any safetensors file. They are copies, since Windows cannot replace a file that is mapped."""
    with _opened(path) as file:
        return {name: file.get_tensor(name).clone() for name in filter(wanted, file.keys())}


def is_ours(path: StrPath) -> bool:
    """Whether a safetensors file has attnzoo's description."""
    with _opened(path) as file:
        return _METADATA_KEY in (file.metadata() or {})


def describe(path: StrPath, kind: str) -> dict[str, Any]:
    """The description alone."""
    with _opened(path) as file:
        return _description(path, file.metadata(), kind)


@contextlib.contextmanager
def _opened(path: StrPath) -> Iterator[safetensors.safe_open]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {os.fspath(path)}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{os.fspath(path)} is truncated, damaged or not a safetensors file ({error}). Copy or save it again."
        ) from error


@contextlib.contextmanager
def understanding(path: StrPath) -> Iterator[None]:
    """Turn a missing or mistyped field in a file's description into an error that names the file."""
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The description in {os.fspath(path)} is damaged ({error!r}). Save it again.") from error


def mismatch(saved: Mapping[str, Sequence[int]], present: Mapping[str, Sequence[int]]) -> str | None:
    """How two mappings from name to shape differ, if they do."""
    if missing := [name for name in saved if name not in present]:
        return f"the model lacks {first_few(missing)}"
    if extra := [name for name in present if name not in saved]:
        return f"the file lacks {first_few(extra)}"
    for name, shape in saved.items():
        if tuple(shape) != tuple(present[name]):
            return f"{name} is {tuple(shape)} in the file and {tuple(present[name])} in the model"
    return None


def shapes(tensors: Mapping[str, object]) -> dict[str, list[int]]:
    """Each tensor's shape. Extra state is left out: it has no fixed size, and its module checks it."""
    return {
        name: list(tensor.shape)
        for name, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor) and not name.endswith("_extra_state")
    }


def _description(path: StrPath, metadata: dict[str, str] | None, kind: str) -> dict[str, Any]:
    if _METADATA_KEY not in (metadata or {}):
        raise ValueError(f"{os.fspath(path)} was not saved by attnzoo. Load plain weights with load_state_dict.")
    description = json.loads((metadata or {})[_METADATA_KEY])
    with understanding(path):
        if description["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{os.fspath(path)} has format version {description['format_version']}, and this attnzoo "
                f"reads up to {FORMAT_VERSION}. Upgrade attnzoo."
            )
        if description["kind"] != kind:
            raise ValueError(f"{os.fspath(path)} holds {_OPENED_BY[description['kind']]}.")
    return description


def _plain_number(value: object) -> object:
    if hasattr(value, "item"):
        return value.item()
    raise ValueError(f"Cannot save the option value {value!r}. Register a factory that sets it, and use that name.")
