"""transformers, peft, accelerate and diffusers."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch

import attnzoo
from tests.helpers import inject_random, randomise
from tests.integrations.recipes import run_recipe

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

X = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
IDS = torch.arange(12).view(2, 6)
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def resnet(kind=transformers.ResNetForImageClassification):
    return kind(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"))


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, patch_size=8, **SMALL))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=20, **SMALL))


def detr():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_indices=[2])
    sizes = {f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=16, encoder_layers=1, decoder_layers=1, **sizes)
    return transformers.DetrForObjectDetection(config)


def input_for(build):
    return IDS if build is bert else X


def pretrained(build):
    """The same weights in every process."""
    torch.manual_seed(1)
    return randomise(build()).eval()


def with_lora(order, block="gc", **options):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": "all-linear", **options})
    if order == "inject first":
        return peft.get_peft_model(inject_random(pretrained(vit), block, example_input=X), config).eval()
    return inject_random(peft.get_peft_model(pretrained(vit), config).eval(), block, example_input=X)


def train(model, folder, resume=None, compute_metrics=None, **options):
    options = {"max_steps": 2, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True, **options}
    settings = transformers.TrainingArguments(folder, report_to=[], label_names=["labels"], **options)
    samples = [{"pixel_values": x, "labels": label} for label, x in enumerate(X)]
    data = {"train_dataset": samples, "eval_dataset": samples}
    transformers.Trainer(model, settings, compute_metrics=compute_metrics, **data).train(resume)
    return model.eval()


either_order = pytest.mark.parametrize("order", ["inject first", "peft first"])


WITHOUT_ATTNZOO = """
import sys, peft, pytest, torch, transformers
with pytest.raises(ValueError, match="attnzoo.load"):
    transformers.AutoModelForImageClassification.from_pretrained(f"{sys.argv[1]}/vit")
with pytest.raises(ValueError, match="attnzoo.load"):
    peft.PeftModel.from_pretrained(torch.nn.Identity(), f"{sys.argv[1]}/vit-lora-a/checkpoint-2")
assert "attnzoo" not in sys.modules
"""


def weights(model):
    return torch.cat([weight.flatten() for block in attnzoo.injected(model).values() for weight in block.parameters()])


def reopen(folder):
    for name, want in torch.load(f"{folder}/expected.pt").items():
        path, build = f"{folder}/{name}", globals()[name.partition("-")[0]]
        if "lora" in name:
            models = [
                peft.PeftModel.from_pretrained(attnzoo.load(pretrained(build), path), path),
                attnzoo.load(peft.PeftModel.from_pretrained(pretrained(build), path), path),
                peft.PeftModel.from_pretrained(pretrained(build), path),
            ]
        else:
            kind = type(build())
            models = [attnzoo.load(build(), path), kind.from_pretrained(path)]
            models.append(attnzoo.load(kind.from_pretrained(path), path))
        for model in models:
            torch.testing.assert_close(model.eval()(input_for(build)).logits, want, msg=name)


def test_checkpoints_reopen_in_a_new_process(tmp_path):
    expected = {}
    for build, block in [(resnet, "rema"), (vit, "se"), (bert, "gc"), (detr, "se")]:
        model = inject_random(pretrained(build), block, example_input=input_for(build))
        model.save_pretrained(tmp_path / build.__name__, max_shard_size="10KB" if build in (vit, detr) else "1GB")
        expected[build.__name__] = model(input_for(build)).logits
    assert (tmp_path / "detr/model.safetensors.index.json").exists()
    trained = {
        "resnet-trainer": inject_random(pretrained(resnet)),
        "vit-lora-a": with_lora("inject first", modules_to_save=["classifier"]),
        "vit-lora-b": with_lora("peft first", modules_to_save=["classifier"]),
    }
    for name, model in trained.items():
        expected[f"{name}/checkpoint-2"] = train(model, tmp_path / name)(X).logits
    torch.save(expected, tmp_path / "expected.pt")
    code = WITHOUT_ATTNZOO + f"from {__name__} import reopen; reopen(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


@pytest.mark.parametrize("shard", ["1GB", "10KB"])
def test_diffusers(shard, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    kind, blocks = diffusers.UNet2DModel, {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    host = kind(block_out_channels=[8], norm_num_groups=4, layers_per_block=1, add_attention=False, **blocks)
    model = inject_random(host.eval(), "cbam", example_input=(X, torch.ones(2)))
    model.save_pretrained(tmp_path, max_shard_size=shard)
    for again in (kind.from_pretrained(tmp_path), attnzoo.load(kind.from_config(model.config), tmp_path)):
        torch.testing.assert_close(again.eval()(X, 1).sample, model(X, 1).sample)
    # What a process without attnzoo reads.
    fields = json.loads((tmp_path / "config.json").read_text())
    with pytest.raises(ValueError, match=r"attnzoo\.load"):
        diffusers.quantizers.DiffusersAutoQuantizer.from_config(fields["quantization_config"])


def test_from_pretrained_with_another_head_or_none(tmp_path):
    model = inject_random(pretrained(vit), "gc")
    model.save_pretrained(tmp_path / "whole")
    model.vit.save_pretrained(tmp_path / "base")
    classifier = transformers.AutoModelForImageClassification
    for other in (
        transformers.AutoModel.from_pretrained(tmp_path / "whole"),
        classifier.from_pretrained(tmp_path / "base").vit,
        classifier.from_pretrained(tmp_path / "whole", num_labels=5, ignore_mismatched_sizes=True).vit,
    ):
        torch.testing.assert_close(other(X).last_hidden_state, model.vit(X).last_hidden_state)


def test_from_pretrained_never_drops_a_block(tmp_path):
    model = inject_random(pretrained(resnet))
    model.save_pretrained(tmp_path / "tuned")
    again = type(resnet()).from_pretrained(tmp_path / "tuned")
    with pytest.raises(FileNotFoundError):
        attnzoo.load(again, tmp_path / "absent")
    torch.testing.assert_close(again(X).logits, model(X).logits)
    attnzoo.eject(again).save_pretrained(tmp_path / "plain")
    assert "attnzoo" not in (tmp_path / "plain/config.json").read_text()

    old = {key: value for key, value in model.state_dict().items() if not key.endswith("_extra_state")}
    model.save_pretrained(tmp_path / "old", state_dict=old)
    with pytest.raises(ValueError, match=r"attnzoo\.load"):
        type(resnet()).from_pretrained(tmp_path / "old")
    with pytest.raises(RuntimeError, match="offloaded"):
        type(resnet()).from_pretrained(tmp_path / "tuned", device_map={"": "disk"}, offload_folder=tmp_path)


@pytest.mark.parametrize("adapted", [False, True])
def test_trainer_resumes_and_goes_back_to_its_best_model(adapted, tmp_path):
    def build():
        return with_lora("inject first") if adapted else inject_random(pretrained(resnet))

    best = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    best |= {"metric_for_best_model": "step", "greater_is_better": False}
    steps = iter(range(9))
    model = train(build(), tmp_path, compute_metrics=lambda _: {"step": next(steps)}, **best)
    first, last = (attnzoo.load(pretrained(vit if adapted else resnet), tmp_path / f"checkpoint-{n}") for n in (1, 2))
    resumed = train(build(), tmp_path / "more", resume=tmp_path / "checkpoint-1")
    assert not torch.equal(weights(first), weights(last))
    torch.testing.assert_close([weights(model), weights(resumed)], [weights(first), weights(last)])


def test_transformers_own_adapter_methods(tmp_path):
    pretrained(vit).save_pretrained(tmp_path / "base")
    model = inject_random(type(vit()).from_pretrained(tmp_path / "base"), "gc", example_input=X)
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["fc2"]))
    model.save_pretrained(tmp_path / "adapter")
    again = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(again(X).logits, model(X).logits)


@pytest.mark.parametrize("places", [{"": "cpu"}, {"resnet": "disk", "classifier": "cpu"}])
def test_accelerate_loads_and_dispatches(places, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = inject_random(pretrained(resnet), "rema", scale=3)
    model.save_pretrained(tmp_path)

    def load(**options):
        with accelerate.init_empty_weights():
            empty = attnzoo.inject(resnet(), "rema", **options)
        return accelerate.load_checkpoint_and_dispatch(empty, tmp_path, places, offload_folder=tmp_path / "disk")

    torch.testing.assert_close(load(scale=3).eval()(X).logits, model(X).logits)
    with pytest.raises(RuntimeError, match="saved with scale=3"):
        load(scale=2)


@pytest.mark.parametrize("name", ["cbam", "simam", "bam", "lka"])
def test_injecting_in_the_constructor(name, tmp_path):
    class WithAttention(transformers.ResNetForImageClassification):
        def __init__(self, config):
            super().__init__(config)
            attnzoo.inject(self, name)
            self.post_init()

    host = pretrained(resnet)
    host.save_pretrained(tmp_path / "host")
    model = WithAttention.from_pretrained(tmp_path / "host")
    torch.testing.assert_close(model(X).logits, host(X).logits)
    randomise(model).save_pretrained(tmp_path / "tuned")
    torch.testing.assert_close(WithAttention.from_pretrained(tmp_path / "tuned")(X).logits, model(X).logits)


def test_a_classifier_folder_loads_into_its_backbone(tmp_path):
    model = inject_random(pretrained(vit), "se")
    model.save_pretrained(tmp_path)
    backbone = attnzoo.load(transformers.ViTModel(model.config, add_pooling_layer=False), tmp_path).eval()
    torch.testing.assert_close(backbone(X).last_hidden_state, model.vit(X).last_hidden_state)


def test_blocks_inside_modules_to_save(tmp_path):
    model = with_lora("inject first", target_modules=["q_proj"], modules_to_save=["mlp"])
    train(model, tmp_path).save_pretrained(tmp_path)
    for host in (attnzoo.load(pretrained(vit), tmp_path), pretrained(vit)):
        torch.testing.assert_close(peft.PeftModel.from_pretrained(host, tmp_path)(X).logits, model(X).logits)


def test_post_init_leaves_trained_blocks_alone():
    model = inject_random(pretrained(resnet))
    want = model(X).logits
    model._is_hf_initialized = False
    model.post_init()
    assert torch.equal(model(X).logits, want)


def test_an_offloaded_host_is_refused(tmp_path):
    pretrained(resnet).save_pretrained(tmp_path)
    places = {"resnet.embedder": "cpu", "resnet.encoder": "disk", "resnet.pooler": "cpu", "classifier": "cpu"}
    model = transformers.ResNetForImageClassification.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"
    )
    with pytest.raises(RuntimeError, match="is offloaded"):
        attnzoo.inject(model, "se")


@either_order
def test_blocks_train_beside_lora_and_survive_merging(order):
    model = with_lora(order)
    blocks = attnzoo.injected(model)
    assert len(blocks) == 4 and not [name for name in blocks if "lora_" in name or "base_layer" in name]
    assert not [name for name, _ in model.named_parameters() if "attnzoo" in name and "lora_" in name]
    want = model(X).logits
    want.square().sum().backward()
    assert all(block.mlp.fc2.weight.grad.any() for block in blocks.values())
    with model.disable_adapter():
        torch.testing.assert_close(model(X).logits, pretrained(vit)(X).logits)
    with pytest.raises(ValueError, match="disable_adapter"):
        model(X, adapter_names=["default", "__base__"])
    assert model.get_model_status().active_adapters == ["default"]
    merged = model.merge_and_unload()
    assert list(attnzoo.injected(merged).values()) == list(blocks.values())
    torch.testing.assert_close(merged(X).logits, want)
    torch.testing.assert_close(attnzoo.load(vit(), merged.state_dict()).eval()(X).logits, want)
    assert b"peft" not in pickle.dumps(merged).replace(b"_hf_peft", b"")


@either_order
@pytest.mark.parametrize(
    "options", [{"target_modules": ["projection"]}, {"modules_to_save": ["patch_embeddings", "mlp"]}]
)
def test_blocks_on_a_grid_of_tokens_keep_its_size(order, options, tmp_path):
    model = with_lora(order, "cbam", **{"target_modules": ["q_proj"], **options})
    want = model(X).logits
    model.save_pretrained(tmp_path)
    for adapted in (model, peft.PeftModel.from_pretrained(pretrained(vit), tmp_path)):
        torch.testing.assert_close(adapted.merge_and_unload()(X).logits, want)


def test_blocks_train_beside_prompts(tmp_path):
    def classifier():
        return transformers.BertForSequenceClassification(bert().config)

    config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    model = peft.get_peft_model(inject_random(pretrained(classifier), "gc"), config).eval()  # gc has a layer `score`
    assert weights(model).requires_grad
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(pretrained(classifier), tmp_path)
    torch.testing.assert_close(again(IDS).logits, model(IDS).logits)


def test_disable_adapter_leaves_disabled_blocks_off():
    with attnzoo.disabled(with_lora("peft first")) as model:
        want = model(X).logits
        with model.disable_adapter():
            pass
        assert torch.equal(model(X).logits, want)


def test_attention_never_runs_without_its_adapter_or_with_another(tmp_path):
    first = with_lora("inject first")
    first.save_pretrained(tmp_path / "a")
    randomise(copy.deepcopy(first)).save_pretrained(tmp_path / "b")
    host = attnzoo.load(pretrained(vit), tmp_path / "a")
    with pytest.raises(RuntimeError, match=r"PeftModel\.from_pretrained"):
        host(X)
    model = peft.PeftModel.from_pretrained(host, tmp_path / "a")
    with pytest.raises(RuntimeError, match="saved with different attention"):
        model.load_adapter(tmp_path / "b", "b")
    torch.testing.assert_close(model(X).logits, first(X).logits)

    plain = peft.get_peft_model(pretrained(vit), peft.LoraConfig(target_modules=["fc1"]))
    plain.save_pretrained(tmp_path / "plain")
    for adapted, other in [(plain, "a"), (model, "plain")]:
        with pytest.raises(RuntimeError, match="a model of its own"):
            adapted.load_adapter(tmp_path / other, "other")


@pytest.mark.parametrize("heading", ["transformers", "peft"])
def test_recipe(heading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pretrained(vit).save_pretrained("base")
    names = run_recipe(heading, name="base", train=lambda model: train(model, "run"))
    assert len(attnzoo.injected(names["again"])) == 4
    torch.testing.assert_close(names["again"](X).logits, names["model"](X).logits)
