"""Find out what True means in a mask whose name does not say.

A twin of the module runs without its blocks, while the tokens on one side of the mask change.
Padding is the side that the other side's results do not depend on.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.injection.conventions import KINDS, Kind, Mask, flags, is_triangular, sequences
from attnzoo.tracing.inputs import Inputs
from attnzoo.tracing.operators import Observer
from attnzoo.tracing.run import real_run

_READINGS = (Kind.KEEP, Kind.PADDING)
_BATCH_AND_LENGTH = ((0, 1), (0, 2), (1, 0))
_ROUNDING = 1e-6


class Call(NamedTuple):
    """One call of the module that was given the mask."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tokens: object
    """Its first argument."""


def settled(mask: Mask, call: Call, learnt: dict[str, str]) -> Mask:
    """`mask` as the kind that it turned out to be. The first call with padding decides, and `learnt` keeps that."""
    value = mask.value
    assert isinstance(value, Tensor)
    form = f"{mask.source}, {value.ndim} axes, {'float' if value.is_floating_point() else 'flags'}"
    if form not in learnt and not (torch.compiler.is_compiling() or compat.is_tracing() or compat.is_intercepted()):
        learnt.update({form: kind.name} if (kind := _try_out(mask, value, call)) else {})
    kind = KINDS[learnt[form]] if form in learnt else mask.kind
    return Mask(kind, flags(value) if kind is Kind.PADDING else value, mask.source)


def _try_out(mask: Mask, value: Tensor, call: Call) -> Kind | None:
    """None if this call cannot show it."""
    x = call.tokens
    if not isinstance(x, Tensor) or x is value or x.is_nested or ((value != 0) & ~flags(value)).any():
        return Kind.OTHER
    if value.ndim == 2 and value.shape[0] == value.shape[1] > 2 and is_triangular(value):
        return None  # causal, though it could be read as padding
    verdicts: list[Kind | None] = []
    for axes in _BATCH_AND_LENGTH:
        if x.ndim > max(axes) and x.shape[axes[1]] == value.shape[-1]:
            verdicts.append(_judge(_Trial(call, x, axes), mask._replace(value=flags(value))))
            if verdicts[-1] in _READINGS:
                return verdicts[-1]
    return next((kind for kind in (Kind.UNKNOWN, Kind.OTHER, None) if kind in verdicts), Kind.OTHER)


def _judge(trial: "_Trial", mask: Mask) -> Kind | None:
    sides = {kind: side for kind in _READINGS if (side := trial.outside(mask._replace(kind=kind))) is not None}
    if not sides:
        return None
    if trial.base is None:
        return Kind.UNKNOWN
    # If neither side reaches the other, padding is the one that matters less.
    effects = {kind: trial.effect_of(side) for kind, side in sides.items()}
    sealed = sorted((effect, kind.name) for kind, effect in effects.items() if not effect.on_other_side)
    if not sealed:
        return Kind.OTHER
    return Kind.UNKNOWN if len(sealed) == 2 and sealed[0][0] == sealed[1][0] else Kind[sealed[0][1]]


class _Effect(NamedTuple):
    """What changes with the tokens on one side of a mask."""

    on_other_side: bool
    on_anything: bool
    on_neighbours: bool


class _Trial:
    """Runs of one call, whose first argument `x` has its samples and its tokens along `axes`."""

    def __init__(self, call: Call, x: Tensor, axes: tuple[int, int]) -> None:
        self._call, self._x, self._axes = call, x.detach(), axes
        self._shape = (x.shape[axes[0]], x.shape[axes[1]])

    @functools.cached_property
    def base(self) -> Tensor | None:
        return self._run(self._x)

    def outside(self, mask: Mask) -> Tensor | None:
        """N × L: what `mask` would keep apart from each row's first sequence, if anything."""
        with contextlib.suppress(RuntimeError):  # by this reading it is causal
            if (numbers := sequences(mask, *self._shape, self._x.device)) is not None:
                outside = (numbers != 1).to(self._x.device).expand(self._shape)
                mixed = outside.any(1, keepdim=True) & ~outside.all(1, keepdim=True)
                return outside & mixed if mixed.any() else None
        return None

    def effect_of(self, side: Tensor) -> _Effect:
        first = side & (side.cumsum(1) == 1)
        changed = self._changed_by(side)
        return _Effect(bool(changed[~side].any()), bool(changed.any()), bool(self._changed_by(first)[~first].any()))

    def _changed_by(self, tokens: Tensor) -> Tensor:
        """N × L. All of it is True after any change to a result that is not laid out like the input."""
        x = self._x.movedim(self._axes, (0, 1))
        if x.is_floating_point():
            other = x + torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
        else:
            other = torch.where(x > x.min(), x - 1, x.max())
        x = torch.where(tokens.view(*self._shape, *[1] * (x.ndim - 2)), other, x)
        before, after = self.base, self._run(x.movedim((0, 1), self._axes).contiguous())
        if before is None or after is None or after.shape != before.shape:
            return torch.ones_like(tokens)
        changed = (after - before).abs() > _ROUNDING * before.abs().max()
        if changed.ndim > 2 and tuple(changed.shape[axis] for axis in self._axes) == self._shape:
            return changed.movedim(self._axes, (0, 1)).flatten(2).any(2)
        return changed.any().expand(self._shape)

    def _run(self, x: Tensor) -> Tensor | None:
        call, result = self._call, _Result()
        inputs = Inputs(call.args, call.kwargs).map(lambda tensor: x if tensor is call.tokens else tensor)
        return result.value if real_run(call.module, inputs, result) else None


class _Result(Observer):
    """The first tensor that the module returns."""

    value: Tensor | None = None

    def prepare(self, twin: nn.Module) -> None:
        from attnzoo.injection.lookahead import lay_bare  # which needs attachments, and they need masks

        lay_bare(twin)

    def leave(self, path: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if not path:
            leaves = (leaf for leaf in compat.tree_leaves(output) if isinstance(leaf, Tensor))
            self.value = next((leaf.float().nan_to_num(0, 0, 0) for leaf in leaves if leaf.is_floating_point()), None)
        return output
