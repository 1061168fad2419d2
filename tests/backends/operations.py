"""Each operation as a function of a map and some weights, beside the same in plain torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from attnzoo.ops import dispatch, gating
from attnzoo.ops.convolution import convolve
from attnzoo.ops.enlarged import convolve_enlarged
from tests import literal


class Case(NamedTuple):
    weights: nn.Module
    ours: Callable
    plain: Callable
    forms: set


def gates(shape, *kept):
    shapes = [[size if axis == 0 or axis in axes else 1 for axis, size in enumerate(shape)] for axes in kept]
    return nn.ParameterList(torch.rand(shape) + 0.5 for shape in shapes)


def gated_statistics(shape, first, second, axes):
    """CBAM's pattern, for gates that keep the axes `first` and `second` and for statistics over `axes`."""

    def ours(w, x):
        y = gating.shared(x)
        before = gating.mean_and_max(y, axes)
        y = gating.gated(y, w[0])
        return [*before, *gating.mean_and_max(y, axes), gating.scale(y, w[1])]

    def plain(w, x):
        y = x * w[0]
        return [*(statistic(z, axes, True) for z in (x, y) for statistic in (torch.mean, torch.amax)), y * w[1]]

    return Case(gates(shape, first, second), ours, plain, {"share", "mean_and_max", "defer", "scale"})


def strips(shape):
    """Every mean that keeps the channels and one spatial axis."""
    space = range(2, len(shape))
    sets = [tuple(other for other in space if other != axis) or (axis,) for axis in space]
    return Case(
        nn.Module(), lambda w, x: gating.means(x, *sets), lambda w, x: [x.mean(axes, True) for axes in sets], {"means"}
    )


def gated_sum(shape):
    def maps(x):
        return x, x.sin(), x[:, :, ::2, ::3].cos()

    def plain(w, x):
        first, second, last = maps(x)
        return [first * w[0] + second * w[1] + literal.resize(last, *shape[2:]) * w[2]]

    return Case(gates(shape, *[(2, 3)] * 3), lambda w, x: [gating.gated_sum(maps(x), tuple(w))], plain, {"gated_sum"})


def convolution(form, shape, outputs, size, relu=False, **options):
    layer = nn.Conv2d(shape[1], outputs, size, padding=size // 2, **options)
    return Case(layer, lambda w, x: [convolve(x, w, relu)], lambda w, x: [w(x).relu() if relu else w(x)], {form})


def enlarged(shape, outputs, scale, **options):
    def plain(layer, x):
        features = layer(literal.resize(x, scale * shape[2], scale * shape[3])).relu()
        mean = F.pixel_unshuffle(features.mean(1, True), scale).mean(1, True)
        peak = F.pixel_unshuffle(features.amax(1, True), scale).amax(1, True)
        return [literal.resize(features, *shape[2:]), torch.cat([mean, peak], 1)]

    layer = nn.Conv2d(shape[1], outputs, 3, padding=1, **options)
    return Case(layer, lambda w, x: list(convolve_enlarged(x, w, scale)), plain, {"enlarged"})


def results(function, weights, x):
    """The outputs, and the gradients of x and the weights."""
    x = x.detach().requires_grad_()
    outputs, generator = function(weights, x), torch.Generator().manual_seed(1)
    # Values that every dtype holds exactly.
    grads = [torch.randint(-8, 9, y.shape, generator=generator).to(y) / 8 for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [x, *weights.parameters()], grads)]


def kernel_results(case, x, backend):
    with dispatch.recording() as chosen:
        found = results(case.ours, case.weights, x)
    assert {form.name for form in chosen if form.backend == backend} == case.forms
    return found


def errors(found, exact):
    pairs = zip(found, exact, strict=True)
    return [((a.double().cpu() - b).norm() / b.norm().clamp(min=1e-30)).item() for a, b in pairs]
