"""The one place that decides which form of an operation runs."""

import contextlib
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing

from attnzoo.ops import safety, selection

P = ParamSpec("P")
R = TypeVar("R")
Predicate = Callable[..., bool]

REWRITES = "torch"
"""The back end of equivalent forms in plain operators, which go with any choice but "reference"."""


class Deferred(NamedTuple):
    """A map, perhaps times a gate, that a back end has not computed. Only operations may be given one."""

    base: Tensor
    gate: Tensor | None
    state: object
    """The back end's own."""

    def tensor(self) -> Tensor:
        return self.base if self.gate is None else self.base * self.gate


Map = Tensor | Deferred


def _always(*args: object, **options: object) -> bool:
    return True


@dataclass(frozen=True)
class Form:
    """One back end's way to compute an operation. The predicates take the operation's arguments."""

    backend: str
    name: str
    run: Callable[..., Any]
    devices: Container[str] | None = None
    """The device types that it runs on, or None for any."""
    takes: Predicate = _always
    """Whether it can compute this call, given that the dispatcher's and the operation's checks hold."""
    worthwhile: Predicate = _always
    """Whether it gains on this call. A forced back end is not asked."""
    smallest: int = 0
    """The fewest elements of the first map on which it can gain. Smaller ones skip every check."""
    compiles: bool = False
    """Whether torch.compile should keep it. Otherwise the compiler gets the reference form to fuse."""


class Op(Generic[P, R]):
    """An operation: its reference form, and the forms that back ends registered for it.

    The first argument is a map or a tuple of maps. `check` says whether the arguments fit one
    another; if not, the reference form gives torch's own result or error.
    """

    def __init__(self, reference: Callable[P, R], check: Predicate = _always) -> None:
        self.name, self.__doc__ = reference.__name__, reference.__doc__
        self.reference: Callable[..., R] = reference
        self._check = check
        self._forms: dict[str, list[Form]] = {choice: [] for choice in selection.CHOICES}
        self._smallest = dict.fromkeys(selection.CHOICES, math.inf)

    def register(self, form: Form) -> None:
        """Offer `form`, after those that were registered earlier."""
        choices = [choice for choice in selection.CHOICES if choice != "reference"]
        for choice in choices if form.backend == REWRITES else ["auto", form.backend]:
            self._forms[choice].append(form)
            self._smallest[choice] = min(self._smallest[choice], form.smallest if choice == "auto" else 0)

    def __call__(self, *args: P.args, **options: P.kwargs) -> R:
        x = args[0]
        eager = not is_compiling()
        if eager and type(x) is Tensor and not is_tracing() and x.numel() < self._smallest[selection.selected]:
            return self.reference(*args, **options)
        form = self._choose(args, options, eager)
        if form is None:
            return self.reference(_computed(x), *args[1:], **options)
        if eager:
            for chosen in _recordings:
                chosen.add(form)
        return form.run(*args, **options)

    def _choose(self, args: tuple[Any, ...], options: dict[str, Any], eager: bool) -> Form | None:
        x = args[0]
        while isinstance(x, tuple):
            x = x[0]
        if not safety.may_rewrite(x):
            return None
        forced, device, checked = selection.selected != "auto", x.device, False
        for form in self._forms[selection.selected]:
            if not (eager or form.compiles) or not (form.devices is None or device.type in form.devices):
                continue
            if not (forced or form.smallest == 0 or x.numel() >= form.smallest):
                continue
            checked = checked or (safety.are_readable(args, device) and self._check(*args, **options))
            if not checked:
                return None
            if form.takes(*args, **options) and (forced or form.worthwhile(*args, **options)):
                return form
        return None


def operation(check: Predicate = _always) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Declare the decorated function as an operation's reference form."""
    return lambda reference: Op(reference, check)


def _computed(x: object) -> object:
    if isinstance(x, Deferred):
        return x.tensor()
    return tuple(_computed(item) for item in x) if isinstance(x, tuple) else x


_recordings: list[set[Form]] = []


@contextlib.contextmanager
def recording() -> Iterator[set[Form]]:
    """Collect the forms that run in eager mode. Reference forms are not among them."""
    _recordings.append(set())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
