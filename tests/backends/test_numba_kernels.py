"""With every CPU kernel forced on, each operation equals plain torch."""

import copy
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from attnzoo.ops import gating, resampling
from attnzoo.ops.layout import dense
from tests import literal
from tests.backends import operations
from tests.helpers import EXACT, FORMATS, sample
from tests.variants import slow

pytestmark = pytest.mark.usefixtures("kernels_everywhere")

shapes = st.tuples(st.integers(1, 3), st.integers(2, 70), st.integers(2, 23), st.integers(2, 70))
threads = st.sampled_from([1, 2, 5])
MEGAPIXEL = (1, 16, 1024, 1024)


@pytest.fixture(autouse=True)
def restore_threads(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))


def assert_exact(case, shape, channels_last, weights_last=False, threads=1):
    case.weights.double()
    if weights_last:
        case.weights.to(memory_format=torch.channels_last)
    x = dense(sample(*shape), channels_last)
    want = operations.results(case.plain, case.weights, x)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.testing.assert_close(operations.kernel_results(case, x, "numba"), want, **EXACT)
    with torch.no_grad():
        outputs = case.ours(case.weights, x)
    torch.set_num_threads(before)
    torch.testing.assert_close(outputs, want[: len(outputs)], **EXACT)


@given(shape=shapes, channels_last=st.booleans(), over_space=st.booleans(), threads=threads)
def test_pooling_and_gating(shape, channels_last, over_space, threads):
    case = operations.gated_statistics(shape, (1,), (2, 3), (2, 3) if over_space else (1,))
    assert_exact(case, shape, channels_last, threads=threads)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(1, 600, 40, 3), (1, 3, 40, 1100), (2, 20, 37), (2, 18, 5, 19, 17)])
def test_strips_of_any_rank(shape, channels_last):
    assert_exact(operations.strips(shape), shape, channels_last, threads=3)


@given(shape=shapes, threads=threads)
def test_gated_sum(shape, threads):
    assert_exact(operations.gated_sum(shape), shape, True, threads=threads)


@given(shape=shapes, outputs=st.integers(5, 70), flags=st.tuples(*[st.booleans()] * 3), threads=threads)
def test_winograd(shape, outputs, flags, threads):
    relu, bias, weights_last = flags
    case = operations.convolution("winograd", shape, outputs, 3, relu, bias=bias)
    assert_exact(case, shape, True, weights_last, threads)


@given(
    shape=shapes,
    outputs=st.integers(1, 40),
    scale=st.integers(1, 5),
    flags=st.tuples(*[st.booleans()] * 3),
    threads=threads,
)
def test_enlarged(shape, outputs, scale, flags, threads):
    bias, channels_last, weights_last = flags
    assert_exact(operations.enlarged(shape, outputs, scale, bias=bias), shape, channels_last, weights_last, threads)


@pytest.mark.parametrize("weights_last", [False, True])
@pytest.mark.parametrize("shape", [(1, 150, 1, 1), (3, 200, 7, 5)])
def test_wide_layers_on_few_pixels(shape, weights_last):
    assert_exact(operations.convolution("winograd", shape, 131, 3, True), shape, True, weights_last, 3)
    assert_exact(operations.enlarged(shape, 131, 2), shape, True, weights_last, 3)


@given(shape=shapes, size=st.sampled_from([5, 7]), channels_last=st.booleans(), bias=st.booleans(), threads=threads)
def test_stencil(shape, size, channels_last, bias, threads):
    depthwise = operations.convolution("stencil", shape, shape[1], size, groups=shape[1], bias=bias)
    assert_exact(depthwise, shape, channels_last, channels_last, threads)
    thin = (shape[0], 2, 3 * shape[2], 5 * shape[3])
    assert_exact(
        operations.convolution("stencil", thin, 1, size, bias=bias), thin, channels_last, channels_last, threads
    )


@given(shape=shapes, outputs=st.integers(5, 70), bias=st.booleans(), threads=threads)
def test_pointwise(shape, outputs, bias, threads):
    assert_exact(operations.convolution("pointwise", shape, outputs, 1, bias=bias), shape, False, threads=threads)


@given(height=st.integers(1, 60), width=st.integers(1, 60))
def test_mean_of_difference(height, width):
    fine, coarse = sample(1, 2, height, width), sample(1, 2, (height + 1) // 2, (width + 1) // 2)
    layer = nn.Conv2d(2, 3, 1, dtype=torch.float64)
    want = layer(fine - literal.resize(coarse, height, width)).mean((2, 3), keepdim=True)
    torch.testing.assert_close(resampling.mean_of_difference(fine, coarse, layer), want, **EXACT)


CASES = {
    "over space": (lambda shape: operations.gated_statistics(shape, (1,), (2, 3), (2, 3)), FORMATS),
    "over channels": (lambda shape: operations.gated_statistics(shape, (1,), (2, 3), (1,)), FORMATS),
    "strips": (operations.strips, FORMATS),
    "gated sum": (operations.gated_sum, FORMATS[1:]),
    "winograd": (lambda shape: operations.convolution("winograd", shape, 16, 3), FORMATS[1:]),
    "enlarged": (lambda shape: _positive(operations.enlarged(shape, 4, 2)), FORMATS[1:]),
    "stencil": (lambda shape: operations.convolution("stencil", shape, shape[1], 5, groups=shape[1]), FORMATS),
    "pointwise": (lambda shape: operations.convolution("pointwise", shape, 8, 1), FORMATS[:1]),
}
every_case = pytest.mark.parametrize(
    ("name", "memory_format"), [(name, format) for name, (_, formats) in CASES.items() for format in formats], ids=str
)


def _positive(case):
    """Rounding decides which side of a ReLU a value near zero is on, and which of two near maxima wins."""
    with torch.no_grad():
        case.weights.weight.abs_().mul_(torch.arange(1.0, 5.0).view(-1, 1, 1, 1))

    def without_peak(function):
        return lambda w, x: [y[:, :1] if y.shape[1] == 2 else y for y in function(w, x)]

    return case._replace(ours=without_peak(case.ours), plain=without_peak(case.plain))


def assert_as_accurate_as_torch(case, x, factor):
    exact = operations.results(case.plain, copy.deepcopy(case.weights).double(), x.double())
    ours = operations.errors(operations.kernel_results(case, x, "numba"), exact)
    theirs = operations.errors(operations.results(case.plain, case.weights, x), exact)
    # Torch's result may happen to be exact.
    assert all(a <= factor * max(b, torch.finfo(x.dtype).eps / 4) for a, b in zip(ours, theirs, strict=True)), (
        ours,
        theirs,
    )


@every_case
@pytest.mark.parametrize(("shape", "mean"), [((2, 40, 37, 29), 5), slow(MEGAPIXEL, 1000)])
def test_float32_error_is_within_ten_times_torchs(name, memory_format, shape, mean):
    shape = (1, 4, *shape[2:]) if name in ("enlarged", "stencil") and shape == MEGAPIXEL else shape
    x = (torch.randn(shape) + mean).contiguous(memory_format=memory_format)
    assert_as_accurate_as_torch(CASES[name][0](shape), x, 10)


@pytest.mark.parametrize("memory_format", FORMATS)
def test_mean_of_a_flat_megapixel(memory_format):
    x = torch.full(MEGAPIXEL, 0.7).contiguous(memory_format=memory_format)
    for mean in (gating.mean(x, (2, 3)), *gating.means(x, (2,), (3,))):
        torch.testing.assert_close(mean, torch.full_like(mean, 0.7), rtol=5e-7, atol=0)


@pytest.mark.slow
@every_case
def test_bfloat16_error_is_within_twice_torchs(name, memory_format):
    if name == "pointwise":
        pytest.skip("takes no half precision")
    shape = (2, 37, 13, 19)
    case = CASES[name][0](shape)
    case.weights.bfloat16()
    assert_as_accurate_as_torch(case, (torch.randn(shape) + 5).bfloat16().contiguous(memory_format=memory_format), 2)


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("axes", [(1,), (2, 3)])
def test_statistics_keep_nan_and_infinity(axes, memory_format):
    x = sample(2, 19, 6, 7).contiguous(memory_format=memory_format)
    x[0, 3, 2, 2], x[0, 18, 5, 6], x[1, 0, 0, 0], x[1, 5] = torch.nan, torch.nan, torch.inf, -torch.inf
    want = [x.mean(axes, True), x.amax(axes, True)]
    torch.testing.assert_close(gating.mean_and_max(x, axes), want, equal_nan=True)


def test_a_nan_stays_in_its_own_sample():
    x = sample(3, 5, 4, 4).contiguous(memory_format=torch.channels_last)
    x[1] = torch.nan
    for case in (operations.enlarged(x.shape, 7, 2), operations.convolution("winograd", x.shape, 7, 3, True)):
        case.weights.double()
        torch.testing.assert_close(case.ours(case.weights, x), case.plain(case.weights, x), equal_nan=True)
