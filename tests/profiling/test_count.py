import copy
import random

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from fvcore.nn import FlopCountAnalysis
from torch import nn
from torch.ao import quantization
from torch.utils.flop_counter import FlopCounterMode

import attnzoo
from tests.helpers import BLOCKS, inject_random, snapshot, tiny_resnet

SHAPE = (1, 3, 224, 224)
TORCHVISION = [
    "resnet18",
    "resnet50",
    "resnext50_32x4d",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "efficientnet_b0",
    "convnext_tiny",
    "densenet121",
    "squeezenet1_1",
    "shufflenet_v2_x0_5",
    "regnet_y_400mf",
    "mnasnet0_5",
]
CONVOLUTIONAL = [
    *(f"torchvision:{name}" for name in TORCHVISION),
    *("seresnet18", "res2net50_26w_4s", "ghostnet_100", "rexnet_100", "repvgg_a0", "dla34"),
]


def host(name):
    if name.startswith("torchvision:"):
        return torchvision.models.get_model(name.removeprefix("torchvision:")).eval()
    return timm.create_model(name).eval()


def torch_macs(model):
    with FlopCounterMode(display=False) as counter:
        model.to("meta")(torch.empty(SHAPE, device="meta"))
    return counter.get_total_flops() // 2


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_agrees_with_stock_fvcore_and_with_torch(name):
    model = host(name)
    result = attnzoo.profile(model, SHAPE)
    stock = (
        FlopCountAnalysis(model, torch.zeros(SHAPE)).unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    )
    assert result.fvcore == stock.total()
    assert result.params == sum(p.numel() for p in model.parameters()) and result.uncounted == {}
    assert result.macs == torch_macs(model)


@pytest.mark.parametrize(
    "name", ["torchvision:vit_b_32", "torchvision:swin_t", "vit_tiny_patch16_224", "swin_s3_tiny_224"]
)
def test_transformers_agree_with_torch(name):
    model = host(name)
    result = attnzoo.profile(model, SHAPE)
    assert (result.macs, result.uncounted) == (torch_macs(model), {})


@pytest.mark.parametrize(
    ("module", "shapes", "macs", "elementwise"),
    [
        (nn.Conv2d(3, 4, 3, padding="same"), [(1, 3, 5, 5)], 4 * 25 * 27, 0),
        (nn.Conv2d(3, 4, 2, padding="same"), [(1, 3, 5, 5)], 4 * 25 * 12, 0),
        (nn.ConvTranspose2d(3, 4, 2, 2), [(1, 3, 5, 5)], 25 * 3 * 4 * 4, 0),
        (F.scaled_dot_product_attention, [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)], 6 * 35 * (8 + 4), 6 * 35 * 4),
        (torch.matmul, [(5, 4), (3, 2, 4, 6)], 6 * 5 * 4 * 6, 0),
        (torch.matmul, [(3, 1, 5, 4), (1, 2, 4, 6)], 6 * 5 * 4 * 6, 0),
        (lambda a, b: torch.einsum("bij,bkj->bik", a, b), [(2, 3, 4), (2, 5, 4)], 2 * 3 * 4 * 5, 0),
        (torch.mul, [(2, 4, 3, 3), (2, 4, 1, 1)], 0, 72),
        (lambda x: x.clone().add_(x), [(2, 4, 3, 3)], 0, 72),
        (torch.sigmoid, [(2, 4, 3, 3)], 0, 72),
        (lambda x: x.mean((2, 3)), [(2, 4, 3, 3)], 0, 72),
        (lambda x: (x.amax(1), x.max(1)), [(2, 4, 3, 3)], 0, 144),
        (nn.MaxPool2d(2), [(1, 1, 4, 4)], 0, 16),
        (nn.LayerNorm(4), [(1, 2, 1, 2, 3, 4)], 0, 5 * 48),
        (nn.BatchNorm2d(4).train(), [(2, 4, 3, 3)], 0, 2 * 72),
        (nn.Bilinear(3, 4, 5), [(2, 3), (2, 4)], 2 * 5 * (12 + 4), 0),
        # The mean, the gate's product, and 4 + 64 activations; two 64 × 4 layers.
        (attnzoo.SE(64), [(1, 64, 10, 10)], 2 * 64 * 4, 6400 + 6400 + 4 + 64),
    ],
)
def test_counts_worked_out_by_hand(module, shapes, macs, elementwise):
    result = attnzoo.profile(module if isinstance(module, nn.Module) else Function(module), *shapes)
    assert (result.macs, result.elementwise, result.flops) == (macs, elementwise, 2 * macs + elementwise)


def test_rema_counts_as_its_equations():
    pixels, square = 32 * 32, 64 * 64
    rsam = (9 + 9 * 16 + 9 / 16 + 1) * square * pixels + 3 * 2 * pixels
    rcam = (27 + 1 + (4.5 + 2.25 + 4.5) / 4) * square * pixels + 2 * square
    assert attnzoo.profile(attnzoo.REMA(64, scale=4), torch.randn(1, 64, 32, 32)).macs == rsam + rcam


@pytest.mark.parametrize("identity", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_nothing_in_a_block_is_uncounted(name, identity):
    result = attnzoo.profile(attnzoo.create(name, 16, identity=identity), (2, 16, 9, 20))
    assert result.uncounted == {} and result.flops > 0


def test_uncounted_operators_are_listed():
    result = attnzoo.profile(Function(lambda x: (x.sort(), x.sort(), torch._foreach_add_([x], 1))), (4, 4))
    assert result.uncounted == {"sort": 2, "_foreach_add": 1} and "sort" in repr(result)
    for format in ("table", "csv", "markdown", "latex"):
        assert any("total" in line and "sort" in line for line in result.table(format=format).splitlines())


class ReadsValues(nn.Sequential):
    def forward(self, x):
        x.flatten()[0].item()
        return super().forward(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(4, 6, num_layers=2, bidirectional=True),
        nn.LSTM(4, 6, num_layers=2, proj_size=3, batch_first=True),
        nn.GRU(4, 6, num_layers=3),
        nn.RNN(4, 6, bidirectional=True),
        nn.LSTMCell(4, 6),
        nn.GRUCell(4, 6),
        nn.RNNCell(4, 6),
        nn.Linear(4, 6),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_every_weight_is_used_once_a_step_on_every_path(layer):
    shape = (5, 2, 4) if isinstance(layer, nn.RNNBase) else (10, 4)
    want = attnzoo.profile(layer, shape)
    assert want.macs == 10 * sum(weight.numel() for weight in layer.parameters() if weight.ndim == 2)
    models = [ReadsValues(layer)]
    if not getattr(layer, "proj_size", 0):
        models += [quantization.quantize_dynamic(models[0], dtype=dtype) for dtype in (torch.qint8, torch.float16)]
    for model in models:
        result = attnzoo.profile(model, shape)
        assert (result.figures(), result.uncounted) == (want.figures(), {})


def test_packed_sequences_count_their_real_steps():
    model = Function(lambda x: model.rnn(nn.utils.rnn.pack_padded_sequence(x, [5, 3])))
    model.rnn = nn.GRU(4, 6)
    result = attnzoo.profile(model, (5, 2, 4))
    assert (result.macs, result.uncounted) == (8 * 18 * (4 + 6), {})


@pytest.mark.filterwarnings("ignore")
def test_a_statically_quantised_network_counts_as_in_float():
    layers = [
        nn.Conv2d(3, 8, 3, padding=1),
        nn.ReLU(),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, groups=4),
    ]
    layers += [nn.ConvTranspose2d(8, 2, 2, 2), nn.Flatten(2), nn.Conv1d(2, 2, 3), nn.Linear(34, 3), nn.Hardswish()]
    model, x = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()), torch.randn(1, 3, 10, 10)
    quantised = quantization.fuse_modules(copy.deepcopy(model).eval(), [["1", "2"]])
    quantised.qconfig = quantization.default_qconfig
    quantization.prepare(quantised, inplace=True)(x)
    result = attnzoo.profile(quantization.convert(quantised), x)
    assert (result.figures(), result.uncounted) == (attnzoo.profile(model, x).figures(), {})


@pytest.mark.parametrize(
    ("function", "macs", "elementwise"),
    [
        (lambda z: z @ z, 4 * 8**3, 0),
        (lambda z: torch.einsum("ij,jk->ik", z, z), 4 * 8**3, 0),
        (lambda z: F.conv1d(z[None], z[..., None]), 4 * 8**3, 0),
        (lambda z: z * z + z, 0, (6 + 2) * 64),
        (torch.fft.fft, 0, 8 * (5 * 8 * 3)),
        (lambda z: torch.fft.irfft2(torch.fft.rfft2(z.real)), 0, 5 * 64 * 6),
    ],
)
def test_complex_numbers_and_fourier_transforms(function, macs, elementwise):
    result = attnzoo.profile(Function(function), torch.zeros(8, 8, dtype=torch.cfloat))
    assert (result.macs, result.elementwise, result.uncounted) == (macs, elementwise, {})


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused():
    with pytest.raises(TypeError, match="TorchScript"):
        attnzoo.profile(torch.jit.trace(nn.Linear(2, 2), torch.ones(2)))


def test_breakdowns_add_up():
    model = tiny_resnet()
    baseline = attnzoo.profile(model, (1, 3, 8, 8))
    result = attnzoo.profile(attnzoo.inject(model, "cbam"), (1, 3, 8, 8))
    assert result.host.figures() == baseline.figures()
    assert result.attention.macs == result.macs - baseline.macs == 2 * (4 * 8 * 4 + 98 * 64)
    for by in ("module", "operator", "part"):
        *rows, total = result.rows(by)
        assert sum(row["flops"] for row in rows) == total["flops"] == result.flops
    assert result.by_module["body.0.conv1"].macs == 8 * 8 * 9 * 64
    with attnzoo.disabled(model):
        assert attnzoo.profile(model, (1, 3, 8, 8)).flops == baseline.flops


def test_inputs_keywords_outputs_and_wrappers():
    model = Function(lambda x, y, *, scale: {"sum": [x @ y * scale], "other": object()})
    assert attnzoo.profile(model, (2, 3), torch.ones(3, 4), scale=2).flops == 2 * 24 + 8
    want = attnzoo.profile(tiny_resnet(), (1, 3, 8, 8)).figures()
    in_place = tiny_resnet()
    in_place.body.compile()
    for wrapped in (torch.compile(tiny_resnet()), nn.Sequential(torch.compile(tiny_resnet())), in_place):
        assert attnzoo.profile(wrapped, (1, 3, 8, 8)).figures() == want
    assert attnzoo.profile(tiny_resnet().to("meta"), (1, 3, 8, 8)).figures() == want


def test_output_size():
    model = attnzoo.sr.create_model("tiny_sr", scale=3)
    assert attnzoo.profile(model, output_size=(720, 1280)).input_shapes == [(1, 3, 240, 426)]
    with pytest.raises(ValueError, match="from image to image"):
        attnzoo.profile(torchvision.models.resnet18(), output_size=(720, 1280))


def test_same_in_any_mode_and_nothing_changes():
    model = inject_random(
        nn.Sequential(tiny_resnet(), nn.Dropout(), nn.Flatten(2), nn.TransformerEncoderLayer(64, 2, batch_first=True)),
        "se",
        example_input=(2, 3, 8, 8),
    )
    counts = []
    for training in (True, False):
        before = (snapshot(model.train(training)), torch.get_rng_state().tolist(), random.getstate())
        for gradients in (True, False):
            with torch.set_grad_enabled(gradients):
                counts.append(attnzoo.profile(model, torch.ones(2, 3, 8, 8)).figures())
        with pytest.raises(ValueError, match=r"does not run on \(2, 3, 8, 9\)"):
            attnzoo.profile(model, (2, 3, 8, 9))
        assert (snapshot(model), torch.get_rng_state().tolist(), random.getstate()) == before
    with torch.inference_mode():
        counts.append(attnzoo.profile(model, (2, 3, 8, 8)).figures())
    assert counts == counts[:1] * 5


def test_an_input_far_beyond_memory():
    small, huge = (attnzoo.profile(tiny_resnet(), (1, 3, side, side)) for side in (1, 100_000))
    assert huge.macs == small.macs * 100_000**2
