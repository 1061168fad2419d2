"""Show Torch-Pruning each built-in block as one layer that follows its site's width.

It reads channels off autograd's graph, and loses them at a block's pooling and reshaping. It also takes a
block's output for that of the carrier. So the host is traced alone, and the blocks are added to the graph after.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch_pruning import BasePruningFunc, DependencyGraph
from torch_pruning.dependency import Dependency, Node

from attnzoo.blocks import BUILT_IN, EMA, Block, Ghost
from attnzoo.injection.attachment import attachments
from attnzoo.integrations.patching import Original, around

_KINDS = set(BUILT_IN.values()) - {Ghost}


class _BlockPruner(BasePruningFunc):
    """Removes channels wherever a block's layers have the site's width."""

    def __init__(self, graph: DependencyGraph) -> None:
        super().__init__()
        self._graph = graph

    def prune_out_channels(self, block: Block, removed: Sequence[int]) -> Block:
        channels = block.channels - len(set(removed))
        if isinstance(block, EMA):
            width, positions = _regrouped(block, set(removed))
            self._prune_layers(block, block.width, positions)
            block.groups, block.width = channels // width, width
            block.norm.num_groups = width
        else:
            self._prune_layers(block, block.channels, removed)
        block.follow_pruning(channels)
        return block

    prune_in_channels = prune_out_channels

    def get_out_channels(self, block: Block) -> int:
        return block.channels

    get_in_channels = get_out_channels

    def _prune_layers(self, block: Block, width: int, removed: Sequence[int]) -> None:
        for layer in block.modules():
            if type(layer) not in _KINDS and removed:
                pruner = self._graph.get_pruner_of_module(layer)
                if pruner.get_out_channels(layer) == width:
                    pruner.prune_out_channels(layer, list(removed))
                if pruner.get_in_channels(layer) == width:  # not if the first call did both, as in a norm
                    pruner.prune_in_channels(layer, list(removed))


def _regrouped(block: EMA, removed: set[int]) -> tuple[int, list[int]]:
    """The new width of EMA's groups, which share their weights, and the positions that a group loses."""
    channels = block.channels - len(removed)
    losses = [sum(channel % block.width == position for channel in removed) for position in range(block.width)]
    untouched = losses.count(0)
    width = untouched if untouched * block.groups == channels else math.gcd(block.width, channels)
    return width, sorted(range(block.width), key=losses.__getitem__)[width:]


@around(DependencyGraph, "build_dependency")
def _build(original: Original, graph: DependencyGraph, model: nn.Module, *args: Any, **kwargs: Any) -> DependencyGraph:
    blocks, pruner = list(_blocks(model)), _BlockPruner(graph)
    for kind in {type(block) for block in blocks}:
        graph.register_customized_layer(kind, pruner)
    graph.IGNORED_LAYERS_IN_TRACING[:0] = blocks
    with _passed_over(model) as inputs:
        original(graph, model, *args, **kwargs)
    del graph.IGNORED_LAYERS_IN_TRACING[: len(blocks)]  # or their sites would keep their width
    nodes = {node.grad_fn: node for node in graph.module2node.values()}
    names = {module: name for name, module in model.named_modules()}
    for block, x in inputs:
        if site := nodes.get(x.grad_fn):
            node = graph.module2node.setdefault(block, Node(block, None, names[block]))
            trigger = graph.get_pruner_of_module(site.module).prune_out_channels
            site.dependencies.append(Dependency(trigger, pruner.prune_in_channels, site, node))
    return graph


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost built-in blocks."""
    if type(module) in _KINDS:
        yield module
    else:
        for child in module.children():
            yield from _blocks(child)


@contextlib.contextmanager
def _passed_over(model: nn.Module) -> Iterator[list[tuple[nn.Module, Tensor]]]:
    """Run the model without its built-in blocks. Gives each of them, with the tensor that it would have taken."""
    inputs: list[tuple[nn.Module, Tensor]] = []

    def note(blocks: list[nn.Module], x: Tensor) -> Tensor:
        inputs.extend((block, x) for block in blocks)
        return x

    # An attachment is passed over whole, since it may permute the tensor for its block.
    entries: list[tuple[nn.Module, str]] = [(block, "forward") for block in _blocks(model)]
    entries += [(found, "_refine") for _, _, found in attachments(model) if _is_built_in(found)]
    with contextlib.ExitStack() as undo:
        for module, method in entries:
            vars(module)[method] = functools.partial(note, list(_blocks(module)))
            undo.callback(vars(module).pop, method, None)
        yield inputs


def _is_built_in(attachment: nn.Module) -> bool:
    layers = {layer for block in _blocks(attachment) for layer in block.modules()}
    return bool(layers) and all(layer in layers or any(_blocks(layer)) for layer in attachment.modules())
