"""Ask a model, without touching it, where blocks could go."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from attnzoo.injection.causality import Causality
from attnzoo.injection.graph import Graph
from attnzoo.injection.nodes import Call, Node
from attnzoo.injection.places import Place
from attnzoo.injection.residuals import Residual, branch_ends
from attnzoo.tracing.inputs import as_inputs, guess_inputs
from attnzoo.tracing.run import DryRunError, dry_run

_REMEDY = "Pass example_input= (a shape, tensors or a dict of keywords), or pass a part of the model that runs alone."


@dataclass(frozen=True)
class _Output:
    """One tensor that one module call returns."""

    call: Call
    item: int | None
    node: Node
    channel_axis: int | None
    levels: int = 0


class Probe:
    """Turns tensors of the graph into places, or into the reasons why they are none."""

    def __init__(self, model: nn.Module, example_input: Any) -> None:
        self._model = model
        self._modules = dict(model.named_modules())
        if example_input is None:
            candidates: Any = itertools.chain(guess_inputs(model, batch=2), guess_inputs(model, batch=1))
        else:
            candidates = [as_inputs(model, example_input)]
        self.graph, self._inputs = dry_run(model, candidates, lambda: Graph(model), _REMEDY)
        self._causality = Causality(model, self._inputs, self.graph.causality)

    def branch_paths(self, residual: Residual) -> tuple[str, ...]:
        """The modules at the end of a branch. Sums that agree in these are one site, run repeatedly."""
        return tuple(output.call.path for output in self._branch_outputs(residual))

    def on_branch(self, residual: Residual, runs: int) -> list[Place | str]:
        """The places at the end of a branch that runs `runs` times, the best first."""
        places = [self._place(output, runs) for output in self._branch_outputs(residual)]
        return places or ['no module returns the branch, so it can only take a block with where="output"']

    def after(self, path: str) -> list[Place | str]:
        """The places that hold the output of a module."""
        calls = self.graph.calls.get(path)
        if not calls:
            return ["it is never called in eval mode"]
        tensors = [(item, node) for item, node in calls[0].outputs if len(node.shape) > 1]
        if not tensors:
            return ["it returns no feature tensor, alone or in a tuple"]
        item, node = tensors[0]
        outputs = _descend(node, node.returned_by.index((calls[0], item)), node.channel_axis)
        return [self._place(output, len(calls)) for output in outputs]

    def _branch_outputs(self, residual: Residual) -> list[_Output]:
        outputs = []
        for node, axis in branch_ends(residual):
            returned = [entry for entry in node.returned_by if entry[0].end <= residual.total.index]
            makers = [rank for rank, (call, _) in enumerate(returned) if call.start <= node.index]
            if makers:
                outputs += _descend(node, makers[-1], axis)
            outputs += [_Output(call, item, node, axis) for call, item in returned if call.start > node.index]
        return outputs

    def _place(self, output: _Output, runs: int) -> Place | str:
        path, node, axis = output.call.path, output.node, output.channel_axis
        calls, module = self.graph.calls[path], self._modules[path]
        if len(calls) != runs:
            return f"{path} is shared with other parts of the model"
        if isinstance(module, nn.ModuleDict | nn.ModuleList) or (
            isinstance(module, nn.Sequential) and type(module).forward is not nn.Sequential.forward
        ):
            return f"{path or 'the model'} is a container with its own forward, which a new child could upset"
        batch_axis = 0 if node.from_convolution and axis == 1 else self._batch_axis(output)
        if axis is None or batch_axis is None or axis == batch_axis:
            return f"its batch and channel axes are unclear in the shape {node.shape}"
        shapes = {(len(n.shape), n.shape[axis:][:1]) for call in calls for i, n in call.outputs if i == output.item}
        if len(shapes) > 1:
            return f"{path} is called with different numbers of channels"
        place = Place(path, output.item, output.levels, node.shape[axis], len(node.shape), batch_axis, axis)
        if (evidence := self._causality.evidence(place, node)) is not None:
            return f"it is causal ({evidence}), and pooling would leak the future"
        return place

    def _batch_axis(self, output: _Output) -> int | None:
        if self._doubled is None:
            return None
        calls = self._doubled.calls.get(output.call.path, [])
        turn = self.graph.calls[output.call.path].index(output.call)
        doubled = dict(calls[turn].outputs).get(output.item) if turn < len(calls) else None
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
