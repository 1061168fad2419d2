"""Between the nine taps of each pixel and the phases of the enlarged map, which is never stored.

Taps are [pixel, tap, channel]. A program takes a run of pixels, and everything is gathered, so no two write
to the same place. Backward needs only the phases' signs, as one bit each, and the place of each maximum.
"""

# ruff: noqa: RUF005  Triton cannot unpack into a tuple
# mypy: ignore-errors

import triton
import triton.language as tl

_SIZES = ["pixels", "height", "width"]


@triton.jit
def _share(index: tl.tensor, size: tl.tensor, phase: tl.tensor, neighbour: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """Along one axis, how much of pixel `index + neighbour` is in the enlarged pixel `index * SCALE + phase`.

    Resizing clamps at the border, while the convolution pads with zeros.
    """
    before, after = tl.minimum(index, 4), tl.minimum(size - 1 - index, 4)
    source = tl.minimum(tl.maximum((phase + 0.5) / SCALE - 0.5, -before.to(tl.float32)), after.to(tl.float32))
    inside = (phase >= -before * SCALE) & (phase < (after + 1) * SCALE)
    return tl.where(inside, tl.maximum(1.0 - tl.abs(source - neighbour), 0.0), 0.0)


@triton.jit
def _centre(phase: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """Along one axis, a phase's weight when the enlarged map is resized back."""
    return tl.maximum(1.0 - tl.abs(phase - (SCALE - 1) / 2), 0.0)


@triton.jit
def _pixels(pixels: tl.tensor, height: tl.tensor, width: tl.tensor, PIXELS: tl.constexpr, block: tl.tensor) -> tl.tuple:
    pixel = block.to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    row = pixel // width
    return pixel, pixel < pixels, row // height, (row % height).to(tl.int32), (pixel - row * width).to(tl.int32)


@triton.jit(do_not_specialize=_SIZES)
def blend(
    taps: tl.tensor,
    bias: tl.tensor,
    features: tl.tensor,
    statistics: tl.tensor,
    signs: tl.tensor,
    argmax: tl.tensor,
    pixels: tl.int64,
    height: tl.tensor,
    width: tl.tensor,
    hidden: tl.tensor,
    SCALE: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The forward pass. `signs` is [pixel, vertical phase, channel], with a bit for each horizontal phase."""
    pixel, exists, sample, i, j = _pixels(pixels, height, width, PIXELS, tl.program_id(0))
    zero = tl.zeros((PIXELS, CHANNELS), tl.float32)
    summed, peak, peak_at = zero, zero, tl.full((PIXELS, CHANNELS), -1, tl.int32)
    start = 0
    while start < hidden:
        channel = tl.multiple_of(start, CHANNELS) + tl.arange(0, CHANNELS)[None, :]
        live, own = exists & (channel < hidden), taps + pixel * 9 * hidden + channel
        offset, resized, py = zero, zero, 0
        if bias is not None:
            offset += tl.load(bias + channel, channel < hidden, 0.0).to(tl.float32)
        while py < SCALE:
            rows = ()  # for each vertical tap, the two rows that its enlarged row lies between
            for ky in tl.static_range(3):
                other = tl.where(2 * (py + ky) - 1 < SCALE, -1, 1)
                for side in tl.static_range(2):
                    share = _share(i, height, py + ky - 1, other * side, SCALE)
                    rows = rows + ((share, (other * side * width.to(tl.int64) * 9 + ky * 3) * hidden),)
            columns = ()  # [horizontal tap, neighbour], after the vertical blend
            for kx in tl.static_range(3):
                for dx in tl.static_range(-1, 2):
                    column, present = zero, live & (j + dx >= 0) & (j + dx < width)
                    tap = own + (dx * 9 + kx) * hidden
                    for row in tl.static_range(6):
                        share, moved = rows[row]
                        column += share * tl.load(tap + moved, present & (share > 0), 0.0).to(tl.float32)
                    columns = columns + (column,)
            bits = tl.zeros((PIXELS, CHANNELS), tl.int32)
            for px in tl.static_range(SCALE):
                value = offset
                for kx in tl.static_range(3):
                    for dx in tl.static_range(-1, 2):
                        if dx * (2 * (px + kx - 1) + 1 - SCALE) >= 0:
                            value += _share(j, width, px + kx - 1, dx, SCALE) * columns[kx * 3 + dx + 1]
                value = tl.where((value < 0) | (channel >= hidden), 0.0, value)
                summed += value
                resized += _centre(py, SCALE) * _centre(px, SCALE) * value
                bits |= (value > 0).to(tl.int32) << px
                peak_at = tl.where(value > peak, (py * SCALE + px) * hidden + channel, peak_at)
                peak = tl.where(value > peak, value, peak)
            if signs is not None:
                tl.store(signs + (pixel * SCALE + py) * hidden + channel, bits.to(signs.dtype.element_ty), live)
            py += 1
        tl.store(features + pixel * hidden + channel, resized, live)
        start += CHANNELS
    plane = height.to(tl.int64) * width
    mean, greatest = tl.sum(summed, 1, keep_dims=True) / (hidden * SCALE * SCALE), tl.max(peak, 1, keep_dims=True)
    tl.store(statistics + pixel + sample * plane, mean, exists)
    tl.store(statistics + pixel + (sample + 1) * plane, tl.where(mean == mean, greatest, mean), exists)
    if signs is not None:
        tl.store(argmax + pixel, tl.max(tl.where(peak == greatest, peak_at, -1), 1, keep_dims=True), exists)


@triton.jit(do_not_specialize=[*_SIZES, "channel_blocks"])
def gather(
    grad_taps: tl.tensor,
    grad_features: tl.tensor,
    grad_statistics: tl.tensor,
    signs: tl.tensor,
    argmax: tl.tensor,
    pixels: tl.int64,
    height: tl.tensor,
    width: tl.tensor,
    hidden: tl.tensor,
    channel_blocks: tl.tensor,
    SCALE: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The transpose of `blend`: each pixel's taps collect from the phases of its 3 × 3 neighbours."""
    pixel, exists, sample, i, j = _pixels(pixels, height, width, PIXELS, tl.program_id(0) // channel_blocks)
    channel = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    zero, plane = tl.zeros((PIXELS, CHANNELS), tl.float32), height.to(tl.int64) * width
    sums = (zero, zero, zero, zero, zero, zero, zero, zero, zero)
    REACH: tl.constexpr = SCALE // 2 + 1 if SCALE > 1 else 1  # a neighbour's phases that use this pixel
    row = -REACH + tl.zeros((), tl.int32)
    while row < SCALE + REACH:
        dy = (row + SCALE) // SCALE - 1
        py, left, middle, right = row - dy * SCALE, zero, zero, zero
        for dx in tl.static_range(-1, 2):
            source = pixel + dy * width.to(tl.int64) + dx
            present = exists & (i + dy >= 0) & (i + dy < height) & (j + dx >= 0) & (j + dx < width)
            live, statistics = present & (channel < hidden), grad_statistics + source + sample * plane
            from_mean = tl.load(statistics, present, 0.0).to(tl.float32) / (hidden * SCALE * SCALE)
            from_peak = tl.load(statistics + plane, present, 0.0).to(tl.float32)
            from_features = tl.load(grad_features + source * hidden + channel, live, 0.0).to(tl.float32)
            bits = tl.load(signs + (source * SCALE + py) * hidden + channel, live, 0).to(tl.int32)
            peak_at = tl.load(argmax + source, present, -1)
            for px in tl.static_range(SCALE):
                if (dx * SCALE + px >= -REACH) and (dx * SCALE + px < SCALE + REACH):
                    grad = from_mean + _centre(py, SCALE) * _centre(px, SCALE) * from_features
                    grad = tl.where(peak_at == (py * SCALE + px) * hidden + channel, grad + from_peak, grad)
                    grad = tl.where(((bits >> px) & 1) != 0, grad, 0.0)
                    left += _share(j, width, dx * SCALE + px - 1, 0, SCALE) * grad
                    middle += _share(j, width, dx * SCALE + px, 0, SCALE) * grad
                    right += _share(j, width, dx * SCALE + px + 1, 0, SCALE) * grad
        updated = ()
        for ky in tl.static_range(3):
            share = _share(i, height, row + ky - 1, 0, SCALE)
            updated = updated + (
                sums[ky * 3] + share * left,
                sums[ky * 3 + 1] + share * middle,
                sums[ky * 3 + 2] + share * right,
            )
        sums = updated
        row += 1
    for tap in tl.static_range(9):
        tl.store(grad_taps + (pixel * 9 + tap) * hidden + channel, sums[tap], exists & (channel < hidden))
