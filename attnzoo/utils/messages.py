"""Pieces of error messages that several parts of the package need."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


def suggest(given: str, known: Iterable[str]) -> str:
    """A sentence to append that proposes the nearest known name, or nothing if none is near."""
    by_lowercase = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(given.lower(), by_lowercase, n=1, cutoff=0.5)
    return f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""


def unknown(kind: str, given: object, known: Iterable[str]) -> str:
    """The message for a name that is not among a few `known` ones."""
    names = list(known)
    choices = f"Choose from: {', '.join(names)}." if names else "There are none."
    return f"Unknown {kind} {given!r}.{suggest(str(given), names)} {choices}"


def check_settings(given: Iterable[str], known: Iterable[str]) -> None:
    """Raise unless each `given` name is a `known` setting."""
    names = list(known)
    for name in given:
        if name not in names:
            raise TypeError(unknown("setting", name, names))


def first_few(names: Iterable[str], count: int = 3) -> str:
    """'a, b, c and 7 more'."""
    listed = list(names)
    rest = f" and {len(listed) - count} more" if len(listed) > count else ""
    return ", ".join(listed[:count]) + rest


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error.name} is not installed. In the attnzoo folder, run: pip install ".[{extra}]"', name=error.name
        ) from error
