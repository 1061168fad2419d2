"""Layers that start at constants, and go back to them whenever they are reset."""

from typing import TypeVar

from torch import nn

LayerT = TypeVar("LayerT", bound=nn.Module)


class _Start:
    """One layer's `reset_parameters`. The layer keeps its class, which the fast forms and other tools look at."""

    def __init__(self, layer: nn.Module, values: dict[str, float]) -> None:
        self.layer, self.values = layer, values

    def __call__(self) -> None:
        if usual := getattr(type(self.layer), "reset_parameters", None):
            usual(self.layer)
        self.fill()

    def fill(self) -> None:
        for name, parameter in self.layer.named_parameters(recurse=False):
            nn.init.constant_(parameter, self.values.get(name, 0.0))

    def holds(self) -> bool:
        parameters = self.layer.named_parameters(recurse=False)
        return all(bool((parameter == self.values.get(name, 0.0)).all()) for name, parameter in parameters)


def start_at_zero(layer: LayerT, **others: float) -> LayerT:
    """`layer`, with its parameters at zero or at the values in `others`, now and after each reset."""
    start = layer.__dict__["reset_parameters"] = _Start(layer, others)
    start.fill()
    return layer


def is_at_start(block: nn.Module) -> bool:
    """Whether the block has layers that start at constants, and all of them still hold those."""
    starts = [start for layer in block.modules() if isinstance(start := vars(layer).get("reset_parameters"), _Start)]
    return bool(starts) and all(start.holds() for start in starts)
