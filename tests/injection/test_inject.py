import copy
import warnings

import pytest
import torch
import torchvision
from torch import nn

import attnzoo
from tests.helpers import BLOCKS, inject_random, randomise, snapshot, tiny_resnet


def fails_at_the_second_site(channels, built=[]):  # noqa: B006
    block = attnzoo.SE(channels)
    if not block.mlp.fc1.weight.is_meta:
        built.append(block)
    if len(built) == 2:
        raise ValueError("the second one")
    return block


@pytest.mark.parametrize(
    ("block", "options", "error", "message"),
    [
        ("sq", {}, ValueError, "Did you mean 'se'"),
        ("se", {"R": 0}, ValueError, "positive finite"),
        ("se", {"target": "body"}, TypeError, "Did you mean 'targets'"),
        ("se", {"dtype": torch.half}, TypeError, "from each site"),
        ("se", {"targets": "bdy"}, ValueError, "matches no module. Did you mean 'body'"),
        ("se", {"targets": ["body", "tail*"]}, ValueError, "targets='tail\\*' matches no module"),
        ("se", {"targets": []}, ValueError, "targets is empty"),
        ("se", {"targets": lambda name: True}, TypeError, "must take \\(name, module\\)"),
        ("se", {"exclude": nn.Linear}, ValueError, "exclude=Linear matches no module"),
        ("se", {"exclude": "body"}, ValueError, "leaves no site"),
        ("se", {"where": "before"}, ValueError, "Choose from: branch, output"),
        ("se", {"example_input": (1, 5, 8, 8)}, ValueError, "does not run on \\(1, 5, 8, 8\\)"),
        ("rema", {"R": 1e5}, MemoryError, "GiB free. Lower R"),
        ("ghost", {"stride": 2, "identity": False}, ValueError, "must keep the shape"),
        (lambda channels: nn.Conv2d(channels, 1, 1), {}, ValueError, "must keep the shape"),
        (fails_at_the_second_site, {}, ValueError, "the second one"),
    ],
)
def test_an_error_leaves_the_model_untouched(block, options, error, message):
    model = tiny_resnet()
    before = snapshot(model)
    with pytest.raises(error, match=message):
        attnzoo.inject(model, block, **options)
    assert snapshot(model) == before


def test_second_injection():
    model = attnzoo.inject(tiny_resnet(), "se", targets="body.0")
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"already a block at body\.0\. Call attnzoo\.eject"):
        attnzoo.inject(model, "cbam")
    assert snapshot(model) == before
    attnzoo.inject(model, "cbam", exclude="body.0")
    assert [type(block) for block in attnzoo.injected(model).values()] == [attnzoo.SE, attnzoo.CBAM]


def test_block_as_class_or_factory():
    x = torch.randn(1, 3, 6, 6)
    for block in (attnzoo.CBAM, lambda channels: nn.Sequential(nn.Conv2d(channels, channels, 1), nn.Sigmoid())):
        model = tiny_resnet()
        before = model(x)
        assert attnzoo.inject(model, block) is model and torch.equal(model(x), before)
        # Sigmoid needs its output for backward, and the host adds to it in place.
        attnzoo.inject(tiny_resnet(), block, identity=False)(x).sum().backward()


def test_device_dtype_and_mode_follow_each_site():
    model = tiny_resnet().half()
    model.body[0].bn.float()
    model.body[1].to("meta", torch.float64).train()
    first, second = attnzoo.injected(attnzoo.inject(model, "cbam")).values()
    assert (first.conv.weight.dtype, first.conv.weight.device.type, first.training) == (torch.half, "cpu", False)
    assert (second.conv.weight.dtype, second.conv.weight.device.type, second.training) == (torch.double, "meta", True)


def test_meta_host_allocates_nothing():
    with torch.device("meta"):
        model = torchvision.models.resnet50()
    attnzoo.inject(model, "rema", R=1.2)
    assert all(p.is_meta for p in model.parameters())
    assert round(sum(p.numel() for p in model.parameters()) / 1e9, 1) == 1.8


def test_disabled_and_eject():
    model, x = tiny_resnet(), torch.randn(1, 3, 6, 6)
    before, state = model(x), snapshot(model)
    attended = inject_random(model)(x)
    assert not torch.allclose(attended, before)
    assert all(model.get_submodule(path) is block for path, block in attnzoo.injected(model).items())
    with pytest.raises(KeyError), attnzoo.disabled(model):
        with attnzoo.disabled(model):
            pass
        assert torch.equal(model(x), before)
        raise KeyError
    assert torch.equal(model(x), attended)
    assert attnzoo.eject(attnzoo.freeze_host(model)) is model
    assert snapshot(model) == state and torch.equal(model(x), before)
    assert all(p.requires_grad for p in model.parameters()) and attnzoo.injected(model) == {}
    with pytest.raises(ValueError, match="no injected attention"):
        attnzoo.eject(model)


@pytest.mark.parametrize("convert", [lambda model: model, nn.SyncBatchNorm.convert_sync_batchnorm])
def test_freeze_host_holds_weights_and_statistics(convert):
    model = convert(attnzoo.freeze_host(inject_random(tiny_resnet())))
    before = {key: value.clone() for key, value in model.state_dict().items()}
    optimiser = torch.optim.AdamW(model.train().parameters(), 0.1)
    model(torch.randn(4, 3, 6, 6)).square().sum().backward()
    optimiser.step()
    moved = {key for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert moved == {
        key for key in before if ".attnzoo." in key and not key.endswith(("identity_start", "_extra_state"))
    }


def test_unfreeze_host():
    model = inject_random(tiny_resnet())
    for name, odd in {"edges": torch.eye(2).to_sparse(), "none": torch.empty(0), "flag": torch.tensor(True)}.items():
        model.register_buffer(name, odd)
    model.stem.requires_grad_(False)
    attnzoo.unfreeze_host(attnzoo.freeze_host(model).train())(torch.randn(2, 3, 6, 6))
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["stem.weight", "stem.bias"]
    assert model.body[0].bn.num_batches_tracked == 1


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("name", [*BLOCKS, "timm:se"])
def test_identity_start_survives_meta_construction(name, order):
    with torch.device("meta"):
        model = attnzoo.inject(tiny_resnet(blocks=1), name)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().fill_(torch.nan)
    for module in order(list(model.modules())):
        getattr(module, "reset_parameters", lambda: None)()
    x = torch.randn(2, 3, 6, 6)
    with attnzoo.disabled(model):
        bare = model(x)
    torch.testing.assert_close(model(x), bare)


@pytest.mark.parametrize("name", BLOCKS)
def test_reset_parameters_restores_the_identity_start_of_a_copy(name):
    original = randomise(attnzoo.create(name, 8, identity=True).eval())
    block, x = copy.deepcopy(original), torch.randn(2, 8, 6, 6)
    block.reset_parameters()
    torch.testing.assert_close(block(x), x)
    assert not torch.allclose(original(x), x)


def test_ghostify():
    model = torchvision.models.resnet18()
    size = sum(p.numel() for p in model.parameters())
    assert attnzoo.ghostify(model, exclude="layer1") is model
    ghosts = [path for path, module in model.named_modules() if isinstance(module, attnzoo.Ghost)]
    assert ghosts == [f"layer{i}.{j}.conv{k}" for i in (2, 3, 4) for j in (0, 1) for k in (1, 2)]
    assert model(torch.randn(2, 3, 65, 47)).shape == (2, 1000)
    assert sum(p.numel() for p in model.parameters()) < size / 5
    with pytest.raises(ValueError, match="No convolution in targets"):
        attnzoo.ghostify(model, targets="layer4")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(attnzoo.injected(attnzoo.inject(model, "se"))) == 8


def test_ghostify_keeps_injected_attention():
    model = inject_random(tiny_resnet(), "rema", targets="body.0.conv1")
    blocks = attnzoo.injected(model)
    attnzoo.ghostify(model)
    assert isinstance(model.body[0].conv1, attnzoo.Ghost) and attnzoo.injected(model) == blocks
    assert not any(isinstance(m, attnzoo.Ghost) for block in blocks.values() for m in block.modules())
