"""Blocks by name."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from attnzoo.blocks import BUILT_IN
from attnzoo.blocks.base import Device, flag, positive_int
from attnzoo.blocks.foreign import Blended
from attnzoo.messages import unknown

Factory = Callable[..., nn.Module]
BlockSpec = str | Factory
_FactoryT = TypeVar("_FactoryT", bound=Factory)

_TIMM = "timm:"
_COMMON_OPTIONS = ("identity", "device", "dtype")
_factories: dict[str, Factory] = dict(BUILT_IN)


def register(name: str) -> Callable[[_FactoryT], _FactoryT]:
    """Decorate a class or function `(channels, **options) -> nn.Module` to make it a named block.

    The module must map N × C × H × W to the same shape. Set `needs_2d = False` on it if it also
    suits tokens, which it then gets as N × C × L × 1.
    """
    if not isinstance(name, str) or not name or ":" in name:
        raise ValueError(f'Give the block a name without a colon, as in @register("mine"); got {name!r}.')

    def add(factory: _FactoryT) -> _FactoryT:
        # Running a notebook cell again defines the same block again.
        if name in _factories and _origin(_factories[name]) != _origin(factory):
            raise ValueError(f"{name!r} already names {_origin(_factories[name])}. Choose another name.")
        _factories[name] = factory
        return factory

    return add


def list_blocks() -> list[str]:
    """The names that `create` and `inject` take, besides `timm:NAME`."""
    return sorted(_factories)


def create(
    block: BlockSpec,
    channels: int,
    *,
    identity: bool = False,
    device: Device = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> nn.Module:
    """Build a block from its name, class or factory. With `identity=True` it starts as a no-op.

    >>> create("se", 64, R=0.25).mlp.fc1
    Linear(in_features=64, out_features=16, bias=True)
    """
    factory = resolve(block)
    channels = positive_int("channels", channels)
    check_block_options(block, options)
    accepted = _parameters(factory)
    if flag("identity", identity) and "identity" in accepted:
        options["identity"] = True
    if "device" in accepted and "dtype" in accepted:
        module = factory(channels, **options, device=device, dtype=dtype)
    else:
        with contextlib.nullcontext() if device is None else torch.device(device):
            module = factory(channels, **options)
        if not isinstance(module, nn.Module):
            raise TypeError(f"Block {label(block)!r} must build an nn.Module, got {type(module).__name__}.")
        module = module.to(device=device, dtype=dtype)
    if identity and "identity" not in accepted:
        return Blended(channels, module, device=device, dtype=dtype)
    return module


def resolve(block: BlockSpec) -> Factory:
    """The class or function behind a name."""
    if isinstance(block, str):
        if block.startswith(_TIMM):
            return _timm_layer(block.removeprefix(_TIMM))
        if block not in _factories:
            raise ValueError(unknown("block", block, list_blocks()))
        return _factories[block]
    if isinstance(block, nn.Module) or not callable(block):
        raise TypeError(
            f"Pass a block's name, class or factory, not a {type(block).__name__} instance: "
            "each site needs its own copy, built for its channels."
        )
    return block


def require_registered(block: BlockSpec | None, user: str) -> None:
    """Raise if the file `user` names a block that nothing here has registered."""
    if isinstance(block, str) and ":" not in block and block not in _factories:
        raise ValueError(f"{user} uses the block {block!r}. First import the code that registers it (or use --import).")


def name_of(block: BlockSpec) -> str | None:
    """The name under which `block` is registered, if any."""
    if isinstance(block, str):
        return block
    return next((name for name, factory in _factories.items() if factory is block), None)


def label(block: BlockSpec) -> str:
    """What to call `block` in a message or table."""
    return name_of(block) or getattr(block, "__name__", type(block).__name__)


def options_of(block: BlockSpec) -> dict[str, Any]:
    """A block's own options, with their defaults."""
    parameters = list(_parameters(resolve(block)).values())[1:]
    return {
        option.name: option.default
        for option in parameters
        if option.name not in _COMMON_OPTIONS and option.default is not option.empty
    }


def check_block_options(block: BlockSpec, given: Iterable[str], also: Iterable[str] = ()) -> None:
    """Raise if `block` is unknown or lacks one of the `given` options."""
    check_options(resolve(block), given, f"block {label(block)!r}", skip=1, also=(*_COMMON_OPTIONS, *also))


def check_options(
    function: Callable[..., Any], given: Iterable[str], owner: str, skip: int = 0, also: Iterable[str] = ()
) -> None:
    """Raise, naming the nearest option, if `function` does not take one of `given`."""
    parameters = list(_parameters(function).values())
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        if not getattr(function, "__module__", "").startswith("timm."):  # timm's layers drop what they don't know
            return
        parameters.pop()
    known = dict.fromkeys([*(parameter.name for parameter in parameters[skip:]), *also])
    for name in given:
        if name not in known:
            raise TypeError(f"In {owner}: {unknown('option', name, known)}")


def _parameters(function: Callable[..., Any]) -> Any:
    return inspect.signature(function).parameters


def _origin(factory: Factory) -> str:
    return f"{getattr(factory, '__module__', '')}.{getattr(factory, '__qualname__', repr(factory))}"


def _timm_layer(name: str) -> Factory:
    from timm.layers import get_attn

    with contextlib.suppress(AssertionError):  # how timm reports an unknown name
        if layer := get_attn(name):
            return layer
    raise ValueError(f"timm has no attention layer {name!r}. Its names include se, ese, eca, ge, gc, cbam and nl.")
