"""What the values of a mask mean: which tokens are padding, and which belong to one sequence."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from attnzoo import compat

# Additive masks use -inf, the lowest float or -10000. No position bias comes near.
_HIDDEN_BELOW = -1000


class Kind(enum.Enum):
    """How to read a mask. In all of them, a float that is added to the scores is negative where it hides."""

    PADDING = "torch's key_padding_mask: N × L, True hides"
    PAIRS = "torch's attn_mask: L × L or (N · heads) × L × L, True hides"
    KEEP = "transformers' attention_mask: N × L, or with axes for heads and queries; 0 hides"
    FUSED = "for scaled_dot_product_attention, where False hides, if it has an axis for the queries"
    UNKNOWN = "shaped like any of these, and True may mean either"
    OTHER = "shaped like any of these, but neither True nor False keeps a token out of the host's result"
    CAUSAL = "the flag is_causal"
    BOUNDS = "FlashAttention's cu_seqlens: where each sequence of one packed row begins, and the last one ends"

    @property
    def is_sure(self) -> bool:
        return self in (Kind.PADDING, Kind.PAIRS, Kind.KEEP)


KINDS = {kind.name: kind for kind in Kind}


class Mask(NamedTuple):
    kind: Kind
    value: object
    source: str
    """Such as "tgt_mask of TransformerDecoderLayer"."""

    @property
    def is_unconventional(self) -> bool:
        """Whether it is a tensor whose name does not tell what True means."""
        if not isinstance(self.value, Tensor):
            return False
        return self.kind is Kind.UNKNOWN or (self.kind is Kind.FUSED and self.value.ndim <= 2)


def real_positions(masks: tuple[Mask, ...], batch: int, length: int, device: torch.device) -> Tensor | None:
    """N × L, or None if no mask is about such tokens. Raises if one hides the future.

    It is False at padding. If a row holds several sequences it is 0 there, and elsewhere each sequence's own number.
    """
    found = [sequences(mask, batch, length, device) for mask in masks]
    known = [numbers.to(device).expand(batch, length) for numbers in found if numbers is not None]
    real = known[0] if known else None
    for other in known[1:]:
        assert real is not None
        both = (real != 0) & (other != 0)
        real = both if real.dtype == other.dtype == torch.bool else (real * (length + 1) + other) * both
    for mask in masks:
        if mask.is_unconventional and not any(other.kind.is_sure for other in masks):
            _refuse_unread(mask, batch, length, device)
    return real


def sequences(mask: Mask, batch: int, length: int, device: torch.device) -> Tensor | None:
    """`real_positions` by one mask, with 1 or N rows."""
    if mask.kind is Kind.CAUSAL:
        raise RuntimeError(_would_leak(mask.source))
    if mask.kind is Kind.BOUNDS:
        return _between_bounds(mask, length) if batch == 1 else None
    if (pairs := _as_pairs(mask, batch, length, device)) is None:
        return None
    if pairs.stride(3) == 0:  # all keys alike, as transformers writes "no padding" when it is compiled or exported
        return None
    visible = _visible(mask, pairs)
    if pairs.shape[2] == 1:
        return None if visible is None else visible.any(2).any(1)
    if visible is None:
        _refuse(is_triangular(pairs), _would_leak(mask.source))
        return None
    seen = _seen(visible.any(1))
    _refuse(_is_one_way(visible, seen), _would_leak(mask.source))
    ends = _ends(visible.any(1), seen)
    return (1 + ends.cumsum(1) - ends.long()) * seen if _is_packed(ends.sum(1).max() > 1, mask) else seen


def flags(value: Tensor) -> Tensor:
    """Where a mask is True, or 1."""
    return value == 1 if value.is_floating_point() else value != 0


def _as_pairs(mask: Mask, batch: int, length: int, device: torch.device) -> Tensor | None:
    """The mask with axes for samples, heads, queries and keys, if it fits."""
    kind, value = mask.kind, mask.value
    if hasattr(value, "mask_mod") and hasattr(value, "shape"):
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
        is_square = value.ndim == 2 and value.shape[0] == length > 2
        by_query = kind is Kind.PAIRS or (is_square and not (kind.is_sure and batch == length))
        value = value.reshape(1, 1, -1, length) if by_query else value.reshape(-1, 1, 1, length)
    elif value.ndim == 3:
        by_head = kind is Kind.PAIRS and value.shape[0] % batch == 0
        value = value.unflatten(0, (batch, -1)) if by_head else value.unsqueeze(1)
    fits = (value.shape[0] == batch or value.shape[0] == 1) and (value.shape[2] == length or value.shape[2] == 1)
    return value if fits else None


def _visible(mask: Mask, pairs: Tensor) -> Tensor | None:
    """True where a query may attend to a key. None if that cannot be told."""
    if pairs.is_floating_point():
        visible = pairs > _HIDDEN_BELOW
        if mask.kind is not Kind.KEEP:
            return visible
        ones, zeros = pairs == 1, pairs == 0
        return visible & ~(zeros & ones.any() & (ones | zeros).all())
    if mask.kind is Kind.KEEP or (mask.kind is Kind.FUSED and not mask.is_unconventional):
        return pairs != 0
    return pairs == 0 if mask.kind.is_sure else None


def _seen(visible: Tensor) -> Tensor:
    """The tokens that are not padding, from N × L × L. Padding may attend to itself, to keep its softmax finite."""
    index = torch.arange(visible.shape[-1], device=visible.device)
    others = visible & (index != index[:, None])
    return others.any(1) | (visible.any(1) & ~others.any(2))


def _ends(visible: Tensor, real: Tensor) -> Tensor:
    """The real tokens that end a sequence: no attention joins them, or any before them, to a later one."""
    index = torch.arange(visible.shape[-1], device=visible.device, dtype=torch.int32)
    joined = visible & real[:, :, None] & real[:, None]
    reach = ((joined | joined.mT) * index).amax(2)
    return real & ~((reach[:, None] > index[:, None]) & (index <= index[:, None])).any(2)


def _between_bounds(mask: Mask, length: int) -> Tensor | None:
    bounds = mask.value
    if not isinstance(bounds, Tensor) or not _is_packed((bounds[-1] == length) & (bounds[1] < length), mask):
        return None
    return torch.bucketize(torch.arange(length, device=bounds.device), bounds, right=True)[None]


def _is_packed(condition: Tensor, mask: Mask) -> bool:
    if not torch.compiler.is_compiling():
        return not torch.jit.is_tracing() and bool(condition)
    message = f"Compiled blocks cannot follow the sequences that {mask.source} packs into one row."
    compat.assert_in_graph(~condition, f"{message} Pad each to a row of its own, or run the model uncompiled.")
    return False


def _refuse_unread(mask: Mask, batch: int, length: int, device: torch.device) -> None:
    """Raise if `mask` may mark padding, in a way that nothing has settled."""
    if (pairs := _as_pairs(mask._replace(kind=Kind.PADDING), batch, length, device)) is not None:
        marked = flags(pairs).any(1)
        sides = (marked.all(1), (~marked).all(1))
        _refuse(
            torch.stack([side.any(1) & ~side.all(1) for side in sides]).any(),
            f"Injected blocks cannot tell whether True in {mask.source} marks real tokens or padding. Name that "
            "argument attention_mask (True is real) or key_padding_mask (True is padding). Before compiling or "
            "exporting, one plain call with padding may settle it too.",
        )


def _refuse(condition: Tensor, message: str) -> None:
    if torch.compiler.is_compiling():
        compat.assert_in_graph(~condition, message)
    elif not torch.jit.is_tracing() and condition:
        raise RuntimeError(message)


def _is_one_way(visible: Tensor, real: Tensor) -> Tensor:
    """Whether, among real tokens, some see others that do not see them, and always in one direction."""
    unreturned = visible & ~visible.mT & real[:, None, :, None]
    return unreturned.tril().any() ^ unreturned.triu().any()


def is_triangular(pairs: Tensor) -> Tensor:
    """Whether a square mask looks causal, whatever its values mean."""
    differs = pairs != pairs[..., :1, -1:]
    return ~differs.triu(1).any() & differs[..., 1:, 1:].tril(-1).any()


def _would_leak(source: str) -> str:
    return (
        f"The argument {source} is causal, and an injected block would leak the future by pooling over positions. "
        "Inject with exclude= naming the causal part, or with this mask in example_input=."
    )
