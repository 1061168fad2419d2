"""Whether a site is kept from the future, which pooling over positions would undo.

The dry run settles most sites. The others take real runs, and if those cannot tell, any sign of
causality in the model counts against them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attnzoo.injection.lookahead import Lookahead
from attnzoo.injection.nodes import Node, node_of
from attnzoo.injection.places import Place
from attnzoo.tracing.inputs import Inputs

# Shorter axes that are taken apart index by index are more likely q, k and v, or colours.
_SHORTEST_SCAN = 8
_SHIFTS = {"cat", "slice", "narrow", "roll"}
_MASKING = {"mul", "masked_fill", "where", "copy", "fill", "zero", "index_put"}


class Causality:
    """Judges the sites of one dry run."""

    def __init__(self, model: nn.Module, inputs: Inputs, watch: "CausalityWatch") -> None:
        self._model, self._inputs, self._watch = model, inputs, watch

    def evidence(self, place: Place, node: Node) -> str | None:
        """What makes the site causal, or None if nothing does."""
        watch = self._watch
        length = math.prod(node.shape) // max(place.channels * node.shape[place.batch_axis], 1)
        if place.rank < 3:
            return None
        if node.causal_length == length and not place.is_2d:
            return "it follows masked attention"
        if node.two_way == (length, node.inputs) or (watch.starts_two_way and not watch.sign):
            return None
        causal = self._lookahead.is_causal(place)
        if causal is None and watch.sign and (watch.covers_2d_maps or not place.is_2d):
            return f"the model has {watch.sign}"
        return "early positions do not depend on late ones" if causal else None

    @functools.cached_property
    def _lookahead(self) -> Lookahead:
        return Lookahead(self._model, self._inputs)


class CausalityWatch:
    """Looks for masks, one-sided convolutions and shifts, and recurrence."""

    def __init__(self, model: nn.Module) -> None:
        self._declared = {path for path, module in model.named_modules() if vars(module).get("is_causal") is True}
        self.sign: str | None = "causal attention" if self._declared else None
        self.covers_2d_maps = False
        self.starts_two_way: bool | None = None
        """Whether the first layer to mix positions plainly looks both ways."""
        self._model = model
        self._shifted = False
        self._mixed_axes: set[int] = set()
        self._masked_sizes: set[int] = set()
        """Of the constants that were multiplied or written to. Any of them may be a masked kernel."""

    def attention(self, node: Node, args: Sequence[Any]) -> None:
        """Note on the result of a softmax or of fused attention which way it looked."""
        declared = node.owner is not None and node.owner.path in self._declared
        if node.operator == "softmax":
            node.causal_length = node.shape[-2] if declared and len(node.shape) > 2 else node.causal_length
            return
        query, key, length = node_of(args[0]), node_of(args[1]), args[0].shape[-2]
        if declared or _is_causal_attention(args):
            node.causal_length = length
        elif query and key and query.inputs == key.inputs and args[1].shape[-2] == length > 1:
            unmasked = len(args) < 4 or args[3] is None
            node.two_way = (length, node.inputs) if unmasked else node.two_way

    def first_mixing(self, name: str, args: Sequence[Any], output: Any, dependent: bool, path: str) -> None:
        """Look at one operator, in the module at `path`, until `starts_two_way` is known."""
        if not dependent:
            if name in _MASKING and output.layout is torch.strided:
                self._masked_sizes.add(output.untyped_storage().nbytes() // output.element_size())
        elif name in _SHIFTS:
            self._shifted = True
        elif name in ("conv1d", "conv2d", "conv3d") and max(args[1].shape[2:]) > 1:
            layer = self._model.get_submodule(path)
            masked = args[1].numel() in self._masked_sizes
            plain = not masked and (name == "conv2d" or not self._shifted) and _has_last_tap(layer)
            axes = _centred_axes(*args) if plain else None
            self._mixed_axes |= axes or set()
            complete = len(self._mixed_axes) == args[1].ndim - 2
            if axes is None or complete or name != "conv3d":  # video networks mix space first, and time later
                self.starts_two_way = axes is not None and complete

    def inspect(self, constants: list[Tensor]) -> None:
        """Look at buffers and example inputs."""
        if any(map(_is_lopsided, constants)):
            self.sign = "a triangular mask"

    def operator(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], output: Any, dependent: bool) -> None:
        """Look at one operator. `dependent` says whether it reads the model's input."""
        if name == "scaled_dot_product_attention":
            if _is_causal_attention(args):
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


def _is_causal_attention(args: Sequence[Any]) -> bool:
    return (len(args) > 5 and args[5]) or (len(args) > 3 and args[3] is not None and _is_triangular(args[3]))


def _has_last_tap(layer: nn.Module) -> bool:
    """The mask may already lie in the stored weights."""
    kernels = [weight for weight in layer.parameters() if weight.ndim > 2 and not weight.is_meta]
    return all(weight.flatten(2)[..., -1].any() for weight in kernels[:1])


def _centred_axes(
    x: Tensor, weight: Tensor, bias: object = None, stride: Sequence[int] = (1,), *rest: Any
) -> set[int] | None:
    """The axes along which a convolution mixes, or None unless it looks both ways along each."""
    padding, spans = _padding_and_spans(weight, rest)
    earlier = x.__dict__.get("_padding", [])
    if any(before > after for before, after in zip(earlier[::2], earlier[1::2], strict=True)):
        return None
    axes = {axis for axis, span in enumerate(spans) if span}
    # Along time, no padding may mean that the end is "now". Images and volumes are cut into patches that way.
    patches = weight.ndim == 4 or (weight.ndim == 5 and tuple(stride) == tuple(weight.shape[2:]))
    if isinstance(padding, str):
        return axes if padding == "same" or patches else None
    sides = [(padding[axis % len(padding)], spans[axis]) for axis in axes]
    return axes if all(side < span and (side > 0 or patches) for side, span in sides) else None


def _padding_and_spans(weight: Tensor, rest: tuple[Any, ...]) -> tuple[str | Sequence[int], list[int]]:
    padding, dilation = (*rest, *([0], [1])[len(rest) :])[:2]
    return padding, [(size - 1) * dilation[axis % len(dilation)] for axis, size in enumerate(weight.shape[2:])]


def _is_triangular(mask: Tensor) -> bool:
    if mask.is_meta or mask.ndim < 2 or mask.shape[-1] != mask.shape[-2] or mask.shape[-1] < 3 or not mask.numel():
        return False
    corner = mask[(0,) * (mask.ndim - 2)][:32, :32]
    future = torch.ones_like(corner, dtype=torch.bool).triu(1)
    return bool(((corner == corner[0, -1]) == future).all())


def _is_lopsided(mask: Tensor) -> bool:
    """Whether a square of two values has them in opposite corners, as a mask that is causal by frames also does."""
    if mask.is_meta or mask.ndim < 2 or mask.shape[-1] != mask.shape[-2] or mask.shape[-1] < 3 or not mask.numel():
        return False
    square = mask[(0,) * (mask.ndim - 2)]
    future, past = square[0, -1], square[-1, 0]
    is_flat = bool(future != past and (square[-1] == past).all())
    return _is_triangular(mask) or (is_flat and bool(((square == future) | (square == past)).all()))


def _is_bidirectional(args: Sequence[Any]) -> bool:
    packed = isinstance(args[1], Tensor) and not args[1].is_floating_point()
    return bool(args[-1 if packed else -2])


def _compares_positions(args: Sequence[Any]) -> bool:
    """A column of indices against a row of them."""
    if not all(isinstance(value, Tensor) and not value.is_floating_point() for value in args[:2]):
        return False
    (rows_a, columns_a), (rows_b, columns_b) = ((1, 1, *value.shape)[-2:] for value in args[:2])
    return (rows_a > 1) != (rows_b > 1) and (columns_a > 1) != (columns_b > 1)


def _sees_only_the_past(x: Tensor, weight: Tensor, bias: object = None, stride: object = 1, *rest: Any) -> bool:
    padding, spans = _padding_and_spans(weight, rest)
    rank = weight.ndim - 2
    if rank == 1 and not isinstance(padding, str) and padding[0] == spans[0] > 0:
        return True  # padded in full on both sides, for the end to be cut off
    earlier = x.__dict__.get("_padding", [])
    sides = zip(earlier[::2], earlier[1::2], reversed(spans), strict=False)
    return any(before == span > (rank == 2) and after == 0 for before, after, span in sides)
