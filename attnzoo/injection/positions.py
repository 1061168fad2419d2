"""Which position of a map each element of a later tensor stands for.

The map's positions are numbered, and the numbers go through the same views, slices and
concatenations as the data did. Where a layer merges positions, the first one stands for them all.
An operator that is not known to keep positions in place ends the trail, so nothing is guessed.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from attnzoo import compat
from attnzoo.injection.nodes import COPIES, PERMUTES, RESHAPES, Constant, Node

OUTSIDE = math.inf
"""The number of an element that comes from no position, such as a class token's."""

_RANK_OF_WINDOWS = 6
_ROW_BY_ROW = {"linear", "adapted", "matmul", "bmm", "mm", "scaled_dot_product_attention"}


@dataclass(frozen=True)
class Positions:
    """Numbers in the shape of a node. They count through `shape`, which is `map`'s with one channel."""

    map: Node
    shape: tuple[int, ...]
    numbers: Tensor
    in_one_window: bool = False
    """Whether the map was cut into windows, and was too small to show it."""

    def moved(self, numbers: Tensor) -> "Positions":
        return dataclasses.replace(self, numbers=numbers)


class Trail:
    """Follows positions from the nearest nodes for which `is_start` holds."""

    def __init__(self, is_start: Callable[[Node], bool]) -> None:
        self._is_start = is_start
        self._known: dict[Node, Positions | None] = {}

    def at(self, node: Node) -> Positions | None:
        if node not in self._known:
            self._known[node] = numbered(node, node.channel_axis) if self._is_start(node) else self._follow(node)
        return self._known[node]

    def start_at(self, node: Node, channel_axis: int) -> None:
        self._known[node] = numbered(node, channel_axis)

    def _follow(self, node: Node) -> Positions | None:
        if not node.parents:
            return None
        if node.is_pointwise or node.operator in COPIES - PERMUTES - RESHAPES:
            alike = [parent for parent in node.parents if parent.shape == node.shape]
            # The oldest is the residual stream, whose trail is the plainest.
            return next(filter(None, map(self.at, sorted(alike, key=lambda parent: parent.index))), None)
        if node.operator in ("cat", "stack"):
            return self._join(node)
        if node.move is None and node.operator not in RESHAPES | _ROW_BY_ROW and not node.is_1x1:
            return None
        if (before := self.at(node.parents[0])) is None:
            return None
        if node.operator in RESHAPES:
            return _reshaped(before, node)
        if node.move is None:
            return _merged(before, node)
        return before.moved(_repeat_move(node, {node.parents[0]: before.numbers})) if len(node.parents) == 1 else None

    def _join(self, node: Node) -> Positions | None:
        """One map's tokens, with constants or a single other token beside them."""
        largest = self.at(max(node.parents, key=lambda parent: math.prod(parent.shape)))
        if largest is None:
            return None
        numbers = {}
        for parent in node.parents:
            found = self.at(parent)
            if found is not None and found.map is largest.map:
                numbers[parent] = found.numbers
            elif _is_one_token(parent, node) or (found is not None and bool((found.numbers == OUTSIDE).all())):
                numbers[parent] = _outside(parent.shape)
            else:
                return None
        return largest.moved(_repeat_move(node, numbers))


def numbered(node: Node, channel_axis: int | None) -> Positions:
    """The start of a trail."""
    shape = tuple(1 if axis == channel_axis else size for axis, size in enumerate(node.shape))
    numbers = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu")
    return Positions(node, shape, numbers.view(shape).expand(node.shape))


def first_along(numbers: Tensor, axis: int) -> Tensor:
    """The smallest number along an axis, which is kept."""
    return numbers.narrow(axis, 0, 1) if numbers.stride(axis) == 0 else numbers.amin(axis, keepdim=True)


def _reshaped(before: Positions, node: Node) -> Positions | None:
    if before.numbers.numel() != math.prod(node.shape):  # a view as another dtype
        return None
    after = before.moved(before.numbers.reshape(node.shape))
    # One such view cuts windows, and the next one puts them back.
    has_one_window = len(node.shape) >= _RANK_OF_WINDOWS > before.numbers.ndim and 1 in node.shape[1:]
    return dataclasses.replace(after, in_one_window=before.in_one_window != has_one_window)


def _merged(before: Positions, node: Node) -> Positions | None:
    """After a layer that reads each row, or each position's channels, as a whole."""
    axis = 1 if node.is_1x1 else -1
    numbers = first_along(before.numbers, axis)
    fits = numbers.ndim == len(node.shape) and all(a in (1, b) for a, b in zip(numbers.shape, node.shape, strict=True))
    if not fits or not node.reads_rows:
        return None
    were_patches = before.in_one_window and bool((before.numbers != numbers).any())
    return Positions(before.map, before.shape, numbers.expand(node.shape), before.in_one_window and not were_patches)


def _outside(shape: tuple[int, ...]) -> Tensor:
    return torch.full((), OUTSIDE, dtype=torch.float64, device="cpu").expand(shape)


def _is_one_token(part: Node, whole: Node) -> bool:
    return any(own == 1 < size for own, size in zip(part.shape, whole.shape, strict=False))


def _repeat_move(node: Node, numbers: dict[Node, Tensor]) -> Tensor:
    move = node.move
    assert move is not None
    args = compat.tree_map_only(
        (Node, Constant), lambda x: numbers[x] if isinstance(x, Node) else _outside(x.shape), move.args
    )
    if node.operator == "constant_pad_nd" or (node.operator == "pad" and args[2:3] in ((), ("constant",))):
        return torch.nn.functional.pad(args[0], args[1], value=OUTSIDE)
    # Where every channel has the same numbers, one of them is copied and not hundreds.
    axis = node.channel_axis
    if axis is not None and node.operator in ("cat", "roll", "flip"):
        parts = [part for part in compat.tree_leaves(args) if isinstance(part, Tensor)]
        if all(part.ndim > axis and part.stride(axis) == 0 and part.shape[axis] == node.shape[axis] for part in parts):
            args = compat.tree_map_only(Tensor, lambda part: part.narrow(axis, 0, 1), args)
    result = move.operator(*args, **move.kwargs)
    return (result if isinstance(result, Tensor) else result[move.item]).expand(node.shape)
