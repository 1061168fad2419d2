"""Blocks by name."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from attnzoo.blocks import BUILT_IN
from attnzoo.blocks.foreign import Blended
from attnzoo.blocks.options import RANKS, flag, positive_int, rank
from attnzoo.blocks.placement import Device
from attnzoo.blocks.stack import Stack
from attnzoo.utils.messages import unknown

Factory = Callable[..., nn.Module]
Member = str | Factory | tuple[str | Factory, Mapping[str, object]]
BlockSpec = str | Factory | Sequence[Member]
"""A name, class or factory. A list stacks them, and a pair in it gives one block options of its own."""
_FactoryT = TypeVar("_FactoryT", bound=Factory)

_TIMM = "timm:"
_COMMON_OPTIONS = ("spatial_dims", "identity", "device", "dtype")
_factories: dict[str, Factory] = dict(BUILT_IN)


@dataclass(frozen=True)
class Entry:
    """A block's factory, and the maps that its blocks take."""

    factory: Factory
    ranks: frozenset[int]
    """The values of `spatial_dims` that it can be built for."""
    spatial: bool
    """Whether it looks at neighbouring positions, and so needs a real grid and not a bare list of tokens."""


def register(name: str) -> Callable[[_FactoryT], _FactoryT]:
    """Decorate a class or function `(channels, **options) -> nn.Module` to make it a named block.

    The module must keep its input's shape. That is N × C × H × W, unless the factory has a
    `spatial_dims` parameter, which then gets 1, 2 or 3. An attribute such as `ranks = (2, 3)` says
    exactly which it takes. Set `needs_grid = False` if it never looks at neighbouring positions.
    """
    if not isinstance(name, str) or not name or ":" in name:
        raise ValueError(f'Give the block a name without a colon, as in @register("mine"); got {name!r}.')

    def add(factory: _FactoryT) -> _FactoryT:
        entry(factory)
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
    spatial_dims: int | None = None,
    identity: bool = False,
    device: Device = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> nn.Module:
    """Build a block from its name, class or factory.

    Args:
        block: A name from `list_blocks`, `timm:NAME`, a class or a factory. A list stacks several, and a pair
            `(block, options)` in it gives one of them options of its own.
        channels: The input's channels.
        spatial_dims: The number of axes after the channels. It defaults to the block's own, 2 in ours.
        identity: Whether the block starts as an exact no-op.
        device: Where its tensors are made.
        dtype: The dtype of its parameters.
        **options: The block's own options, such as `R`.

    >>> create("se", 64, R=0.25).mlp.fc1
    Linear(in_features=64, out_features=16, bias=True)
    """
    found = entry(block)
    factory = found.factory
    channels = positive_int("channels", channels)
    check_block_options(block, options)
    if members := _members(block):
        options |= {"spatial_dims": spatial_dims, "identity": identity, "device": device, "dtype": dtype}
        return Stack(channels, [create(each, channels, **options_for(each, options) | own) for each, own in members])
    accepted = _parameters(factory)
    if spatial_dims is not None and rank(spatial_dims) not in found.ranks:
        raise ValueError(
            f"Block {label(block)!r} takes {describe_ranks(found.ranks)} maps, not {spatial_dims}-D ones. "
            "A block takes other ranks through a `spatial_dims` parameter or a `ranks` attribute."
        )
    if "spatial_dims" in accepted:
        if spatial_dims is not None:
            options["spatial_dims"] = spatial_dims
        elif accepted["spatial_dims"].default is inspect.Parameter.empty:
            options["spatial_dims"] = 2 if 2 in found.ranks else min(found.ranks)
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


def entry(block: BlockSpec) -> Entry:
    """What a block declares about itself.

    >>> entry("se").spatial, entry("cbam").spatial
    (False, True)
    """
    if members := _members(block):
        entries = [entry(member) for member, _ in members]
        if not (shared := RANKS.intersection(*(each.ranks for each in entries))):
            raise ValueError(f"The blocks {label(block)} take maps of different ranks, so they cannot be stacked.")
        return Entry(Stack, shared, any(each.spatial for each in entries))
    factory = declaring = resolve(block)
    bound: dict[str, object] = {}
    if isinstance(factory, functools.partial):
        declaring, bound = factory.func, factory.keywords

    def declared(name: str, default: object) -> object:
        return getattr(factory, name, getattr(declaring, name, default))

    ranks = declared("ranks", RANKS if "spatial_dims" in _parameters(factory) else {2})
    if "spatial_dims" in bound:
        ranks = {bound["spatial_dims"]}
    if not isinstance(ranks, Collection) or not ranks or not RANKS.issuperset(ranks):
        raise ValueError(f"ranks of block {label(block)!r} must hold some of 1, 2 and 3, as in (2, 3); got {ranks!r}.")
    return Entry(factory, frozenset(ranks), bool(declared("needs_2d", declared("needs_grid", True))))


def describe_ranks(ranks: Iterable[int]) -> str:
    """The ranks in words.

    >>> describe_ranks({3, 1, 2})
    '1-D, 2-D or 3-D'
    """
    *others, last = (f"{each}-D" for each in sorted(ranks))
    return f"{', '.join(others)} or {last}" if others else last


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
    for member, _ in _members(block):
        require_registered(member, user)
    if isinstance(block, str) and ":" not in block and block not in _factories:
        raise ValueError(f"{user} uses the block {block!r}. First import the code that registers it (or use --import).")


def name_of(block: BlockSpec) -> str | list[tuple[str, dict[str, Any]]] | None:
    """The name under which `block` is registered, if any. For a list, each member's name and options."""
    if members := _members(block):
        named = [(name, options) for member, options in members if isinstance(name := name_of(member), str)]
        return named if len(named) == len(members) else None
    if isinstance(block, str):
        return block
    return next((name for name, factory in _factories.items() if factory is block), None)


def label(block: BlockSpec) -> str:
    """What to call `block` in a message or table."""
    if members := _members(block):
        return "+".join(label(member) for member, _ in members)
    return str(name_of(block) or getattr(block, "__name__", type(block).__name__))


def options_of(block: BlockSpec) -> dict[str, object]:
    """A block's own options, with their defaults."""
    if members := _members(block):
        return {name: value for member, own in members for name, value in options_of(member).items() if name not in own}
    parameters = list(_parameters(resolve(block)).values())[1:]
    return {
        option.name: option.default
        for option in parameters
        if option.name not in _COMMON_OPTIONS and option.default is not option.empty
    }


def options_for(block: BlockSpec, options: Mapping[str, object]) -> dict[str, Any]:
    """Those of a stack's `options` that its member `block` takes."""
    return {
        name: value for name, value in options.items() if name in _COMMON_OPTIONS or name in _parameters(resolve(block))
    }


def check_block_options(block: BlockSpec, given: Iterable[str], also: Iterable[str] = ()) -> None:
    """Raise if `block` is unknown or lacks one of the `given` options."""
    if not (members := _members(block)):
        check_options(resolve(block), given, f"block {label(block)!r}", skip=1, also=(*_COMMON_OPTIONS, *also))
        return
    for member, own in members:
        check_block_options(member, own)
    known = [name for member, _ in members for name in list(_parameters(resolve(member)))[1:]]
    check_options(lambda: None, given, f"blocks {label(block)!r}", also=(*known, *_COMMON_OPTIONS, *also))


def check_options(
    function: Callable[..., object], given: Iterable[str], owner: str, skip: int = 0, also: Iterable[str] = ()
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


def _members(block: BlockSpec | None) -> list[tuple[str | Factory, dict[str, Any]]]:
    """Each block of a list with its own options, or nothing for a single block."""
    if not isinstance(block, list | tuple):
        return []
    pairs = [member if isinstance(member, list | tuple) else (member, {}) for member in block]
    if not pairs or not all(len(pair) == 2 and isinstance(pair[1], Mapping) for pair in pairs):
        raise ValueError(f'A list of blocks looks like ["se", ("rema", {{"R": 0.5}})], got {block!r}.')
    return [(member, dict(options)) for member, options in pairs]


def _parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _origin(factory: Factory) -> str:
    return f"{getattr(factory, '__module__', '')}.{getattr(factory, '__qualname__', repr(factory))}"


def _timm_layer(name: str) -> Factory:
    from timm.layers import get_attn

    with contextlib.suppress(AssertionError):  # how timm reports an unknown name
        if layer := get_attn(name):
            return layer
    raise ValueError(f"timm has no attention layer {name!r}. Its names include se, ese, eca, ge, gc, cbam and nl.")
