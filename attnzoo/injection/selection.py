"""Pick modules by name pattern, class or predicate."""

import fnmatch
import inspect
from collections.abc import Callable, Iterable

from torch import nn

from attnzoo.injection.adapters import is_wrapper
from attnzoo.injection.attachment import CHILD
from attnzoo.injection.paths import is_outermost, lineage
from attnzoo.utils.messages import first_few, suggest

_Rule = str | type[nn.Module] | Callable[..., bool]
Selector = _Rule | Iterable[_Rule]


def select(model: nn.Module, selector: Selector | None, argument: str) -> list[str]:
    """The paths of the host modules that match, in model order. Every rule must match something."""
    modules = _host_modules(model)
    matched = set().union(*_matches(modules, selector, argument))
    return [path for path in modules if path in matched]


def select_outermost(model: nn.Module, selector: Selector) -> list[str]:
    """Likewise, without what a rule matches inside its own matches, as "layer*" does."""
    modules = _host_modules(model)
    matched = {path for found in _matches(modules, selector, "targets") for path in found if is_outermost(path, found)}
    return [path for path in modules if path in matched]


def select_with_blocks(model: nn.Module, selector: Selector) -> set[str]:
    """The paths that match, among the host's modules and the injected blocks themselves."""
    inside = f".{CHILD}.block."
    modules = {path: module for path, module in model.named_modules() if inside not in f".{path}"}
    return set().union(*_matches(modules, selector, "targets"))


def _host_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module in model.named_modules() if CHILD not in path.split(".")}


def _matches(modules: dict[str, nn.Module], selector: Selector | None, argument: str) -> list[set[str]]:
    """What each rule matches."""
    if selector is None:
        return []
    is_one_rule = isinstance(selector, str | nn.Module) or not isinstance(selector, Iterable)
    rules = [selector] if is_one_rule else list(selector)  # type: ignore[arg-type]
    if not rules and argument == "targets":
        raise ValueError("targets is empty. Name some modules, or leave it out to take every site.")
    matches = []
    for rule in rules:
        test = _as_test(rule, argument)
        found = {path for path, module in modules.items() if test(path, module)}
        if not found:
            shown = repr(rule) if isinstance(rule, str) else getattr(rule, "__name__", repr(rule))
            hint = suggest(rule, modules) if isinstance(rule, str) else ""
            raise ValueError(
                f"{argument}={shown} matches no module.{hint} Patterns match whole names from "
                f"model.named_modules(), with * for any text; here: {first_few(filter(None, modules), 6)}."
            )
        # A name or class from inside an adapted layer stands for that layer.
        matches.append({_outermost_wrapper(path, modules) for path in found} if argument == "targets" else found)
    return matches


def _outermost_wrapper(path: str, modules: dict[str, nn.Module]) -> str:
    return next((above for above in reversed(list(lineage(path))) if is_wrapper(modules[above])), path)


def _as_test(rule: object, argument: str) -> Callable[[str, nn.Module], bool]:
    if isinstance(rule, str):
        return lambda path, _: fnmatch.fnmatchcase(path, rule)
    if isinstance(rule, type):
        return lambda _, module: isinstance(module, rule)
    if isinstance(rule, nn.Module):
        return lambda _, module: module is rule
    if callable(rule):
        try:
            inspect.signature(rule).bind("", None)
        except TypeError:
            raise TypeError(f"A predicate in {argument} must take (name, module).") from None
        return rule
    raise TypeError(f"{argument} takes name patterns, classes or a predicate, got {rule!r}.")
