"""What every registered block promises, at every rank."""

import contextlib
import functools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import attnzoo
from attnzoo import registry
from tests import literal
from tests.helpers import BLOCKS, FORMATS, laid_out, output_and_gradients, randomise
from tests.variants import slow

pytestmark = pytest.mark.parametrize("name", BLOCKS)


@pytest.fixture(params=[1, 2, 3], ids="{}d".format)
def dims(request):
    return request.param


@pytest.fixture
def create(name, dims):
    return functools.partial(attnzoo.create, name, spatial_dims=dims)


def ranked(dims, n, c, h, w):
    """A shape of the given rank, with about as many positions as h × w."""
    return {1: (n, c, h * w), 2: (n, c, h, w), 3: (n, c, (h + 2) // 3, min(h, 3), w)}[dims]


shapes = st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 12), st.integers(1, 12))


# Other ranks cost kernel compiles. The default run has them in test_ranks.py and in the cheap tests below.
other_ranks_are_slow = pytest.mark.parametrize("dims", [slow(1), 2, slow(3)], ids="{}d".format)


@other_ranks_are_slow
def test_trains_on_any_map(create, dims, kernels_everywhere):
    @settings(max_examples=25 if dims == 2 else 4)
    @given(shape=shapes, memory_format=st.sampled_from(FORMATS), zeros=st.booleans(), identity=st.booleans())
    @example(shape=(1, 1, 1, 1), memory_format=FORMATS[0], zeros=False, identity=False)
    @example(shape=(1, 70, 1, 1), memory_format=FORMATS[1], zeros=True, identity=True)
    @example(shape=(1, 33, 7, 4), memory_format=FORMATS[1], zeros=True, identity=False)
    def check(shape, memory_format, zeros, identity):
        torch.manual_seed(0)
        x = laid_out((torch.zeros if zeros else torch.randn)(ranked(dims, *shape)), memory_format)
        assert_trains(create(shape[1], identity=identity), x)

    check()


def assert_trains(block, x):
    original = x.clone()
    y = block(x.requires_grad_())
    assert y.shape == x.shape
    assert y.movedim(1, -1).is_contiguous() or x.is_contiguous()
    assert y.is_contiguous() or not x.is_contiguous()
    y += 1  # as a host does
    grad = torch.randn_like(y)
    original_grad = grad.clone()
    y.backward(grad)
    assert torch.equal(x, original) and torch.equal(grad, original_grad)
    assert y.isfinite().all() and x.grad.isfinite().all()
    for key, parameter in block.named_parameters():
        assert parameter.numel() > 0 and parameter.ndim > 0, key
        assert parameter.grad is not None and parameter.grad.isfinite().all(), key
    assert all(buffer.isfinite().all() for buffer in block.buffers())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("memory_format", FORMATS)
@other_ranks_are_slow
def test_half_precision_with_large_values(create, dims, dtype, autocast, memory_format):
    for shape in [(2, 24, 9, 7), (1, 5, 1, 1), (1, 8, 40, 50)] if dims == 2 else [(1, 5, 1, 1), (2, 8, 9, 12)]:
        torch.manual_seed(0)
        block = create(shape[1], dtype=torch.float32 if autocast else dtype)
        # Squares of these, and sums over the map, are beyond float16.
        x = laid_out((100 * (torch.randn(ranked(dims, *shape)) + 3)).to(dtype), memory_format).requires_grad_()
        assert_finite(block, x, autocast)


def assert_finite(block, x, autocast):
    dtype = x.dtype
    with torch.autocast("cpu", dtype) if autocast else contextlib.nullcontext():
        y = block(x)
    assert y.isfinite().all() and y.dtype == dtype
    y.float().mean().mul(0.01).backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *block.parameters()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_close_to_float32(create, dims, dtype):
    block = create(16).eval()
    x = 3 * torch.randn((2, 16, 80, 80) if dims == 2 else ranked(dims, 2, 16, 12, 20))
    want = block(x)
    assert (block.to(dtype)(x.to(dtype)) - want).norm() / want.norm() < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("memory_format", FORMATS)
@other_ranks_are_slow
def test_gradients_under_autocast_are_close_to_float32(create, dims, memory_format):
    block = randomise(create(8)).eval()
    if memory_format == torch.channels_last:
        block.to(memory_format=torch.channels_last_3d if dims == 3 else memory_format)
    x = laid_out(torch.randn(ranked(dims, 1, 8, 40, 50)), memory_format)
    in_bf16 = torch.autocast("cpu", torch.bfloat16)(lambda x: block(x).float())
    got, want = (
        torch.cat([grad.flatten() for grad in output_and_gradients(function, block, x, x)[1:]])
        for function in (in_bf16, block)
    )
    assert (got - want).norm() < 0.1 * want.norm()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("memory_format", FORMATS)
@other_ranks_are_slow
def test_identity_start_is_exact(create, dims, kernels_everywhere, memory_format, training):
    x = laid_out(torch.randn(ranked(dims, 2, 10, 7, 9)), memory_format)
    assert torch.equal(create(10, identity=True).train(training)(x), x)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("saved", [True, False])
def test_weights_never_load_across_starts(create, saved, strict):
    state = create(8, identity=saved).state_dict()
    create(8, identity=saved).load_state_dict(state)
    if state:
        with pytest.raises(RuntimeError, match=f"saved with identity={saved}"):
            create(8, identity=not saved).load_state_dict(state, strict=strict)


@other_ranks_are_slow
def test_samples_stay_apart(create, dims, kernels_everywhere):
    block = randomise(create(6)).eval()
    x = torch.randn(ranked(dims, 3, 6, 5, 4))
    x[1] = torch.nan
    y = block(x)
    torch.testing.assert_close(y[::2], torch.cat([block(x[:1]), block(x[2:])]))
    assert y[1].isnan().all()


@other_ranks_are_slow
def test_views_and_empty_batches(create, dims, kernels_everywhere):
    block = randomise(create(6)).eval()
    strided = torch.randn(ranked(dims, 4, 9, 8, 11))[::2, 1:7, ::2][..., 2:].transpose(2, -1)
    for x in (strided, torch.randn(1, 6, 1, *[5] * (dims - 1)).expand(2, 6, 4, *[5] * (dims - 1))):
        torch.testing.assert_close(block(x), block(x.contiguous()))
    assert block(torch.randn(ranked(dims, 0, 6, 4, 5))).shape == ranked(dims, 0, 6, 4, 5)


def test_device_and_dtype(create):
    block = create(8, identity=True, device="meta", dtype=torch.float64)
    assert all(tensor.is_meta for tensor in block.state_dict().values())
    assert all(parameter.dtype == torch.float64 for parameter in block.parameters())


def test_wrong_input_names_expected_and_given(create, dims):
    block = create(8)
    with pytest.raises(ValueError, match=f"expects {dims + 2 if block.needs_grid else 'at least 3'} dimensions, got 2"):
        block(torch.zeros(4, 8))
    with pytest.raises(ValueError, match="expects 8 channels, got 5"):
        block(torch.zeros(ranked(dims, 1, 5, 4, 4)))


def test_another_rank_works_or_names_the_remedy(name, create, dims):
    block, other = randomise(create(8)), dims % 3 + 1
    x = torch.randn(ranked(other, 2, 8, 4, 5))
    if block.needs_grid:
        with pytest.raises(ValueError, match=f"got {other + 2}.*spatial_dims={other}"):
            block(x)
    else:
        twin = attnzoo.create(name, 8, spatial_dims=other)
        twin.load_state_dict(block.state_dict())
        for function in block, torch.fx.symbolic_trace(block):
            torch.testing.assert_close(function(x), getattr(literal, name)(twin, x))


@pytest.mark.parametrize("value", [0, 4, 2.0, "3", True])
def test_bad_rank(name, value):
    with pytest.raises(ValueError, match=f"spatial_dims must be 1, 2 or 3, got {value!r}"):
        registry.resolve(name)(8, spatial_dims=value)


@pytest.mark.parametrize("R", [0, -1, float("nan"), float("inf"), "1", None, True])
def test_bad_ratio(name, R):
    if "R" in registry.options_of(name):
        with pytest.raises(ValueError, match=f"R must be a positive finite number, got {R!r}"):
            attnzoo.create(name, 8, R=R)
    else:
        with pytest.raises(TypeError, match="Unknown option 'R'"):
            attnzoo.create(name, 8, R=R)
