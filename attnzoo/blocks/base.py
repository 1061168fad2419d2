"""The interface that every block shares."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from attnzoo.blocks.choices import CHOICES, Choices, lone_record
from attnzoo.blocks.options import RANKS, flag, positive_int, rank
from attnzoo.blocks.placement import Device
from attnzoo.blocks.records import differing_options
from attnzoo.compat import is_tracing
from attnzoo.ops.safety import Conv

_IDENTITY_KEY = "identity_start"
_SIDES = {1: "L", 2: "H, W", 3: "D, H, W", None: "..."}


class Block(nn.Module):
    """The base class of blocks, which map an N × C × … tensor to a new one of its shape and never change their input.

    Built-in blocks also take `dtype`, the dtype of their parameters.

    Args:
        channels: C, the input's channels.
        identity: Whether the block starts as an exact no-op. That changes the function that its weights stand for,
            so the state dict records it and weights load only into the same kind.
        device: Where the block's tensors are made.
        spatial_dims: The number of axes after the channels: 1, 2 or 3.
    """

    paper: ClassVar[str] = ""
    needs_grid: ClassVar[bool] = True
    """Whether the block looks at neighbouring positions. If not, it takes any rank, and tokens that form no grid."""
    usual: ClassVar[dict[str, str | int]] = {}
    """The options that go to `choose`, with the values that weights without a record of them were made with."""
    spatial_dims = 2

    def __init__(self, channels: int, identity: bool, device: Device, spatial_dims: int = 2) -> None:
        super().__init__()
        self.channels = positive_int("channels", channels)
        self.spatial_dims = rank(spatial_dims)
        self.identity = flag("identity", identity)
        if identity:
            self.register_buffer(_IDENTITY_KEY, torch.ones((), dtype=torch.long, device=device))

    def choose(self, **options: str | int) -> None:
        """Have the state dict record these options, unless all are as usual."""
        if options != self.usual:
            self.add_module(CHOICES, Choices(type(self).__name__, options))

    def check(self, x: Tensor) -> Tensor:
        """Return `x`, or raise if it is not a map with this block's channels and rank."""
        dims = self.spatial_dims if self.needs_grid else None
        has_sizes = type(x) is Tensor and (is_dynamo_compiling() or not is_tracing())  # quicker than torch.jit's test
        if has_sizes and (x.ndim == dims + 2 if dims else x.ndim > 2):
            if x.shape[1] == self.channels:
                return x
            if x.shape[1] == self._weights_channels():
                self.follow_pruning(x.shape[1])
        return _check_map(x, self.channels, type(self).__name__, dims)

    def follow_pruning(self, channels: int) -> None:
        """Take maps of `channels` from now on. A pruning tool resizes the layers, but does not know this count."""
        before = self.channels
        for block in self.modules():
            if isinstance(block, Block) and block.channels == before:
                block.channels = channels

    def _weights_channels(self) -> int | None:
        """What the first layer takes, unless that is one or two pooled statistics."""
        first = next((layer for layer in self.modules() if isinstance(layer, nn.Linear | Conv)), None)
        channels = first.in_features if isinstance(first, nn.Linear) else getattr(first, "in_channels", 0)
        return channels if channels > 2 else None

    def reset_parameters(self) -> None:
        """Initialise the block again. One built with `identity=True` is a no-op afterwards."""
        for layer in _layers_first(self):
            layer.reset_parameters()  # type: ignore[operator]
        self._mark_identity()

    def _mark_identity(self) -> None:
        for name, buffer in self.named_buffers():
            if name.endswith(_IDENTITY_KEY):
                buffer.fill_(1)  # `to_empty` leaves anything there

    @property
    def _is_hf_initialized(self) -> bool:
        return self.__dict__.get("_is_hf_initialized", False)

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, done: bool) -> None:
        """transformers sets this once it has given its own start to the layers that a checkpoint lacked."""
        if done and not self._is_hf_initialized:
            for layer in _layers_first(self):
                if not any(getattr(weight, "_is_hf_initialized", False) for weight in layer.parameters()):
                    layer.reset_parameters()  # type: ignore[operator]
            self._mark_identity()
        self.__dict__["_is_hf_initialized"] = done

    def extra_repr(self) -> str:
        dims = "" if self.spatial_dims == 2 else f", spatial_dims={self.spatial_dims}"
        return f"{self.channels}{dims}{', identity=True' if self.identity else ''}"

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        name, errors = prefix.rstrip(".") or type(self).__name__, rest[-1]  # these are raised with strict=False too
        if problem := lone_record(name, self._modules.get(CHOICES), self.usual, state_dict, prefix):
            errors.append(problem)
        saved_as_identity = prefix + _IDENTITY_KEY in state_dict
        if saved_as_identity != self.identity and any(key.startswith(prefix) for key in state_dict):
            # An injected block's record would have told the two apart.
            may_be_partial = "attnzoo." in prefix or any(isinstance(v, nn.Parameter) for v in state_dict.values())
            errors.append(_other_start(name, self.identity, may_be_partial))


def _other_start(block: str, identity: bool, may_be_partial: bool) -> str:
    if identity and may_be_partial:
        return (
            f"The weights of {block} lack the buffer {_IDENTITY_KEY}, which says that they belong to identity=True. "
            "If only parameters were saved, add the block's buffers from its state_dict(). "
            "Otherwise create or inject the block with identity=False."
        )
    return str(differing_options(block, {"identity": not identity}, {"identity": identity}))


def _layers_first(module: nn.Module) -> Iterator[nn.Module]:
    """What can be reset inside `module`, each before its parent. Blocks that only reset their layers are left out."""
    for child in module.children():
        yield from _layers_first(child)
        if hasattr(child, "reset_parameters") and getattr(type(child), "reset_parameters", None) is not _RESET:
            yield child


_RESET = Block.reset_parameters


def _check_map(x: Tensor, channels: int, block: str, dims: int | None = 2) -> Tensor:
    if isinstance(x, Tensor) and torch.jit.is_tracing():
        return x
    wanted = f"(N, {channels}, {_SIDES[dims]})"
    if not isinstance(x, Tensor):
        raise TypeError(f"{block} expects a tensor of shape {wanted}, got {type(x).__name__}.")
    remedy = f"pass {wanted}, not {tuple(x.shape)}"
    if x.ndim != dims + 2 if dims else x.ndim < 3:
        other = f", or build the block with spatial_dims={x.ndim - 2}" if x.ndim - 2 in RANKS else ""
        count = dims + 2 if dims else "at least 3"
        raise ValueError(f"{block} expects {count} dimensions, got {x.ndim}: {remedy}{other}.")
    if x.shape[1] != channels:
        raise ValueError(f"{block} expects {channels} channels, got {x.shape[1]}: {remedy}.")
    return x


torch.fx.wrap("_check_map")
