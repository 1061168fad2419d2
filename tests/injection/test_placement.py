"""where="after", where="skip", lists of blocks, and sites of one and three axes."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnzoo
from tests.helpers import check_host, inject_random, snapshot, tiny_resnet


def reloaded(model, fresh):
    return attnzoo.load(fresh.eval(), model.state_dict())


@pytest.mark.parametrize("targets", ["layer[123]", ["layer1*", "layer2", "layer3", "layer3.1"]])
def test_after_a_stage(targets):
    plain = torchvision.models.resnet18().eval()
    model = inject_random(copy.deepcopy(plain), "bottleneck_am", targets=targets, where="after")
    for stage, block in zip((plain.layer1, plain.layer2, plain.layer3), attnzoo.injected(model).values(), strict=True):
        stage.append(block)
    x = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(model(x), plain(x))


def test_after_needs_targets():
    with pytest.raises(ValueError, match="targets="):
        attnzoo.inject(tiny_resnet(), "se", where="after")


def layers(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True))


class Up(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = layers(2 * channels, channels)

    def forward(self, x, skip):
        return self.conv(torch.cat([F.interpolate(x, scale_factor=2), skip], 1))


class UNet(nn.Module):
    """Three ways to write the join. `gates` are put in by hand."""

    def __init__(self, style):
        super().__init__()
        self.style, self.gates = style, [lambda x: x] * 2
        self.down = nn.ModuleList([layers(3, 4), *(nn.Sequential(nn.MaxPool2d(2), layers(4, 4)) for _ in range(2))])
        self.middle = layers(4, 4)
        self.up = nn.ModuleList(
            Up(4) if style == "argument" else layers(4 if style == "sum" else 8, 4) for _ in range(2)
        )

    def forward(self, x):
        skips = [x := stage(x) for stage in self.down]
        x = self.middle(skips.pop())
        for up, gate in zip(self.up, self.gates, strict=True):
            skip = gate(skips.pop())
            if self.style == "argument":
                x = up(x, skip=skip)
            else:
                x = F.interpolate(x, scale_factor=2)
                x = up(x + skip if self.style == "sum" else torch.cat([skip, x], 1))
        return x


@pytest.mark.parametrize("style", ["argument", "cat", "sum"])
def test_skip_gates_what_the_decoder_receives(style):
    plain, x = UNet(style).eval(), torch.randn(2, 3, 16, 24, requires_grad=True)
    model, before = copy.deepcopy(plain), plain(x)
    attnzoo.inject(model, "cbam", where="skip")
    assert torch.equal(model(x), before)
    attnzoo.eject(model)
    assert snapshot(model) == snapshot(plain)

    inject_random(model, "cbam", where="skip")
    blocks = list(attnzoo.injected(model).values())
    plain.gates = blocks[::-1] if style == "sum" else blocks  # those hang in the encoder
    weights = [x, *(weight for block in blocks for weight in block.parameters())]
    results = [(y := net(x), torch.autograd.grad(y.sin().sum(), weights)) for net in (model, plain)]
    torch.testing.assert_close(*results)
    assert not torch.allclose(y, before)
    exported = torch.export.export(model, (x,)).module()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for other in (reloaded(model, UNet(style)), torch.fx.symbolic_trace(model), exported, compiled):
        torch.testing.assert_close(other(x), y)
    with pytest.raises(ValueError, match="already a block"):
        attnzoo.inject(model, "se", where="skip")


def test_checkpointing_cannot_hide_a_skip_that_is_added():
    model = attnzoo.inject(UNet("sum"), "se", where="skip")
    with pytest.raises(RuntimeError, match=r"nn\.Identity"):
        checkpoint(model.down[1], model.down[0](torch.randn(2, 3, 8, 8)), use_reentrant=True).sum().backward()


def monai(name, *args, **kwargs):
    return getattr(pytest.importorskip("monai.networks.nets"), name)(*args, **kwargs)


def smp(name, encoder="resnet18"):
    return getattr(pytest.importorskip("segmentation_models_pytorch"), name)(encoder, encoder_weights=None)


def diffusers():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    options = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    return pytest.importorskip("diffusers").UNet2DModel(16, **blocks, **options)


# The builder, its arguments, and the channels of each skip in the decoder's order, from the libraries' source.
U_NETS = {
    "monai": (lambda: monai("UNet", 3, 1, 2, (4, 8, 16), (2, 2), num_res_units=1), [(1, 1, 8, 8, 8)], [8, 4]),
    "monai_flat": (lambda: monai("UNet", 1, 1, 2, (4, 8), (2,)), [(1, 1, 16)], [4]),
    "basic": (lambda: monai("BasicUNet", 2, features=(4, 5, 6, 7, 8, 4)), [(1, 1, 32, 32)], [7, 6, 5, 4]),
    "dyn": (lambda: monai("DynUNet", 2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [4, 6, 8]), [(1, 1, 16, 16)], [6, 4]),
    "attention": (lambda: monai("AttentionUnet", 2, 1, 2, (4, 8, 16), (2, 2)), [(1, 1, 16, 16)], [8, 4]),
    "segresnet": (lambda: monai("SegResNet", 3), [(1, 1, 16, 16, 16)], [32, 16, 8]),
    "vnet": (lambda: monai("VNet", 2), [(1, 1, 32, 32)], [128, 64, 32, 16]),
    "smp": (lambda: smp("Unet"), [(1, 3, 64, 64)], [256, 128, 64, 64]),
    "smp_dense": (lambda: smp("Unet", "densenet121"), [(1, 3, 64, 64)], [1024, 512, 256, 64]),
    "nested": (lambda: smp("UnetPlusPlus"), [(1, 3, 64, 64)], [256, 128, 64, 64, 256, 128, 128, 192, 192, 256]),
    "linknet": (lambda: smp("Linknet"), [(1, 3, 64, 64)], [256, 128, 64, 64]),
    "diffusers": (diffusers, [(1, 3, 16, 16), (1,)], [16, 8, 8, 8]),
}


@pytest.mark.parametrize("name", U_NETS)
def test_skips_of_real_u_nets(name):
    make, shapes, channels = U_NETS[name]
    model, args = make().eval(), tuple(map(torch.rand, shapes))
    sites = attnzoo.find_sites(model, "cbam", where="skip", example_input=args)
    assert [(site.channels, site.skipped) for site in sites] == [(count, None) for count in channels]

    # Whatever runs before the first join is the encoder, which the blocks must not change.
    outputs = []
    for path, module in model.named_modules():
        if isinstance(module, nn.modules.conv._ConvNd):
            module.register_forward_hook(lambda _, args, y, path=path: outputs.append((path, y.clone())))
    model(*args)
    before = outputs.copy()
    inject_random(model, "cbam", where="skip", example_input=args)
    outputs.clear()
    model(*args)
    same = [torch.equal(old, new) for (_, old), (_, new) in zip(before, outputs, strict=True)]
    smallest = min(y.shape[-1] for _, y in before)
    assert same.index(False) > [y.shape[-1] for _, y in before].index(smallest)


@pytest.mark.parametrize("name", ["resnet18", "densenet121", "ghostnet_050", "inception_v3", "seresnet18"])
def test_classifiers_have_no_skips(name):
    with pytest.raises(ValueError, match="no skip connection"):
        attnzoo.inject(timm.create_model(name), "se", where="skip")


def test_skips_and_branches_together():
    model = inject_random(monai("UNet", 2, 1, 2, (4, 8, 16), (2, 2), num_res_units=2).eval(), "se")
    inject_random(model, "ca", where="skip")
    assert sorted(type(block).__name__ for block in attnzoo.injected(model).values()) == ["CA"] * 2 + ["SE"] * 5
    x = torch.randn(1, 1, 16, 16)
    assert torch.equal(reloaded(model, monai("UNet", 2, 1, 2, (4, 8, 16), (2, 2), num_res_units=2))(x), model(x))


def test_a_list_stacks_blocks_in_order():
    plain, x = tiny_resnet(blocks=1), torch.randn(2, 3, 8, 8)
    blocks = ["se", ("cbam", {"R": 1.0}), "simam"]
    assert torch.equal(attnzoo.inject(copy.deepcopy(plain), blocks, R=0.5)(x), plain(x))
    model = inject_random(copy.deepcopy(plain), blocks, R=0.5)
    ((se, cbam, simam),) = attnzoo.injected(model).values()
    assert (se.mlp.fc1.out_features, cbam.mlp.fc1.out_features, type(simam)) == (4, 8, attnzoo.SimAM)
    plain.body[0].bn = nn.Sequential(plain.body[0].bn, se, cbam, simam)
    torch.testing.assert_close(model(x), plain(x))
    assert torch.equal(reloaded(model, tiny_resnet(blocks=1))(x), model(x))


def test_a_stack_refuses_other_blocks_weights_and_unknown_options():
    saved = attnzoo.inject(tiny_resnet(), ["se", "simam"]).state_dict()
    with pytest.raises(RuntimeError, match=r"saved from \['se', 'simam'\]"):
        attnzoo.inject(tiny_resnet(), ["se", "eca"]).load_state_dict(saved, strict=False)
    with pytest.raises(TypeError, match="scale"):
        attnzoo.inject(tiny_resnet(), ["se", "ca"], scale=2)
    with pytest.raises(ValueError, match="list of blocks looks like"):
        attnzoo.inject(tiny_resnet(), [])


@pytest.mark.parametrize("targets", ["body.0", "body.0.bn.attnzoo.block", attnzoo.SE])
def test_disabling_and_ejecting_some(targets):
    plain, x = tiny_resnet(), torch.randn(2, 3, 8, 8)
    model = inject_random(copy.deepcopy(plain), "cbam", targets="body.1")
    want = model(x)
    attnzoo.freeze_host(attnzoo.inject(model, "se", targets="body.0", identity=False))
    both = model(x)
    with attnzoo.disabled(model, targets=targets):
        assert torch.equal(model(x), want) and not torch.allclose(both, want)
    assert torch.equal(model(x), both)
    with pytest.raises(ValueError, match="hold no block"):
        attnzoo.eject(model, targets="head")
    attnzoo.eject(model, targets=targets)
    assert torch.equal(model(x), want) and not model.train().body[0].bn.training
    assert snapshot(attnzoo.eject(model).eval()) == snapshot(plain)


@pytest.mark.parametrize("block", ["cbam", "rema", "se"])
@pytest.mark.parametrize("rank", [1, 3])
def test_signals_and_volumes(rank, block):
    model = monai("UNet", rank, 1, 2, (4, 8, 8), (2, 2), num_res_units=2)
    assert check_host(model, (torch.randn(2, 1, *[8] * rank),), block) == 5


def test_maps_have_the_sites_shape():
    volume = attnzoo.inject(torchvision.models.video.r3d_18().layer1, ["simam", "cbam"], example_input=(1, 64, 4, 4, 4))
    tokens = attnzoo.inject(timm.create_model("vit_tiny_patch16_224", depth=1, img_size=(32, 48)), "cbam")
    shapes = [
        [tuple(gate.shape) for gate in next(iter(attnzoo.attention_maps(model, x).values())).values()]
        for model, x in ((volume, torch.randn(1, 64, 2, 3, 4)), (tokens, torch.randn(1, 3, 32, 48)))
    ]
    assert shapes == [[(1, 64, 2, 3, 4), (1, 64, 1, 1, 1), (1, 1, 2, 3, 4)], [(1, 192, 1, 1), (1, 1, 2, 3)]]


def test_a_users_block_gets_only_the_ranks_it_takes():
    model = monai("SegResNet", 3)
    with pytest.raises(ValueError, match="needs a 2-D map, and this is NCDHW"):
        attnzoo.inject(model, lambda channels: nn.Conv2d(channels, channels, 1))
    with pytest.raises(ValueError, match="not 2-D"):
        attnzoo.inject(model, "cbam", spatial_dims=2)
    ranks = set()
    attnzoo.inject(model, lambda channels, spatial_dims: ranks.add(spatial_dims) or nn.Conv3d(channels, channels, 1))
    assert ranks == {3}


def test_every_sum_that_looks_residual_is_listed():
    assert [site.skipped for site in attnzoo.find_sites(monai("VNet", 2), "cbam", example_input=(1, 1, 32, 32))] == [
        None
    ] * 9
    reasons = [site.reason for site in attnzoo.find_sites(smp("MAnet"), "cbam")]
    assert reasons == [None] * 8 + [attnzoo.Reason.NO_MODULE]
