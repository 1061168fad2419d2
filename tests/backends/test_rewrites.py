"""A rewrite in plain torch stands aside on inputs for which it would be wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from attnzoo.ops import dispatch
from attnzoo.ops.convolution import convolve
from attnzoo.ops.resampling import mean_of_difference, pad_to
from tests import literal
from tests.helpers import EXACT, sample


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("options", [{}, {"groups": 2}, {"stride": 2}, {"padding": 1}], ids=str)
def test_pointwise_layer_on_a_strip(options, relu):
    layer, x = nn.Conv2d(8, 6, 1, dtype=torch.float64, **options), sample(2, 8, 40, 1)
    torch.testing.assert_close(convolve(x, layer, relu), layer(x).relu() if relu else layer(x), **EXACT)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"padding_mode": "circular"}, {"out_channels": 2}], ids=str)
def test_a_batch_of_signals_with_one_channel(options, relu):
    layer = nn.Conv1d(1, **{"out_channels": 1, **options}, kernel_size=5, padding=2, dtype=torch.float64)
    x = sample(90, 1, 7).transpose(0, 2)
    with dispatch.recording() as chosen:
        got = convolve(x, layer, relu)
    torch.testing.assert_close(got, layer(x).relu() if relu else layer(x), **EXACT)
    assert [form.name for form in chosen] == ([] if options or relu else ["as_plane"])


@pytest.mark.parametrize(("size", "coarse"), [(1, (4, 5)), (1, (2, 3)), (3, (4, 5))])
def test_mean_of_difference_at_other_ratios_and_kernels(size, coarse):
    fine, coarse = sample(1, 2, 7, 10), sample(1, 2, *coarse)
    layer = nn.Conv2d(2, 3, size, padding=size // 2, dtype=torch.float64)
    want = layer(fine - literal.resize(coarse, 7, 10)).mean((2, 3), keepdim=True)
    torch.testing.assert_close(mean_of_difference(fine, coarse, layer), want, **EXACT)


@pytest.mark.parametrize("height", [14, 15])
def test_a_large_map_with_one_short_side_is_padded(height):
    x = torch.randn(1, 8, height, 400)
    assert torch.equal(pad_to(x, 15), F.pad(x, (0, 0, 0, 15 - height)))
