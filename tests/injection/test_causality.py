"""Causality belongs to a site. tests/injection/test_sites.py has the hosts whose operators show it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import attnzoo
from tests.helpers import inject_random, snapshot
from tests.injection.test_sites import Net, carriers

RASTER = torch.tensor([[1.0, 1, 1], [1, 1, 0], [0, 0, 0]])


class MaskedOnRead(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight * RASTER, self.bias, padding=1)


class MaskedInPlace(nn.Conv2d):
    def forward(self, x):
        self.weight.data *= RASTER
        return F.conv2d(x, self.weight, self.bias, padding=1)


class MaskedBySlices(nn.Conv2d):
    def forward(self, x):
        self.weight.data[:, :, 2] = 0
        return F.conv2d(x, self.weight, self.bias, padding=1)


def masked_once(*sizes):
    layer = nn.Conv2d(*sizes, padding=1)
    layer.weight.data *= RASTER
    return layer


def zeroed(layer):
    nn.init.zeros_(layer.weight)
    return layer


@pytest.mark.parametrize("last", [lambda: nn.Conv2d(4, 4, 1), lambda: zeroed(nn.Conv2d(4, 4, 1))])
@pytest.mark.parametrize("layer", [MaskedOnRead, MaskedInPlace, MaskedBySlices, masked_once])
def test_a_mask_in_the_weights(layer, last):
    model = Net(lambda m, x: x + m.b(m.a(x).relu()), a=layer(4, 4, 3), b=last())
    before = snapshot(model)
    with pytest.raises(ValueError, match="causal"):
        attnzoo.inject(model, "cbam")
    assert snapshot(model) == before


def _fft_convolution(x):
    size = 2 * x.shape[-1]
    kernel = 0.8 ** torch.arange(x.shape[-1], device=x.device)
    return torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(kernel, size), size)[..., : x.shape[-1]]


ONE_WAY = [
    _fft_convolution,
    lambda x: x.cummax(-1).values,
    lambda x: x + torch.cat([torch.zeros_like(x[..., :1]), x[..., :-1]], -1),
    lambda x: F.pad(x, (3, 0)).unfold(-1, 4, 1).mean(-1),
]


@pytest.mark.parametrize("mix", ONE_WAY)
def test_any_cause_before_or_after_the_site(mix):
    for forward in (lambda m, x: x + m.a(mix(x)), lambda m, x: mix(x + m.a(x))):
        with pytest.raises(ValueError, match="causal"):
            attnzoo.inject(Net(forward, a=nn.Conv1d(4, 4, 1)), "se", example_input=(2, 4, 21))


@pytest.mark.parametrize("strength", [1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8])
def test_faint_mixing(strength):
    two_way = Net(lambda m, x: x + m.a(x + strength * x.mean(-1, keepdim=True)), a=nn.Conv1d(4, 4, 1))
    assert carriers(two_way, example_input=(2, 4, 16)) == ["a"]
    one_way = Net(lambda m, x: x + m.a(x + strength * x.cummax(-1).values), a=nn.Conv1d(4, 4, 1))
    assert strength < 1e-4 or carriers(one_way, example_input=(2, 4, 16)) == []


def test_positions_that_never_meet_are_not_causal():
    assert carriers(Net(lambda m, x: x + m.a(x), a=nn.Conv1d(4, 4, 1))) == ["a"]
    flattened = Net(lambda m, x: (y := F.pad(x.flatten(2), (1, 0))) + m.a(y), a=nn.Conv1d(4, 4, 1))
    assert carriers(flattened, example_input=(2, 4, 2, 2)) == ["a"]


def test_centred_convolutions_before_an_lstm():
    def forward(m, x):
        y = m.rnn((x + m.body(x)).mT)[0]
        return y + m.head(y)

    layers = {"body": nn.Conv1d(4, 4, 3, padding=1), "rnn": nn.LSTM(4, 4, batch_first=True), "head": nn.Linear(4, 4)}
    sites = attnzoo.find_sites(Net(forward, **layers), "se", example_input=(2, 4, 12))
    assert [site.skipped is None for site in sites] == [True, False] and "causal" in sites[1].skipped


def test_frames_before_an_lstm():
    def forward(m, x):
        frames = x.flatten(0, 1)
        return m.rnn((frames + m.body(frames)).mean((2, 3)).unflatten(0, x.shape[:2]))[0]

    model = Net(forward, body=nn.Conv2d(4, 4, 1), rnn=nn.LSTM(4, 4, batch_first=True))
    assert carriers(model, "cbam", example_input=(2, 6, 4, 8, 8)) == ["body"]


def test_patches_under_a_causal_mask():
    def forward(m, x):
        y = m.patches(x).flatten(2).mT
        future = torch.ones(y.shape[1], y.shape[1], device=y.device).triu(1).bool()
        return y + m.out((y @ y.mT).masked_fill(future, -torch.inf).softmax(-1) @ y)

    model = Net(forward, patches=nn.Conv2d(3, 4, 4, 4), out=nn.Linear(4, 4))
    assert carriers(model, example_input=(2, 3, 28, 28)) == []


@pytest.mark.parametrize("causal", [False, True])
def test_video_that_mixes_space_first_and_time_later(causal):
    def forward(m, x):
        return (y := m.space(x)) + m.time(y)

    time = nn.Conv3d(4, 4, (3, 1, 1), padding=(1, 0, 0))
    time.weight.data[:, :, -1] *= not causal
    model = Net(forward, space=nn.Conv3d(3, 4, (1, 3, 3), padding=(0, 1, 1)), time=time)
    assert carriers(model, example_input=(2, 3, 8, 4, 4)) == ([] if causal else ["time"])


def test_video_patches_under_a_stored_mask_that_is_causal_by_frames():
    def forward(m, x):
        y = m.patches(x).flatten(2).mT
        return y + m.out((y @ y.mT + m.future).softmax(-1) @ y)

    model, frames = Net(forward, patches=nn.Conv3d(3, 4, 2, 2), out=nn.Linear(4, 4)), torch.arange(16) // 4
    model.register_buffer("future", -1e9 * (frames > frames[:, None]))
    assert carriers(model, example_input=(2, 3, 8, 4, 4)) == []
    model.future.zero_()
    assert carriers(model, example_input=(2, 3, 8, 4, 4)) == ["out"]


def test_transformer_with_its_mask_in_the_example():
    model, mask = nn.Transformer(8, 2, 1, 1, 16, batch_first=True), nn.Transformer.generate_square_subsequent_mask(6)
    example = {"src": torch.randn(2, 6, 8), "tgt": torch.randn(2, 6, 8), "tgt_mask": mask}
    assert carriers(model, example_input=example) == ["encoder.layers.0.self_attn", "encoder.layers.0.linear2"]


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_whispers_encoder_takes_blocks_and_its_decoder_none(attention, length):
    transformers = pytest.importorskip("transformers")
    sizes = {f"{part}_{name}": 1 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = transformers.WhisperConfig(d_model=8, max_source_positions=4, attn_implementation=attention, **sizes)
    model, ids = transformers.WhisperModel(config).eval(), torch.arange(1, 5)[None]
    audio = torch.randn(1, 80, 8)
    with pytest.warns(attnzoo.SkippedSitesWarning, match="At decoder.*causal"):
        inject_random(model, "se", example_input={"input_features": audio, "decoder_input_ids": ids[:, :length]})
    assert [name.partition(".")[0] for name in attnzoo.injected(model)] == ["encoder"] * 2
    whole, start = (model(audio, decoder_input_ids=part).last_hidden_state for part in (ids, ids[:, :2]))
    torch.testing.assert_close(whole[:, :2], start)


@pytest.mark.parametrize("seed", range(4))
def test_new_networks_whose_attention_is_faint(seed):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 50}
    config = transformers.AlbertConfig(intermediate_size=16, attn_implementation="eager", **sizes)
    assert len(carriers(transformers.AlbertModel(config))) == 2
    assert carriers(transformers.OpenAIGPTModel(transformers.OpenAIGPTConfig(**sizes))) == []


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_language_models(attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "attn_implementation": attention}
    assert carriers(transformers.GPT2Model(transformers.GPT2Config(**sizes))) == []
    # Given one sequence, BART feeds it to both halves, so that its decoder does see the future.
    bart = transformers.BartModel(transformers.BartConfig(decoder_layers=1, decoder_attention_heads=2, **sizes))
    assert {name.partition(".")[0] for name in carriers(bart)} == {"encoder"}
