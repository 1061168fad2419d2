"""Carry the masks that a host is called with down to the blocks inside it.

Modules above a site listen to their own arguments, and what they hear holds for the thread until
they return. Nothing is kept on the model, so copies, replicas and threads do not share a mask.
"""

import bisect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.injection.ears import EARS, Ears, Heard
from attnzoo.injection.ears import listen as listen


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


def run(forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`forward(module, *args, **kwargs)`, while the masks among the arguments hold."""
    ears: Ears | None = getattr(module, EARS)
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
