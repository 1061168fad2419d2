"""The folder that keeps a comparison's finished work, one file for each piece."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from attnzoo.comparing.fingerprints import UNCHECKED, digest
from attnzoo.utils import storage
from attnzoo.utils.tables import to_json

FORMAT_VERSION = 1

_HEADER = "comparison.json"


class _Header(TypedDict):
    format_version: int
    kind: str
    id: str
    facts: dict[str, object]


class Store:
    def __init__(self, path: Path, id: str) -> None:
        self.path, self._id = path, id

    @classmethod
    def open(cls, path: storage.StrPath, facts: Mapping[str, object], remedy: str) -> "Store":
        """A new store, or the one at `path` if it was made with the same `facts`."""
        folder, now = Path(path), json.loads(to_json(facts))
        header = _Header(format_version=FORMAT_VERSION, kind="comparison", id=digest(now), facts={})
        if folder.exists() and not folder.is_dir():
            raise FileExistsError(f"{folder} is a file. Give a folder for the comparison.")
        if (folder / _HEADER).exists():
            header = _read(folder / _HEADER, "Choose another folder.")
        elif any(not entry.name.startswith(".") for entry in folder.glob("*")):
            raise FileExistsError(f"{folder} is not empty, and holds no comparison to resume. Choose another folder.")
        with storage.understanding(folder / _HEADER):
            _require_same(header, now, folder, remedy)
            header["facts"] = now | header["facts"]
            store = cls(folder, str(header["id"]))
        folder.mkdir(parents=True, exist_ok=True)
        storage.write_text(folder / _HEADER, to_json(header))
        return store

    def file(self, kind: str, key: str, suffix: str = ".json") -> Path:
        """Where this piece of work is kept. The name depends on the store, so another store's files are never read."""
        return self.path / kind / f"{digest([self._id, key])}{suffix}"

    def get(self, kind: str, key: str) -> dict[str, Any] | None:
        path = self.file(kind, key)
        return _read(path, "Delete it to run that work again.") if path.exists() else None

    def put(self, kind: str, key: str, record: Mapping[str, object]) -> None:
        path = self.file(kind, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.write_text(path, to_json(record))


def _read(path: Path, remedy: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). {remedy}") from None


def _require_same(header: _Header, now: Mapping[str, object], folder: Path, remedy: str) -> None:
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{folder} was written by a newer attnzoo. Upgrade attnzoo.")
    for name, before in header["facts"].items():
        if before != UNCHECKED and now.get(name, before) != before:
            change = "is different" if isinstance(before, str | dict) else f"was {before} and is now {now[name]}"
            raise ValueError(f"{folder} holds trials of another comparison: {name} {change}. {remedy}")
