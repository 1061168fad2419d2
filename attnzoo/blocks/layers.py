"""Small layers that several blocks are built from."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Unpack

from attnzoo import compat
from attnzoo.blocks.options import fraction, one_of
from attnzoo.blocks.placement import Placement
from attnzoo.blocks.starts import LayerT, start_at_zero
from attnzoo.ops.safety import CONVOLUTIONS, Conv

Activation = Callable[[Tensor], Tensor]


def _unchanged(x: Tensor) -> Tensor:
    return x


# Functions, which are quicker to call than layers.
_ACTIVATIONS: dict[str, Activation] = {
    "relu": torch.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "mish": F.mish,
    "hard_swish": F.hardswish,
    "identity": _unchanged,
}
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Reported(nn.Module):
    """Passes a block's attention weights on. `attnzoo.attention_maps` reports what these modules return."""

    def forward(self, weights: Tensor) -> Tensor:
        return weights


class Gate(Reported):
    """σ or its hard form, doubled in an identity-started block so that zero logits pass the input unchanged."""

    hard = False

    def __init__(self, identity: bool, gate: str = "sigmoid") -> None:
        super().__init__()
        self.doubled = identity
        self.hard = one_of("gate", gate, ("sigmoid", "hard_sigmoid")) == "hard_sigmoid"

    def forward(self, logits: Tensor) -> Tensor:
        weights = F.hardsigmoid(logits) if self.hard else logits.sigmoid()
        return 2 * weights if self.doubled else weights

    def extra_repr(self) -> str:
        return f"{'2' if self.doubled else ''}{'σ, hard' if self.hard else 'σ'}"


class MLP(nn.Module):
    """FC, activation, FC on statistics that were pooled over space. With `identity` it starts at zero."""

    def __init__(
        self,
        channels: int,
        hidden: int,
        identity: bool,
        act: Activation = torch.relu,
        *,
        bias: bool = True,
        **factory: Unpack[Placement],
    ) -> None:
        super().__init__()
        self.fc1 = nn.Linear(channels, hidden, bias, **factory)
        self.act = act
        self.fc2 = zero_if(identity, nn.Linear(hidden, channels, bias, **factory))

    def forward(self, pooled: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(pooled.flatten(1)))).view(pooled.shape)


class Blend(nn.Module):
    """x + α(y − x) from α = 0: the identity start of a block that has no better one."""

    def __init__(self, **factory: Unpack[Placement]) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(1, **factory))  # FSDP2 rejects 0-d parameters
        start_at_zero(self)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x + self.alpha.to(x.dtype) * (y - x)


def activation(name: str) -> Activation:
    """The function that timm gives this name."""
    return _ACTIVATIONS[one_of("act", name, _ACTIVATIONS)]


def conv(
    in_channels: int,
    out_channels: int,
    size: int,
    dilation: int = 1,
    *,
    dims: int = 2,
    stride: int = 1,
    padding: int | None = None,
    groups: int = 1,
    bias: bool = True,
    **factory: Unpack[Placement],
) -> Conv:
    """A convolution over `dims` axes, which keeps the size unless it is given a stride or padding."""
    padding = size // 2 * dilation if padding is None else padding
    return CONVOLUTIONS[dims - 1](in_channels, out_channels, size, stride, padding, dilation, groups, bias, **factory)


def batch_norm(channels: int, momentum: float, *, dims: int, **factory: Unpack[Placement]) -> nn.Module:
    """BatchNorm for maps with `dims` spatial axes."""
    return _BATCH_NORMS[dims - 1](channels, momentum=fraction("momentum", momentum), **factory)


def normalize(norm: nn.Module, x: Tensor) -> Tensor:
    """`norm(x)`. Given one value a channel, BatchNorm uses its running statistics and leaves them alone."""
    if isinstance(norm, compat.BatchNorm) and norm.training and isinstance(x, Tensor):
        synchronised = isinstance(norm, nn.SyncBatchNorm) and torch.distributed.is_initialized()
        if x.numel() == x.shape[1] and not synchronised:
            return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
    return norm(x)


def zero_if(identity: bool, layer: LayerT) -> LayerT:
    """`layer`, with its parameters zeroed for an identity start."""
    return start_at_zero(layer) if identity else layer
