"""Tell blocks on tokens, at run time, the size of the map that those tokens came from."""

import collections
import threading
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from attnzoo import compat
from attnzoo.injection.places import Grid

_Shape = tuple[int, ...]
_MOST_UNDER_WAY = 32
_MOST_BEFORE_BACKWARD = 4096


class _Moment(NamedTuple):
    node: int
    """The number of the first autograd node for which it holds."""
    thread: int
    shapes: tuple[_Shape, ...]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.shapes: tuple[_Shape, ...] = ()
        """More than one if the host embeds several images before it runs a site."""
        self.were_used = True
        self.repeated_by: int | None = None
        """The node in whose backward the source last ran."""


class _Memory:
    """The sizes seen so far. Checkpointing repeats a block during backward, after other sizes may have passed."""

    def __init__(self) -> None:
        self.thread = _Thread()
        self.latest: tuple[_Shape, ...] = ()
        self.history: collections.deque[_Moment] = collections.deque(maxlen=_MOST_BEFORE_BACKWARD)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Memory, ()

    def __deepcopy__(self, memo: dict[int, object]) -> "_Memory":
        return self  # a copy of only the source or only a site, as peft makes, must still meet the other

    def note(self, shape: _Shape) -> None:
        thread = self.thread
        if _is_traced():
            for owner, name, value in (
                (thread, "shapes", (shape,)),
                (thread, "were_used", True),
                (self, "latest", (shape,)),
            ):
                (compat.set_while_compiling if torch.compiler.is_compiling() else setattr)(owner, name, value)
            return
        thread.repeated_by = compat.running_node_number()
        waiting = () if thread.were_used else thread.shapes[1 - _MOST_UNDER_WAY :]
        self.latest = thread.shapes = (*waiting, shape)
        thread.were_used = False
        if thread.repeated_by is None:
            self._keep(compat.sequence_number())

    def recall(self) -> tuple[_Shape, ...]:
        thread = self.thread
        if _is_traced():
            return thread.shapes[-1:] or self.latest[-1:]  # a GPU's backward has a thread of its own
        thread.were_used = True
        if (node := compat.running_node_number()) is None:
            self._keep(compat.sequence_number() - 1)  # in case the source ran compiled
        elif node != thread.repeated_by:
            earlier = [moment for moment in reversed(self.history.copy()) if moment.node <= node]
            own = [moment for moment in earlier if moment.thread == threading.get_ident()]
            return max(own or earlier, key=lambda moment: moment.node).shapes if earlier else self.latest
        return thread.shapes

    def _keep(self, node: int) -> None:
        now = _Moment(node, threading.get_ident(), self.thread.shapes)
        last = self.history[-1] if self.history else None
        if last is None or (last.thread, last.shapes) != (now.thread, now.shapes):
            if last is not None and (last.thread, last.node) == (now.thread, node):  # no graph was built since
                self.history[-1] = now
            else:
                self.history.append(now)


class GridSource(nn.Module):
    """Watches the module that shows a map. Its sites all hold it as a child, so copies and graphs keep it shared."""

    def __init__(self) -> None:
        super().__init__()
        self.memory = _Memory()

    def start_afresh_in(self, module: nn.Module) -> None:
        """Forget earlier maps whenever `module`, which runs both the source and a site, is called."""
        if self._forget not in compat.forward_pre_hooks(module).values():
            module.register_forward_pre_hook(self._forget, prepend=True)

    def pass_over(self) -> None:
        """A site was reached, though its block is off."""
        if not _is_traced():
            self.memory.thread.were_used = True

    def _see_input(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        self._see_output(module, (), (*args, *(kwargs or {}).values()))

    def _see_output(self, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        values = output if isinstance(output, tuple | list) else (output,)
        maps = [value for value in values if isinstance(value, Tensor | torch.fx.Proxy)]
        if maps:
            _note(self, cast(Tensor, maps[0]))

    def _forget(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not _is_traced():
            self.memory.thread.shapes = ()


def source_of(module: nn.Module, from_input: bool) -> GridSource:
    """The source that watches the input or output of `module`, from now on if none did."""
    hooks = compat.forward_pre_hooks(module) if from_input else compat.forward_hooks(module)
    for hook in hooks.values():
        if is_source_hook(hook) and hook.__func__ is not GridSource._forget:  # type: ignore[attr-defined]
            return hook.__self__  # type: ignore[attr-defined]
    source = GridSource()
    if from_input:
        module.register_forward_pre_hook(source._see_input, with_kwargs=True)
    else:
        module.register_forward_hook(source._see_output)
    return source


def is_source_hook(hook: object) -> bool:
    """Whether a `GridSource` registered `hook`."""
    return isinstance(getattr(hook, "__self__", None), GridSource)


def grid_sizes(source: GridSource, grid: Grid, tokens: Tensor, site: str) -> _Shape:
    """The size along each of the grid's axes, for `tokens` of N × L × C."""
    shapes = [shape for shape in source.memory.recall() if len(shape) > max(grid.axes)]
    fitting = [sizes for shape in shapes if (sizes := grid.sizes(shape, tokens.shape[0], tokens.shape[1])) is not None]
    if fitting and all(sizes == fitting[0] for sizes in fitting[1:]):
        return fitting[0]
    name = (grid.source and grid.source.name) or "the module around it"
    if not shapes:
        problem, remedy = (
            f"{name}, which shows their map, has not run",
            "Call it first; if it was replaced, inject after that",
        )
    elif fitting:
        problem, remedy = f"{name} made several maps with that many positions", "Run each image through before the next"
    else:
        problem = f"the map of {name}, {tuple(shapes[-1])}, does not give that many"
        remedy = (
            "Turn off what drops or adds tokens, such as patch dropout, or use a block that needs no grid, such as se"
        )
    raise RuntimeError(f"The block after {site} cannot lay {tokens.shape[1]} tokens on a grid: {problem}. {remedy}.")


@torch.fx.has_side_effect
def _note(source: GridSource, x: Tensor) -> None:
    source.memory.note(tuple(x.shape))


torch.fx.wrap("_note")


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()
