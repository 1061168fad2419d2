import copy
import json

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import attnzoo
from tests.helpers import BLOCKS, Residual, inject_random, randomise, snapshot, tiny_resnet

X = torch.linspace(-1, 1, 3 * 7 * 5).view(1, 3, 7, 5)


@pytest.fixture
def saved(tmp_path):
    attnzoo.save(inject_random(tiny_resnet()), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, change):
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["attnzoo"])
    tensors = {key: value.clone() for key, value in safetensors.torch.load_file(path).items()}
    change(description, tensors)
    safetensors.torch.save_file(tensors, path, {"attnzoo": json.dumps(description)})


@pytest.mark.parametrize("identity", [True, False])
@pytest.mark.parametrize("name", BLOCKS)
def test_round_trip(name, identity, tmp_path):
    model = inject_random(tiny_resnet(), name, identity=identity).to(memory_format=torch.channels_last)
    attnzoo.save(model, tmp_path / "a")
    host = tiny_resnet().to(memory_format=torch.channels_last)
    assert attnzoo.load(host, tmp_path / "a") is host
    torch.testing.assert_close(host(X), model(X))
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_attention_only_with_several_injections(tmp_path):
    model, host = tiny_resnet(), tiny_resnet()
    host.load_state_dict(model.state_dict())
    inject_random(model, "rema", R=1.2, scale=3, targets="body.0")
    inject_random(model, "ghost", kernels=(3,), where="output")
    attnzoo.save(nn.DataParallel(model), tmp_path / "a", attention_only=True)
    assert all(".attnzoo." in key for key in safetensors.torch.load_file(tmp_path / "a"))
    assert torch.equal(attnzoo.load(host, tmp_path / "a")(X), model(X))


def test_tied_weights(tmp_path):
    def host():
        model = tiny_resnet()
        model.body[1].conv1.weight = model.body[0].conv1.weight
        model.body[0].alias = model.body[0].bn
        return model

    model = inject_random(host())
    attnzoo.save(model, tmp_path / "a")
    assert torch.equal(attnzoo.load(host(), tmp_path / "a")(X), model(X))


def test_unnamed_factory_is_asked_for(tmp_path):
    def factory(channels):
        return nn.Conv2d(channels, channels, 1)

    model = inject_random(tiny_resnet(), factory)
    attnzoo.save(model, tmp_path / "a")
    with pytest.raises(ValueError, match=r"block=\.\.\."):
        attnzoo.load(tiny_resnet(), tmp_path / "a")
    assert torch.equal(attnzoo.load(tiny_resnet(), tmp_path / "a", block=factory)(X), model(X))


@pytest.mark.parametrize(
    ("damage", "host", "message"),
    [
        (lambda path: None, {"channels": 6}, r"different Sequential: stem.weight is \(8, 3, 3, 3\) in the file"),
        (lambda path: None, {"blocks": 3}, "the file lacks body.2"),
        (lambda path: None, {"blocks": 1}, "the model lacks body.1"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), {}, "truncated"),
        (lambda path: path.write_bytes(b""), {}, "truncated"),
        (lambda path: torch.save({}, path), {}, "not a safetensors file"),
        (lambda path: safetensors.torch.save_file({"a": X}, path), {}, "not saved by attnzoo"),
        (lambda path: rewrite(path, lambda d, t: d.update(format_version=99)), {}, "version 99.*Upgrade"),
        (lambda path: rewrite(path, lambda d, t: d.pop("sites")), {}, "damaged"),
        (lambda path: rewrite(path, lambda d, t: t.pop("head.bias")), {}, "the file lacks head.bias"),
        (lambda path: rewrite(path, lambda d, t: d["sites"][1].update(block="mine")), {}, "registers it"),
        (lambda path: rewrite(path, lambda d, t: d["sites"][1].update(block="os:abort")), {}, "Unknown block"),
    ],
)
def test_refusals_leave_the_host_untouched(saved, damage, host, message):
    damage(saved)
    model = tiny_resnet(**host)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        attnzoo.load(model, saved)
    assert snapshot(model) == before


def test_load_needs_a_fresh_host(saved):
    with pytest.raises(ValueError, match="Pass a fresh host"):
        attnzoo.load(attnzoo.inject(tiny_resnet(), "se"), saved)


def test_failed_save_keeps_the_old_file(saved, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        attnzoo.save(inject_random(tiny_resnet()), saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_save_keeps_permissions_and_follows_a_link(saved):
    link, before = saved.with_name("link"), saved.read_bytes()
    link.symlink_to(saved.name)
    saved.chmod(0o640)
    attnzoo.save(inject_random(tiny_resnet()), link)
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o640 and saved.read_bytes() != before


def with_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "write",
    [
        torch.save,
        safetensors.torch.save_file,
        lambda state, path: torch.save({"epoch": 3, "net": with_prefix("module._orig_mod.", state), "at": path}, path),
        lambda state, path: torch.save({key: sum([value] * 3) / 3 for key, value in state.items()}, path),
    ],
)
def test_a_state_dict_describes_its_injection(write, tmp_path):
    model = inject_random(tiny_resnet(), "rema", scale=3, order="rcam_rsam", R=1.5, targets="body.0")
    inject_random(model, "timm:se", rd_ratio=0.5, where="output")
    write(model.state_dict(), tmp_path / "a")
    torch.testing.assert_close(attnzoo.load(tiny_resnet(), tmp_path / "a")(X), model(X))


def test_a_moving_average_keeps_the_description():
    model = inject_random(tiny_resnet(), "rema", scale=3)
    average = copy.deepcopy(model)
    for _ in range(20):
        for mean, value in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            mean.copy_(0.93 * mean + 0.07 * value)
    torch.testing.assert_close(attnzoo.load(tiny_resnet(), average.state_dict())(X), model(X), rtol=1e-4, atol=1e-4)


def test_a_checkpoint_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    model = inject_random(tiny_resnet())
    torch.save({"state_dict": model.state_dict(), "callback": Touch()}, tmp_path / "a")
    assert torch.equal(attnzoo.load(tiny_resnet(), tmp_path / "a")(X), model(X))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"teacher": state, "student": state}, "several injected models: teacher, student"),
        (lambda state: with_prefix("a.", state) | with_prefix("b.", state), "several models that fit"),
        (lambda state: {k: v for k, v in state.items() if "_extra_state" not in k}, "inject as before"),
        (lambda state: {k: v for k, v in state.items() if k != "head.bias"}, "the file lacks head.bias"),
        (lambda state: {k: v for k, v in state.items() if "fc1.bias" not in k}, r"the file lacks body\.0.*fc1"),
        (lambda state: {k: v[:-1] if "_extra_state" in k else v for k, v in state.items()}, "damaged"),
    ],
)
def test_an_unclear_state_dict_leaves_the_host_untouched(change, message):
    host = tiny_resnet()
    before = snapshot(host)
    with pytest.raises(ValueError, match=message):
        attnzoo.load(host, change(inject_random(tiny_resnet()).state_dict()))
    assert snapshot(host) == before


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rema", {"scale": 4}),
        ("rema", {"order": "rsam_rcam"}),
        ("rsam", {"scale": 3}),
        ("bottleneck_am", {"dilation": 2}),
        ("simam", {"regulariser": 0.1}),
        ("ghost", {"stride": 2}),
    ],
)
def test_weights_never_load_under_other_options(name, options):
    usual, other = attnzoo.create(name, 8), attnzoo.create(name, 8, **options)
    for source, target in [(usual, other), (other, usual)]:
        with pytest.raises(RuntimeError, match=f"saved with {next(iter(options))}="):
            target.load_state_dict(source.state_dict(), strict=False)


@pytest.mark.parametrize(
    ("saved", "block", "options", "message"),
    [
        ("se", "cca", {}, "saved from 'se', not 'cca'"),
        ("se", "se", {"identity": False}, "saved with identity=True"),
        ("timm:se", "timm:se", {"gate_layer": "hard_sigmoid"}, "saved with gate_layer='sigmoid'"),
    ],
)
def test_weights_never_load_into_another_injection(saved, block, options, message):
    state = inject_random(tiny_resnet(), saved).state_dict()
    with pytest.raises(RuntimeError, match=message):
        attnzoo.inject(tiny_resnet(), block, **options).load_state_dict(state, strict=False)


def test_parameters_alone_are_asked_for_their_buffer():
    weights = dict(inject_random(tiny_resnet(), "se").named_parameters())
    with pytest.raises(RuntimeError, match="lack the buffer identity_start"):
        attnzoo.inject(tiny_resnet(), "se").load_state_dict(weights, strict=False)


def train_a_step(model):
    model.train()(X).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model.eval()


@pytest.fixture
def tuned(tmp_path):
    """A host, and a copy whose attention and head were trained and saved."""
    host = tiny_resnet()
    model = attnzoo.freeze_host(inject_random(copy.deepcopy(host)))
    model.head.requires_grad_(True)
    attnzoo.save(train_a_step(model).requires_grad_(False), tmp_path / "a", attention_only=True)
    return host, model, tmp_path / "a"


def test_attention_only_keeps_a_trained_head_through_two_saves(tuned):
    host, model, path = tuned
    attnzoo.save(attnzoo.load(copy.deepcopy(host), path), path, attention_only=True)
    assert {key for key in safetensors.torch.load_file(path) if "attnzoo" not in key} == {"head.weight", "head.bias"}
    assert torch.equal(attnzoo.load(host, path)(X), model(X))


@pytest.mark.parametrize("head", [nn.Identity, lambda: nn.Conv2d(8, 5, 1)])
def test_attention_only_loads_under_another_head(tuned, head):
    host, model, path = tuned
    host.head = model.head = head()
    with pytest.warns(UserWarning, match="trained head .* is not loaded"):
        attnzoo.load(host, path)
    assert torch.equal(host(X), model(X))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_attention_only_loads_at_another_precision(tuned, dtype):
    host, model, path = tuned
    torch.testing.assert_close(attnzoo.load(host.to(dtype), path)(X.to(dtype)).float(), model(X), rtol=0.1, atol=0.1)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("layer", ["stem", "body.1.conv2"])
def test_attention_only_refuses_other_backbone_weights(layer, frozen, tmp_path):
    host = tiny_resnet()
    model = inject_random(copy.deepcopy(host), targets="body.0")
    attnzoo.save(attnzoo.freeze_host(model) if frozen else model, tmp_path / "a", attention_only=True)
    randomise(host.get_submodule(layer), 0.01)
    before = snapshot(host)
    with pytest.raises(ValueError, match=f"other weights in {layer}"):
        attnzoo.load(host, tmp_path / "a")
    assert snapshot(host) == before


@pytest.mark.parametrize("freeze", ["by hand", "then unfreeze"])
def test_attention_only_keeps_whatever_else_was_trained(freeze, tmp_path):
    host = tiny_resnet()
    if freeze == "by hand":
        model = inject_random(copy.deepcopy(host).requires_grad_(False))
        model.head.requires_grad_(True)
    else:
        model = attnzoo.unfreeze_host(attnzoo.freeze_host(inject_random(copy.deepcopy(host))))
    attnzoo.save(train_a_step(model), tmp_path / "a", attention_only=True)
    assert torch.equal(attnzoo.load(host, tmp_path / "a")(X), model(X))


def test_attention_only_keeps_a_loaded_head_through_freezing_again(tuned):
    host, _, path = tuned
    again = train_a_step(attnzoo.freeze_host(attnzoo.load(copy.deepcopy(host), path)))
    attnzoo.save(again, path, attention_only=True)
    torch.testing.assert_close(attnzoo.load(host, path)(X), again(X))


def test_attention_only_keeps_what_the_optimiser_trained_in_a_host_that_was_never_frozen(tmp_path):
    host = tiny_resnet()
    model = inject_random(copy.deepcopy(host))
    model.train()(X).square().mean().backward()
    torch.optim.SGD(model.head.parameters(), 0.1).step()
    attnzoo.save(model.eval(), tmp_path / "a", attention_only=True)
    assert "stem.weight" not in safetensors.torch.load_file(tmp_path / "a")
    assert torch.equal(attnzoo.load(host, tmp_path / "a")(X), model(X))


def test_a_model_under_checkpoint_wrappers_loads_into_a_plain_host(tmp_path):
    model = inject_random(tiny_resnet())
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Residual))
    attnzoo.save(model, tmp_path / "a")
    torch.testing.assert_close(attnzoo.load(tiny_resnet(), tmp_path / "a")(X), model(X))
