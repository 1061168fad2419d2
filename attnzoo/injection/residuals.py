"""Which sums in a graph are residual, and where their branches end."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from attnzoo.injection.graph import Graph, carry_axis
from attnzoo.injection.nodes import COPIES, SPLITS, Node

_MOST_LAYERS_ON_A_SKIP = 2
_WIDENING = {"repeat", "repeat_interleave", "tile", "expand", "cat", "pad"}
_TRAILING = COPIES | {"slice", "narrow", "roll", "pad", "expand", "expand_as"}


@dataclass(eq=False)
class Residual:
    """`total` = skip + branch, where both start at `fork`."""

    total: Node
    fork: Node
    branch: Node
    inner: list["Residual"] = field(default_factory=list)
    """The residuals directly inside the branch."""
    enclosed: bool = False
    is_new: bool = False
    """Whether release 0.1 overlooked it."""


@dataclass
class Route:
    """Everything between a fork and one operand of a sum."""

    end: Node
    nodes: list[Node]
    layers: int

    def splits(self) -> set[Node]:
        """The tensors of which it takes only some channels."""
        return {node.parents[0] for node in self.nodes if _takes_a_piece(node)}

    def enlarges(self) -> bool:
        return any(node.operator.startswith(("upsample", "conv_transpose")) for node in self.nodes)


def find_residuals(graph: Graph) -> list[Residual]:
    """In the order they run."""
    found: dict[Node, Residual] = {}
    for total, a, b in graph.sums:
        if (traced := trace_back(a, b)) is None:
            continue
        fork, paths = traced
        skip, branch = sorted(paths, key=lambda path: path.layers)
        inside = [found[node] for node in branch.nodes if node in found]
        if _is_residual(fork, skip, branch, inside) and not any(node in found for node in skip.nodes):
            found[total] = Residual(total, fork, branch.end, [inner for inner in inside if not inner.enclosed])
            found[total].is_new = _looks_parallel(skip, branch)
            for inner in inside:
                inner.enclosed = True
    return list(found.values())


def trace_back(a: Node, b: Node) -> tuple[Node, list[Route]] | None:
    """The latest common ancestor, and the path from it to each of `a` and `b`."""
    sides = {a: 1, b: 2}
    frontier = sorted([(-a.index, a), (-b.index, b)])
    passed: list[Node] = []
    while frontier:
        _, node = heapq.heappop(frontier)
        if sides[node] == 3:
            return node, [_route(node, end, [n for n in passed if sides[n] == side]) for end, side in ((a, 1), (b, 2))]
        passed.append(node)
        for parent in node.parents:
            if parent not in sides:
                heapq.heappush(frontier, (-parent.index, parent))
            sides[parent] = sides.get(parent, 0) | sides[node]
    return None


def _route(fork: Node, end: Node, latest_first: list[Node]) -> Route:
    layers = {fork: 0}
    for node in reversed(latest_first):
        if reached := [layers[parent] for parent in node.parents if parent in layers]:
            layers[node] = max(reached) + node.weighted
    return Route(end, list(layers)[1:], layers[end])


def _is_residual(fork: Node, skip: Route, branch: Route, inside: list[Residual]) -> bool:
    if skip.layers == branch.layers or skip.layers > _MOST_LAYERS_ON_A_SKIP:
        return False
    if skip.splits() & branch.splits():
        return False  # the two start from different pieces of one tensor, as in a cascade over channel groups
    if any(map(_is_attention, skip.nodes)):
        return False  # a term added to an attention result
    widens = bool(skip.nodes) and all(node.operator in COPIES | _WIDENING for node in skip.nodes)
    is_one_layer = sum(node.weighted for node in branch.nodes) == 1
    if _looks_parallel(skip, branch) and not (widens and is_one_layer) and not any(map(_is_attention, branch.nodes)):
        return False  # parallel forms of one convolution, to be merged for inference
    if skip.layers and branch.enlarges() and not skip.enlarges():
        return False  # a pyramid's lateral connection
    # In x + f(x) + g(x), the second sum only adds to the first one's branch.
    return not any(inner.fork.index < fork.index or (skip.layers and inner.total is branch.end) for inner in inside)


def _looks_parallel(skip: Route, branch: Route) -> bool:
    several = sum(node.weighted for node in branch.nodes) > 1
    return branch.layers == 1 and (several or any(node.operator not in COPIES for node in skip.nodes))


def _takes_a_piece(node: Node) -> bool:
    axis = node.channel_axis
    sliced = node.operator in ("slice", "narrow") and axis is not None
    return node.operator in SPLITS or (sliced and node.shape[axis or 0] < node.parents[0].shape[axis or 0])


def _is_attention(node: Node) -> bool:
    return node.operator in ("matmul", "bmm", "einsum", "scaled_dot_product_attention") and not node.weighted


def branch_ends(residual: Residual) -> list[tuple[Node, int | None]]:
    """Tensors at the end of the branch, each with its channel axis, the best place for a block first.

    Best is the last real result, before any dropout, drop-path, layer scale or change of layout.
    Next come the results of those trailing steps, then those before a final activation or gate.
    """
    chain = list(_walk_back(residual))
    real = next((place for place, (node, _) in enumerate(chain) if not _is_trailing(node)), len(chain) - 1)
    return chain[real::-1] + chain[real + 1 :]


def _walk_back(residual: Residual) -> Iterator[tuple[Node, int | None]]:
    node, axis = residual.branch, residual.total.channel_axis
    while node.index > residual.fork.index:
        axis = node.channel_axis if axis is None else axis
        yield node, axis
        parents = node.parents if len(node.parents) == 1 else [p for p in node.parents if p.shape == node.shape]
        if node.weighted or not parents or _is_attention(node):
            return
        parent = max(parents, key=lambda parent: parent.index)
        node, axis = parent, carry_axis(axis, node, parent, node.operator)


def _is_trailing(node: Node) -> bool:
    name = node.operator
    return len(node.parents) == 1 and (name in _TRAILING or name in ("mul", "div") or "dropout" in name)
