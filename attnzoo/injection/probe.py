"""Ask a model, without touching it, where blocks could go."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from attnzoo.injection.causality import Causality
from attnzoo.injection.graph import Graph
from attnzoo.injection.grids import Grids
from attnzoo.injection.nodes import Call, Node
from attnzoo.injection.paths import Relative
from attnzoo.injection.places import Argument, Grid, Place
from attnzoo.injection.reasons import Obstacle, Reason
from attnzoo.injection.residuals import Residual, branch_ends
from attnzoo.injection.skips import Receiver, Skip, Skips
from attnzoo.tracing.inputs import Inputs, as_inputs, guess_inputs
from attnzoo.tracing.run import DryRunError, dry_run

_REMEDY = "Pass example_input= (a shape, tensors or a dict of keywords), or pass a part of the model that runs alone."


@dataclass(frozen=True)
class _Output:
    """One tensor that one module call returns or takes."""

    call: Call
    item: int | None
    node: Node
    channel_axis: int | None
    levels: int = 0
    key: int | str | None = None
    """Set if the call takes the tensor, as that argument."""


@dataclass(frozen=True)
class Option:
    """A place, before the block is known."""

    place: Place
    runs: tuple[tuple[Node, Residual | None], ...]
    """Its tensor in each call, and the sum that it goes into."""


Options = list[Option | Obstacle]
"""The best first. Never empty."""


class Probe:
    """Turns tensors of the graph into places, or into the reasons why they are none."""

    def __init__(self, model: nn.Module, example_input: object) -> None:
        self._model = model
        self._modules = dict(model.named_modules())
        if example_input is None:
            candidates: Iterable[Inputs] = itertools.chain(guess_inputs(model, batch=2), guess_inputs(model, batch=1))
        else:
            candidates = [as_inputs(model, example_input)]
        self.graph, self._inputs = dry_run(model, candidates, lambda: Graph(model), _REMEDY)
        self._causality = Causality(model, self._inputs, self.graph.causality)

    def branch_paths(self, residual: Residual) -> tuple[str, ...]:
        """The modules at the end of a branch. Sums that agree in these are one site, run repeatedly."""
        return tuple(output.call.path for output in self._branch_outputs(residual))

    def on_branch(self, runs: list[Residual]) -> Options:
        """The places at the end of a branch, which may run several times."""
        return [self._option(output, runs) for output in self._branch_outputs(runs[0])] or [Reason.NO_MODULE()]

    def after(self, path: str) -> Options:
        """The places that hold the output of a module."""
        calls = self.graph.calls.get(path)
        if not calls:
            return [Reason.NEVER_CALLED()]
        tensors = [(item, node) for item, node in calls[0].outputs if len(node.shape) > 1]
        if not tensors:
            return [Reason.NO_TENSOR()]
        item, node = tensors[0]
        outputs = _descend(node, node.returned_by.index((calls[0], item)), node.channel_axis)
        return [self._option(output, [None] * len(calls)) for output in outputs]

    def on_skip(self, skips: Skips, skip: Skip, runs: int) -> Options:
        """The places from which only the decoder gets the skip."""
        handed = skip.handed
        makers = [rank for rank, (call, _) in enumerate(handed.returned_by) if call.end <= skip.join.index]
        made = _descend(handed, makers[-1], handed.channel_axis) if makers else []
        options = [self._input_option(receiver, made, runs) for receiver in skips.receivers(skip)]
        if skips.is_private(skip):
            options += [self._option(output, [None] * runs) for output in made]
        options += [self._input_option(receiver, made, runs) for receiver in skips.bystanders(skip)]
        return options or [Reason.NO_RECEIVER()]

    def grid(self, option: Option) -> Grid | Obstacle | None:
        """The grid of a place with one axis of positions. None if that is a convolution's 1-D map."""
        grids = {self._grids.grid(option.place, node, residual) for node, residual in option.runs}
        return grids.pop() if len(grids) == 1 else Reason.NO_GRID("they come from another map in each call")

    @functools.cached_property
    def _grids(self) -> Grids:
        return Grids(self._model, self.graph)

    def _branch_outputs(self, residual: Residual) -> list[_Output]:
        outputs = []
        for node, axis in branch_ends(residual):
            returned = [entry for entry in node.returned_by if entry[0].end <= residual.total.index]
            makers = [rank for rank, (call, _) in enumerate(returned) if call.start <= node.index]
            if makers:
                outputs += _descend(node, makers[-1], axis)
            outputs += [_Output(call, item, node, axis) for call, item in returned if call.start > node.index]
        return outputs

    def _option(self, output: _Output, sums: Sequence[Residual | None]) -> Option | Obstacle:
        nodes = [node for call in self.graph.calls[output.call.path] for i, node in call.outputs if i == output.item]
        place = self._place(output, nodes, len(sums))
        if isinstance(place, Obstacle):
            return place
        if (evidence := self._causality.evidence(place, output.node)) is not None:
            return Reason.CAUSAL(evidence)
        return Option(place, tuple(zip(nodes, sums, strict=False)))

    def _input_option(self, receiver: Receiver, made: list[_Output], runs: int) -> Option | Obstacle:
        call, key, node = receiver.call, receiver.key, receiver.node
        nodes = [taken for each in self.graph.calls[call.path] for at, taken in each.inputs if at == key]
        place = self._place(_Output(call, None, node, node.channel_axis, key=key), nodes, runs)
        if isinstance(place, Obstacle):
            return place
        if receiver.maker is not None and len(self.graph.calls[receiver.maker.path]) != runs:
            return Reason.SHARED(receiver.maker.path)
        seen = dataclasses.replace(place, path=made[0].call.path, item=made[0].item) if made else place
        if (evidence := self._causality.evidence(seen, node)) is not None:
            return Reason.CAUSAL(evidence)
        maker = Relative.between(self._model, call.path, receiver.maker.path) if receiver.maker else None
        argument = Argument(
            *_position_and_name(self._modules[call.path], key), receiver.channels.start, place.channels, maker
        )
        place = dataclasses.replace(place, channels=len(receiver.channels), argument=argument)
        return Option(place, tuple((node, None) for node in nodes))

    def _place(self, output: _Output, nodes: list[Node], runs: int) -> Place | Obstacle:
        path, node, axis = output.call.path, output.node, output.channel_axis
        module = self._modules[path]
        if len(self.graph.calls[path]) != runs:
            return Reason.SHARED(path)
        if isinstance(module, nn.ModuleDict | nn.ModuleList) or (
            isinstance(module, nn.Sequential) and output.call.kind.forward is not nn.Sequential.forward
        ):
            return Reason.CONTAINER(path or "the model")
        batch_axis = 0 if node.from_convolution and axis == 1 else self._batch_axis(output)
        if axis is None or batch_axis is None or axis == batch_axis:
            return Reason.UNCLEAR_AXES(node.shape)
        if len({(len(each.shape), each.shape[axis:][:1]) for each in nodes}) > 1:
            return Reason.VARYING_CHANNELS(path)
        return Place(path, output.item, output.levels, node.shape[axis], len(node.shape), batch_axis, axis)

    def _batch_axis(self, output: _Output) -> int | None:
        calls = [] if self._doubled is None else self._doubled.calls.get(output.call.path, [])
        turn = self.graph.calls[output.call.path].index(output.call)
        if turn >= len(calls):
            return None
        call = calls[turn]
        doubled = dict(call.outputs).get(output.item) if output.key is None else dict(call.inputs).get(output.key)
        if doubled is None or len(doubled.shape) != len(output.node.shape):
            return None
        changed = [axis for axis, size in enumerate(doubled.shape) if size != output.node.shape[axis]]
        return changed[0] if len(changed) == 1 else None

    @functools.cached_property
    def _doubled(self) -> Graph | None:
        """The graph at twice the batch size. The input's batch axis is one along which nothing mixes."""
        first = next(iter(self._inputs.tensors()), None)
        for axis in range(0 if first is None else min(first.ndim, 2)):

            def double(tensor: torch.Tensor, axis: int = axis) -> torch.Tensor:
                assert first is not None
                batched = tensor.ndim > axis and tensor.shape[axis] == first.shape[axis]
                return torch.cat([tensor, tensor], axis) if batched else tensor

            try:
                graph, _ = dry_run(self._model, [self._inputs.map(double)], lambda: Graph(self._model), "")
            except DryRunError:
                continue
            if graph.mixed_lengths == self.graph.mixed_lengths:
                return graph
        return None


def _position_and_name(module: nn.Module, key: int | str) -> tuple[int | None, str | None]:
    """Both ways to pass an argument. A host may use the other one in training."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    if isinstance(key, str):
        return names.index(key) if key in names else None, key
    return key, names[key] if key < len(names) else None


def _descend(node: Node, rank: int, axis: int | None) -> list[_Output]:
    """From the call `node.returned_by[rank]` down through Sequentials, the innermost first.

    Other modules are not entered: their insides may be shared, fused away or differ in training.
    """
    call, item = node.returned_by[rank]
    outputs = [_Output(call, item, node, axis)]
    while call.is_sequential:
        inside = [
            (inner, inner_item)
            for inner, inner_item in node.returned_by[:rank]
            if inner.path.rpartition(".")[0] == call.path and call.start <= inner.start <= node.index
        ]
        if not inside:
            break
        call, item = inside[-1]
        rank = node.returned_by.index(inside[-1])
        outputs.append(_Output(call, item, node, axis, levels=len(outputs)))
    return outputs[::-1]
