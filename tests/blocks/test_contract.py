"""What every registered block promises."""

import contextlib

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import attnzoo
from attnzoo import registry
from tests.helpers import BLOCKS, FORMATS, output_and_gradients, randomise

pytestmark = pytest.mark.parametrize("name", BLOCKS)

shapes = st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 12), st.integers(1, 12))


@given(shape=shapes, memory_format=st.sampled_from(FORMATS), zeros=st.booleans(), identity=st.booleans())
@example(shape=(1, 1, 1, 1), memory_format=FORMATS[0], zeros=False, identity=False)
@example(shape=(1, 70, 1, 1), memory_format=FORMATS[1], zeros=True, identity=True)
@example(shape=(1, 33, 7, 4), memory_format=FORMATS[1], zeros=True, identity=False)
def test_trains_on_any_map(name, kernels_everywhere, shape, memory_format, zeros, identity):
    torch.manual_seed(0)
    block = attnzoo.create(name, shape[1], identity=identity)
    x = (torch.zeros if zeros else torch.randn)(shape).contiguous(memory_format=memory_format)
    original = x.clone()
    y = block(x.requires_grad_())
    assert y.shape == x.shape
    assert y.is_contiguous(memory_format=memory_format) or x.is_contiguous()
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
@given(shape=st.sampled_from([(2, 24, 9, 7), (1, 5, 1, 1), (1, 8, 40, 50)]), memory_format=st.sampled_from(FORMATS))
def test_half_precision_with_large_values(name, dtype, autocast, shape, memory_format):
    torch.manual_seed(0)
    block = attnzoo.create(name, shape[1], dtype=torch.float32 if autocast else dtype)
    # Squares of these, and sums over the map, are beyond float16.
    x = (100 * (torch.randn(shape) + 3)).to(dtype).contiguous(memory_format=memory_format).requires_grad_()
    with torch.autocast("cpu", dtype) if autocast else contextlib.nullcontext():
        y = block(x)
    assert y.isfinite().all() and y.dtype == dtype
    y.float().mean().mul(0.01).backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *block.parameters()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_close_to_float32(name, dtype):
    block = attnzoo.create(name, 16).eval()
    x = 3 * torch.randn(2, 16, 80, 80)
    want = block(x)
    assert (block.to(dtype)(x.to(dtype)) - want).norm() / want.norm() < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("memory_format", FORMATS)
def test_gradients_under_autocast_are_close_to_float32(name, memory_format):
    block = randomise(attnzoo.create(name, 8)).eval().to(memory_format=memory_format)
    x = torch.randn(1, 8, 40, 50).contiguous(memory_format=memory_format)
    in_bf16 = torch.autocast("cpu", torch.bfloat16)(lambda x: block(x).float())
    got, want = (
        torch.cat([grad.flatten() for grad in output_and_gradients(function, block, x, x)[1:]])
        for function in (in_bf16, block)
    )
    assert (got - want).norm() < 0.1 * want.norm()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("memory_format", FORMATS)
def test_identity_start_is_exact(name, kernels_everywhere, memory_format, training):
    x = torch.randn(2, 10, 7, 9).contiguous(memory_format=memory_format)
    assert torch.equal(attnzoo.create(name, 10, identity=True).train(training)(x), x)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("saved", [True, False])
def test_weights_never_load_across_starts(name, saved, strict):
    state = attnzoo.create(name, 8, identity=saved).state_dict()
    attnzoo.create(name, 8, identity=saved).load_state_dict(state)
    if state:
        with pytest.raises(RuntimeError, match=f"saved with identity={saved}"):
            attnzoo.create(name, 8, identity=not saved).load_state_dict(state, strict=strict)


def test_samples_stay_apart(name, kernels_everywhere):
    block = randomise(attnzoo.create(name, 6)).eval()
    x = torch.randn(3, 6, 5, 4)
    x[1] = torch.nan
    y = block(x)
    torch.testing.assert_close(y[::2], torch.cat([block(x[:1]), block(x[2:])]))
    assert y[1].isnan().all()


def test_views_and_empty_batches(name, kernels_everywhere):
    block = randomise(attnzoo.create(name, 6)).eval()
    for x in (torch.randn(4, 9, 8, 11)[::2, 1:7, ::2, 2:].transpose(2, 3), torch.randn(1, 6, 1, 5).expand(2, 6, 4, 5)):
        torch.testing.assert_close(block(x), block(x.contiguous()))
    assert block(torch.randn(0, 6, 4, 5)).shape == (0, 6, 4, 5)


def test_device_and_dtype(name):
    block = attnzoo.create(name, 8, identity=True, device="meta", dtype=torch.float64)
    assert all(tensor.is_meta for tensor in block.state_dict().values())
    assert all(parameter.dtype == torch.float64 for parameter in block.parameters())


def test_wrong_input_names_expected_and_given(name):
    block = attnzoo.create(name, 8)
    with pytest.raises(ValueError, match="expects 4 dimensions, got 3"):
        block(torch.zeros(8, 4, 4))
    with pytest.raises(ValueError, match="expects 8 channels, got 5"):
        block(torch.zeros(1, 5, 4, 4))


@pytest.mark.parametrize("R", [0, -1, float("nan"), float("inf"), "1", None, True])
def test_bad_ratio(name, R):
    if "R" in registry.options_of(name):
        with pytest.raises(ValueError, match=f"R must be a positive finite number, got {R!r}"):
            attnzoo.create(name, 8, R=R)
    else:
        with pytest.raises(TypeError, match="Unknown option 'R'"):
            attnzoo.create(name, 8, R=R)
