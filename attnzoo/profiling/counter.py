"""Add up what the operators of a dry run cost."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.compat import OpOverload
from attnzoo.profiling.cost import Cost
from attnzoo.profiling.packed import quantised_cost
from attnzoo.tracing.operators import Observer, tensors_in

Rule = Callable[..., Cost]
"""Takes an operator's first result, then its arguments."""

_T = TypeVar("_T")
_NAMESPACES = {"aten", "torchvision", "quantized", "quantized_decomposed"}


def by_name(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """`rules`, whose keys are lists of operators with spaces between, with one key for each operator."""
    return {name: rule for names, rule in rules.items() for name in names.split()}


class CostCounter(Observer):
    """Counts by `rules`. A pointwise operator needs none, and any other without one is `uncounted`."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.costs: dict[tuple[str, str], Cost] = defaultdict(Cost)
        """By module path and operator."""
        self.uncounted: Counter[str] = Counter()
        self.output_shape: tuple[int, ...] = ()
        self._rules = rules
        self._stack: list[str] = []

    @property
    def macs(self) -> int:
        return sum(cost.macs for cost in self.costs.values())

    def enter(self, path: str) -> None:
        self._stack.append(path)

    def leave(self, path: str, module: nn.Module, args: Sequence[object], output: _T) -> _T:
        while self._stack.pop() != path:  # the model caught an error of its own
            pass
        if not self._stack:
            self.output_shape = next((tuple(v.shape) for v in compat.tree_leaves(output) if isinstance(v, Tensor)), ())
        return output

    def knows(self, operator: OpOverload) -> bool:
        return self._rule(operator) is not None or operator.is_view

    def operator(
        self, operator: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], output: object
    ) -> None:
        name, cost = _name_of(operator), self._cost(operator, args, output)
        if cost is None:
            self.uncounted[name] += 1
        elif cost.flops:
            family = re.sub(r"^conv(_transpose)?\dd$", "convolution", name)
            self.costs[self._stack[-1] if self._stack else "", family].add(cost)

    def _rule(self, operator: OpOverload) -> Rule | None:
        return self._rules.get(_name_of(operator)) if operator.namespace in _NAMESPACES else None

    def _cost(self, operator: OpOverload, args: Sequence[object], output: object) -> Cost | None:
        name, result = _name_of(operator), next(tensors_in([output]), None)
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return Cost()
        if result is None:  # a check or a question, unless its work goes into an argument
            return None if compat.is_mutable(operator) else Cost()
        if operator.namespace == "quantized" and "cell" not in name:
            return quantised_cost(name, args, result)
        if rule := self._rule(operator):
            return _in_real_numbers(rule(result, *args), name, args)
        if torch.Tag.pointwise in operator.tags:
            return _in_real_numbers(Cost(elementwise=result.numel()), name, args)
        return None


def _name_of(operator: OpOverload) -> str:
    """The same in place and not."""
    name = operator.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def _in_real_numbers(cost: Cost, name: str, args: Sequence[object]) -> Cost:
    """A complex product is four real ones and two sums. Other work is done on both parts."""
    operands = sum(x.is_complex() for x in tensors_in(args)) + sum(isinstance(x, complex) for x in args)
    if not operands or name.startswith("_fft"):
        return cost
    each = 6 if name in ("mul", "div") and operands > 1 else 2
    return Cost(macs=4 * cost.macs, fvcore=cost.fvcore + 3 * cost.macs, elementwise=each * cost.elementwise)
