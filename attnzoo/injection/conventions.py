"""Which arguments of a module are masks, and what their values mean."""

import enum
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnzoo import compat

STOCK = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, nn.TransformerEncoder)
OTHER_SEQUENCE = {"key", "key_value_states", "encoder_hidden_states", "context", "memory"}
"""Names under which cross-attention gets its keys."""

# Additive masks use -inf, the lowest float or -10000. No position bias comes near.
_HIDDEN_BELOW = -1000
_LOOSE_NAMES = {"mask", "attn_mask", "src_mask", "tgt_mask", "padding_mask"}
_TWO_STREAMS = {"decoder_attention_mask", "pixel_values"}


class Kind(enum.Enum):
    """How to read a mask. In all of them, a float that is added to the scores is negative where it hides."""

    PADDING = "torch's key_padding_mask: N × L, True hides"
    PAIRS = "torch's attn_mask: L × L or (N · heads) × L × L, True hides"
    KEEP = "transformers' attention_mask: N × L, or with axes for heads and queries; 0 hides"
    FUSED = "for scaled_dot_product_attention, where False hides, if it has an axis for the queries"
    UNKNOWN = "shaped like any of these, and True may mean either"
    CAUSAL = "the flag is_causal"

    @property
    def is_sure(self) -> bool:
        return self in (Kind.PADDING, Kind.PAIRS, Kind.KEEP)


class Mask(NamedTuple):
    kind: Kind
    value: Any
    source: str
    """Such as "tgt_mask of TransformerDecoderLayer"."""


def parameters(module: nn.Module) -> dict[str, inspect.Parameter]:
    """Those of the module's `forward`, without `self`."""
    try:
        return dict(list(inspect.signature(type(module).forward).parameters.items())[1:])
    except (AttributeError, TypeError, ValueError):  # TorchScript
        return {}


def mask_parameters(module: nn.Module) -> dict[str, Kind]:
    """The arguments that mask the module's own tokens."""
    names = parameters(module).keys()
    if names & _TWO_STREAMS or {"src", "tgt"} <= names:
        return {}  # only the parts know which mask is theirs
    is_decoder = any(name.startswith("tgt_") for name in names)
    kinds = {}
    for name in names:
        if name.startswith(("memory_", "cross_", "encoder_")) or (is_decoder and name.startswith("src_")):
            continue
        if name.endswith("key_padding_mask"):
            kinds[name] = Kind.PADDING
        elif name == "attention_mask":
            kinds[name] = Kind.KEEP
        elif name in ("is_causal", "tgt_is_causal"):
            kinds[name] = Kind.CAUSAL
        elif name in _LOOSE_NAMES:
            fused = name != "padding_mask" and _calls_fused_attention(module)
            kinds[name] = Kind.PAIRS if isinstance(module, STOCK) else Kind.FUSED if fused else Kind.UNKNOWN
    return kinds


def _calls_fused_attention(module: nn.Module) -> bool:
    codes = (getattr(inspect.unwrap(type(part).forward), "__code__", None) for part in module.modules())
    return any(code is not None and "scaled_dot_product_attention" in code.co_names for code in codes)


def real_positions(masks: tuple[Mask, ...], batch: int, length: int, device: torch.device) -> Tensor | None:
    """N × L, False at padding, or None if no mask is about such tokens. Raises if one hides the future."""
    real = None
    for mask in masks:
        if mask.kind is Kind.CAUSAL:
            raise RuntimeError(_would_leak(mask.source))
        if (pairs := _as_pairs(mask, batch, length, device)) is None:
            continue
        visible = _visible(mask.kind, pairs, has_queries=len(mask.value.shape) > 2)
        seen = None if visible is None else visible.any(2).any(1)
        if pairs.shape[2] > 1:
            one_way = _is_triangular(pairs) if visible is None or seen is None else _is_one_way(visible, seen)
            if torch.compiler.is_compiling():
                compat.assert_in_graph(~one_way, _would_leak(mask.source))
            elif not torch.jit.is_tracing() and one_way:
                raise RuntimeError(_would_leak(mask.source))
        if seen is not None:
            real = seen if real is None else real & seen
    return None if real is None else real.to(device).expand(batch, length)


def _as_pairs(mask: Mask, batch: int, length: int, device: torch.device) -> Tensor | None:
    """The mask with axes for samples, heads, queries and keys, if it fits."""
    kind, value = mask.kind, mask.value
    if hasattr(value, "mask_mod"):
        from torch.nn.attention.flex_attention import create_mask  # imports the compiler

        samples, heads, queries, keys = value.shape
        value = create_mask(value.mask_mod, samples, heads, queries, keys, device)
    if not isinstance(value, Tensor):
        if kind.is_sure:
            raise TypeError(f"Injected blocks cannot read {mask.source}, a {type(value).__name__}. Pass a tensor.")
        return None
    if not 1 <= value.ndim <= 4 or value.shape[-1] != length:
        return None
    if value.ndim <= 2:
        by_query = kind is Kind.PAIRS or (not kind.is_sure and value.ndim == 2 and value.shape[0] == length > 2)
        value = value.reshape(1, 1, -1, length) if by_query else value.reshape(-1, 1, 1, length)
    elif value.ndim == 3:
        by_head = kind is Kind.PAIRS and value.shape[0] % batch == 0
        value = value.unflatten(0, (batch, -1)) if by_head else value.unsqueeze(1)
    fits = (value.shape[0] == batch or value.shape[0] == 1) and (value.shape[2] == length or value.shape[2] == 1)
    return value if fits else None


def _visible(kind: Kind, pairs: Tensor, has_queries: bool) -> Tensor | None:
    """True where a query may attend to a key. None if that cannot be told."""
    if pairs.is_floating_point():
        visible = pairs > _HIDDEN_BELOW
        if kind is not Kind.KEEP:
            return visible
        ones, zeros = pairs == 1, pairs == 0
        return visible & ~(zeros & ones.any() & (ones | zeros).all())
    if kind is Kind.KEEP or (kind is Kind.FUSED and has_queries):
        return pairs != 0
    return pairs == 0 if kind.is_sure else None


def _is_one_way(visible: Tensor, real: Tensor) -> Tensor:
    """Whether, among real tokens, some see others that do not see them, and always in one direction."""
    unreturned = visible & ~visible.mT & real[:, None, :, None]
    return unreturned.tril().any() ^ unreturned.triu().any()


def _is_triangular(pairs: Tensor) -> Tensor:
    differs = pairs != pairs[..., :1, -1:]
    return ~differs.triu(1).any() & differs[..., 1:, 1:].tril(-1).any()


def _would_leak(source: str) -> str:
    return (
        f"The argument {source} is causal, and an injected block would leak the future by pooling over positions. "
        "Inject with exclude= naming the causal part, or with this mask in example_input=."
    )
