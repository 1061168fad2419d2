"""Carry the masks that a host is called with down to the blocks inside it.

Modules above a site listen to their own arguments, and what they hear holds for the thread until
they return. Nothing is kept on the model, so copies, replicas and threads do not share a mask.
"""

import bisect
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.injection.conventions import OTHER_SEQUENCE, STOCK, Kind, Mask, mask_parameters, parameters
from attnzoo.injection.places import Place

_EARS = "_attnzoo_ears"
_Argument = tuple[str, int | None]
"""A name, and a position unless it is a keyword only."""


class Heard(NamedTuple):
    """What holds for the tokens that pass through a module."""

    masks: tuple[Mask, ...] = ()
    in_stock_layer: bool = False
    """Torch's transformer layers read two axes as one sequence, not as a batch."""


@dataclass(frozen=True)
class Ears:
    """Where one module finds its masks."""

    masks: tuple[tuple[_Argument, str], ...]
    """Each with the name of its `Kind`."""
    sequences: tuple[_Argument, ...]
    """The module's own tokens, then any that it may attend to in their place."""
    masks_keys: bool
    """Whether, given other tokens to attend to, its masks are about those."""
    tells_parent: bool
    """Whether what it heard goes on holding in the module that called it."""

    def hear(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outer: Heard) -> Heard:
        def given(argument: _Argument) -> Any:
            name, position = argument
            return args[position] if position is not None and position < len(args) else kwargs.get(name)

        masks, declared, sure = [], False, False
        for argument, name in self.masks:
            kind, value = _KINDS[name], given(argument)
            declared, sure = declared or kind is not Kind.CAUSAL, sure or kind.is_sure
            if value is not None and value is not False:
                masks.append(Mask(kind, value, f"{argument[0]} of {type(module).__name__}"))
            if isinstance(value, torch.fx.Proxy) and (kind.is_sure or value.node.op == "placeholder"):
                _refuse_mask(value, masks[-1].source)
        for argument in self.sequences[1:]:
            other = given(argument)
            if other is not None and other is not given(self.sequences[0]) and (self.masks_keys or not masks):
                return outer
        if sure or (declared and not masks):
            return Heard(tuple(masks), isinstance(module, STOCK))
        return Heard((*outer.masks, *masks), outer.in_stock_layer)


_KINDS = {kind.name: kind for kind in Kind}


@torch.fx.has_side_effect
def _refuse_mask(mask: Any, source: str) -> None:
    """torch.fx dissolves the listener, and cannot know whether the argument will be None."""
    if mask is not None and mask is not False:
        raise RuntimeError(f"Blocks in a torch.fx graph cannot follow {source}. Use torch.export or torch.compile.")


torch.fx.wrap("_refuse_mask")


def listen(model: nn.Module, places: Iterable[Place]) -> list[nn.Module]:
    """Give ears to the modules that know the masks at `places`. Their `forward` must go through `run`."""
    tells_parent: dict[nn.Module, bool] = {}
    for place in places:
        if not place.is_2d:
            for module, tells in _listeners(model, place.path):
                tells_parent[module] = tells or tells_parent.get(module, False)
    for module, tells in tells_parent.items():
        earlier = module.__dict__.get(_EARS)
        module.__dict__[_EARS] = _ears(module, tells or (earlier is not None and earlier.tells_parent))
    return list(tells_parent)


def deafen(module: nn.Module) -> None:
    """Undo `listen`."""
    module.__dict__.pop(_EARS, None)


def _listeners(model: nn.Module, path: str) -> Iterator[tuple[nn.Module, bool]]:
    """From the carrier upwards, until a module or one of its parts takes a mask by a known convention."""
    names = path.split(".") if path else []
    above = [model.get_submodule(".".join(names[:depth])) for depth in range(max(len(names), 1))]
    searched = None
    for module in reversed(above):
        if not _is_callable(module):
            continue
        kinds = mask_parameters(module).values()
        sure = any(kind.is_sure for kind in kinds)
        parts = [] if isinstance(module, STOCK) else list(_speakers(module, searched, only_stock=sure))
        yield from ((part, True) for part in parts)
        if kinds or parts:
            yield module, False
        may_cross = not isinstance(module, STOCK) and parameters(module).keys() & OTHER_SEQUENCE
        if (sure and not may_cross) or (parts and not sure):
            return
        searched = module


def _speakers(module: nn.Module, searched: nn.Module | None, only_stock: bool) -> Iterator[nn.Module]:
    """The outermost parts whose masks follow a convention, whatever `module` calls them, and the way there."""
    for child in module.children():
        if child is searched or not child._modules:
            continue
        sure = any(kind.is_sure for kind in mask_parameters(child).values())
        if sure and (isinstance(child, STOCK) or not only_stock):
            yield child
        elif inner := list(_speakers(child, searched, only_stock)):
            yield from [*inner, child] if _is_callable(child) else inner


def _is_callable(module: nn.Module) -> bool:
    return getattr(type(module), "_unguarded", type(module)).forward is not nn.Module.forward


def _ears(module: nn.Module, tells_parent: bool) -> Ears:
    declared = parameters(module)
    arguments = {
        name: (name, position if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else None)
        for position, (name, parameter) in enumerate(declared.items())
    }
    kinds = mask_parameters(module)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values()):
        kinds.setdefault("is_causal", Kind.CAUSAL)
    others = [] if "tgt" in arguments else [name for name in arguments if name in OTHER_SEQUENCE]
    return Ears(
        masks=tuple((arguments.get(name, (name, None)), kind.name) for name, kind in kinds.items()),
        sequences=tuple(arguments[name] for name in [*list(arguments)[:1], *others]),
        masks_keys=not any(name.startswith(("memory_", "encoder_", "cross_")) and "mask" in name for name in arguments),
        tells_parent=tells_parent,
    )


class _Timeline:
    """What held when, by autograd's numbering of its nodes.

    Checkpointing runs a block again during backward, when the module that heard its mask has long
    returned and other batches may have passed. The node that asks for it tells which call it repeats.
    """

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.heard: list[Heard | None] = []

    def note(self, heard: Heard | None) -> None:
        self.numbers.append(compat.sequence_number())
        self.heard.append(heard)

    def at(self, number: int) -> Heard | None:
        index = bisect.bisect_right(self.numbers, number)
        return self.heard[index - 1] if index else None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.heard: Heard | None = None
        self.timeline: _Timeline | None = None
        self.latest: _Timeline | None = None
        self.told: tuple[tuple[int, int], Heard] | None = None
        """During backward, what a part told a parent that is not being repeated."""


_thread = _Thread()
_timelines: weakref.WeakValueDictionary[int, _Timeline] = weakref.WeakValueDictionary()


def run(forward: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`forward(module, *args, **kwargs)`, while the masks among the arguments hold."""
    ears: Ears | None = module._attnzoo_ears
    if ears is None:
        return forward(module, *args, **kwargs)
    if torch.compiler.is_compiling():
        return _run(ears, forward, module, args, kwargs, _hold_in_graph)
    if _thread.heard is not None or not torch.is_grad_enabled():
        return _run(ears, forward, module, args, kwargs, _hold)
    _thread.timeline = timeline = _Timeline()
    try:
        output = _run(ears, forward, module, args, kwargs, _hold)
    finally:
        _thread.timeline = None
    if any(heard is not None and heard.masks for heard in timeline.heard):
        _timelines[id(timeline)] = _thread.latest = timeline  # `latest`, in case the output hides its tensors
        for leaf in compat.tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.grad_fn.metadata[id(timeline)] = timeline  # type: ignore[index]
    return output


def _run(
    ears: Ears,
    forward: Callable[..., Any],
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    hold: Callable[[Heard | None], None],
) -> Any:
    after = _thread.heard
    try:
        hold(ears.hear(module, args, kwargs, current()))
        output = forward(module, *args, **kwargs)
        if ears.tells_parent and after is not None:
            after = _thread.heard
        elif ears.tells_parent and not torch.compiler.is_compiling() and (node := _running_node()) is not None:
            _thread.told = (node, current())
    finally:
        hold(after)
    return output


def _hold(heard: Heard | None) -> None:
    _thread.heard = heard
    if _thread.timeline is not None:
        _thread.timeline.note(heard)


def _hold_in_graph(heard: Heard | None) -> None:
    compat.set_while_compiling(_thread, "heard", heard)


def current() -> Heard:
    """What holds at this point of a forward pass, or of its repetition."""
    if _thread.heard is not None:
        return _thread.heard
    if torch.compiler.is_compiling() or (node := _running_node()) is None:
        return Heard()
    if _thread.told is not None and _thread.told[0] == node:
        return _thread.told[1]
    timelines = [timeline for reference in _timelines.valuerefs() if (timeline := reference()) is not None]
    found = [heard for timeline in timelines if (heard := timeline.at(node[1])) is not None]
    # DataParallel's threads each count their nodes from zero.
    return max(reversed(found), key=_is_on_this_device, default=Heard())


def _running_node() -> tuple[int, int] | None:
    number = compat.running_node_number()
    return None if number is None else (compat.backward_pass_id(), number)


def _is_on_this_device(heard: Heard) -> bool:
    tensors = [mask.value for mask in heard.masks if isinstance(mask.value, Tensor)]
    return all(not mask.is_cuda or mask.device.index == torch.cuda.current_device() for mask in tensors)
