"""The one place that decides which form of an operation runs."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, ParamSpec, TypedDict, TypeVar

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from attnzoo.compat import is_tracing
from attnzoo.ops import safety, selection

P = ParamSpec("P")
R = TypeVar("R")
Predicate = Callable[..., bool | None]
"""None declines one call for a reason that may pass, such as a lack of memory, and is not remembered."""
Describe = Callable[..., Hashable]
Trial = Callable[[Tensor, tuple[object, ...], dict[str, object], bool], bool | None]

_MOST_REMEMBERED = 4096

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


@dataclass(frozen=True, eq=False)
class Form:
    """One back end's way to compute an operation. The predicates take the operation's arguments."""

    backend: str
    name: str
    run: Callable[..., Any]
    devices: Collection[str] | None = None
    """The device types that it runs on, or None for any."""
    takes: Predicate = _always
    """Whether it can compute this call, given that the operation's own check holds."""
    worthwhile: Predicate = _always
    """Whether it gains on this call. A forced back end is not asked."""
    smallest: int = 0
    """The fewest elements of the first map on which it can gain. Smaller ones skip every check."""
    smallest_in_inference: float | None = None
    """The same with gradients off, if it differs."""
    compiles: bool = False
    """Whether torch.compile should keep it. Otherwise the compiler gets the reference form to fuse."""
    reads_memory: bool = True
    """False if it only hands its arguments to torch's operators, so that their memory needs no check."""
    trial: Trial | None = None
    """The last and dearest question, given the first map, the arguments, and whether a gain is still to be shown."""

    def least(self, training: bool) -> float:
        return self.smallest if training or self.smallest_in_inference is None else self.smallest_in_inference


class Conditions(TypedDict, total=False):
    """The fields of a `Form` that say when it runs."""

    devices: Collection[str] | None
    takes: Predicate
    worthwhile: Predicate
    smallest: int
    smallest_in_inference: float | None
    compiles: bool
    reads_memory: bool


class Op(Generic[P, R]):
    """An operation: its reference form, and the forms that back ends registered for it.

    The first argument is a map or a tuple of maps. `check` says whether the arguments fit one
    another; if not, the reference form gives torch's own result or error. `describe` gives all
    that the forms' predicates look at, so that a call which none of them wanted need not ask again.
    """

    def __init__(self, reference: Callable[P, R], check: Predicate = _always, describe: Describe | None = None) -> None:
        self.name, self.__doc__ = reference.__name__, reference.__doc__
        self.reference: Callable[..., R] = reference
        self._check, self._describe = check, describe
        self._unwanted: set[Hashable] = set()
        self._forms: dict[str, list[Form]] = {choice: [] for choice in selection.CHOICES}
        # By choice, then by whether the map is on the CPU, then by whether gradients are on.
        self._smallest = {choice: [[math.inf] * 2 for _ in range(2)] for choice in selection.CHOICES}

    def register(self, form: Form) -> None:
        """Offer `form`, after those that were registered earlier."""
        self._unwanted.clear()
        for choice in selection.CHOICES:
            if choice == "reference" or (choice != "auto" and form.backend not in (choice, REWRITES)):
                continue
            self._forms[choice].append(form)
            for on_cpu, training in itertools.product((False, True), repeat=2):
                if form.devices is None or any((device == "cpu") == on_cpu for device in form.devices):
                    sizes = self._smallest[choice][on_cpu]
                    sizes[training] = min(sizes[training], form.least(training) if choice == "auto" else 0)

    def __call__(self, *args: P.args, **options: P.kwargs) -> R:
        # On small maps every Python call shows, so they leave first.
        x, description = args[0], None
        if type(x) is Tensor and not is_dynamo_compiling() and not is_tracing():
            choice, training = selection.selected, is_grad_enabled()
            if x.numel() < self._smallest[choice][x.is_cpu][training]:
                return self.reference(*args, **options)
            if (
                self._describe
                and (description := (choice, training, self._describe(*args, **options))) in self._unwanted
            ):
                return self.reference(*args, **options)
        eager = not is_compiling()
        form = self._choose(args, options, eager, description if eager else None)
        if form is None:
            return self.reference(_computed(x), *args[1:], **options)
        if eager:
            record(form)
        return form.run(*args, **options)

    def _choose(
        self, args: tuple[Any, ...], options: dict[str, object], eager: bool, description: Hashable
    ) -> Form | None:
        first = args[0][0] if type(args[0]) is tuple else args[0]
        x = first.base if type(first) is Deferred else first
        if not safety.may_rewrite(x):
            return None
        forced, training, checked = selection.selected != "auto", is_grad_enabled(), False
        device = "cpu" if x.is_cpu else x.device.type
        # A deferred map has been found worthwhile already.
        size = math.inf if forced or first is not x else x.numel()
        for form in self._forms[selection.selected]:
            if not (eager or form.compiles) or not (form.devices is None or device in form.devices):
                continue
            if (least := form.least(training)) and size < least:
                continue
            checked = checked or bool(self._check(*args, **options))
            if not checked:
                return None
            verdict = (forced or form.worthwhile(*args, **options)) and form.takes(*args, **options)
            if verdict and form.trial:
                verdict = form.trial(x, args, options, eager and not forced and type(args[0]) is not Deferred)
            if verdict:
                return form if not form.reads_memory or safety.are_readable(args, x.device) else None
            if verdict is None:
                description = None
        if description is not None:
            if len(self._unwanted) >= _MOST_REMEMBERED:
                self._unwanted.clear()
            self._unwanted.add(description)
        return None


def operation(check: Predicate = _always, describe: Describe | None = None) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Declare the decorated function as an operation's reference form."""
    return lambda reference: Op(reference, check, describe)


def _computed(x: object) -> object:
    if isinstance(x, Deferred):
        return x.tensor()
    return tuple(_computed(item) for item in x) if isinstance(x, tuple) else x


_recordings: list[set[Form]] = []


def record(form: Form) -> None:
    """Tell every open `recording` that `form` runs."""
    for chosen in _recordings:
        chosen.add(form)


@contextlib.contextmanager
def recording() -> Iterator[set[Form]]:
    """Collect the forms that run. Reference forms are not among them."""
    _recordings.append(set())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
