"""Run a network over an image of any size in bounded memory."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.sr.resize import Bicubic
from attnzoo.sr.upscalers import as_upscaler, evaluating, like_weights
from attnzoo.utils.devices import free_bytes

# Neighbouring tiles share this many input pixels. Each drops the outer quarter, which saw the tile's
# edge, and fades across the middle, which hides the step between two tiles' global statistics.
_OVERLAP = 48
# Tiles start on multiples of this, so that every network halves and shrinks them as it would the whole.
_GRID = 24
SMALLEST_TILE = 2 * _OVERLAP


def default_tile(scale: int) -> int:
    """The largest tile, in input pixels, that keeps the papers' networks under about 2 GB."""
    return max(SMALLEST_TILE, min(576, 1152 // scale))


def upscale(model: nn.Module, image: np.ndarray, *, tile: int | None = None, colours: int | None = None) -> np.ndarray:
    """Enlarge an H × W or H × W × C array of uint8 or uint16, and return one of the same kind.

    Args:
        model: Any module that enlarges RGB in [0, 1].
        image: Grey or RGB, each with or without alpha. Alpha is enlarged bicubically.
        tile: The most input pixels a side that the network sees at once; 0 for the whole image.
        colours: 4 if the first four channels are CMYK.
    """
    channels = image.shape[2] if getattr(image, "ndim", 0) == 3 else 1
    colours = colours or (3 if channels >= 3 else 1)
    if not isinstance(image, np.ndarray) or image.dtype not in (np.uint8, np.uint16) or image.ndim not in (2, 3):
        given = f"{getattr(image, 'dtype', type(image).__name__)} {tuple(getattr(image, 'shape', ()))}"
        raise ValueError(f"image must be an H × W or H × W × C array of uint8 or uint16, got {given}.")
    if channels - colours not in (0, 1) or not image.size:
        raise ValueError(f"image must be H × W × C with 1 to 4 channels last, got the shape {image.shape}.")
    network, scale = as_upscaler(model)
    result = enlarge(network, np.atleast_3d(image), scale, tile, colours)
    return result if image.ndim == 3 else result[:, :, 0]


def enlarge(model: nn.Module, pixels: np.ndarray, scale: int, tile: int | None, colours: int) -> np.ndarray:
    """`upscale`, for a known scale and H × W × C pixels."""
    tile = check_tile(default_tile(scale) if tile is None else tile) or max(pixels.shape[:2])
    if (size := pixels.nbytes * scale**2) > free_bytes(torch.device("cpu")):
        raise MemoryError(f"The result would take {size / 2**30:.1f} GiB, more than is free. Crop the image.")
    with evaluating(model):
        return _stitch(lambda part: _enlarge_tile(model, part, scale, colours), pixels, scale, tile)


def check_tile(tile: int) -> int:
    """`tile`, if it is 0 or leaves room for the overlaps."""
    if tile != 0 and tile < SMALLEST_TILE:
        raise ValueError(f"tile must be 0 (the whole image) or at least {SMALLEST_TILE}, got {tile}.")
    return tile


def _spans(size: int, tile: int) -> list[tuple[int, int]]:
    if size <= tile:
        return [(0, size)]
    longest = (tile - _OVERLAP) // _GRID * _GRID
    count = -(-(size - _OVERLAP) // longest)
    step = -(-(size - _OVERLAP) // (count * _GRID)) * _GRID  # as even as the grid allows
    return [(start, min(start + step + _OVERLAP, size)) for start in range(0, size - _OVERLAP, step)]


def _stitch(enlarge: Callable[[np.ndarray], Tensor], pixels: np.ndarray, scale: int, tile: int) -> np.ndarray:
    height, width, channels = pixels.shape
    result = np.empty((height * scale, width * scale, channels), pixels.dtype)
    shared, full = _OVERLAP * scale, np.iinfo(pixels.dtype).max
    fade = ((torch.arange(shared) + 0.5) / shared * 2 - 0.5).clamp(0, 1)
    above: dict[int, Tensor] = {}
    for top, bottom in _spans(height, tile):
        beside = None
        for left, right in _spans(width, tile):
            part = enlarge(pixels[top:bottom, left:right])
            if not part.isfinite().all():
                raise FloatingPointError("The network's output is not finite. Its weights may have diverged.")
            if beside is not None:
                part[:, :shared] = beside.lerp(part[:, :shared], fade[:, None])
            if right < width:
                part, beside = part[:, :-shared], part[:, -shared:]
            if top:
                part[:shared] = above[left].lerp(part[:shared], fade[:, None, None])
            if bottom < height:
                part, above[left] = part[:-shared], part[-shared:].clone()
            y, x = top * scale, left * scale
            result[y : y + part.shape[0], x : x + part.shape[1]] = (part * full).round_().clamp_(0, full).numpy()
    return result


def _enlarge_tile(model: nn.Module, pixels: np.ndarray, scale: int, colours: int) -> Tensor:
    """One tile, as H × W × C floats."""
    planes = torch.from_numpy(pixels.astype(np.float32) / np.iinfo(pixels.dtype).max).permute(2, 0, 1)[None]
    colour, alpha = planes[:, :colours], planes[:, colours:]

    def run(x: Tensor) -> Tensor:
        y = model(like_weights(x.expand(-1, 3, -1, -1), model)).float().cpu()
        if y.shape[2:] != (x.shape[2] * scale, x.shape[3] * scale):
            raise ValueError(
                f"The × {scale} network turns {tuple(x.shape)} into {tuple(y.shape)}. Make it pad and crop."
            )
        return y if x.shape[1] == 3 else y.mean(1, keepdim=True)

    if alpha.numel():
        # Whatever hides under transparent pixels would bleed into the visible ones beside them.
        nearby, coverage = (F.avg_pool2d(F.pad(x, (3,) * 4), 7, 1) for x in (colour * alpha, alpha))
        colour = torch.where((alpha == 0) & (coverage > 0), nearby / coverage, colour)
    parts = [1 - run(1 - ink) for ink in colour.split(3, 1)] if colours == 4 else [run(colour)]
    if alpha.numel():
        parts.append(Bicubic(scale)(alpha))
    return torch.cat(parts, 1)[0].permute(1, 2, 0)
