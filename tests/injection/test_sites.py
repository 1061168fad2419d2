import functools
import itertools
import random
import threading

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import attnzoo
from tests.helpers import Residual, inject_random, snapshot, tiny_resnet


class Net(nn.Module):
    """A model from its layers and a function of (self, x)."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


def conv(channels=4):
    return nn.Conv2d(channels, channels, 3, padding=1)


def carriers(model, block="se", **options):
    return [site.after for site in attnzoo.find_sites(model, block, **options) if not site.skipped]


def encoder(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: x + m.b(m.a(x)), ["b"]),
        (lambda m, x: torch.add(m.b(m.a(x)), x, alpha=2), ["b"]),
        (lambda m, x: m.b(m.a(x)).mul(0.1).add_(x), ["b"]),
        (lambda m, x: torch.addcmul(x, m.a.bias[:, None, None], m.b(m.a(x))), ["b"]),
        (lambda m, x: x + F.relu(m.b(m.a(x))), ["b"]),
        (lambda m, x: x + m.drop(m.b(m.a(x))), ["b"]),
        (lambda m, x: m.c(x) + m.b(m.a(x)), ["b"]),
        (lambda m, x: x + m.act(m.b(m.act(m.a(x)))), ["b"]),
        (lambda m, x: functools.reduce(lambda y, _: y + m.b(m.a(y)), range(3), x), ["b"]),
        (lambda m, x: (y := torch.cat([x, x], 1))[:, :4] + m.b(m.a(y.view(-1, 2, *x.shape[1:]).sum(1))), ["b"]),
        (lambda m, x: (y := m.c(x).repeat(1, 2, 1, 1))[:, :4] + m.b(m.a(y[:, 4:])), []),
        (lambda m, x: m.a(x) + m.b(x), []),
        (lambda m, x: m.a(x) + m.b(x) + x, []),
        (lambda m, x: m.a(x) + F.avg_pool2d(x, 3, 1, 1), []),
        (lambda m, x: m.b(m.a(x)) + x.mean((2, 3), keepdim=True), []),
        (lambda m, x: m.b(m.a(x)) + torch.ones_like(x), []),
    ],
)
def test_which_sums_are_sites(function, expected):
    model = Net(function, a=conv(), b=conv(), c=conv(), act=nn.ReLU(), drop=timm.layers.DropPath(0.5))
    assert carriers(model) == expected


def test_block_goes_before_drop_path_and_layer_scale():
    assert carriers(timm.create_model("vit_tiny_patch16_224", init_values=1e-5, drop_path_rate=0.2))[-2:] == [
        "blocks.11.attn.proj",
        "blocks.11.mlp.fc2",
    ]


def test_frozen_batch_norm_is_a_real_layer():
    model = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    assert carriers(model)[0] == "layer1.0.bn2"


def test_block_is_on_the_branch_before_the_addition():
    model, x = inject_random(Residual(4).eval()), torch.randn(2, 4, 5, 5)
    (block,) = attnzoo.injected(model).values()
    branch = model.bn.forward(model.conv2(torch.relu(model.conv1(x))))
    torch.testing.assert_close(model(x), x + block(branch))


def test_where_output():
    host, x = Residual(4).eval(), torch.randn(2, 4, 5, 5)
    before = host(x)
    (block,) = attnzoo.injected(inject_random(host, where="output")).values()
    torch.testing.assert_close(host(x), block(before))


def test_branch_that_no_module_returns():
    model = nn.Sequential(Net(lambda m, x: x + F.conv2d(m.a(x), m.a.weight, padding=1), a=conv()))
    with pytest.raises(ValueError, match='where="output"'):
        attnzoo.inject(model, "se")
    assert carriers(model, where="output") == ["0"]


def test_channels_last_site_sees_a_channels_first_map():
    model = Net(lambda m, x: (y := m.a(x).permute(0, 2, 3, 1)) + m.b(y), a=conv(), b=nn.Linear(4, 4)).eval()
    x = torch.randn(2, 4, 4, 4)
    y = model.a(x).permute(0, 2, 3, 1)
    branch = model.b(y).permute(0, 3, 1, 2)
    (block,) = attnzoo.injected(inject_random(model)).values()
    torch.testing.assert_close(model(x), y + block(branch).permute(0, 2, 3, 1))


@pytest.mark.parametrize("example", [None, (5, 5, 16)])
@pytest.mark.parametrize("batch_first", [True, False])
def test_tokens_never_mix_samples(batch_first, example):
    model = encoder(batch_first)
    x = torch.randn(5, 5, 16)
    before = model(x)
    layouts = {site.layout for site in attnzoo.find_sites(model, "se", example_input=example)}
    assert layouts == {"NLC" if batch_first else "LNC"}
    inject_random(model, "se", example_input=example)
    axis = 0 if batch_first else 1
    with torch.no_grad():  # where torch's fused encoder would bypass submodules
        torch.testing.assert_close(model(x), torch.cat([model(sample) for sample in x.split(1, axis)], axis))
        assert not torch.allclose(model(x), before)


def test_token_mixer_is_gated_by_channel():
    sites = attnzoo.find_sites(timm.create_model("mixer_s32_224"), "se")
    assert [(site.layout, site.channels) for site in sites[:2]] == [("NCL", 512), ("NLC", 512)]


def _attend(m, x, mask=None, causal=False):
    y = m.a(x)
    if mask is not None:
        return x + m.b((y @ y.mT).masked_fill(mask, -1e9).softmax(-1) @ y)
    return x + m.b(F.scaled_dot_product_attention(y, y, y, is_causal=causal))


def _positions(x):
    return torch.arange(x.shape[1], device=x.device)


def _scan(x):
    return torch.stack(list(itertools.accumulate((x[:, t] for t in range(x.shape[1])), torch.maximum)), 1)


def _with_mask(model):
    model.register_buffer("mask", torch.ones(64, 64).tril())
    return model


@pytest.mark.parametrize(
    "model",
    [
        Net(lambda m, x: _attend(m, x, causal=True), a=nn.Linear(4, 4), b=nn.Linear(4, 4)),
        Net(lambda m, x: _attend(m, x, _positions(x) > _positions(x)[:, None]), a=nn.Linear(4, 4), b=nn.Linear(4, 4)),
        _with_mask(Net(lambda m, x: _attend(m, x, m.mask[:16, :16] == 0), a=nn.Linear(4, 4), b=nn.Linear(4, 4))),
        Net(lambda m, x: x + m.b(m.a(x)[0]), a=nn.GRU(4, 4, batch_first=True), b=nn.Linear(4, 4)),
        Net(lambda m, x: x + m.a(F.pad(x, (0, 0, 1, -1))), a=nn.Linear(4, 4)),
        Net(lambda m, x: x + m.a(_scan(x)), a=nn.Linear(4, 4)),
        Net(lambda m, x: x + m.a(F.pad(x, (4, 0))), a=nn.Conv1d(4, 4, 3, dilation=2)),
        Net(lambda m, x: x + m.b(m.a(x)[..., :-2]), a=nn.Conv1d(4, 4, 3, padding=2), b=nn.Conv1d(4, 4, 1)),
        Net(lambda m, x: x + m.a(F.pad(x, (1, 1, 1, 1, 2, 0))), a=nn.Conv3d(4, 4, 3)),
    ],
)
def test_causal_hosts_are_refused(model):
    with pytest.raises(ValueError, match="causal"):
        attnzoo.inject(model, "se")


def test_causal_mask_in_the_example():
    example = {"src": torch.randn(2, 6, 16), "mask": nn.Transformer.generate_square_subsequent_mask(6)}
    with pytest.raises(ValueError, match="causal"):
        attnzoo.inject(encoder(True), "se", example_input=example)


@pytest.mark.parametrize(("layer", "layout"), [(nn.Conv1d, "NCL"), (nn.Conv3d, "NCDHW")])
def test_other_ranks_take_pooling_blocks(layer, layout):
    model = Net(lambda m, x: x + m.a(x), a=layer(4, 4, 3, padding=1))
    with pytest.raises(ValueError, match=f"this is {layout}. These blocks would work: .*se"):
        attnzoo.inject(model, "timm:cbam")
    x = torch.randn(2, 4, *[3] * (len(layout) - 2))
    branch = model.a(x)
    (block,) = attnzoo.injected(inject_random(model, "se", identity=False)).values()
    gate = block.mlp(branch.flatten(2).mean(2)).sigmoid().view(2, 4, *[1] * (x.ndim - 2))
    torch.testing.assert_close(model(x), x + branch * gate)


def test_spatial_block_moves_to_the_enclosing_site():
    tokens = Net(lambda m, x: x + m.a(x), a=nn.Linear(4, 4))
    model = Net(
        lambda m, x: x + m.last(m.tokens(m.a(x).flatten(2).mT).mT.view(x.shape)), a=conv(), tokens=tokens, last=conv()
    )
    assert carriers(model, "se") == ["tokens.a"]
    assert [site.reason for site in attnzoo.find_sites(model, "cbam")] == [attnzoo.Reason.ENCLOSED, None]
    assert list(attnzoo.injected(attnzoo.inject(model, "cbam"))) == ["last.attnzoo.block"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"targets": "layer4"}, ["layer4.0.bn2", "layer4.1.bn2"]),
        ({"targets": "layer4*"}, ["layer4.0.bn2", "layer4.1.bn2"]),
        ({"targets": ["layer1.0", "layer[34].1"]}, ["layer1.0.bn2", "layer3.1.bn2", "layer4.1.bn2"]),
        ({"targets": lambda name, module: name == "layer2.1"}, ["layer2.1.bn2"]),
        ({"targets": torchvision.models.resnet.BasicBlock, "exclude": "layer[123]"}, ["layer4.0.bn2", "layer4.1.bn2"]),
        ({"targets": nn.MaxPool2d}, ["maxpool"]),
        ({"targets": "layer2.0.downsample"}, ["layer2.0.downsample.1"]),
        ({"targets": "layer4.1", "where": "output"}, ["layer4.1"]),
    ],
)
def test_targets_and_exclude(options, expected):
    assert carriers(torchvision.models.resnet18(), **options) == expected


def test_target_in_a_plain_network():
    model, x = torchvision.models.vgg11().features.eval(), torch.randn(1, 3, 32, 32)
    before, length = model(x), len(model)
    with pytest.raises(ValueError, match=r"no residual additions\. Pass targets="):
        attnzoo.inject(model, "cbam")
    attnzoo.inject(model, "cbam", targets=nn.MaxPool2d)
    assert len(attnzoo.injected(model)) == 5 and len(model) == length
    assert torch.equal(model(x), before)


def test_sequential_that_ends_in_a_shared_layer():
    act = nn.Tanh()
    model = Net(lambda m, x: x + m.body(m.act(x)), act=act, body=nn.Sequential(conv(), act)).eval()
    x = torch.randn(1, 4, 5, 5)
    branch = model.body(act(x))
    (block,) = attnzoo.injected(inject_random(model, example_input=x)).values()
    assert any(torch.allclose(model(x), x + y) for y in (block(branch), act(block(model.body[0].forward(act(x))))))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Residual(5)

    def forward(self, x, *, mode):
        return self.block(x if mode == "pass" else None)


def test_example_input_forms():
    with pytest.raises(ValueError, match=r"does not run on \(2, 5, 224, 224\).*mode.*Pass example_input="):
        attnzoo.find_sites(TwoInputs())
    assert carriers(TwoInputs(), example_input={"x": torch.zeros(1, 5, 3, 3), "mode": "pass"}) == ["block.bn"]
    for example in ((1, 5, 3, 3), torch.zeros(1, 5, 3, 3), (torch.zeros(1, 5, 3, 3),), ((1, 5, 3, 3),)):
        assert carriers(Residual(5), example_input=example) == ["bn"]


def test_host_that_reads_values_is_run_for_real_and_left_alone():
    model = Net(lambda m, x: m.block(x) if x.sum().item() > -1e9 else None, block=Residual(4)).train()
    before = snapshot(model)
    assert carriers(model) == ["block.bn"]
    assert snapshot(model) == before


_MASKS = {}


@functools.lru_cache(maxsize=4)
def _cached_ones(size):
    return torch.ones(size, device=_DEVICE[0])


_DEVICE = [None]


def _messy(model, x):
    with model.lock:
        _DEVICE[0] = x.device
        model.seen.append(x)
        if model.scale is None:
            model.scale = torch.ones(1, device=x.device)
        mask = _MASKS.setdefault("mask", (torch.ones(1, device=x.device),))[0]
        model.calls.add_(1)
        noise = random.random() + np.random.rand() + torch.rand(1).item()
        return model.block(x * model.scale * mask * _cached_ones(1)) + noise


def test_probe_is_harmless():
    model = Net(_messy, block=Residual(4)).train()
    model.lock, model.seen, model.scale = threading.Lock(), [], None
    model.register_buffer("calls", torch.zeros(()))
    fired = []
    model.block.register_forward_pre_hook(lambda *_: fired.append("own"))
    states = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    before = snapshot(model)
    with nn.modules.module.register_module_forward_hook(lambda *_: fired.append("global")):
        assert carriers(model) == ["block.bn"]
    assert snapshot(model) == before and (fired, model.seen, model.scale) == ([], [], None)
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert model(torch.ones(2, 4, 3, 3)).isfinite().all()


def test_probe_copies_no_weights():
    model = torchvision.models.resnet18()
    with torch.profiler.profile(profile_memory=True) as run:
        attnzoo.find_sites(model)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in run.events()) < 100_000


def test_two_thousand_blocks():
    assert len(carriers(tiny_resnet(2, 2000))) == 2000
