"""Pick modules by name pattern, class or predicate."""

import fnmatch
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from attnzoo.injection.adapters import is_wrapper
from attnzoo.injection.attachment import CHILD
from attnzoo.messages import first_few, suggest

_Rule = str | type[nn.Module] | Callable[..., bool]
Selector = _Rule | Iterable[_Rule]


def select(model: nn.Module, selector: Selector | None, argument: str) -> list[str]:
    """The paths of the host modules that match, in model order. Every rule must match something."""
    if selector is None:
        return []
    modules = {path: module for path, module in model.named_modules() if CHILD not in path.split(".")}
    rules = [selector] if isinstance(selector, str) or not isinstance(selector, Iterable) else list(selector)
    if isinstance(selector, nn.Module):
        rules = [selector]
    if not rules and argument == "targets":
        raise ValueError("targets is empty. Name some modules, or leave it out to take every site.")
    matched: set[str] = set()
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
        matched |= {_outermost_wrapper(path, modules) for path in found} if argument == "targets" else found
    return [path for path in modules if path in matched]


def lineage(path: str) -> Iterator[str]:
    """`path`, then each module above it, ending with the model's own ""."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def within(path: str, roots: set[str]) -> bool:
    """Whether the module at `path` is one of `roots`, or inside one."""
    return not roots.isdisjoint(lineage(path))


def _outermost_wrapper(path: str, modules: dict[str, nn.Module]) -> str:
    return next((above for above in reversed(list(lineage(path))) if is_wrapper(modules[above])), path)


def _as_test(rule: Any, argument: str) -> Callable[[str, nn.Module], bool]:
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
