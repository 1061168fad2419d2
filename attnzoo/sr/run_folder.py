"""The folder of one training run."""

import contextlib
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from attnzoo.utils import storage

_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: storage.StrPath) -> None:
        self.path = Path(path)
        self.last = self.path / "last.safetensors"
        self.best = self.path / "best.safetensors"
        self.cache = self.path / "cache"
        self.logs = self.path / "logs"

    @classmethod
    def unused(cls, name: str) -> "RunFolder":
        """runs/NAME, or runs/NAME-2 and so on."""
        paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
        return cls(next(path for path in paths if not path.exists()))

    def check(self, resume: bool) -> None:
        """Raise if training here would touch anything but the run that is being resumed."""
        if self.path.exists() and not self.path.is_dir():
            raise FileExistsError(f"{self.path} is a file. Give a folder for the run.")
        if self.last.exists():
            if not resume:
                raise FileExistsError(f"{self.path} already holds a run. Pass --resume, or choose another folder.")
        elif set(self.path.glob("*")) - {self.path / _LOCK, *self._leftovers()}:
            raise FileExistsError(f"{self.path} is not empty, and holds no run to resume. Choose another folder.")

    @contextlib.contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Keep other runs out. The system releases the lock if this process is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(blocking=False)
        except Timeout:
            raise FileExistsError(f"Another run is using {self.path} now. Choose another folder.") from None
        with lock:
            self.check(resume)
            for leftover in self._leftovers():
                leftover.unlink()
            yield

    def _leftovers(self) -> list[Path]:
        """What a kill leaves of a checkpoint: our temporary file, and the one that safetensors makes for it."""
        found = (path for pattern in (".*.partial*", ".tmp??????") for path in self.path.glob(pattern))
        return [path for path in found if path.is_file()]

    def drop_cache(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)
