"""The largest elastic ratio whose cost fits a share of the host's."""

import bisect
import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from attnzoo import registry
from attnzoo.blocks.options import positive_number
from attnzoo.injection.inject import SkippedSitesWarning, inject
from attnzoo.profiling.cost import Profile
from attnzoo.profiling.count import profile
from attnzoo.registry import BlockSpec
from attnzoo.tracing.shadow import unwrap, weightless_copy
from attnzoo.utils.messages import unknown
from attnzoo.utils.tables import count

Budget = Mapping[str, float]

_COSTS = {"macs": "MACs", "params": "parameters"}
# Every number of three figures from 0.0001 to 999.
_RATIOS = [float(f"{figures}e{power}") for power in range(-6, 1) for figures in range(100, 1000)]
# A channel gate takes hardly any MACs, so a limit on those alone would let it outgrow its host many times over.
_WIDEST_BY_MACS = 4.0


def check_budget(budget: Budget, options: Mapping[str, object]) -> None:
    """Raise unless `budget` maps costs to shares, and is free to choose R."""
    if not isinstance(budget, Mapping) or not budget:
        raise TypeError(f'budget takes shares of the host\'s cost, such as {{"macs": 0.25}}; got {budget!r}.')
    for cost, share in budget.items():
        if cost not in _COSTS:
            raise ValueError(unknown("cost", cost, _COSTS))
        positive_number(f"The budget's share of {cost}", share)
    if "R" in options:
        raise ValueError("A budget chooses R. Give one of them.")


def is_elastic(block: BlockSpec) -> bool:
    return "R" in registry.options_of(block)


def fits(cost: Profile, host: Profile, budget: Budget) -> bool:
    return all(_added(cost, host, name) <= share * getattr(host, name) for name, share in budget.items())


def count_on(model: nn.Module, example_input: object) -> Profile:
    """`profile`, for an input in the form that `inject` takes."""
    return profile(model) if example_input is None else profile(model, example_input)


def needs_weights(model: nn.Module, example_input: object) -> bool:
    """Whether the model can be counted only by a real run, because it branches on values or is quantised."""
    try:
        count_on(weightless_copy(model), example_input)
    except ValueError:
        return True
    return False


def fit_budget(model: nn.Module, block: BlockSpec, budget: Budget, **keywords: Any) -> dict[str, float]:
    """`widest` for an injection with these `keywords`. It is tried on copies, without weights if possible."""
    check_budget(budget, keywords)
    host, example_input = unwrap(model), keywords.get("example_input")
    duplicate = copy.deepcopy if needs_weights(host, example_input) else weightless_copy

    def cost_with(**ratio: Any) -> Profile:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SkippedSitesWarning)  # the real injection gives it
            twin = inject(duplicate(host), block, **keywords, **ratio)
        return count_on(twin, example_input)

    return widest(block, cost_with, count_on(host, example_input), budget)


def widest(block: BlockSpec, cost_with: Callable[..., Profile], host: Profile, budget: Budget) -> dict[str, float]:
    """The option `R` with the largest value that fits, or no option for a block that has no R and fits.

    `cost_with(**option)` counts the whole model. If nothing fits, the error gives the smallest cost.
    """
    elastic = is_elastic(block)
    least = cost_with(R=_RATIOS[0]) if elastic else cost_with()
    if not fits(least, host, budget):
        over = [
            f"{count(_added(least, host, name))} {_COSTS[name]}, which is "
            f"{_added(least, host, name) / max(getattr(host, name), 1):.3g} of the host's, and the budget is {share:g}"
            for name, share in budget.items()
            if not fits(least, host, {name: share})
        ]
        raise ValueError(
            f"{registry.label(block)!r} does not fit the budget. The smallest possible cost is {'; and '.join(over)}. "
            "Raise the budget, or choose fewer sites or another block."
        )
    if not elastic:
        return {}
    ratios = [R for R in _RATIOS if "params" in budget or R <= _WIDEST_BY_MACS]
    too_wide = bisect.bisect_left(ratios, True, lo=1, key=lambda R: not fits(cost_with(R=R), host, budget))
    return {"R": ratios[too_wide - 1]}


def _added(cost: Profile, host: Profile, name: str) -> int:
    return getattr(cost, name) - getattr(host, name)
