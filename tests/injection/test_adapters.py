import pytest
import timm
import torch
from torch import nn

import attnzoo
from tests.injection.test_sites import Net, carriers


@pytest.mark.parametrize("kind", ["lora", "wide lora", "dora", "loha", "ia3"])
def test_peft_layers_count_as_the_layers_they_wrap(kind):
    peft = pytest.importorskip("peft")
    names = {"target_modules": ["qkv", "proj", "fc1", "fc2"]}
    config = {
        "lora": lambda: peft.LoraConfig(r=2, lora_dropout=0.1, **names),
        "wide lora": lambda: peft.LoraConfig(r=64, **names),
        "dora": lambda: peft.LoraConfig(r=2, use_dora=True, **names),
        "loha": lambda: peft.LoHaConfig(r=2, **names),
        "ia3": lambda: peft.IA3Config(feedforward_modules=[], **names),
    }[kind]()
    host = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1, embed_dim=12)
    x = torch.randn(2, 3, 32, 32)
    plain = [carriers(host, example_input=x, targets=targets) for targets in (None, nn.Linear)]
    peft.inject_adapter_in_model(config, host)
    assert [carriers(host, example_input=x, targets=targets) for targets in (None, nn.Linear)] == plain


def test_lora_on_a_projected_skip():
    peft = pytest.importorskip("peft")
    host = timm.create_model("test_resnet")
    plain = attnzoo.find_sites(host)
    convolutions = [name for name, layer in host.named_modules() if isinstance(layer, nn.Conv2d)]
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=convolutions), host)
    assert attnzoo.find_sites(host) == plain


def test_a_stem_named_base_layer_is_no_adapter():
    assert len(carriers(timm.create_model("dla34"))) == 12


def test_hand_written_lora():
    def lora():
        layers = {"base": nn.Linear(8, 8), "a": nn.Linear(8, 2), "b": nn.Linear(2, 8), "drop": nn.Dropout()}
        return Net(lambda m, x: m.base(x) + 0.5 * m.b(m.a(m.drop(x))), **layers)

    assert carriers(Net(lambda m, x: x + m.fc2(m.fc1(x).relu()), fc1=lora(), fc2=lora())) == ["fc2"]
