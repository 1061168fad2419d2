"""Pixel attention."""

from typing import Any

import torch
from torch import Tensor

from attnzoo.blocks.base import Block
from attnzoo.blocks.layers import Gate, conv, zero_if
from attnzoo.blocks.placement import Device
from attnzoo.ops.convolution import convolve


class PA(Block):
    """Pixel attention: x · σ(pointwise convolution of x).

    Args:
        channels: The input's channels.
        spatial_dims, identity, device, dtype: See `Block`.
    """

    paper = "Zhao et al. 2020, Efficient Image Super-Resolution Using Pixel Attention"
    needs_grid = False

    def __init__(
        self,
        channels: int,
        *,
        spatial_dims: int = 2,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, identity, device, spatial_dims)
        self.conv = zero_if(identity, conv(channels, channels, 1, dims=spatial_dims, device=device, dtype=dtype))
        self.gate = Gate(identity)

    def forward(self, x: Tensor) -> Tensor:
        logits = convolve(_with_rank(self.check(x), self.spatial_dims), self.conv)
        return x * self.gate(logits.reshape(x.shape))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        weight = state_dict.get(f"{prefix}conv.weight")
        if weight is not None and weight.ndim != self.spatial_dims + 2:  # it means the same at every rank
            state_dict[f"{prefix}conv.weight"] = _with_rank(weight, self.spatial_dims)


def _with_rank(x: Tensor, dims: int) -> Tensor:
    """`x`, or if it has another rank, its positions in one line."""
    return x if x.ndim == dims + 2 else x.flatten(2)[(..., *(None,) * (dims - 1))]


torch.fx.wrap("_with_rank")
