"""Show Torch-Pruning each built-in block as one layer that follows its site's width.

It reads channels off autograd's graph, and loses them at a block's pooling and reshaping. It also takes a
block's output for that of the carrier. So the host is traced alone, and the blocks are added to the graph after.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

from torch import Tensor, nn
from torch_pruning import BasePruningFunc, DependencyGraph
from torch_pruning.dependency import Dependency, Node

from attnzoo.blocks import BUILT_IN, EMA, Block, Ghost
from attnzoo.blocks.stack import Stack
from attnzoo.injection.attachment import Attachment, attachments
from attnzoo.injection.places import Argument
from attnzoo.integrations.patching import Original, around

_KINDS = set(BUILT_IN.values()) - {Ghost}


def _prune_block(graph: DependencyGraph, block: Block, removed: list[int]) -> None:
    """Remove channels wherever the block's layers have its own width."""
    channels, width = block.channels - len(removed), block.channels
    if isinstance(block, EMA):
        width = block.width
        block.width, removed = _regrouped(block, set(removed))
        block.groups, block.norm.num_groups = channels // block.width, block.width
    for layer in block.modules() if removed else ():
        if type(layer) in _KINDS:
            continue
        pruner = graph.get_pruner_of_module(layer)
        if pruner.get_out_channels(layer) == width:
            pruner.prune_out_channels(layer, list(removed))
        if pruner.get_in_channels(layer) == width:  # not if the first call did both, as in a norm
            pruner.prune_in_channels(layer, list(removed))
    block.follow_pruning(channels)


def _regrouped(block: EMA, removed: set[int]) -> tuple[int, list[int]]:
    """The new width of EMA's groups, which share their weights, and the positions that a group loses."""
    channels = block.channels - len(removed)
    losses = [sum(channel % block.width == position for channel in removed) for position in range(block.width)]
    untouched = losses.count(0)
    width = untouched if untouched * block.groups == channels else math.gcd(block.width, channels)
    return width, sorted(range(block.width), key=losses.__getitem__)[width:]


class _Site(nn.Module):
    """One node of the graph: the blocks that take a tensor, or some of its channels."""

    def __init__(self, blocks: list[Block], attachment: Attachment | None = None) -> None:
        super().__init__()
        self.blocks = blocks
        self.attachment = attachment

    @property
    def argument(self) -> Argument | None:
        return None if self.attachment is None else self.attachment.place.argument


class _SitePruner(BasePruningFunc):
    def __init__(self, graph: DependencyGraph) -> None:
        super().__init__()
        self._graph = graph

    def prune_out_channels(self, site: _Site, removed: Sequence[int]) -> _Site:
        argument = site.argument
        start, channels, gone = argument.start if argument else 0, site.blocks[0].channels, set(removed)
        inside = sorted(channel - start for channel in gone if start <= channel < start + channels)
        for block in site.blocks:
            _prune_block(self._graph, block, inside)
        if attachment := site.attachment:
            if argument:
                start -= sum(channel < start for channel in gone)
                argument = dataclasses.replace(argument, start=start, width=argument.width - len(gone))
            attachment.place = dataclasses.replace(attachment.place, channels=channels - len(inside), argument=argument)
            cast(Block, attachment.block).follow_pruning(attachment.place.channels)
        return site

    prune_in_channels = prune_out_channels

    def get_out_channels(self, site: _Site) -> int:
        return site.argument.width if site.argument else site.blocks[0].channels

    get_in_channels = get_out_channels


@around(DependencyGraph, "build_dependency")
def _build(original: Original, graph: DependencyGraph, model: nn.Module, *args: Any, **kwargs: Any) -> DependencyGraph:
    pruner = _SitePruner(graph)
    for kind in {_Site, *map(type, _blocks(model))}:  # or a block's own parameters would pass for the host's
        graph.register_customized_layer(kind, pruner)
    graph.IGNORED_LAYERS_IN_TRACING.extend(_blocks(model))
    with _passed_over(model) as inputs:
        original(graph, model, *args, **kwargs)
    nodes = {node.grad_fn: node for node in graph.module2node.values()}
    for site, grad_fn in inputs:
        if source := nodes.get(grad_fn):
            node = graph.module2node.setdefault(site, Node(site, None, "attnzoo"))
            trigger = graph.get_pruner_of_module(source.module).prune_out_channels
            source.dependencies.append(Dependency(trigger, pruner.prune_in_channels, source, node))
    return graph


def _blocks(module: nn.Module) -> Iterator[Block]:
    """The outermost built-in blocks."""
    if isinstance(module, Block) and type(module) in _KINDS:
        yield module
    else:
        for child in module.children():
            yield from _blocks(child)


@contextlib.contextmanager
def _passed_over(model: nn.Module) -> Iterator[list[tuple[_Site, object]]]:
    """Run the model without its built-in blocks. Gives each site, with the autograd node of the tensor there."""
    inputs: list[tuple[_Site, object]] = []

    def note(site: _Site, x: Tensor) -> Tensor:
        inputs.append((site, x.grad_fn))
        return x

    with contextlib.ExitStack() as undo:

        def override(module: nn.Module, method: str, site: _Site) -> None:
            vars(module)[method] = functools.partial(note, site)
            undo.callback(vars(module).pop, method, None)

        for block in _blocks(model):
            override(block, "forward", _Site([block]))
        for _, _, found in attachments(model):
            if _is_built_in(found.block):  # passed over whole, since it may permute the tensor
                override(found, "_refine", _Site(list(_blocks(found)), found))
                if argument := found.place.argument:  # or split it
                    undo.callback(setattr, found, "place", found.place)
                    whole = dataclasses.replace(argument, maker=None)
                    found.place = dataclasses.replace(found.place, channels=argument.width, argument=whole)
        yield inputs


def _is_built_in(block: nn.Module) -> bool:
    return all(map(_is_built_in, block)) if isinstance(block, Stack) else type(block) in _KINDS
