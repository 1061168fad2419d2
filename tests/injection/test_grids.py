"""A spatial block on tokens sees the image's own grid. The expected grids are cut by hand."""

import copy
import pickle
import threading

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnzoo
from tests.helpers import inject_random, tensors_of
from tests.variants import slow

SQUARE, WIDE, TALL = (64, 64), (32, 96), (96, 32)  # the last two have equally many tokens


class Shifts(nn.Module):
    """Adds each position's neighbour along the last axis, so a transposed or shifted grid shows in the output."""

    def __init__(self, channels, spatial_dims):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x + self.weight * F.pad(x[..., 1:], (0, 1))


def transformers():
    return pytest.importorskip("transformers")


class Called(nn.Module):
    def __init__(self, net, **keywords):
        super().__init__()
        self.net, self.keywords = net, keywords

    def forward(self, x):
        return self.net(x, **self.keywords).last_hidden_state


_SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "patch_size": 8}
_TIMM = {"depth": 2, "embed_dim": 16, "num_heads": 2, "patch_size": 8, "img_size": 64, "dynamic_img_size": True}


def vit(name="vit_tiny_patch16_224", **options):
    return timm.create_model(name, **_TIMM | options)


def hf_vit():
    hf = transformers()
    return Called(hf.ViTModel(hf.ViTConfig(image_size=64, **_SMALL), False), interpolate_pos_encoding=True)


def dinov2():
    hf = transformers()
    return Called(hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(image_size=64, **_SMALL)))


def swin():
    options = {"embed_dim": 8, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4, "strict_img_size": False}
    return timm.create_model("swin_tiny_patch4_window7_224", img_size=64, drop_path_rate=0, **options)


def hf_swin():
    """At 32 × 32 its last stage is one window, which must not pass for the whole map."""
    hf = transformers()
    options = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4, "drop_path_rate": 0.0}
    return Called(hf.SwinModel(hf.SwinConfig(image_size=32, **options), add_pooling_layer=False))


def segformer():
    hf = transformers()
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}
    options = {"patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [1, 1], "drop_path_rate": 0.0}
    return Called(hf.SegformerModel(hf.SegformerConfig(num_encoder_blocks=2, **stages, **options)))


# The builder, the tokens before the patches, and each site's pixels a token.
HOSTS = {
    "vit": (vit, 1, [8] * 4),
    "deit": (lambda: vit("deit_tiny_distilled_patch16_224"), 2, [8] * 4),
    "registers": (lambda: vit("vit_small_patch14_reg4_dinov2"), 5, [8] * 4),
    "hf_vit": (hf_vit, 1, [8, 8]),
    "dinov2": (dinov2, 5, [8, 8]),
    "swin": (swin, 0, [4, 4, 4, 4, 8, 8]),
    "hf_swin": (hf_swin, 0, [4, 4, 4, 4, 8, 8]),
    "segformer": (segformer, 0, [4, 4, 8, 8]),
}


def with_grids_by_hand(plain, model, leading, strides, size):
    """The uninjected `plain`, with hooks that fold each site as the image's `size` says."""
    reference = copy.deepcopy(plain)
    for (path, block), stride in zip(attnzoo.injected(model).items(), strides, strict=True):

        def hook(module, args, output, block=block, stride=stride):
            x = output[0] if isinstance(output, tuple) else output
            height, width = (-(-side // stride) for side in size)
            tokens = x.reshape(len(x), -1, x.shape[-1])
            grid = tokens[:, leading:].reshape(len(x), height, width, -1).permute(0, 3, 1, 2)
            y = torch.cat([tokens[:, :leading], block(grid).flatten(2).mT], 1).reshape(x.shape)
            return (y, *output[1:]) if isinstance(output, tuple) else y

        reference.get_submodule(path.removesuffix(".attnzoo.block")).register_forward_hook(hook)
    return reference


def build(name, block=Shifts):
    make, leading, strides = HOSTS[name]
    plain = make().eval()
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.3)  # layer scales start near zero
    model = inject_random(copy.deepcopy(plain), block, identity=False)
    return model, lambda x: with_grids_by_hand(plain, model, leading, strides, x.shape[2:])(x)


def images(*sizes):
    return [torch.randn(2, 3, *size) for size in sizes]


@pytest.mark.parametrize("name", HOSTS)
def test_block_sees_the_images_grid_also_after_saving(name, tmp_path):
    model, by_hand = build(name, "cbam")
    attnzoo.save(model, tmp_path / "model.safetensors")
    copies = [attnzoo.load(HOSTS[name][0]().eval(), tmp_path / "model.safetensors"), copy.deepcopy(model)]
    for x in images(SQUARE, WIDE, TALL):
        want = by_hand(x)
        for each in (model, *copies, pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close(each(x), want)
    with attnzoo.disabled(model):
        assert not torch.allclose(model(x), want)


@pytest.mark.parametrize("name", ["swin", "hf_swin", "segformer"])
def test_odd_sizes(name):
    model, by_hand = build(name)
    for x in images((36, 52), (44, 60)):
        torch.testing.assert_close(model(x), by_hand(x))


def checkpointed(model, reentrant):
    for layer in model.modules():
        if type(layer).__name__.endswith(("Block", "Layer")) and attnzoo.injected(layer):
            inner = layer.forward
            layer.forward = lambda *a, inner=inner, **k: checkpoint(
                lambda *a: inner(*a, **k), *a, use_reentrant=reentrant
            )
    return model


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", HOSTS)
def test_checkpointing_with_several_sizes_before_one_backward(name, reentrant):
    model, by_hand = build(name)
    weights = [block.weight for block in attnzoo.injected(model).values()]
    batch = images(WIDE, SQUARE, TALL)
    want = torch.autograd.grad(sum(by_hand(x).sin().sum() for x in batch), weights)
    checkpointed(model, reentrant)
    sum(model(x).sin().sum() for x in batch).backward()
    torch.testing.assert_close([weight.grad for weight in weights], list(want), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["registers", slow("segformer")])
def test_compiled_whole(name):
    model, by_hand = build(name)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for x in images(WIDE, TALL, SQUARE):
        torch.testing.assert_close(compiled(x), by_hand(x))
    torch.testing.assert_close(model(x), by_hand(x))


def test_compiled_layer_by_layer():
    model, by_hand = build("vit")
    model.blocks[0].compile(fullgraph=True, backend="eager")
    for x in images(WIDE, TALL, SQUARE):
        torch.testing.assert_close(model(x), by_hand(x))


@pytest.mark.parametrize("name", ["deit", slow("segformer")])
def test_onnx_with_a_free_size(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, by_hand = build(name)
    free = torch.export.Dim.DYNAMIC
    program = torch.onnx.export(model, (images((40, 56))[0],), dynamic_shapes=[{2: free, 3: free}], verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for x in images(SQUARE, WIDE, TALL):
        (got,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        torch.testing.assert_close(torch.from_numpy(got), by_hand(x), rtol=1e-3, atol=1e-3)


class Patches(nn.Module):
    """A transformer whose patches are cut by hand, with a token of its own at each end."""

    def __init__(self, arrange=lambda tokens: tokens, order=(2, 4)):
        super().__init__()
        self.embed, self.mlp = nn.Linear(3 * 16, 8), nn.Linear(8, 8)
        self.token, self.arrange, self.order = nn.Parameter(torch.randn(1, 1, 8)), arrange, order

    def forward(self, x):
        n, c, h, w = x.size(0), x.size(1), x.size(2), x.size(3)
        patches = x.reshape(n, c, h // 4, 4, w // 4, 4).permute(0, *self.order, 1, 3, 5).flatten(3).flatten(1, 2)
        token = self.token.expand(n, -1, -1)
        x = torch.cat([token, self.arrange(self.embed(patches)), token], 1)
        return x + self.mlp(x)


@pytest.mark.parametrize("order", [(2, 4), (4, 2)], ids=["rows", "columns"])
def test_patches_cut_by_hand(order):
    model = attnzoo.inject(nn.Sequential(Patches(order=order)), Shifts, identity=False, example_input=(1, 3, 8, 8))
    x, seen = torch.randn(2, 3, 12, 20), []
    model[0].mlp.attnzoo.block.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    y = model(x)
    host = model[0]
    embedded = F.conv2d(x, host.embed.weight.view(8, 3, 4, 4), host.embed.bias, stride=4)
    torch.testing.assert_close(seen[0], F.conv2d(embedded, host.mlp.weight[..., None, None], host.mlp.bias))
    ends = host.token + F.linear(host.token, host.mlp.weight, host.mlp.bias)
    torch.testing.assert_close(y[:, [0, -1]], ends.expand(2, 2, 8))
    traced = torch.fx.symbolic_trace(copy.deepcopy(model))
    for x in images((12, 20), (20, 12)):
        torch.testing.assert_close(traced(x), model(x))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda tokens: tokens[:, torch.randperm(tokens.shape[1])],
        lambda tokens: tokens.gather(1, tokens[..., :1].argsort(1).expand_as(tokens)),
        lambda tokens: tokens[:, :4],
        lambda tokens: tokens[:, ::3],
        lambda tokens: tokens.roll(1, 1),
        lambda tokens: tokens.flip(1),
        lambda tokens: torch.cat([tokens, tokens], 1),
    ],
)
def test_tokens_out_of_order_have_no_grid(arrange):
    (site,) = attnzoo.find_sites(Patches(arrange), "cbam", example_input=(2, 3, 16, 16))
    assert site.reason is attnzoo.Reason.NO_GRID


def test_a_square_number_of_given_tokens_is_not_folded():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    with pytest.raises(ValueError, match=r"form no grid.*These blocks would work: .*se"):
        attnzoo.inject(layer, "cbam", example_input=(2, 16, 8))


def test_tokens_dropped_in_training_are_an_error():
    model = attnzoo.inject(vit(patch_drop_rate=0.75), "cbam").train()
    with pytest.raises(RuntimeError, match=r"cannot lay 17 tokens on a grid.*patch dropout"):
        model(images(SQUARE)[0])


def test_images_embedded_together_are_told_apart_or_refused():
    model, _ = build("vit")

    def embed(x):
        return model._pos_embed(model.patch_embed(x))

    square, wide, tall = images(SQUARE, WIDE, TALL)
    want = [model.blocks(embed(x)) for x in (square, wide)]
    torch.testing.assert_close([model.blocks(tokens) for tokens in (embed(square), embed(wide))], want)
    tokens, _ = embed(wide), embed(tall)
    with pytest.raises(RuntimeError, match="several maps"):
        model.blocks(tokens)
    embed(wide)
    model(tall)


def test_threads_keep_their_own_sizes():
    model, by_hand = build("vit")
    batch, got, barrier = images(WIDE, TALL), {}, threading.Barrier(2, timeout=60)
    want = dict(enumerate(map(by_hand, batch)))
    model.blocks.register_forward_pre_hook(lambda *_: (barrier.wait() and None) or None)
    threads = [threading.Thread(target=lambda i=i: got.update({i: model(batch[i])})) for i in range(2)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    torch.testing.assert_close(got, want)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Conv2d(3, 8, 2, 2), nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)

    def forward(self, x, padding=None):
        padding = None if padding is None else padding.flatten(1)
        y = self.embed(x)
        return self.layer(y.flatten(2).mT, src_key_padding_mask=padding).mT.reshape_as(y)


def test_a_padded_image_gives_what_it_gives_alone():
    model = inject_random(Padded().eval(), "cbam", example_input=(1, 3, 8, 8))
    x, padding = torch.randn(2, 3, 12, 16), torch.zeros(2, 6, 8, dtype=torch.bool)
    padding[0, 4:], padding[0, :, 5:] = True, True
    y = model(x, padding)
    torch.testing.assert_close(y[:1, :, :4, :5], model(x[:1, :, :8, :10]))
    torch.testing.assert_close(y[1:], model(x[1:]))
    torch.testing.assert_close(torch.export.export(model, (x, padding.flip(0))).module()(x, padding), y)


def test_transformers_exports_with_the_mask_that_it_makes_for_tracing():
    model, by_hand = build("dinov2", "cbam")
    (x,) = images(WIDE)
    program = torch.export.export(model, (x,))
    torch.testing.assert_close(program.module()(x), by_hand(x))
    assert "nonzero" not in program.graph_module.code


@pytest.mark.parametrize("kind", ["VideoMAE", "Timesformer"])
def test_video_tokens_form_a_volume(kind):
    hf = transformers()
    options = _SMALL | {"image_size": 24, "num_frames": 4} | ({"tubelet_size": 1} if kind == "VideoMAE" else {})
    model = getattr(hf, f"{kind}Model")(getattr(hf, f"{kind}Config")(**options)).eval()
    x = torch.randn(2, 4, 3, 24, 24)
    attnzoo.inject(model, "cbam", targets="encoder.layer.0", where="after", example_input=x)
    (block,), seen = attnzoo.injected(model).values(), []
    block.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model.encoder.layer[0].register_forward_hook(lambda _, args, output: seen.append(tensors_of(output)[0]))
    model(x)
    if kind == "VideoMAE":
        assert torch.equal(seen[0], seen[1].view(2, 4, 3, 3, 16).permute(0, 4, 1, 2, 3))
    else:
        assert torch.equal(seen[0], seen[1][:, 1:].view(2, 3, 3, 4, 16).permute(0, 4, 3, 1, 2))


def test_a_map_around_the_tokens_stays_the_default():
    from spandrel.architectures.SwinIR import SwinIR

    model = SwinIR(img_size=16, embed_dim=12, depths=[1], num_heads=[2], window_size=8, upsampler="pixelshuffle")
    assert [site.after for site in attnzoo.find_sites(model, "cbam") if not site.skipped] == ["layers.0.conv"]
    inside = attnzoo.find_sites(model, "cbam", targets="layers.0.residual_group")
    assert [site.reason for site in inside] == [attnzoo.Reason.NO_GRID, None]  # the attention ends in windows
