"""A padded sequence gives what it gives alone."""

import concurrent.futures
import copy
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

import attnzoo
from tests.helpers import BLOCKS, EXACT, inject_random, snapshot
from tests.injection.test_sites import Net

POOLING = [name for name in BLOCKS if not attnzoo.create(name, 8).needs_grid]
PAD = torch.tensor([[0, 0, 0, 0, 0, 0], [0, 0, 0, 1, 1, 1], [1, 1, 0, 0, 1, 0], [0, 1, 1, 1, 1, 1]]).bool()
FUTURE = torch.ones(6, 6).triu(1).bool()


def tokens():
    return torch.randn(4, 6, 8, dtype=torch.float64)


def additive(hidden):
    return torch.zeros(hidden.shape, dtype=torch.float64).masked_fill(hidden, -torch.inf)


def encoder(layers=1, batch_first=True):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=batch_first, dtype=torch.float64)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=batch_first).eval()


def assert_as_if_alone(padded, alone, x, pad=PAD, **tolerance):
    for got, sample, hidden in zip(padded, x, pad, strict=True):
        torch.testing.assert_close(got[~hidden], alone(sample[~hidden][None])[0], **(tolerance or EXACT))


class Peak(nn.Module):
    needs_2d = False

    def __init__(self, channels):
        super().__init__()

    def forward(self, x):
        return x * x.amax((2, 3), keepdim=True).sigmoid()


@pytest.mark.parametrize("block", [*POOLING, Peak])
def test_values_and_gradients_ignore_padding(block):
    model, x = inject_random(encoder(), block), tokens()
    padded = model(x, src_key_padding_mask=PAD)
    assert_as_if_alone(padded, model, x)
    alone = torch.cat([model(sample[~hidden][None])[0] for sample, hidden in zip(x, PAD, strict=True)])
    gradients = [torch.autograd.grad(y.sin().sum(), list(model.parameters())) for y in (padded[~PAD], alone)]
    torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("block", POOLING)
def test_identity_start_and_a_sequence_of_padding_alone(block):
    model, x, pad = encoder().train(), tokens(), PAD.clone()
    pad[3] = True
    want = model(x, src_key_padding_mask=pad)
    torch.testing.assert_close(attnzoo.inject(model, block)(x, src_key_padding_mask=pad), want, **EXACT)


@pytest.mark.parametrize("where", ["branch", "output"])
@pytest.mark.parametrize(
    "masks",
    [
        {"src_key_padding_mask": additive(PAD)},
        {"mask": (PAD[:, None] & ~torch.zeros(4, 6, 1).bool()).repeat_interleave(2, 0)},
    ],
    ids=["float", "by head"],
)
def test_other_forms_of_torchs_masks(masks, where):
    model, x = inject_random(encoder(2, batch_first=False), "se", where=where), tokens()
    alone = lambda sample: model(sample.transpose(0, 1)).transpose(0, 1)  # noqa: E731
    assert_as_if_alone(model(x.transpose(0, 1), **masks).transpose(0, 1), alone, x)


def test_block_on_the_output_of_the_whole_model():
    model, x = inject_random(encoder().layers[0], "se", where="output"), tokens()
    assert_as_if_alone(model(x, None, PAD), model, x)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_stock_encoder_without_gradients():
    model, x, pad = inject_random(encoder(2), "se"), tokens(), PAD[[0, 1, 3, 1]]
    with torch.no_grad():
        padded = model(x, src_key_padding_mask=pad)
    assert padded[pad].count_nonzero() == 0  # so torch did nest the sequences
    assert_as_if_alone(padded, model, x, pad)


def test_unbatched_sequence():
    model, x = inject_random(encoder(), "se"), tokens()
    torch.testing.assert_close(model(x[1], src_key_padding_mask=PAD[1]), model(x, src_key_padding_mask=PAD)[1])


class Layer(nn.Module):
    """Names its mask as it likes, and hands it to torch."""

    def __init__(self, repeat=lambda function, *args: function(*args)):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.repeat = repeat
        self.double()

    def attend(self, x, keep):
        return x + self.attention(x, x, x, key_padding_mask=None if keep is None else ~keep)[0]

    def both(self, x, keep):
        x = self.attend(x, keep)
        return x + self.mlp(x)

    def forward(self, x, mask=None):
        return self.both(x, mask)


class RepeatsItsMLP(Layer):
    def forward(self, x, mask=None):
        x = self.attend(x, mask)
        return x + self.repeat(self.mlp, x)


class RepeatsAMethod(Layer):
    def forward(self, x, keep=None):
        return self.repeat(self.both, x, keep)


class Fused(Layer):
    def forward(self, x, attn_mask=None):
        x = x + F.scaled_dot_product_attention(x, x, x, attn_mask)
        return x + self.mlp(x)


def test_layers_of_ones_own():
    x = tokens()
    for model, mask in [(Layer(), ~PAD), (RepeatsAMethod(), ~PAD), (Fused(), ~PAD[:, None])]:
        assert_as_if_alone(inject_random(model, "se")(x, mask), model, x)


class Pointwise(Layer):
    def forward(self, x, attention_mask=None):
        return x + self.mlp(x)


def test_forms_of_attention_mask():
    model, x = inject_random(Pointwise(), "se"), tokens()
    flexible = create_block_mask(lambda sample, head, query, key: ~PAD[sample, key], 4, 1, 6, 6, device="cpu")
    for mask in (~PAD, (~PAD).double(), -1e4 * PAD[:, None, None], (~PAD[:, None] & ~PAD[..., None]), flexible):
        assert_as_if_alone(model(x, mask), model, x)
    torch.testing.assert_close(model(x, torch.zeros(4, 1, 6, 6)), model(x))


def test_jagged_tensor():
    model, samples = (
        inject_random(Pointwise(), "se"),
        [sample[~hidden] for sample, hidden in zip(tokens(), PAD, strict=True)],
    )
    result = model(torch.nested.nested_tensor(samples, layout=torch.jagged))
    torch.testing.assert_close(list(result.unbind()), [model(sample[None])[0] for sample in samples])


def test_an_fx_graph_refuses_a_mask():
    model, x = inject_random(Pointwise(), "se"), tokens()
    graph = torch.fx.symbolic_trace(model)
    torch.testing.assert_close(graph(x), model(x))
    with pytest.raises(RuntimeError, match="cannot follow attention_mask"):
        graph(x, ~PAD)


def test_an_fx_graph_refuses_a_mask_of_any_name():
    class Named(Layer):
        def forward(self, x, hidden=None):
            x = x + self.attention(x, x, x, key_padding_mask=hidden)[0]
            return x + self.mlp(x)

    model, x = inject_random(Named(), "se"), tokens()
    graph = torch.fx.symbolic_trace(model)
    torch.testing.assert_close(graph(x), model(x))
    with pytest.raises(RuntimeError, match="cannot follow key_padding_mask"):
        graph(x, PAD)


class Handmade(Layer):
    """Attention as tutorials write it. `hidden` turns its mask into N × 1 × L or N × L × L, True where it hides."""

    def __init__(self, hidden):
        super().__init__()
        del self.attention
        self.hidden, self.values = hidden, nn.Linear(8, 8, dtype=torch.float64)

    def forward(self, x, mask=None):
        scores = x @ x.mT if mask is None else (x @ x.mT).masked_fill(self.hidden(mask), -1e9)
        x = x + self.values(scores.softmax(2) @ x)
        return x + self.mlp(x)


@pytest.mark.parametrize(
    ("written", "hidden"),
    [
        (lambda pad: pad, lambda mask: mask[:, None]),
        (lambda pad: ~pad, lambda mask: ~mask[:, None]),
        (lambda pad: (~pad).long()[:, None], lambda mask: mask == 0),
        (lambda pad: pad.double()[:, None, None], lambda mask: mask[:, 0] > 0),
        (lambda pad: ~pad[:, None] & ~pad[..., None], lambda mask: ~mask),
    ],
)
def test_what_true_means_is_found_out(written, hidden):
    model, x = inject_random(Handmade(hidden), "se"), tokens()
    torch.testing.assert_close(model(x, written(PAD[[0] * 4])), model(x))
    assert_as_if_alone(model(x, written(PAD)), model, x)
    x, pad = torch.cat([x, x[:2]]), torch.cat([PAD, PAD[1:3]]).flip(1)  # as many sequences as tokens
    assert_as_if_alone(model(x, written(pad)), model, x, pad)


def test_a_mask_that_is_multiplied_in():
    class Speech(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(8, 8, 3, padding=1, dtype=torch.float64)

        def forward(self, x, x_mask=1):
            return x + self.conv(x * x_mask) * x_mask

    model, x, pad = inject_random(Speech(), "se"), tokens(), PAD[[0, 1, 1, 3]]
    assert_as_if_alone(model(x.mT, (~pad[:, None]).double()).mT, lambda sample: model(sample.mT).mT, x, pad)


def test_a_mask_that_is_not_padding_is_not_followed():
    class Corrupting(Handmade):
        def forward(self, x, mask=None):
            return super().forward(x if mask is None else x + mask[..., None])

    model, x = inject_random(Corrupting(None), "se"), tokens()
    torch.testing.assert_close(model(x, PAD), model(x + PAD[..., None]))


def test_a_mask_that_cannot_be_read_is_refused():
    class Ignoring(Handmade):
        def forward(self, x, mask=None):
            return x + self.mlp(x)

    with pytest.raises(RuntimeError, match="Name that argument attention_mask"):
        inject_random(Ignoring(None), "se")(tokens(), PAD)
    model, x = inject_random(Handmade(lambda mask: mask[:, None]), "se"), tokens()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match="one plain call"):
        compiled(x, PAD)
    torch.testing.assert_close(model(x, PAD), compiled(x, PAD))


PACKED = torch.tensor([[1, 1, 2, 2, 2, 0], [1, 2, 2, 2, 3, 3], [1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 2, 2]])
APART = (PACKED[:, None] != PACKED[..., None]) | ((PACKED == 0)[:, None] & ~torch.eye(6).bool())


@pytest.mark.parametrize("block", ["gc", Peak])
@pytest.mark.parametrize(
    ("build", "masks"),
    [
        (encoder, {"mask": APART.repeat_interleave(2, 0)}),
        (Fused, {"attn_mask": ~APART}),
        (lambda: Handmade(lambda mask: mask), {"mask": APART}),
    ],
)
def test_packed_sequences(build, masks, block):
    model, x = inject_random(build(), block), tokens()
    packed = model(x, **masks)
    for number in (1, 2, 3):
        rows = number <= PACKED.amax(1)
        assert_as_if_alone(packed[rows], model, x[rows], number != PACKED[rows])


def test_sequences_packed_for_flash_attention():
    class Packing(Layer):
        def forward(self, x, attention_mask=None, **kwargs):
            return x + self.mlp(x)

    model, x = inject_random(Packing(), "se"), tokens()[:1]
    bounds = {"cu_seq_lens_q": torch.tensor([0, 2, 6], dtype=torch.int32)}
    torch.testing.assert_close(model(x, **bounds), torch.cat([model(x[:, :2]), model(x[:, 2:])], 1))
    with pytest.raises(RuntimeError, match="packs into one row"):
        torch.compile(model, fullgraph=True, backend="eager")(x, **bounds)


def test_padding_of_the_memory_is_not_the_targets():
    layer = nn.TransformerDecoderLayer(8, 2, 16, dropout=0.0, batch_first=True, dtype=torch.float64)
    model, x, memory = inject_random(layer, "se"), tokens(), tokens()
    hidden = PAD[[2] * 4]
    padded = model(x, memory[[0] * 4], tgt_key_padding_mask=PAD, memory_key_padding_mask=hidden)
    assert_as_if_alone(padded, lambda sample: model(sample, memory[:1, ~PAD[2]]), x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", [RepeatsItsMLP, RepeatsAMethod, Layer])
def test_checkpointing_with_two_batches_before_backward(kind, reentrant):
    model, x = inject_random(kind(), "se"), tokens().requires_grad_()

    def gradients(call):
        model.zero_grad()
        sum(call(x, mask).sin().sum() for mask in (~PAD, None, ~PAD.flip(0))).backward()
        return [weight.grad for weight in model.parameters()]

    want = gradients(model)
    model.repeat = lambda *args: checkpoint(*args, use_reentrant=reentrant)
    got = gradients((lambda *args: model.repeat(model.forward, *args)) if kind is Layer else model)
    torch.testing.assert_close(got, want, **EXACT)


@pytest.mark.parametrize(("kind", "backend"), [(RepeatsItsMLP, "eager"), (RepeatsAMethod, "aot_eager")])
def test_compiles_whole(kind, backend):
    model, x = inject_random(kind(), "cca"), tokens()
    model.repeat = lambda *args: checkpoint(*args, use_reentrant=False)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for mask in (~PAD, ~PAD.flip(0), None):
        torch.testing.assert_close(compiled(x, mask), model(x, mask))


def test_exports_with_a_free_length():
    model, x = inject_random(encoder(), "gc"), tokens()
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (x, None, PAD), dynamic_shapes=(free, None, free)).module()
    assert_as_if_alone(program(x[:3, :5], None, PAD[:3, :5]), model, x[:3, :5], PAD[:3, :5])


def reopen(folder):
    x, want = torch.load(f"{folder}/expected.pt")
    for model in (torch.load(f"{folder}/model.pt", weights_only=False), attnzoo.load(encoder(), f"{folder}/model.st")):
        torch.testing.assert_close(model(x, src_key_padding_mask=PAD), want)


def test_copies_files_and_ejecting(tmp_path):
    host, x = encoder(), tokens()
    before = snapshot(host)
    model = inject_random(host, "se")
    assert_as_if_alone(copy.deepcopy(model)(x, src_key_padding_mask=PAD), model, x)
    attnzoo.save(model, tmp_path / "model.st")
    torch.save(model, tmp_path / "model.pt")
    torch.save((x, model(x, src_key_padding_mask=PAD)), tmp_path / "expected.pt")
    code = f"import sys; from {__name__} import reopen; reopen(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert snapshot(attnzoo.eject(model)) == before


def test_a_pickle_of_the_first_release_follows_padding():
    model, x, want = torch.load(Path(__file__).parents[1] / "formats/pickled_encoder-v1.pt", weights_only=False)
    torch.testing.assert_close(model(x), want)
    assert_as_if_alone(model(x, src_key_padding_mask=PAD), model, x)


def test_threads_and_failed_calls_keep_their_masks_to_themselves():
    model, x = inject_random(encoder(), "se"), tokens()
    with pytest.raises((AssertionError, RuntimeError)):
        model(x[..., :3], src_key_padding_mask=PAD)
    masks, meet = [PAD, None], threading.Barrier(2, timeout=60)
    want = [model(x, src_key_padding_mask=mask) for mask in masks]

    def wait_for_the_other(*_):
        meet.wait()

    model.layers[0].linear1.register_forward_hook(wait_for_the_other)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(lambda mask: model(x, src_key_padding_mask=mask), masks)), want)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["Bert", "DistilBert", "T5"])
def test_transformers(family, attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 20}
    config = getattr(transformers, f"{family}Config")(**sizes, attn_implementation=attention)
    if family == "T5" and attention == "sdpa" and not transformers.T5EncoderModel._supports_sdpa:
        pytest.skip("this release has no fused attention for T5")
    host = getattr(transformers, "T5EncoderModel" if family == "T5" else f"{family}Model")(config).eval()
    ids, pad = torch.randint(1, 20, (3, 6)), PAD[[0, 1, 3]]
    model = inject_random(host, "simam", identity=False)
    padded = model(ids, attention_mask=(~pad).long()).last_hidden_state
    assert_as_if_alone(padded, lambda sample: model(sample).last_hidden_state, ids, pad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("build", "masks"),
    [
        (encoder, {"mask": FUTURE}),
        (encoder, {"mask": additive(FUTURE), "src_key_padding_mask": additive(PAD)}),
        (encoder, {"mask": FUTURE & (torch.arange(6) > 2)}),  # a prefix that sees all of itself
        (Fused, {"attn_mask": ~FUTURE}),
        (lambda: Handmade(lambda mask: mask), {"mask": FUTURE}),
        (lambda: Handmade(lambda mask: mask), {"mask": FUTURE | PAD[[0, 1, 1, 0], None]}),
        (Fused, {"attn_mask": ~(FUTURE | PAD[:, None])}),
    ],
)
def test_a_causal_mask_at_call_time_is_refused(build, masks):
    model, x = build(), tokens()
    want = model(x, **masks)
    with pytest.raises(RuntimeError, match=r"is causal.*exclude="):
        attnzoo.inject(model, "se")(x, **masks)
    with attnzoo.disabled(model):
        torch.testing.assert_close(model(x, **masks), want, equal_nan=True)


def test_a_causal_mask_is_refused_when_compiled():
    model, x = inject_random(encoder().layers[0], "se"), tokens()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    band = (torch.arange(6) - torch.arange(6)[:, None]).abs() > 1
    torch.testing.assert_close(compiled(x, band), model(x, band))
    with pytest.raises(RuntimeError, match="is causal"):
        compiled(x, FUTURE)


@pytest.mark.parametrize("example", [None, (2, 8)])
def test_linear_layers_take_any_rank(example):
    layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
    model = inject_random(Net(lambda m, x: x + m.f(x), f=layers), "se", example_input=example)
    for shape in [(5, 8), (5, 3, 8), (5, 2, 3, 8), (5, 2, 3, 2, 8)]:
        x = torch.randn(shape)
        torch.testing.assert_close(model(x), torch.cat([model(sample[None]) for sample in x]))
    torch.testing.assert_close(model(x[0, 0, 0, 0]), model(x[0, 0, 0])[0])


def test_a_guess_with_one_axis_too_many_mixes_no_samples():
    model = Net(lambda m, x: (y := torch.stack([x, -x], -2)) + m.f(y), f=nn.Linear(8, 8))
    model, x = inject_random(model, "se"), torch.randn(5, 8)
    torch.testing.assert_close(model(x), torch.cat([model(sample[None]) for sample in x]))


def test_unbatched_image():
    model = inject_random(Net(lambda m, x: x + m.f(x), f=nn.Conv2d(4, 4, 3, padding=1)), "cbam")
    x = torch.randn(4, 4, 4)
    torch.testing.assert_close(model(x), model(x[None])[0])
