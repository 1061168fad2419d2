"""A model whose tensors are not all loaded cannot be run, so its operators alone must show that it is causal."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.injection.test_sites import Net, carriers

LENGTH = 12


def attend(x, mask):
    return (x @ x.mT).masked_fill(mask, -1e9).softmax(-1) @ x


def fused(x, **options):
    return F.scaled_dot_product_attention(x, x, x, **options)


def square(x):
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device)


def by_positions(x, causal):
    positions = torch.arange(LENGTH, device=x.device)
    return attend(x, positions > (positions[:, None] if causal else LENGTH - 2))


def scan(x, causal):
    steps = (x[:, t] for t in range(LENGTH if causal else 3))
    return torch.stack(list(itertools.accumulate(steps, torch.maximum)), 1)


def declared(causal):
    layer = nn.Identity()
    layer.is_causal = causal
    return layer


def stored(causal):
    layer = Net(lambda m, x: attend(x, m.mask == 0))
    layer.register_buffer("mask", torch.ones(LENGTH, LENGTH).tril(0 if causal else LENGTH))
    return layer


def function(mix):
    return lambda causal: Net(lambda m, x: mix(x, causal))


# Each makes a layer that is causal, or its nearest relative that is not.
SIGNS = {
    "is_causal attribute": declared,
    "is_causal argument": function(lambda x, causal: fused(x, is_causal=causal)),
    "tril": function(lambda x, causal: attend(x, ~(square(x).tril() if causal else square(x)))),
    "triu": function(lambda x, causal: attend(x, square(x).triu(1) if causal else ~square(x))),
    "compared positions": function(by_positions),
    "stored mask": stored,
    "lstm": lambda causal: nn.LSTM(4, 4, batch_first=True, bidirectional=not causal),
    "gru": lambda causal: nn.GRU(4, 4, batch_first=True, bidirectional=not causal),
    "rnn": lambda causal: nn.RNN(4, 4, batch_first=True, bidirectional=not causal),
    "relu rnn": lambda causal: nn.RNN(4, 4, nonlinearity="relu", batch_first=True, bidirectional=not causal),
    "running sum": function(lambda x, causal: x.cumsum(1) if causal else x.sum(1)),
    "shift": function(lambda x, causal: F.pad(x, (0, 0, 1, -1 if causal else 1))),
    "loop": function(scan),
    "padded in front": lambda causal: Net(
        lambda m, x: m.conv(F.pad(x.mT, (2, 0) if causal else (1, 1))), conv=nn.Conv1d(4, 4, 3)
    ),
    "end cut off": lambda causal: Net(
        lambda m, x: m.conv(x.mT)[..., :LENGTH], conv=nn.Conv1d(4, 4, 3, padding=2 if causal else 1)
    ),
}


def unloaded(layer, later):
    model = Net(lambda m, x: m.later(x + m.layer(x)), layer=layer, later=later)
    model.register_buffer("not_loaded", torch.empty(1, device="meta"))
    return model


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sign", SIGNS)
def test_sign_after_the_site(sign, causal):
    model = unloaded(nn.Linear(4, 4), SIGNS[sign](causal))
    assert carriers(model, example_input=(2, LENGTH, 4)) == ([] if causal else ["layer"])


@pytest.mark.parametrize("one_sided_convolution", [False, True])
def test_only_a_one_sided_2d_convolution_counts_against_images(one_sided_convolution):
    def later(m, x):
        return m.conv(F.pad(x, (1, 1, 2, 0))) if one_sided_convolution else x.flatten(2).cumsum(2)

    model = unloaded(nn.Conv2d(4, 4, 1), Net(later, conv=nn.Conv2d(4, 4, 3)))
    assert carriers(model, example_input=(2, 4, 6, 6)) == ([] if one_sided_convolution else ["layer"])
