import copy

import pytest
import skimage.data
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import attnzoo
from attnzoo.ops import dispatch
from tests.helpers import BLOCKS
from tests.variants import slow_except

pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def pretrained(resnet18_weights):
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def biases_that_feed_batch_norm(model, x):
    made, found = {}, set()

    def watch(module, args, output):
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            found.add(made.get(args[0]))
        made[output] = getattr(module, "bias", None)

    hooks = [m.register_forward_hook(watch) for m in model.modules() if hasattr(m, "bias")]
    model(x)
    for hook in hooks:
        hook.remove()
    return found


@pytest.mark.parametrize("name", slow_except(BLOCKS, "cbam", "rema", "se"))
def test_pretrained_resnet_is_unchanged_and_then_learns(pretrained, name):
    x = torch.randn(4, 3, 128, 128)
    options = {"R": 0.25} if name in ("rema", "rsam", "rcam") else {}
    model = attnzoo.inject(copy.deepcopy(pretrained), name, **options)
    with torch.no_grad():
        assert torch.equal(model(x), pretrained(x))

    result = model.load_state_dict(pretrained.state_dict(), strict=False)
    assert not result.unexpected_keys
    assert result.missing_keys and all(".attnzoo." in key for key in result.missing_keys)

    exempt = biases_that_feed_batch_norm(model.train(), x[:, :, :64, :64])
    new = {key: p for key, p in model.named_parameters() if ".attnzoo." in key and p not in exempt}
    before = {key: parameter.clone() for key, parameter in new.items()}
    optimiser = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(4):
        optimiser.zero_grad()
        F.cross_entropy(model(torch.randn(4, 3, 64, 64)), torch.randint(1000, (4,))).backward()
        optimiser.step()
    assert [key for key, parameter in new.items() if torch.equal(parameter, before[key])] == []


def photographs_and_labels(pretrained):
    transform = timm.data.create_transform(**{**timm.data.resolve_model_data_config(pretrained), "input_size": 128})
    sources = (skimage.data.chelsea, skimage.data.coffee, skimage.data.astronaut, skimage.data.rocket)
    return torch.stack([transform(Image.fromarray(source())) for source in sources]), torch.arange(4)


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-4), (True, 0.01)])
def test_rema_keeps_the_logits_and_trains_on_the_fast_path(pretrained, autocast, tolerance):
    x, labels = photographs_and_labels(pretrained)
    injected = attnzoo.inject(copy.deepcopy(pretrained), "rema", R=1.2)
    with torch.no_grad():
        assert torch.equal(injected(x), pretrained(x))
    losses, forms = {}, {}
    for backend in ("auto", "reference"):
        model, losses[backend] = copy.deepcopy(injected), []
        attnzoo.freeze_host(model)
        optimiser = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 2e-3)
        with attnzoo.backend(backend), dispatch.recording() as forms[backend]:
            for _ in range(4):
                with torch.autocast("cpu", enabled=autocast):
                    loss = F.cross_entropy(model(x), labels)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                losses[backend].append(loss.item())
    convolutions = set() if autocast and torch.cpu.get_capabilities().get("amx_bf16") else {"winograd", "enlarged"}
    assert {form.name for form in forms["auto"]} >= {"gated_sum", *convolutions} and not forms["reference"]
    assert losses["auto"] == pytest.approx(losses["reference"], abs=tolerance * losses["reference"][0])
    assert losses["auto"][-1] < 0.8 * losses["auto"][0]
