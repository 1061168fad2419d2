"""Example inputs: as users give them, or guessed from the model."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from attnzoo.compat import ConvNd, tree_leaves, tree_map_only

_GUESSED_TOKENS = 16
_GUESSED_SIZES = {1: (1024, 16000), 2: (224, 256, 512, 48), 3: (32, 96)}


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call. A meta tensor stands for any tensor of its shape."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*tree_map_only(Tensor, function, (self.args, self.kwargs)))

    def map_objects(self, function: Callable[[object], object]) -> "Inputs":
        """Like `map`, for every leaf that is no tensor."""
        return Inputs(*tree_map_only(lambda leaf: not isinstance(leaf, Tensor), function, (self.args, self.kwargs)))

    def __str__(self) -> str:
        return ", ".join(str(tuple(tensor.shape)) for tensor in self.tensors())


def as_inputs(model: nn.Module, *examples: object, **kwargs: object) -> Inputs:
    """Shapes become meta tensors. A lone tuple is the arguments, and a lone dict the keywords."""
    lone = examples[0] if len(examples) == 1 else None
    if isinstance(lone, Mapping) and not _takes_dict(model, lone):
        examples, kwargs = (), {**lone, **kwargs}
    elif isinstance(lone, tuple) and not is_shape(lone):
        examples = lone
    return Inputs(tuple(_placeholder(model, value) if is_shape(value) else value for value in examples), kwargs)


def guess_inputs(model: nn.Module, batch: int) -> Iterator[Inputs]:
    """Inputs that the model may accept, the likeliest first."""
    required = [
        parameter
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    for shape in dict.fromkeys(_guess_shapes(model)):
        x = _placeholder(model, (batch, *shape))
        if len(required) <= 1:
            yield Inputs((x,), {})
        else:
            # Further arguments tend to be one number a sample (a timestep), more of the same, or a mask.
            yield Inputs((x, *(x.new_empty(batch) for _ in required[1:])), {})
            yield Inputs(tuple(torch.empty_like(x) for _ in required), {})
            yield Inputs((x, *(x[:, :1] for _ in required[1:])), {})


def _guess_shapes(model: nn.Module) -> Iterator[tuple[int, ...]]:
    layers = _input_layers(model)
    first = next(layers, None)
    convolution = next((layer for layer in model.modules() if isinstance(layer, ConvNd)), None)
    if isinstance(first, nn.Embedding):
        yield (_GUESSED_TOKENS,)
    elif first is not None and first is not convolution:
        width = first.weight.shape[1] if isinstance(first, nn.Linear) else _width(first)
        yield from ((_GUESSED_TOKENS, width), (width,))
    rank = 2 if convolution is None else len(convolution.kernel_size)
    channels = [3, 1] if convolution is None else [convolution.in_channels, 3, 1, 4]
    sizes = [*configured_sizes(model, rank), *((size,) * rank for size in _GUESSED_SIZES[rank])]
    if rank == 3:
        sizes.append((16, 224, 224))  # a video clip
    for size, count in itertools.product(sizes, channels):
        yield (count, *size)
    if rank == 1:
        yield (_GUESSED_SIZES[1][-1],)  # a waveform


def _input_layers(model: nn.Module) -> Iterator[nn.Module]:
    kinds = (ConvNd, nn.Linear, nn.Embedding, nn.MultiheadAttention, nn.RNNBase)
    return (layer for layer in model.modules() if isinstance(layer, kinds))


def _width(layer: Any) -> int:
    return layer.embed_dim if isinstance(layer, nn.MultiheadAttention) else layer.input_size


def input_channels(model: nn.Module) -> int:
    """The channels of the images that the model takes, going by its first 2-D convolution."""
    return next((layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)), 3)


def configured_sizes(model: nn.Module, rank: int) -> Iterator[tuple[int, ...]]:
    """The input sizes that the model's attributes and configuration name."""
    config = getattr(model, "config", None)
    names = ("img_size", "image_size", "sample_size")
    found: list[object] = [vars(module).get(name) for module in itertools.islice(model.modules(), 4) for name in names]
    found += [getattr(config, name, None) for name in names]
    found.append((getattr(model, "pretrained_cfg", None) or {}).get("input_size", (0,))[1:])
    for size in found:
        if isinstance(size, int) and size > 0:
            yield (size,) * rank
        elif is_shape(size) and len(size) == rank:
            yield tuple(size)


def is_shape(value: object) -> TypeGuard[Sequence[int]]:
    """Whether `value` is a tuple or list of integers."""
    return isinstance(value, tuple | list) and len(value) > 0 and all(type(size) is int for size in value)


def _takes_dict(model: nn.Module, example: Mapping[str, object]) -> bool:
    try:
        inspect.signature(model.forward).bind(**example)
    except TypeError:
        return True
    return False


def _placeholder(model: nn.Module, shape: Sequence[int]) -> Tensor:
    if min(shape) < 1:
        raise ValueError(f"Every size in an input shape must be at least 1, got {tuple(shape)}.")
    if len(shape) <= 2 and isinstance(next(_input_layers(model), None), nn.Embedding):
        dtype = torch.long
    else:
        dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
    return torch.empty(tuple(shape), dtype=dtype, device="meta")
