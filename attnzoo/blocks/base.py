"""The interface that every block shares."""

import math
import numbers
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

Device = torch.device | str | int | None

_IDENTITY_KEY = "identity_start"


class Block(nn.Module):
    """Maps an N × C × H × W tensor to a new one of the same shape, and never changes its input.

    With `identity=True` a block starts as an exact no-op. That changes the function that its
    weights stand for, so the state dict records it and weights load only into the same kind.
    """

    paper: ClassVar[str] = ""
    needs_2d: ClassVar[bool] = True
    """False if the block treats positions as a set, and so also suits tokens and 1-D or 3-D maps."""

    def __init__(self, channels: int, identity: bool, device: Device) -> None:
        super().__init__()
        self.channels = positive_int("channels", channels)
        self.identity = flag("identity", identity)
        if identity:
            self.register_buffer(_IDENTITY_KEY, torch.ones((), dtype=torch.long, device=device))

    def check(self, x: Tensor) -> Tensor:
        """Return `x`, or raise if it is not a map with this block's channels."""
        return _check_map(x, self.channels, type(self).__name__)

    def extra_repr(self) -> str:
        return f"{self.channels}, identity=True" if self.identity else str(self.channels)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        saved_as_identity = prefix + _IDENTITY_KEY in state_dict
        if saved_as_identity != self.identity and any(key.startswith(prefix) for key in state_dict):
            errors = rest[-1]  # unlike unexpected keys, these are raised with strict=False too
            errors.append(
                f"The weights of {prefix.rstrip('.') or type(self).__name__} were saved with "
                f"identity={saved_as_identity} and mean something else with identity={self.identity}. "
                f"Create or inject the block with identity={saved_as_identity}."
            )


def _check_map(x: Tensor, channels: int, block: str) -> Tensor:
    if type(x) is not Tensor and not isinstance(x, Tensor):
        raise TypeError(f"{block} expects a tensor of shape (N, {channels}, H, W), got {type(x).__name__}.")
    if not torch.jit.is_tracing() and (x.ndim != 4 or x.shape[1] != channels):
        problem = f"4 dimensions, got {x.ndim}" if x.ndim != 4 else f"{channels} channels, got {x.shape[1]}"
        raise ValueError(f"{block} expects {problem}: pass (N, {channels}, H, W), not {tuple(x.shape)}.")
    return x


torch.fx.wrap("_check_map")


def positive_int(name: str, value: Any) -> int:
    """`value`, if it is an integer of at least 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be an integer of at least 1, got {value!r}.")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    """`value`, if it is a positive finite number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive finite number, got {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """`value`, if it is a bool. The string "false" would otherwise count as true."""
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return value


def elastic_width(channels: int, R: float, minimum: int) -> int:
    """floor(channels · R), safe against float error.

    >>> elastic_width(100, 0.29, minimum=1)
    29
    """
    return max(math.floor(channels * positive_number("R", R) * (1 + 1e-12)), minimum)


def gate_width(channels: int, R: float) -> int:
    """A gate's inner width. ReLU layers narrower than 4 often start dead."""
    return elastic_width(channels, R, minimum=min(channels, 4))
