"""Find out by small real runs whether a tensor is kept from the future.

One run changes the second half of an input along one axis, and another the first half. A tensor
whose early positions ignore the first change is blind to the future. That is by design if early
changes reach late positions, in it or in another tensor; otherwise positions have just not met yet.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnzoo.injection.attachment import attachments
from attnzoo.injection.places import Place
from attnzoo.tracing.inputs import Inputs
from attnzoo.tracing.operators import Observer
from attnzoo.tracing.run import real_run

_LARGEST_SIDE = 64
_LARGEST_VALUE = 1e12
# Untouched positions mostly agree to the bit, though an FFT spreads its rounding over all of them. The gap
# within each pair keeps mixing that is faint in both directions, as in a new network, from passing for one-way.
_SILENT_AND_CLEAR = ((0.0, 1e-6), (2e-6, 5e-5))
_MOST_INVENTED_WEIGHTS = 2**26

_Key = tuple[str, int | str | None]
"""A module's path, and which of its outputs."""
_Changes = dict[_Key, list[list[bool]]]
"""For each tensor and each of its axes, the positions that changed."""


def lay_bare(twin: nn.Module) -> None:
    """Make a twin show what the host's positions depend on, now or after training."""
    for _, _, attachment in attachments(twin):
        attachment.enabled = False
    for weight in twin.parameters():
        if weight.is_floating_point() and not weight.any():  # it would hide a path that training opens
            weight.data = torch.randn_like(weight) / math.sqrt(max(math.prod(weight.shape[1:]), 1))


class _Fingerprint(NamedTuple):
    """For each axis of a tensor: weighted sums at every position, and the largest norm among them."""

    sums: list[Tensor]
    sizes: list[Tensor]

    @property
    def shape(self) -> list[int]:
        return [len(sums) for sums in self.sums]


class _Fingerprints(Observer):
    """Those of each module's first call."""

    def __init__(self) -> None:
        self.found: dict[_Key, _Fingerprint] = {}

    def prepare(self, twin: nn.Module) -> None:
        lay_bare(twin)

    def leave(self, path: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        named: Any = output.items() if isinstance(output, Mapping) else [(None, output)]
        for item, x in enumerate(output) if isinstance(output, tuple | list) else named:
            if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1 and x.numel() and not x.is_nested:
                self.found[path, item] = self.found.get((path, item)) or _fingerprint(x)
        return output


def _fingerprint(x: Tensor) -> _Fingerprint:
    """Two sums a position, since a change can cancel in one. After the first contraction everything is small."""
    values = x.float()
    parts = [_along_leading_axes(values), _along_leading_axes(values.mT)]
    if not all(size.isfinite() for size in parts[0].sizes):
        values = values.nan_to_num(0, 0, 0).clamp(-_LARGEST_VALUE, _LARGEST_VALUE)
        parts = [_along_leading_axes(values), _along_leading_axes(values.mT)]
    return _Fingerprint([*parts[0].sums, parts[1].sums[-1]], [*parts[0].sizes, parts[1].sizes[-1]])


def _along_leading_axes(x: Tensor) -> _Fingerprint:
    angles = torch.arange(x.shape[-1], device=x.device)
    sums, squares = x @ torch.stack([angles.cos(), angles.sin()], 1), torch.linalg.vector_norm(x, dim=-1).square()
    sums = sums * (2**0.5 * torch.arange(sums.numel(), device=x.device).view(sums.shape).cos())
    rows = [(sums.movedim(axis, 0), squares.movedim(axis, 0)) for axis in range(x.ndim - 1)]
    return _Fingerprint(
        [pairs.reshape(len(pairs), -1, 2).sum(1) for pairs, _ in rows],
        [squared.reshape(len(squared), -1).sum(1).max().sqrt().clamp(min=1e-30) for _, squared in rows],
    )


def _changed(old: _Fingerprint, new: _Fingerprint) -> list[Tensor]:
    pairs = zip(old.sums, new.sums, old.sizes, strict=True)
    return [(after - before).abs().amax(1) / size for before, after, size in pairs]


def _above(sizes: dict[_Key, list[Tensor]], threshold: float, clear: float) -> _Changes:
    """Where nothing changes clearly, the pattern is that of rounding."""
    return {
        key: [((change > threshold) & (change.max() > clear)).tolist() for change in axes]
        for key, axes in sizes.items()
    }


class Lookahead:
    """Runs the model as often as the questions need, and no more."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self._model = model
        self._tables = [m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)] or [1]
        self._random = torch.Generator().manual_seed(0)
        self._changes = functools.cache(self._measure)
        self._base = None
        invented = sum(weight.numel() for weight in model.parameters() if weight.is_meta)
        if invented <= _MOST_INVENTED_WEIGHTS and not any(buffer.is_meta for buffer in model.buffers()):
            sizes = {str(candidate): candidate for candidate in (inputs.map(_cropped), inputs)}
            for candidate in sizes.values():
                self._inputs = candidate.map(self._with_values)
                if (base := self._run(self._inputs)) is not None:
                    self._base = base
                    break

    def is_causal(self, place: Place) -> bool | None:
        """None if the runs cannot tell."""
        key = (place.path, place.item)
        if self._base is None or key not in self._base or len(self._base[key].shape) != place.rank:
            return None
        axes = [axis for axis in range(place.rank) if axis not in (place.batch_axis, place.channel_axis)]
        informative = False
        for (which, along, length), (silent, clear) in itertools.product(self._input_axes(), _SILENT_AND_CLEAR):
            if key not in (sizes := self._changes(which, along, True)):
                continue
            informative |= any(len(sizes[key][axis]) > 1 and sizes[key][axis].max() > 10 * clear for axis in axes)
            late = [(change > silent).tolist() for change in sizes[key]]
            if any(_unmoved(late[axis]) >= len(late[axis]) / 4 for axis in axes):
                early = _above(self._changes(which, along, False), clear, clear)
                if key in early and self._runs_one_way(
                    key, axes, _above(sizes, silent, 10 * clear) | {key: late}, early, length
                ):
                    return True
        return False if informative else None

    def _runs_one_way(self, key: _Key, axes: list[int], late: _Changes, early: _Changes, length: int) -> bool:
        if any(_is_one_way(late[key][axis], early[key][axis], length) for axis in axes):
            return True
        return any(_is_blind(late[key][axis], length) for axis in axes) and any(
            _is_one_way(*changes, length)
            for other in late
            for changes in zip(late[other], early.get(other, ()), strict=False)
            if len(changes[0]) >= min(length, 3)  # a batch of two shows a direction by chance
        )

    def _input_axes(self) -> Iterator[tuple[int, int, int]]:
        masks = [value for name, value in self._inputs.kwargs.items() if "mask" in name]
        for which, x in enumerate(self._inputs.tensors()):
            if x.dtype != torch.bool and x.isfinite().all() and all(x is not mask for mask in masks):
                yield from ((which, axis, length) for axis, length in enumerate(x.shape) if length > 1)

    def _measure(self, which: int, axis: int, late: bool) -> dict[_Key, list[Tensor]]:
        assert self._base is not None
        x = self._inputs.tensors()[which]
        cut, changed = x.shape[axis] // 2, x.clone()
        half = changed.narrow(axis, *((cut, x.shape[axis] - cut) if late else (0, cut)))
        half.copy_(self._other_values(half, x.min().item(), x.max().item()))
        turn = iter(range(len(self._inputs.tensors())))  # one tensor may be given twice
        found = self._run(self._inputs.map(lambda tensor: changed if next(turn) == which else tensor)) or {}
        return {
            key: _changed(base, found[key])
            for key, base in self._base.items()
            if key in found and found[key].shape == base.shape
        }

    def _other_values(self, x: Tensor, low: float, high: float) -> Tensor:
        """Within the example's range, since the model may use them as indices."""
        if x.is_floating_point():
            return low + torch.rand(x.shape, generator=self._random) * ((high - low) or 1)
        if low < high:
            return torch.where(x > low, x - 1, int(high))
        return x - 1 if low > 0 else x + (min(self._tables) > 1)

    def _with_values(self, x: Tensor) -> Tensor:
        if not x.is_meta:
            return x.detach()
        if x.is_floating_point():
            return torch.rand(x.shape, generator=self._random).to(x.dtype)
        # Ids must fit whichever table is the vocabulary. One with two rows is for the types of tokens.
        rows = min(self._tables[:1] + [rows for rows in self._tables if rows > 2]) if x.ndim > 1 else 1
        return torch.randint(rows // 2, rows, x.shape, generator=self._random).to(x.dtype)  # low ids are special

    def _run(self, inputs: Inputs) -> dict[_Key, _Fingerprint] | None:
        observer = _Fingerprints()
        return observer.found if real_run(self._model, inputs, observer) else None


def _cropped(x: Tensor) -> Tensor:
    return x[(slice(None),) * 2 + (slice(_LARGEST_SIDE),) * (x.ndim - 2)] if x.ndim > 3 else x


def _unmoved(changed: list[bool]) -> int:
    """How many positions come before the first that changed. 0 if none did."""
    return changed.index(True) if True in changed else 0


def _middle(size: int, length: int) -> float:
    """Where the middle of an input of `length` lies in a tensor of `size`, which may end in extra padding."""
    return length // 2 * (size // length if size >= length else size / length)


def _is_blind(late: list[bool], length: int) -> bool:
    return _unmoved(late) >= max(math.floor(_middle(len(late), length)), 1)


def _is_one_way(late: list[bool], early: list[bool], length: int) -> bool:
    if len(early) != len(late) or not any(a and b for a, b in zip(early, late, strict=True)):
        return False  # the halves have not met, even if they alternate, as an image's do when it is flattened
    reach = len(early) - _unmoved(early[::-1])
    # Patches and extra tokens move the middle, but then attention reaches to the very end.
    if reach == len(early) and _unmoved(late) >= len(late) / 4:
        return True
    return _is_blind(late, length) and reach > max(math.ceil(_middle(len(late), length)), _unmoved(late))
