"""Find the grid that a site's tokens form, from the map that was flattened into them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from attnzoo.injection.graph import Graph
from attnzoo.injection.nodes import Call, Node
from attnzoo.injection.paths import Relative
from attnzoo.injection.places import Grid, Place
from attnzoo.injection.positions import OUTSIDE, Positions, Trail, first_along
from attnzoo.injection.reasons import Obstacle, Reason
from attnzoo.injection.residuals import Residual

_NO_MAP = Reason.NO_GRID("they are not one flattened map, or some were dropped or shuffled")
_DISORDERED = Reason.NO_GRID("they are windows of a map, or in another order than its rows or columns")
_UNSEEN = Reason.NO_GRID("no module shows the size of their map, or several maps are under way at once")


class _Axis(NamedTuple):
    """One axis of a map, along which tokens advance."""

    period: int
    """Tokens from one step to the next."""
    number: int
    stride: int


class Grids:
    """Answers for the sites of one graph."""

    def __init__(self, model: nn.Module, graph: Graph) -> None:
        self._model, self._graph = model, graph
        self._trail = Trail(_is_map)
        for total, _, _ in graph.sums:  # in order, so that no answer recurses through the whole network
            if len(total.shape) == 3:
                self._trail.at(total)

    def grid(self, place: Place, node: Node, residual: Residual | None) -> Grid | Obstacle | None:
        """The grid of `node`, a list of tokens at `place`. None if it is a convolution's 1-D map."""
        positions = (residual and self._from_the_sum(node, place, residual)) or self._trail.at(node)
        if node.from_convolution and (positions is None or len(positions.shape) == 3):
            return None
        if positions is None:
            return _NO_MAP
        numbers = first_along(positions.numbers, place.channel_axis)
        numbers = numbers.movedim((place.batch_axis, place.channel_axis), (0, 1))[:, 0]
        patches = (numbers[0] != OUTSIDE).nonzero()[:, 0].tolist()
        if not patches:
            return _NO_MAP
        leading, stop = patches[0], patches[-1] + 1
        if positions.in_one_window or (axes := _axes(positions, numbers[:, leading:stop])) is None:
            return _DISORDERED
        if len(axes) < (2 if positions.map.operator == "input" else 1) or len(axes) > 3:
            return _NO_MAP  # a given list of tokens may be a signal or a flattened image
        source, from_input = None, False
        if len(axes) > 1:
            if (shown := self._shown_by(positions.map, node)) is None:
                return _UNSEEN
            source, from_input = Relative.between(self._model, place.path, shown[0].path), shown[1]
        indices, strides = tuple(axis.number for axis in axes), tuple(axis.stride for axis in axes)
        grid = Grid(source, from_input, indices, strides, leading, numbers.shape[1] - stop)
        return grid if grid.sizes(positions.map.shape, *numbers.shape) else _DISORDERED

    def _from_the_sum(self, end: Node, place: Place, residual: Residual) -> Positions | None:
        """A branch's tokens lie as those that they are added to, whatever happened inside the branch."""
        total = residual.total
        skip = next(operand for operand in total.parents if operand is not residual.branch)
        if (stream := self._trail.at(skip)) is None:
            return None
        onwards = Trail(lambda node: node.index < end.index)
        onwards.start_at(end, place.channel_axis)
        arrived = onwards.at(residual.branch)
        if arrived is None or arrived.map is not end or total.channel_axis is None:
            return None
        if arrived is onwards.at(end):
            return stream
        ends, starts = (first_along(side.numbers, total.channel_axis).flatten() for side in (arrived, stream))
        numbers = starts.new_full((math.prod(arrived.shape),), math.nan)
        numbers[ends[ends != OUTSIDE].long()] = starts[ends != OUTSIDE]
        if numbers.isnan().any():
            return None
        return Positions(stream.map, stream.shape, numbers.view(arrived.shape).expand(end.shape), arrived.in_one_window)

    def _shown_by(self, source: Node, site: Node) -> tuple[Call, bool] | None:
        """A module whose latest call before the site returned the map (False) or took it (True)."""
        # The outermost, since tools replace single layers.
        returning = [(call, False) for call, _ in reversed(source.returned_by) if call.outputs[0][1] is source]
        taking = [(call, True) for call, _ in reversed(source.taken_by) if call.inputs[0][1] is source]
        for call, took in (*returning, *taking):
            seen = [
                other for other in self._graph.calls[call.path] if (other.start if took else other.end) <= site.index
            ]
            if seen and seen[-1] is call:
                return call, took
        return None


def _is_map(node: Node) -> bool:
    if node.operator == "input":
        return True
    if len(node.shape) < 3 or node.channel_axis != 1:
        return False
    if "pool" in node.operator or node.operator.startswith("upsample"):
        return True
    if node.from_convolution and node.weighted and not node.is_1x1:
        return True
    # With one long axis it may be tokens, laid out for a 1 × 1 convolution.
    is_flat = sum(size > 1 for size in node.shape[2:]) < 2
    return node.from_convolution and not is_flat and bool(node.returned_by or node.taken_by)


def _axes(positions: Positions, numbers: Tensor) -> list[_Axis] | None:
    """The axes that each sample's tokens run through, slowest first, if they do so evenly and from the start."""
    if (numbers == OUTSIDE).any():
        return None
    coordinates = torch.unravel_index(numbers.long(), positions.shape)
    axes = []
    for index, along in enumerate(coordinates):
        if changes := (along[0] != along[0, 0]).nonzero()[:1, 0].tolist():
            axes.append(_Axis(changes[0], index, int(along[0, changes[0]] - along[0, 0])))
    axes.sort(reverse=True)
    tokens = torch.arange(numbers.shape[1], device="cpu")
    steps = {}
    for axis, slower in zip(axes, [numbers.shape[1], *(axis.period for axis in axes)], strict=False):
        steps[axis.number] = tokens % slower // axis.period * axis.stride
        if (
            axis.stride < 1
            or slower % axis.period
            or (axis.number and coordinates[axis.number][:, 0].max() >= axis.stride)
        ):
            return None
    if any((along != along[:, :1] + steps.get(index, 0)).any() for index, along in enumerate(coordinates)):
        return None
    if positions.map.operator == "input":
        return axes
    single = [index for index in range(2, len(positions.shape)) if index not in steps]
    return None if any(coordinates[index].any() for index in single) else _with_single_steps(axes, single, positions)


def _with_single_steps(axes: list[_Axis], single: list[int], positions: Positions) -> list[_Axis]:
    """Add the axes that are one token long only because the input was small. Others went into the channels."""
    stride = max((axis.stride for axis in axes), default=1 << (max(positions.shape[2:]) - 1).bit_length())
    added = [_Axis(1, index, 1 if positions.shape[index] == 1 else stride) for index in single]
    added = [axis for axis in added if positions.shape[axis.number] <= stride]
    return sorted([*axes, *added], key=lambda axis: axis.number) if added else axes
