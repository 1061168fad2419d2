"""Find a U-Net's skip connections: where a decoder joins its own result with an encoder's."""

import collections
import math
from dataclasses import dataclass

from attnzoo.injection.graph import Graph
from attnzoo.injection.nodes import Call, Node
from attnzoo.injection.residuals import Route, trace_back

# A pyramid pooling head shrinks and enlarges too, with a single layer in between.
_FEWEST_LAYERS_BELOW = 2


@dataclass(frozen=True)
class Skip:
    """`join` concatenates or adds `handed` and what came from deeper layers."""

    join: Node
    handed: Node
    channels: range
    """Where the skip lies in a concatenation."""


@dataclass(frozen=True)
class Receiver:
    """A module call, one of its arguments, and the channels of that which are the skip."""

    call: Call
    key: int | str
    node: Node
    channels: range
    maker: Call | None = None
    """Set if the call is the encoder's, and must get the tensor as `maker` returned it."""


class Skips:
    """The skip connections of one graph, and who receives each."""

    def __init__(self, graph: Graph) -> None:
        self._readers: dict[Node, list[Node]] = collections.defaultdict(list)
        self._learned: set[Node] = set()
        for node in graph.nodes:
            for parent in node.parents:
                self._readers[parent].append(node)
            if node.weighted or not self._learned.isdisjoint(node.parents):
                self._learned.add(node)
        joins = [node for node in graph.nodes if _joins_channels(node)]
        joins += [total for total, _, _ in graph.sums if not self._only_steers_a_gate(total)]
        joins = [join for join in joins if join.owner is not None and not join.owner.in_block and len(join.shape) > 2]
        found = {join: self._across_scales(join) for join in joins}
        kinds = {join.owner.kind for join in joins if found[join] and join.owner}
        handed = {skip.handed for skips in found.values() for skip in skips}
        self.found = [
            skip
            for join in sorted(joins, key=lambda join: join.index)
            if join.operator != "cat" or join not in handed  # UNet++ gathers its skips before it joins them
            for skip in found[join] or self._at_the_bottom(join, kinds)
        ]

    def receivers(self, skip: Skip) -> list[Receiver]:
        """The inputs on which a block would gate the skip and nothing else, the best first."""
        handed, join = skip.handed, skip.join
        whole = range(handed.shape[handed.channel_axis or 1])
        found = []
        if len(skip.channels) == len(whole):
            for source in _with_origins(handed):
                for call, key in reversed(source.taken_by):
                    readers = [reader for reader in self._readers[source] if _inside(reader, call)]
                    if _inside(join, call) and all(self._leads_to(reader, join) for reader in readers):
                        found.append(Receiver(call, key, source, whole))
        if join.operator == "cat":
            found += [
                Receiver(call, key, join, skip.channels)
                for call, key in reversed(join.taken_by)
                if self._readers[join] and all(_inside(reader, call) for reader in self._readers[join])
            ]
        return found

    def bystanders(self, skip: Skip) -> list[Receiver]:
        """The last resort: the encoder's next stage, if that is all that reads the skip besides the decoder."""
        handed = skip.handed
        others = [reader for reader in self._readers[handed] if reader is not skip.join]
        makers = [call for call, item in handed.returned_by if item is None and call.start <= handed.index]
        return [
            Receiver(call, key, handed, range(handed.shape[handed.channel_axis or 1]), makers[-1])
            for call, key in handed.taken_by
            if makers and others and call.end <= skip.join.index and all(_inside(other, call) for other in others)
        ]

    def is_private(self, skip: Skip) -> bool:
        """Whether only the decoder reads the tensor, as after a layer on the skip."""
        alone = len(skip.channels) == skip.handed.shape[skip.handed.channel_axis or 1]
        return alone and self._readers[skip.handed] == [skip.join]

    def _leads_to(self, node: Node, join: Node) -> bool:
        """Whether `node` is the join, or a step towards it that nothing else reads."""
        while node is not join:
            if node.weighted or len(self._readers[node]) != 1 or node.index > join.index:
                return False
            node = self._readers[node][0]
        return True

    def _across_scales(self, join: Node) -> list[Skip]:
        """The operands that another one has overtaken by way of a smaller map."""
        handed = [
            part in self._learned and any(_overtakes(other, part, join) for other in join.parents if other is not part)
            for part in join.parents
        ]
        if join.operator != "cat":
            parts = zip(join.parents, handed, strict=True)
            return [Skip(join, part, range(join.shape[part.channel_axis or 1])) for part, is_skip in parts if is_skip]
        skips: list[Skip] = []
        for part, channels, is_skip in zip(join.parents, _channel_ranges(join), handed, strict=True):
            if is_skip and skips and skips[-1].channels.stop == channels.start:  # one block for neighbours
                skips[-1] = Skip(join, part, range(skips[-1].channels.start, channels.stop))
            elif is_skip:
                skips.append(Skip(join, part, channels))
        return skips

    def _at_the_bottom(self, join: Node, kinds: set[type]) -> list[Skip]:
        """A skip over the middle layers, where the size stays. Dense and Ghost layers concatenate like that too."""
        if not kinds and not self._is_enlarged_next(join):
            return []
        if join.operator != "cat" or len(join.parents) != 2 or join.owner is None:
            return []
        handed, deep = sorted(join.parents, key=lambda part: part.index)
        around = [reader for node in (handed, deep, join) for reader in self._readers[node]]
        if any(node.operator == "cat" and node is not join for node in (handed, deep, *around)):
            return []
        is_given = handed.index < join.owner.start and all(node is not handed for _, node in join.owner.inputs[:1])
        if not (is_given or join.owner.kind in kinds or not kinds) or handed not in self._learned:
            return []
        if (traced := trace_back(handed, deep)) is None or traced[0] is not handed:
            return []
        if not (middle := traced[1][1]).layers or middle.enlarges():
            return []
        return [Skip(join, handed, _channel_ranges(join)[join.parents.index(handed)])]

    def _only_steers_a_gate(self, node: Node) -> bool:
        """Attention U-Net adds the two sides to compute its gate, and joins them later."""
        while len(readers := self._readers[node]) == 1 and len(readers[0].parents) == 1:
            node = readers[0]
        return node.operator == "sigmoid" and bool(readers)

    def _is_enlarged_next(self, node: Node) -> bool:
        return any(reader.enlarges for reader in self._readers[node])


def _joins_channels(node: Node) -> bool:
    axis = node.channel_axis
    return node.operator == "cat" and axis is not None and sum(p.shape[axis] for p in node.parents) == node.shape[axis]


def _channel_ranges(join: Node) -> list[range]:
    ranges = [range(0)]
    for part in join.parents:
        ranges.append(range(ranges[-1].stop, ranges[-1].stop + part.shape[join.channel_axis or 1]))
    return ranges[1:]


def _overtakes(deep: Node, handed: Node, join: Node) -> bool:
    while handed.operator == "mul" and (alike := [part for part in handed.parents if part.shape == handed.shape]):
        handed = min(alike, key=lambda part: part.index)  # an attention gate, which the decoder steers
    if (traced := trace_back(handed, deep)) is None:
        return False
    skip, below = traced[1]
    if below.layers < _FEWEST_LAYERS_BELOW or not _rises(below, join):
        return False
    return not _rises(skip, join) or skip.layers < below.layers


def _rises(route: Route, join: Node) -> bool:
    """Whether its last layers lie on a smaller map than the join's. A gate's pooled statistics are no map."""
    size = _positions(join)
    return any(node.enlarges for node in route.nodes) and any(
        node.weighted and _positions(node.parents[0]) < size and len(node.shape) > 2 for node in route.nodes
    )


def _positions(node: Node) -> int:
    return math.prod(node.shape) // (node.shape[node.channel_axis] if node.channel_axis is not None else 1)


def _with_origins(node: Node) -> list[Node]:
    """`node`, and what it is a cropped, resized or dropped-out copy of."""
    chain = [node]
    while len(node.parents) == 1 and not node.weighted and node.parents[0].shape[:2] == node.shape[:2]:
        chain.append(node := node.parents[0])
    return chain


def _inside(node: Node, call: Call) -> bool:
    return call.start <= node.index < call.end
