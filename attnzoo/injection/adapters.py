"""A layer with an adapter is one layer: merging the adapter removes everything inside it."""

from collections.abc import Iterator

from torch import nn

from attnzoo.injection.nodes import COPIES, Node


def is_wrapper(module: nn.Module) -> bool:
    """Whether `module` stands in for a layer that it holds, as peft's adapters of every kind do."""
    return "base_layer" in module._modules and hasattr(type(module), "get_base_layer")


def base_parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    """Those of `module` without its adapters', which may have another dtype or be on the meta device."""
    if is_wrapper(module):
        yield from base_parameters(module.get_submodule("base_layer"))
        return
    yield from module.parameters(recurse=False)
    for child in module.children():
        yield from base_parameters(child)


def low_rank_source(base: Node, update: Node) -> Node | None:
    """x, if `base` is W x and `update` is B A x through fewer channels."""
    layer, up = _last_real_step(base), _last_real_step(update)
    if not (layer.weighted and up.weighted):
        return None
    down, source = _last_real_step(up.parents[0]), _last_real_step(layer.parents[0])
    if not down.weighted or _last_real_step(down.parents[0]) is not source:
        return None
    return layer.parents[0] if _channels(down) < _channels(up) else None


def merge(result: Node, source: Node, weighted: bool) -> None:
    """Make `result` the output of a single layer that reads `source`."""
    result.operator, result.parents, result.weighted = "adapted", [source], weighted
    result.is_pointwise, result.reads_rows = False, True


def _last_real_step(node: Node) -> Node:
    while len(node.parents) == 1 and (node.operator in {*COPIES, "mul", "div"} or "dropout" in node.operator):
        node = node.parents[0]
    return node


def _channels(node: Node) -> int:
    return node.shape[node.channel_axis or 0] if node.shape else 1
