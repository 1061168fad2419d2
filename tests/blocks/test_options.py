"""The papers' choices: what each computes, and that weights never load under another."""

import pytest
import timm.layers
import torch
import torch.nn.functional as F
from timm.layers.cbam import CbamModule
from timm.models.ghostnet import GhostModule
from torch import nn

import attnzoo
from tests import literal
from tests.helpers import EXACT, inject_random, pair, randomise, sample, tiny_resnet

RECORDED = [
    ("se", {"act": "silu"}),
    ("se", {"gate": "hard_sigmoid"}),
    ("cbam", {"act": "gelu", "gate": "hard_sigmoid"}),
    ("ca", {"act": "relu"}),
    ("ca", {"gate": "hard_sigmoid"}),
    ("cca", {"act": "leaky_relu"}),
    ("eca", {"gate": "hard_sigmoid"}),
    ("gc", {"fusion": "scale"}),
    ("lka", {"dilation": 2}),
    ("bottleneck_am", {"combine": "product"}),
]
RESHAPING = [
    ("se", {"bias": False}),
    ("cbam", {"norm": False, "kernel": 3}),
    ("cbam", {"spatial": False}),
    ("triplet", {"spatial": False}),
    ("bottleneck_am", {"depth": 1}),
]


def copy_weights(ours, theirs):
    with torch.no_grad():
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            own.copy_(other.view_as(own))


@pytest.mark.parametrize("gate", ["sigmoid", "hard_sigmoid"])
@pytest.mark.parametrize("act", ["relu", "relu6", "leaky_relu", "gelu", "silu", "mish", "hard_swish", "identity"])
def test_se_equals_timm(act, gate):
    theirs = randomise(timm.layers.SEModule(64, rd_channels=4, bias=False, act_layer=act, gate_layer=gate), 3)
    ours = attnzoo.SE(64, act=act, gate=gate, bias=False)
    copy_weights(ours, theirs)
    x = 10 * torch.randn(4, 64, 2, 3)
    torch.testing.assert_close(ours(x), theirs(x))


def test_cbam_equals_timm():
    theirs = randomise(
        CbamModule(64, rd_channels=4, spatial_kernel_size=3, act_layer=nn.SiLU, gate_layer="hard_sigmoid")
    )
    ours = attnzoo.CBAM(64, kernel=3, act="silu", gate="hard_sigmoid", bias=False)
    copy_weights(ours, theirs)
    ours.conv.weight.data = ours.conv.weight.flip(1)  # timm puts the mean first
    x = torch.randn(2, 64, 9, 7)
    torch.testing.assert_close(ours(x), theirs(x))


def test_ca_equals_timm():
    theirs = timm.layers.get_attn("coord")(16, rd_channels=8, bias=True, act_layer=nn.ReLU, gate_layer="hard_sigmoid")
    ours = attnzoo.CA(16, act="relu", gate="hard_sigmoid")
    copy_weights(ours, randomise(theirs))
    x = torch.randn(2, 16, 9, 7)
    torch.testing.assert_close(ours(x), theirs(x))


def test_ghost_without_an_activation_equals_timm():
    theirs = randomise(GhostModule(8, 8, act_layer=nn.Identity))
    ours = attnzoo.Ghost(8, kernels=(3,), norm=True, act="identity")
    copy_weights(nn.Sequential(ours.primary, ours.norms[0], ours.cheap[0], ours.norms[1]), theirs)
    x = torch.randn(2, 8, 9, 7)
    torch.testing.assert_close(ours(x), theirs(x))


def test_gc_that_scales_equals_timm():
    theirs = randomise(timm.layers.GlobalContext(16, rd_channels=4))
    theirs.mlp_scale.norm.eps = 1e-5
    ours = attnzoo.GC(16, fusion="scale")
    copy_weights(ours, theirs)
    x = torch.randn(2, 16, 9, 7)
    torch.testing.assert_close(ours(x), theirs(x))


def test_cbam_with_parts_dropped():
    x, (bare, _), (alone, _) = sample(), pair("cbam", norm=False), pair("cbam", spatial=False)
    alone.mlp = bare.mlp
    y = x * (literal.mlp(bare.mlp, x.mean((2, 3)), x) + literal.mlp(bare.mlp, x.amax((2, 3)), x)).sigmoid()
    torch.testing.assert_close(alone(x), y, **EXACT)
    torch.testing.assert_close(bare(x), y * bare.conv(literal.mean_and_max(y).flip(1)).sigmoid(), **EXACT)


@pytest.mark.parametrize("shape", [(2, 6, 7), (2, 6, 5, 7), (2, 6, 3, 5, 7)])
def test_triplet_without_its_spatial_gate(shape):
    x, dims = sample(*shape), len(shape) - 2
    (whole, equations), (rest, _) = (
        pair("triplet", spatial_dims=dims),
        pair("triplet", spatial_dims=dims, spatial=False),
    )
    assert not rest.load_state_dict(whole.state_dict(), strict=False).missing_keys
    dropped = x * whole.spatial.norm(whole.spatial.conv(literal.mean_and_max(x).flip(1))).sigmoid()
    torch.testing.assert_close(dims * rest(x) + dropped, (dims + 1) * equations(x), **EXACT)


def test_bottleneck_am_as_the_authors_code():
    x, (block, _) = sample(), pair("bottleneck_am", combine="product", depth=3)
    channel, spatial = block.fc2(F.relu(block.channel_norm(block.fc1(x.mean((2, 3)))))), x
    for index in range(4):
        spatial = F.relu(block.norms[index](block.convs[index](spatial)))
    want = x * (1 + (channel[:, :, None, None] * block.to_map(spatial)).sigmoid())
    torch.testing.assert_close(block(x), want, **EXACT)


@pytest.mark.parametrize(
    ("name", "options", "sizes"),
    [
        ("cbam", {"kernel": 3}, [(3, 1)]),
        ("bam", {"kernel": 9}, [(9, 1)]),
        ("csam", {"kernel": 5}, [(5, 1)]),
        ("triplet", {"kernel": 3}, [(3, 1)] * 3),
        ("lka", {"kernel": 3, "dilated_kernel": 5, "dilation": 2}, [(3, 1), (5, 2), (1, 1)]),
    ],
)
def test_kernel_sizes(name, options, sizes):
    x, (block, equations) = sample(), pair(name, **options)
    assert [(m.kernel_size[0], m.dilation[0]) for m in block.modules() if isinstance(m, nn.Conv2d)] == sizes
    torch.testing.assert_close(block(x), equations(x), **EXACT)


@pytest.mark.parametrize("name", ["cbam", "ca", "triplet", "bottleneck_am", "ghost"])
def test_momentum_reaches_every_norm(name):
    block = attnzoo.create(name, 8, momentum=0.01, **({"norm": True} if name == "ghost" else {}))
    assert {layer.momentum for layer in block.modules() if hasattr(layer, "momentum")} == {0.01}


@pytest.mark.parametrize(("name", "options"), RECORDED + RESHAPING, ids=str)
def test_identity_start_is_exact_and_learns(name, options):
    block, x = attnzoo.create(name, 32, identity=True, **options), torch.randn(4, 32, 5, 7)
    y = block(x)
    assert torch.equal(y, x)
    y.square().sum().backward()
    assert any(parameter.grad.abs().sum() > 0 for parameter in block.parameters())


@pytest.mark.parametrize(("name", "options"), RECORDED, ids=str)
def test_weights_never_load_under_other_choices(name, options):
    usual, chosen = attnzoo.create(name, 8).eval(), attnzoo.create(name, 8, **options).eval()
    x = torch.randn(2, 8, 5, 7)
    attnzoo.create(name, 8, **options).load_state_dict(chosen.state_dict())
    for source, target in (usual, chosen), (chosen, usual):
        with pytest.raises(RuntimeError, match=f"saved with {next(iter(options))}="):
            target.load_state_dict(source.state_dict(), strict=False)
    copy_weights(chosen, randomise(usual, 1))
    assert not torch.allclose(chosen(x), usual(x))


def test_two_unusual_choices_are_told_apart():
    with pytest.raises(RuntimeError, match=r"SE were saved with act='silu' .* act='gelu'"):
        attnzoo.SE(8, act="gelu").load_state_dict(attnzoo.SE(8, act="silu").state_dict())


def test_usual_choices_add_no_key():
    assert list(attnzoo.SE(8, act="relu").state_dict()) == [
        f"mlp.fc{i}.{p}" for i in (1, 2) for p in ("weight", "bias")
    ]


def test_choices_survive_saving(tmp_path):
    model, x = inject_random(tiny_resnet(), "cbam", act="silu", kernel=3), torch.randn(1, 3, 5, 5)
    attnzoo.save(model, tmp_path / "model.safetensors")
    assert torch.equal(attnzoo.load(tiny_resnet(), tmp_path / "model.safetensors")(x), model(x))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cbam", {"kernel": 4}, "kernel must be odd, got 4"),
        ("lka", {"dilated_kernel": 0}, "dilated_kernel must be an integer of at least 1"),
        ("se", {"act": "hardswish"}, "Did you mean 'hard_swish'"),
        ("se", {"act": nn.ReLU}, "Unknown act .* Choose from: relu"),
        ("eca", {"gate": "tanh"}, "Unknown gate 'tanh'"),
        ("ca", {"momentum": 9}, "momentum must be a number from 0 to 1, got 9"),
        ("cbam", {"norm": False, "momentum": 0.01}, "momentum=0.01 is for a layer that norm=False drops"),
        ("cbam", {"spatial": False, "kernel": 3}, "kernel=3 is for a layer that spatial=False drops"),
        ("ghost", {"act": "silu"}, "norm=False drops"),
        ("bottleneck_am", {"combine": "prod"}, "Did you mean 'product'"),
        ("triplet", {"spatial": "no"}, "True or False"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        attnzoo.create(name, 8, **options)
