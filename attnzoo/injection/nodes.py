"""What a graph of one forward pass is made of."""

from dataclasses import dataclass, field

from torch import Tensor

PERMUTES = {"permute", "transpose", "t", "movedim", "moveaxis", "swapaxes", "swapdims", "mT", "numpy_T"}
RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
COPIES = PERMUTES | RESHAPES | {"alias", "clone", "contiguous", "to", "type_as", "detach"}


@dataclass(eq=False, slots=True)
class Call:
    """One call of a module. It made the nodes from `start` up to `end`."""

    path: str
    start: int
    in_block: bool = False
    end: int = 0
    is_sequential: bool = False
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
    inputs: int = 0
    """A bit for each of the model's inputs that it depends on."""
    causal_length: int | None = None
    """The number of tokens in causal attention upstream."""
    two_way: tuple[int, int] | None = None
    """The number of tokens in unmasked self-attention upstream, and the `inputs` that it saw."""


def node_of(tensor: Tensor) -> Node | None:
    """None for a tensor that does not depend on the input."""
    return tensor.__dict__.get("_graph_node")
