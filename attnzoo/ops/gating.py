"""Pool a map, and multiply it by gates that broadcast against it."""

# Callers may pass a `Deferred`, which the dispatcher computes before any reference form sees it.
# mypy: disable-error-code="arg-type, operator, return-value, union-attr"

from torch import Tensor

from attnzoo.ops.dispatch import Deferred, Map, operation
from attnzoo.ops.layout import Axes
from attnzoo.ops.resampling import resize

CHANNELS = (1,)


def base_of(x: Map) -> Tensor:
    """The tensor that holds a map's values, before any gate."""
    return x.base if type(x) is Deferred else x


def _broadcasts(x: Map, gate: Tensor) -> bool:
    """Whether `gate` has the map's rank and samples, and no axis that would enlarge it."""
    shape = base_of(x).shape
    if not isinstance(gate, Tensor) or gate.ndim != len(shape) or gate.shape[0] != shape[0]:
        return False
    for size, full in zip(gate.shape, shape):  # noqa: B905, SIM110  the quickest form
        if size != 1 and size != full:
            return False
    return True


def _keep_samples(x: Map, *sets: Axes | None) -> bool:
    rank = base_of(x).ndim
    for axes in sets:  # noqa: SIM110
        if axes is not None and not (axes and min(axes) > 0 and max(axes) < rank):
            return False
    return True


def _are_summable(maps: tuple[Map, ...], gates: tuple[Tensor, ...]) -> bool:
    first = base_of(maps[0])
    return len(maps) == len(gates) and all(
        (base_of(x).ndim, base_of(x).shape[:2]) == (first.ndim, first.shape[:2]) and _broadcasts(first, gate)
        for x, gate in zip(maps, gates, strict=True)
    )


@operation()
def shared(x: Tensor) -> Map:
    """`x`, for several of the operations here to read. A back end may then sum their gradients in one pass."""
    return x


@operation(_broadcasts)
def gated(x: Map, gate: Tensor) -> Map:
    """`x * gate`, for the operations here to read. A back end need not store it."""
    return x * gate


@operation(_broadcasts)
def scale(x: Map, gate: Tensor) -> Tensor:
    """`x * gate`."""
    return x * gate


@operation(_keep_samples)
def mean(x: Map, axes: Axes, /) -> Tensor:
    """The mean over `axes`, which stay with length 1."""
    return x.mean(axes, keepdim=True)


@operation(_keep_samples)
def means(x: Map, *sets: Axes) -> list[Tensor]:
    """The mean over each set of axes."""
    return [x.mean(axes, keepdim=True) for axes in sets]


@operation(_keep_samples)
def mean_and_max(x: Map, axes: Axes, max_axes: Axes | None = None, /) -> list[Tensor]:
    """The mean over `axes`, and the maximum over them or over `max_axes`."""
    return [x.mean(axes, keepdim=True), x.amax(max_axes or axes, keepdim=True)]


@operation(lambda x, axis: _keep_samples(x, (axis,)))
def mean_and_max_along(x: Map, axis: int, /) -> list[Tensor]:
    """The mean and the maximum over one axis, which leave most of the map."""
    return mean_and_max.reference(x, (axis,))


@operation(_are_summable)
def gated_sum(maps: tuple[Map, ...], gates: tuple[Tensor, ...]) -> Tensor:
    """Σ gate · map, where the last map is first resized to the size of the others."""
    *others, last = maps
    total = gates[-1] * resize(last, others[0].shape[2:])
    for x, gate in zip(others, gates[:-1], strict=True):
        total = x * gate + total
    return total
