"""What a graph of one forward pass is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

PERMUTES = {"permute", "transpose", "t", "movedim", "moveaxis", "swapaxes", "swapdims", "mT", "numpy_T"}
RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
COPIES = PERMUTES | RESHAPES | {"alias", "clone", "contiguous", "to", "type_as", "detach"}
SPLITS = {"split", "split_with_sizes", "chunk", "unbind", "tensor_split"}
MOVES = PERMUTES | SPLITS | {"slice", "narrow", "select", "roll", "flip", "pad", "constant_pad_nd", "cat", "stack"}
MOVES |= {"expand", "repeat", "unfold", "im2col", "pixel_unshuffle"}
"""Operators that only carry elements elsewhere, by arguments that do not depend on values."""


@dataclass(frozen=True)
class Constant:
    """Stands for a tensor that does not depend on the input."""

    shape: tuple[int, ...]


class Move(NamedTuple):
    """A call of one of `MOVES`, with nodes and constants for its tensors."""

    operator: Callable[..., Tensor | Sequence[Tensor]]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    item: int


@dataclass(eq=False, slots=True)
class Call:
    """One call of a module. It made the nodes from `start` up to `end`."""

    path: str
    start: int
    in_block: bool = False
    end: int = 0
    is_sequential: bool = False
    kind: type[nn.Module] = nn.Module
    inputs: list[tuple[int | str, "Node"]] = field(default_factory=list)
    """Each tensor among the arguments, with its position or keyword."""
    outputs: list[tuple[int | None, "Node"]] = field(default_factory=list)
    """Each tensor returned, with its place if the output is a tuple or list."""


@dataclass(eq=False, slots=True)
class Node:
    """A tensor that depends on the model's input."""

    index: int
    operator: str
    parents: list["Node"]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    owner: Call | None
    weighted: bool = False
    """Made by a convolution or a linear layer."""
    channel_axis: int | None = None
    from_convolution: bool = False
    """Still laid out as a convolution left it, so the batch comes first."""
    returned_by: list[tuple[Call, int | None]] = field(default_factory=list)
    """Innermost first."""
    taken_by: list[tuple[Call, int | str]] = field(default_factory=list)
    """Outermost first."""
    move: Move | None = None
    is_pointwise: bool = False
    """Each element stays at its position."""
    is_1x1: bool = False
    """Made by a convolution that reads one position for each."""
    reads_rows: bool = False
    """Made by a layer or product whose first operand depends on the input."""
    inputs: int = 0
    """A bit for each of the model's inputs that it depends on."""
    causal_length: int | None = None
    """The number of tokens in causal attention upstream."""
    two_way: tuple[int, int] | None = None
    """The number of tokens in unmasked self-attention upstream, and the `inputs` that it saw."""

    @property
    def owner_path(self) -> str:
        return "" if self.owner is None else self.owner.path

    @property
    def enlarges(self) -> bool:
        return self.operator.startswith(("upsample", "conv_transpose", "pixel_shuffle", "max_unpool"))


def node_of(tensor: Tensor) -> Node | None:
    """None for a tensor that does not depend on the input."""
    return tensor.__dict__.get("_graph_node")
