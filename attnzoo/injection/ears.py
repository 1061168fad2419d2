"""Which modules know the masks at a site, and which of their arguments those are."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from attnzoo.injection import polarity
from attnzoo.injection.conventions import KINDS, Kind, Mask
from attnzoo.injection.places import Place

EARS = "_attnzoo_ears"

_STOCK = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, nn.TransformerEncoder)
_OTHER_SEQUENCE = {"key", "key_value_states", "encoder_hidden_states", "context", "memory"}
"""Names under which cross-attention gets its keys."""
_PAIR_NAMES = {"mask", "attn_mask", "src_mask", "tgt_mask"}
_TOKEN_NAMES = {"padding_mask", "pad_mask", "key_mask", "token_mask", "x_mask"}
_KNOWN_NAMES = {
    "attention_mask": Kind.KEEP,
    "is_causal": Kind.CAUSAL,
    "tgt_is_causal": Kind.CAUSAL,
    "cu_seqlens": Kind.BOUNDS,
    "cu_seq_lens_q": Kind.BOUNDS,
}
_AMONG_KEYWORDS = ("is_causal", "cu_seq_lens_q")
_TWO_STREAMS = {"decoder_attention_mask", "pixel_values"}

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
    learnt: dict[str, str] = field(default_factory=dict, compare=False)
    """The name of the `Kind` that each form of an unconventional mask turned out to be."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"learnt": {}, **state})

    def hear(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outer: Heard) -> Heard:
        """What holds inside `module`, if `outer` holds around it."""

        def given(argument: _Argument) -> object:
            name, position = argument
            return args[position] if position is not None and position < len(args) else kwargs.get(name)

        masks, declared, sure = [], False, False
        for argument, name in self.masks:
            kind, value = KINDS[name], given(argument)
            declared, sure = declared or kind not in (Kind.CAUSAL, Kind.BOUNDS), sure or kind.is_sure
            if value is not None and value is not False:
                masks.append(Mask(kind, value, f"{argument[0]} of {type(module).__name__}"))
        for argument in self.sequences[1:]:
            other = given(argument)
            if other is not None and other is not given(self.sequences[0]) and (self.masks_keys or not masks):
                return outer
        for index, mask in enumerate(masks):
            if isinstance(mask.value, torch.fx.Proxy):
                if mask.kind.is_sure or mask.value.node.op == "placeholder":
                    _refuse_mask(mask.value, mask.source)
            elif mask.is_unconventional:
                call = polarity.Call(module, args, kwargs, given(self.sequences[0]))
                masks[index] = polarity.settled(mask, call, self.learnt)
        if sure or (declared and not masks):
            return Heard(tuple(masks), isinstance(module, _STOCK))
        return Heard((*outer.masks, *masks), outer.in_stock_layer)


@torch.fx.has_side_effect
def _refuse_mask(mask: object, source: str) -> None:
    """torch.fx dissolves the listener, and cannot know whether the argument will be None."""
    if mask is not None and mask is not False:
        raise RuntimeError(f"Blocks in a torch.fx graph cannot follow {source}. Use torch.export or torch.compile.")


torch.fx.wrap("_refuse_mask")


def listen(model: nn.Module, places: Iterable[Place]) -> list[nn.Module]:
    """Give ears to the modules that know the masks at `places`. Their `forward` must go through `masks.run`."""
    tells_parent: dict[nn.Module, bool] = {}
    for place in places:
        if not place.is_2d:
            for module, tells in _listeners(model, place.path):
                tells_parent[module] = tells or tells_parent.get(module, False)
    for module, tells in tells_parent.items():
        earlier = module.__dict__.get(EARS)
        module.__dict__[EARS] = _ears(module, tells or (earlier is not None and earlier.tells_parent))
    return list(tells_parent)


def _listeners(model: nn.Module, path: str) -> Iterator[tuple[nn.Module, bool]]:
    """From the carrier upwards, until a module or one of its parts takes a mask by a known convention."""
    names = path.split(".") if path else []
    above = [model.get_submodule(".".join(names[:depth])) for depth in range(max(len(names), 1))]
    searched = None
    for module in reversed(above):
        if not _is_callable(module):
            continue
        kinds = _mask_parameters(module).values()
        sure = any(kind.is_sure for kind in kinds)
        parts = [] if isinstance(module, _STOCK) else list(_speakers(module, searched, only_stock=sure))
        yield from ((part, True) for part in parts)
        if kinds or parts:
            yield module, False
        may_cross = not isinstance(module, _STOCK) and _parameters(module).keys() & _OTHER_SEQUENCE
        if (sure and not may_cross) or (parts and not sure):
            return
        searched = module


def _speakers(module: nn.Module, searched: nn.Module | None, only_stock: bool) -> Iterator[nn.Module]:
    """The outermost parts whose masks follow a convention, whatever `module` calls them, and the way there."""
    for child in module.children():
        if child is searched or not child._modules:
            continue
        sure = any(kind.is_sure for kind in _mask_parameters(child).values())
        if sure and (isinstance(child, _STOCK) or not only_stock):
            yield child
        elif inner := list(_speakers(child, searched, only_stock)):
            yield from [*inner, child] if _is_callable(child) else inner


def _is_callable(module: nn.Module) -> bool:
    return getattr(type(module), "_unguarded", type(module)).forward is not nn.Module.forward


def _ears(module: nn.Module, tells_parent: bool) -> Ears:
    declared = _parameters(module)
    arguments = {
        name: (name, position if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else None)
        for position, (name, parameter) in enumerate(declared.items())
    }
    kinds = _mask_parameters(module)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values()):
        kinds |= {name: _KNOWN_NAMES[name] for name in _AMONG_KEYWORDS}
    others = [] if "tgt" in arguments else [name for name in arguments if name in _OTHER_SEQUENCE]
    return Ears(
        masks=tuple((arguments.get(name, (name, None)), kind.name) for name, kind in kinds.items()),
        sequences=tuple(arguments[name] for name in [*list(arguments)[:1], *others]),
        masks_keys=not any(name.startswith(("memory_", "encoder_", "cross_")) and "mask" in name for name in arguments),
        tells_parent=tells_parent,
    )


def _parameters(module: nn.Module) -> dict[str, inspect.Parameter]:
    """Those of the module's `forward`, without `self`."""
    try:
        return dict(list(inspect.signature(type(module).forward).parameters.items())[1:])
    except (AttributeError, TypeError, ValueError):  # TorchScript
        return {}


def _mask_parameters(module: nn.Module) -> dict[str, Kind]:
    """The arguments that mask the module's own tokens."""
    names = _parameters(module).keys()
    if names & _TWO_STREAMS or {"src", "tgt"} <= names:
        return {}  # only the parts know which mask is theirs
    is_decoder = any(name.startswith("tgt_") for name in names)
    others = ("memory_", "cross_", "encoder_", *(["src_"] if is_decoder else []))
    return {name: kind for name in names if not name.startswith(others) and (kind := _kind(module, name))}


def _kind(module: nn.Module, name: str) -> Kind | None:
    if name.endswith("key_padding_mask"):
        return Kind.PADDING
    if name not in _PAIR_NAMES:
        return Kind.UNKNOWN if name in _TOKEN_NAMES else _KNOWN_NAMES.get(name)
    if isinstance(module, _STOCK):
        return Kind.PAIRS
    return Kind.FUSED if _calls_fused_attention(module) else Kind.UNKNOWN


def _calls_fused_attention(module: nn.Module) -> bool:
    codes = (getattr(inspect.unwrap(type(part).forward), "__code__", None) for part in module.modules())
    return any(code is not None and "scaled_dot_product_attention" in code.co_names for code in codes)
