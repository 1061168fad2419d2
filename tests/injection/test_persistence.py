import json

import pytest
import safetensors.torch
import torch
from torch import nn

import attnzoo
from tests.helpers import BLOCKS, inject_random, snapshot, tiny_resnet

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
