"""Check the values of options, with errors that name the option."""

import math
import numbers
from collections.abc import Collection

from attnzoo.utils.messages import unknown

RANKS = frozenset({1, 2, 3})
"""The numbers of spatial axes that a map can have."""


def positive_int(name: str, value: object) -> int:
    """`value`, if it is an integer of at least 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be an integer of at least 1, got {value!r}.")
    return int(value)


def positive_number(name: str, value: object) -> float:
    """`value`, if it is a positive finite number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive finite number, got {value!r}.")
    return float(value)


def odd(name: str, value: object) -> int:
    """`value`, if it is a kernel size that has a centre."""
    if (size := positive_int(name, value)) % 2 == 0:
        raise ValueError(f"{name} must be odd, got {value}.")
    return size


def one_of(name: str, value: object, known: Collection[str]) -> str:
    """`value`, if it is among the `known` names."""
    if not isinstance(value, str) or value not in known:
        raise ValueError(unknown(name, value, known))
    return value


def fraction(name: str, value: object) -> float:
    """`value`, if it is a number from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}.")
    return float(value)


def refuse_unused(because: str, **options: tuple[object, object]) -> None:
    """Raise if one of `options`, each a value and its default, was set for a layer that `because` drops."""
    for name, (value, default) in options.items():
        if value != default:
            raise ValueError(f"{name}={value!r} is for a layer that {because} drops. Omit one of the two.")


def rank(value: object) -> int:
    """`value`, if it is a number of spatial axes."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value not in RANKS:
        raise ValueError(f"spatial_dims must be 1, 2 or 3, got {value!r}.")
    return int(value)


def flag(name: str, value: object) -> bool:
    """`value`, if it is a bool. The string "false" would otherwise count as true."""
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return value
