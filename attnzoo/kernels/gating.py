"""Pool a map and multiply it by gates, forward and backward, in one pass each."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnzoo.kernels.launch import ABSENT, PADDED, Strided, helper
from attnzoo.kernels.memory import allocate
from attnzoo.kernels.simd import LANES, first, largest, load, splat, store, total, where, zeros
from attnzoo.kernels.sweep import Shape, next_part, offset, plan

# From this size on malloc maps new memory every time, and only `allocate` makes that cheap.
_ALWAYS_FRESH_PAGES = 32 << 20


def pool(x: Tensor, gate: Tensor | None, over: Sequence[Shape], with_max: bool, with_ties: bool) -> list[Tensor]:
    """The means of `x * gate` over one or two sets of axes.

    If asked, also the maximum over the first set, and how often it occurs.
    """
    if gate is None and len(over) == 1 and not with_max:
        return [x.mean(over[0], keepdim=True)]  # with nothing to fuse, torch is already at the memory's limit
    shapes = [tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)) for axes in over]
    sweep = plan(x, _shape(gate), *shapes)
    sums = [sweep.accumulator(x, shape) for shape in shapes]
    peaks = sweep.accumulator(x, shapes[0], -math.inf) if with_max else None
    ties = sweep.accumulator(x, shapes[0]) if with_ties else None
    sweep.run(_pool, x, gate, *(*sums, None)[:2], peaks, ties)
    results = [merged.mul_(merged.numel() / x.numel()) for merged in map(_merge, sums)]
    if peaks is not None:
        results.append(peaks if peaks.ndim == 4 else peaks.amax(0))
        if ties is not None:
            results.append(ties if ties.ndim == 4 else ties.mul_(peaks == results[-1]).sum(0))
    return results


def pool_backward(
    x: Tensor,
    gate: Tensor | None,
    grad_x: Tensor,
    grad_means: Sequence[Tensor],
    peak: Tensor | None,
    grad_tie: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Add `pool`'s gradient to `grad_x`, in place. Each tied maximum gets `grad_tie`."""
    sweep = plan(x, _shape(gate), *(grad.shape for grad in grad_means))
    grad_x = grad_x.contiguous(memory_format=sweep.format)
    grad_gate = None if gate is None else sweep.accumulator(x, gate.shape)
    grad_sums = [grad * (grad.numel() / x.numel()) for grad in grad_means]
    sweep.run(_pool_backward, x, gate, grad_x, *(*grad_sums, None)[:2], peak, grad_tie, grad_gate)
    return grad_x, None if grad_gate is None else _merge(grad_gate)


def rescale(x: Tensor, a: Tensor, b: Tensor | None, onto: Tensor | None) -> Tensor:
    """`x * a * b`, added in place `onto` a map if one is given."""
    if b is None and onto is None and x.nbytes < _ALWAYS_FRESH_PAGES:
        return x * a
    sweep = plan(x, a.shape, _shape(b))
    out = allocate(x, x.shape, sweep.format) if onto is None else onto.contiguous(memory_format=sweep.format)
    sweep.run(_rescale, x, a, b, None if onto is None else out, out)
    return out


def rescale_backward(x: Tensor, a: Tensor, b: Tensor | None, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of `x * a * b`."""
    sweep = plan(x, a.shape, _shape(b))
    grad_x, grad_a = allocate(x, x.shape, sweep.format), sweep.accumulator(x, a.shape)
    grad_b = None if b is None else sweep.accumulator(x, b.shape)
    sweep.run(_rescale_backward, x, a, b, grad, grad_x, grad_a, grad_b)
    return grad_x, _merge(grad_a), None if grad_b is None else _merge(grad_b)


def _shape(gate: Tensor | None) -> Shape | None:
    return None if gate is None else gate.shape


def _merge(accumulator: Tensor) -> Tensor:
    return accumulator if accumulator.ndim == 4 else accumulator.sum(0)


@helper
def _read(operand: Strided, start: int, k: int, count: int) -> Any:
    """An absent gate reads as one."""
    if operand.inner == ABSENT:
        return zeros(operand.data) + 1.0
    if operand.inner == 0:
        return splat(operand.data[start])
    return load(operand.data, start + k, LANES if operand.inner == PADDED else count)


@helper
def _write(operand: Strided, start: int, k: int, count: int, value: Any) -> None:
    store(operand.data, start + k, LANES if operand.inner == PADDED else count, value)


@helper
def _add(operand: Strided, start: int, k: int, count: int, value: Any, running: Any) -> Any:
    """Accumulate in memory, or in `running` if the whole innermost loop goes to one element."""
    if operand.inner > 0:
        _write(operand, start, k, count, _read(operand, start, k, count) + value)
        return running
    return running + value


@helper
def _flush(operand: Strided, start: int, running: Any) -> None:
    if operand.inner == 0:
        operand.data[start] += total(running)


@helper
def _track_max(peak: Any, ties: Any, value: Any) -> tuple[Any, Any]:
    ties = where(value > peak, 1.0, where(value == peak, ties + 1.0, ties))
    return where(value > peak, value, peak), ties


def _pool(job: Any) -> None:
    x, gate, sums, other_sums, peaks, ties = job[0][8:]
    with_max, with_ties = peaks.inner != ABSENT, ties.inner != ABSENT
    zero = zeros(x.data)
    while True:
        sample, part, outer, middle, inner = next_part(job)
        if sample < 0:
            return
        for i in range(outer):
            for j in range(middle):
                at = (sample, part, i, j)
                x_at, gate_at, out_at = offset(x, at), offset(gate, at), offset(sums, at)
                other_at, other_running = offset(other_sums, at), zero
                running, peak, count = zero, zero - math.inf, zero
                for k in range(0, inner, LANES):
                    n = inner - k
                    value = load(x.data, x_at + k, n) * _read(gate, gate_at, k, n)
                    running = _add(sums, out_at, k, n, value, running)
                    other_running = _add(other_sums, other_at, k, n, value, other_running)
                    if with_max and sums.inner > 0:
                        peak, count = _read(peaks, out_at, k, n), _read(ties, out_at, k, n)
                        peak, count = _track_max(peak, count, value)
                        _write(peaks, out_at, k, n, peak)
                        if with_ties:
                            _write(ties, out_at, k, n, count)
                    elif with_max:
                        value = value if n >= LANES else where(first(n), value, -math.inf)
                        peak, count = _track_max(peak, count, value)
                _flush(sums, out_at, running)
                _flush(other_sums, other_at, other_running)
                if with_max and sums.inner == 0:
                    earlier = peaks.data[out_at]
                    best = max(earlier, largest(peak))
                    if with_ties:
                        kept = ties.data[out_at] if earlier == best else 0
                        ties.data[out_at] = kept + total(where(peak == best, count, 0.0))
                    peaks.data[out_at] = best


def _pool_backward(job: Any) -> None:
    x, gate, grad_x, grad_sum, other_grad_sum, peak, grad_tie, grad_gate = job[0][8:]
    with_max, gated = peak.inner != ABSENT, gate.inner != ABSENT
    while True:
        sample, part, outer, middle, inner = next_part(job)
        if sample < 0:
            return
        for i in range(outer):
            for j in range(middle):
                at = (sample, part, i, j)
                x_at, gate_at, out_at = offset(x, at), offset(gate, at), offset(grad_sum, at)
                grad_gate_at, running = offset(grad_gate, at), zeros(x.data)
                for k in range(0, inner, LANES):
                    n = inner - k
                    factor, grad = _read(gate, gate_at, k, n), _read(grad_sum, out_at, k, n)
                    if other_grad_sum.inner != ABSENT:
                        grad += _read(other_grad_sum, offset(other_grad_sum, at), k, n)
                    if with_max or gated:
                        value = load(x.data, x_at + k, n)
                        if with_max:
                            is_peak = value * factor == _read(peak, out_at, k, n)
                            grad += where(is_peak, _read(grad_tie, out_at, k, n), 0.0)
                        if gated:
                            running = _add(grad_gate, grad_gate_at, k, n, grad * value, running)
                    store(grad_x.data, x_at + k, n, load(grad_x.data, x_at + k, n) + grad * factor)
                _flush(grad_gate, grad_gate_at, running)


def _rescale(job: Any) -> None:
    x, a, b, onto, out = job[0][8:]
    while True:
        sample, part, outer, middle, inner = next_part(job)
        if sample < 0:
            return
        for i in range(outer):
            for j in range(middle):
                at = (sample, part, i, j)
                x_at, a_at, b_at = offset(x, at), offset(a, at), offset(b, at)
                for k in range(0, inner, LANES):
                    n = inner - k
                    value = load(x.data, x_at + k, n) * _read(a, a_at, k, n) * _read(b, b_at, k, n)
                    if onto.inner != ABSENT:
                        value += load(onto.data, x_at + k, n)
                    store(out.data, x_at + k, n, value)


def _rescale_backward(job: Any) -> None:
    x, a, b, grad, grad_x, grad_a, grad_b = job[0][8:]
    while True:
        sample, part, outer, middle, inner = next_part(job)
        if sample < 0:
            return
        for i in range(outer):
            for j in range(middle):
                at = (sample, part, i, j)
                x_at, a_at, b_at = offset(x, at), offset(a, at), offset(b, at)
                grad_a_at, grad_b_at = offset(grad_a, at), offset(grad_b, at)
                running_a = running_b = zeros(x.data)
                for k in range(0, inner, LANES):
                    n = inner - k
                    incoming = load(grad.data, x_at + k, n)
                    a_value, b_value = _read(a, a_at, k, n), _read(b, b_at, k, n)
                    product = incoming * load(x.data, x_at + k, n)
                    store(grad_x.data, x_at + k, n, incoming * a_value * b_value)
                    running_a = _add(grad_a, grad_a_at, k, n, product * b_value, running_a)
                    if b.inner != ABSENT:
                        running_b = _add(grad_b, grad_b_at, k, n, product * a_value, running_b)
                _flush(grad_a, grad_a_at, running_a)
                _flush(grad_b, grad_b_at, running_b)
