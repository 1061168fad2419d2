"""Signs that a model keeps its future from its past, which pooling over positions would undo."""

from typing import Any

import torch
from torch import Tensor

# Shorter axes that are taken apart index by index are more likely q, k and v, or colours.
_SHORTEST_SCAN = 8


class CausalityWatch:
    """Looks for masks, one-sided convolutions and shifts, and recurrence."""

    def __init__(self) -> None:
        self.sign: str | None = None
        self.covers_2d_maps = False

    def inspect(self, constants: list[Tensor]) -> None:
        """Look at buffers and example inputs."""
        if any(map(_is_triangular, constants)):
            self.sign = "a triangular mask"

    def operator(self, name: str, args: Any, kwargs: dict[str, Any], output: Any, dependent: bool) -> None:
        """Look at one operator. `dependent` says whether it reads the model's input."""
        if name == "scaled_dot_product_attention":
            mask = args[3] if len(args) > 3 else None
            if (len(args) > 5 and args[5]) or (mask is not None and _is_triangular(mask)):
                self.sign = "causal attention"
        elif name in ("tril", "triu") or (name in ("lt", "le", "gt", "ge") and _compares_positions(args)):
            self.sign = "a triangular mask"
        elif name in ("lstm", "gru", "rnn_tanh", "rnn_relu") and not _is_bidirectional(args):
            self.sign = "a one-way recurrent layer"
        elif name == "cumsum" and dependent and args[0].is_floating_point() and args[0].ndim > 2:
            self.sign = "a running sum"
        elif name in ("pad", "constant_pad_nd") and dependent:
            output.__dict__["_padding"] = sides = list(args[1])
            if any(before == -after > 0 for before, after in zip(sides[::2], sides[1::2], strict=True)):
                self.sign = "a shift towards the future"
        elif name == "select" and dependent and args[1] != 0:
            steps = args[0].__dict__.setdefault("_selected", set())
            steps.add((args[1], args[2]))
            if len(steps) == args[0].shape[args[1]] >= _SHORTEST_SCAN:
                self.sign = "a loop over positions"
        elif name in ("conv1d", "conv2d", "conv3d") and _sees_only_the_past(*args):
            self.sign = "a one-sided convolution"
            self.covers_2d_maps |= name == "conv2d"


def _is_triangular(mask: Tensor) -> bool:
    if mask.is_meta or mask.ndim < 2 or mask.shape[-1] != mask.shape[-2] or mask.shape[-1] < 3 or not mask.numel():
        return False
    corner = mask[(0,) * (mask.ndim - 2)][:32, :32]
    future = torch.ones_like(corner, dtype=torch.bool).triu(1)
    return bool(((corner == corner[0, -1]) == future).all())


def _is_bidirectional(args: Any) -> bool:
    packed = isinstance(args[1], Tensor) and not args[1].is_floating_point()
    return bool(args[-1 if packed else -2])


def _compares_positions(args: Any) -> bool:
    """A column of indices against a row of them."""
    if not all(isinstance(value, Tensor) and not value.is_floating_point() for value in args[:2]):
        return False
    (rows_a, columns_a), (rows_b, columns_b) = ((1, 1, *value.shape)[-2:] for value in args[:2])
    return (rows_a > 1) != (rows_b > 1) and (columns_a > 1) != (columns_b > 1)


def _sees_only_the_past(x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, *rest: Any) -> bool:
    padding, dilation = (*rest, *([0], [1])[len(rest) :])[:2]
    rank = weight.ndim - 2
    spans = [(size - 1) * dilation[axis % len(dilation)] for axis, size in enumerate(weight.shape[2:])]
    if rank == 1 and not isinstance(padding, str) and padding[0] == spans[0] > 0:
        return True  # padded in full on both sides, for the end to be cut off
    earlier = x.__dict__.get("_padding", [])
    sides = zip(earlier[::2], earlier[1::2], reversed(spans), strict=False)
    return any(before == span > (rank == 2) and after == 0 for before, after, span in sides)
