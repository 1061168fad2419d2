"""The data flow of one forward pass."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.blocks.base import Block
from attnzoo.injection import adapters
from attnzoo.injection.attachment import attachments
from attnzoo.injection.causality import CausalityWatch
from attnzoo.injection.nodes import MOVES, PERMUTES, RESHAPES, Call, Constant, Move, Node, node_of
from attnzoo.tracing.operators import Observer, tensors_in

_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_SHAPE_ONLY = {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}
_FIRST_ARGUMENT_ONLY = {"view_as", "reshape_as", "expand_as", "type_as", "to"}
# Torch tags most pointwise operators, but not those that it makes of others.
_POINTWISE = {"where", "masked_fill", "softmax", "prelu", "rrelu", "hardswish", "softplus", "square", "rsub"}


class Graph(Observer):
    """Records nodes, module calls, and the sums that may be residual."""

    def __init__(self, model: nn.Module) -> None:
        self.nodes: list[Node] = []
        self.sums: list[tuple[Node, Node, Node]] = []
        self.calls: dict[str, list[Call]] = {}
        self.mixed_lengths: list[tuple[int, ...]] = []
        """The lengths that attention, convolution and recurrence ran along. Batch size changes none."""
        self.causality = CausalityWatch(model)
        self._blocks = {path for path, module in model.named_modules() if isinstance(module, Block)}
        self._stack: list[Call] = []

    def prepare(self, twin: nn.Module) -> None:
        for _, _, attachment in attachments(twin):
            attachment.enabled = False

    def start(self, inputs: list[Tensor], constants: list[Tensor]) -> None:
        self.causality.inspect(constants)
        for index, tensor in enumerate(inputs):
            self._add(tensor, "input", []).inputs = 1 << index

    def enter(self, path: str) -> None:
        in_block = path in self._blocks or (bool(self._stack) and self._stack[-1].in_block)
        self._stack.append(Call(path, len(self.nodes), in_block))
        self.calls.setdefault(path, []).append(self._stack[-1])

    def receive(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = self._stack[-1]
        call.kind = getattr(type(module), "_unguarded", type(module))
        arguments: list[tuple[int | str, object]] = [*enumerate(args), *kwargs.items()]
        for key, value in arguments:
            if isinstance(value, Tensor) and (node := node_of(value)) is not None:
                call.inputs.append((key, node))
                node.taken_by.append((call, key))

    def leave(self, path: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        idle = isinstance(output, Tensor) and args and output is args[0] and node_of(output) is not None
        if idle and len(self.nodes) == self._stack[-1].start and not isinstance(module, nn.Identity | nn.Sequential):
            output = torch.ops.aten.alias(output)  # drop-path does nothing in eval mode, but is still there
        while (call := self._stack.pop()).path != path:  # the model caught an error of its own
            pass
        if adapters.is_wrapper(module):
            self._as_one_layer(call, args, output)
        call.end, call.is_sequential = len(self.nodes), isinstance(module, nn.Sequential)
        places = enumerate(output) if type(output) in (tuple, list) else [(None, output)]
        for place, value in places:
            if isinstance(value, Tensor) and (node := node_of(value)) is not None:
                call.outputs.append((place, node))
                node.returned_by.append((call, place))
        return output

    def operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        name = operator._opname.strip("_")
        if name in _SHAPE_ONLY or name.startswith("new_"):
            return
        sources = args[:1] if name in _FIRST_ARGUMENT_ONLY else (*args, *kwargs.values())
        parents = [node for tensor in tensors_in(sources) if (node := node_of(tensor)) is not None]
        self.causality.operator(name, args, kwargs, output, dependent=bool(parents))
        if self.causality.starts_two_way is None and self._stack:
            self.causality.first_mixing(name, args, output, bool(parents), self._stack[-1].path)
        if "dropout" in name and parents and output is args[0]:
            self._add(output, name, parents).is_pointwise = True
            _describe(self.nodes[-1], args)
        if operator.is_view:
            for view in tensors_in([output]):
                if view is not args[0] and view.untyped_storage() is args[0].untyped_storage():
                    view.__dict__["_base_tensor"] = args[0].__dict__.get("_base_tensor", args[0])
        if not parents or (output is args[0] and not compat.is_mutable(operator)):
            return
        self._note_mixing(name, args)
        is_pointwise = torch.Tag.pointwise in operator.tags or name in _POINTWISE or name.endswith(("norm", "dropout"))
        reads_rows = bool(args) and isinstance(args[0], Tensor) and node_of(args[0]) is not None
        move = _as_recorded(args) if name in MOVES else None
        for item, tensor in enumerate(tensors_in([output])):
            node = self._add(tensor, name, parents)
            node.is_pointwise, node.reads_rows = is_pointwise, reads_rows
            node.move = None if move is None else Move(operator, move, kwargs, item)
            _describe(node, args)
            if name in ("softmax", "scaled_dot_product_attention"):
                self.causality.attention(node, args)
            if name in ("add", "addcmul") and len(parents) == 2 and node_of(args[0]) is not None:
                self._note_sum(node)
        if compat.is_mutable(operator) and isinstance(args[0], Tensor):
            self._write_through(args[0])

    def _as_one_layer(self, call: Call, args: tuple[Any, ...], output: Any) -> None:
        """Forget what happened inside `call`."""
        while self.sums and self.sums[-1][0].index >= call.start:
            self.sums.pop()
        inside = self.nodes[call.start :]
        for node in inside:
            node.returned_by.clear()
            node.taken_by.clear()
        sources = [source for tensor in tensors_in(args) if (source := node_of(tensor)) is not None]
        made = node_of(output) if isinstance(output, Tensor) else None
        if made is not None and made.index >= call.start and len(sources) == 1:
            adapters.merge(made, sources[0], weighted=any(node.weighted for node in inside))

    def _note_sum(self, node: Node) -> None:
        a, b = node.parents
        if (source := adapters.low_rank_source(a, b) or adapters.low_rank_source(b, a)) is not None:
            adapters.merge(node, source, weighted=True)
        elif a.shape == b.shape and a is not b and node.owner is not None and not node.owner.in_block:
            self.sums.append((node, a, b))

    def _write_through(self, view: Tensor) -> None:
        """Writing into a view changes the tensor that it looks at."""
        if (base := view.__dict__.get("_base_tensor")) is not None:
            parents = [node for node in (node_of(base), node_of(view)) if node is not None]
            written = self._add(base, "write", parents)
            _describe(written, ())
            written.is_pointwise = bool(parents) and parents[-1].is_pointwise  # as in x[:, 1:] += y

    def _add(self, tensor: Tensor, operator: str, parents: list[Node]) -> Node:
        owner = self._stack[-1] if self._stack else None
        strides = tensor.stride() if tensor.layout is torch.strided else ()
        node = Node(len(self.nodes), operator, parents, tuple(tensor.shape), strides, owner)
        for parent in parents:
            node.inputs |= parent.inputs
            node.causal_length = node.causal_length or parent.causal_length
            node.two_way = node.two_way or parent.two_way
        self.nodes.append(node)
        tensor.__dict__["_graph_node"] = node
        return node

    def _note_mixing(self, name: str, args: tuple[Any, ...]) -> None:
        if name == "scaled_dot_product_attention":
            self.mixed_lengths.append((args[1].shape[-2],))
        elif name == "softmax":
            self.mixed_lengths.append((args[0].shape[args[1]],))
        elif name.startswith("conv"):
            self.mixed_lengths.append(tuple(args[0].shape[2:]))
        elif name in _RECURRENT:
            batch_first = args[-1] is True
            self.mixed_lengths.append((args[0].shape[batch_first],))


def _as_recorded(values: Any) -> Any:
    if isinstance(values, Tensor):
        return node_of(values) or Constant(tuple(values.shape))
    return type(values)(map(_as_recorded, values)) if type(values) in (list, tuple) else values


def _describe(node: Node, args: tuple[Any, ...]) -> None:
    """Say whether `node` was made with weights, and where its channels are."""
    name, rank = node.operator, len(node.shape)
    if name.startswith("conv") or name == "deform_conv2d":
        node.weighted = True
        node.from_convolution = rank == args[1].ndim
        node.channel_axis = int(node.from_convolution)
        node.is_1x1 = node.from_convolution and max(args[1].shape[2:]) == 1 and args[0].shape[2:] == node.shape[2:]
    elif name in _RECURRENT or name == "embedding" or (name in _PRODUCTS and len(node.parents) == 1):
        node.weighted = name != "embedding"
        node.channel_axis = rank - 1
    else:
        # The oldest parent is the residual stream, which knows best: a token mixer's layers do not.
        for parent in sorted(node.parents, key=lambda parent: (parent.shape != node.shape, parent.index)):
            node.channel_axis = carry_axis(parent.channel_axis, parent, node, name)
            if node.channel_axis is not None:
                same_layout = len(parent.shape) == rank and name not in PERMUTES and name not in RESHAPES
                node.from_convolution = parent.from_convolution and same_layout
                return
        if name == "layer_norm":
            node.channel_axis = rank - len(args[1])
        elif name.endswith(("_norm", "pool2d")) or name.startswith("upsample"):
            node.channel_axis = 1 if rank > 2 else None


def carry_axis(axis: int | None, source: Node, target: Node, operator: str) -> int | None:
    """Which of `target`'s axes is `source`'s `axis`, across `operator` in either direction."""
    if axis is None:
        return None
    same_size = [index for index, size in enumerate(target.shape) if size == source.shape[axis]]
    if operator in PERMUTES:
        matches = [index for index in same_size if target.strides[index] == source.strides[axis]]
    elif operator in RESHAPES:
        after = math.prod(source.shape[axis + 1 :])
        matches = [index for index in same_size if math.prod(target.shape[index + 1 :]) == after]
    elif len(source.shape) == len(target.shape):
        return axis
    else:
        matches = same_size
    return matches[0] if len(matches) == 1 else None
