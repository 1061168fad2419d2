"""Finding sites and counting leave no trace."""

import collections
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import attnzoo
from tests.helpers import Residual, snapshot
from tests.injection.test_sites import Net, carriers

SHAPE = (2, 4, 5, 5)
LOOKS = [
    lambda model: attnzoo.inject(model, "se", example_input=SHAPE),
    lambda model: attnzoo.profile(model, SHAPE),
]


def reads_values(x):
    return x if x.abs().max() < 1e9 else 0 * x


ways = pytest.mark.parametrize("way", [lambda x: x, reads_values], ids=["meta", "real"])
looks = pytest.mark.parametrize("look", LOOKS, ids=["inject", "profile"])


@dataclasses.dataclass(slots=True)
class Slotted:
    last: object = None


class Settings(dict):
    __getattr__ = dict.__getitem__


class Tracker:
    def __init__(self):
        self.inner = types.SimpleNamespace(steps=0, seen=[])

    def note(self, x):
        self.inner.steps += 1
        self.inner.seen.append(x)


@ways
@looks
def test_helper_objects_are_left_alone(look, way):
    def forward(m, x):
        m.frames.append(m.block(way(x)))
        m.tracker.note(x)
        m.array += 1
        m.slotted.last, m.settings["last"] = x, x
        m.by_key["a"].append(x)
        m.tally["calls"] += 1
        next(m.counter), m.python.random(), m.numpy.random(), torch.rand(1, generator=m.generator)
        return torch.stack(list(m.frames)).mean(0) * m.settings.gain

    model = Net(forward, block=Residual(4))
    model.frames, model.tracker, model.array = collections.deque(maxlen=3), Tracker(), np.zeros(1)
    model.slotted, model.settings, model.counter = Slotted(), Settings(gain=2), itertools.count()
    model.by_key, model.tally = collections.defaultdict(list), collections.Counter()
    model.python, model.numpy, model.generator = random.Random(0), np.random.default_rng(0), torch.Generator()
    look(model)
    assert not (model.frames or model.array[0] or model.by_key or model.tally or next(model.counter))
    assert vars(model.tracker.inner) == {"steps": 0, "seen": []}
    assert (model.slotted.last, model.settings) == (None, {"gain": 2})
    assert (model.python.random(), model.numpy.random()) == (
        random.Random(0).random(),
        np.random.default_rng(0).random(),
    )
    assert torch.equal(model.generator.get_state(), torch.Generator().get_state())


HISTORY, TRACKER, TOTAL, CALLS, LAST = ["earlier"], Tracker(), torch.zeros(()), 0, "earlier"


def _log(x, memo={}):  # noqa: B006
    global CALLS, LAST
    CALLS, LAST, memo["last"] = CALLS + 1, x, x
    HISTORY.append(x)
    TRACKER.note(x)
    TOTAL.add_(1)


@functools.cache
def _singleton(name):
    return object()


@ways
@looks
def test_variables_that_the_code_names_are_put_back(look, way):
    local, first = ["earlier"], _singleton("first")

    class Host(Residual):
        table = {"earlier": 1}  # noqa: RUF012
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            self.table[x.shape] = x
            local.append(x)
            _log(x), _singleton(random.getrandbits(64) ^ id(self))
            return super().forward(way(x))

    look(Host(4))
    assert (HISTORY, local, LAST, CALLS, TOTAL.item()) == (["earlier"], ["earlier"], "earlier", 0, 0)
    assert (Host.table, Host.calls, _log.__defaults__, TRACKER.inner.seen) == ({"earlier": 1}, 0, ({},), [])
    assert _singleton("first") is first


@pytest.mark.parametrize(
    "write",
    [
        lambda w: torch.clamp(w.data, -0.01, 0.01, out=w.data),
        lambda w: torch._foreach_mul_([w.data], 0),
        lambda w: w.data[0].zero_(),
        lambda w: w.detach().numpy().fill(0),
        lambda w: torch.max(torch.zeros(2, *w.shape), 0, out=(w.data, torch.zeros(w.shape, dtype=torch.long))),
    ],
)
def test_no_write_reaches_a_weight(write):
    model = Net(lambda m, x: (write(m.block.conv1.weight), m.block(reads_values(x)))[1], block=Residual(4))
    before = snapshot(model)
    assert carriers(model, example_input=SHAPE) == ["block.bn"]
    assert snapshot(model) == before


def test_a_model_that_its_own_code_names():
    class Host(Residual):
        def forward(self, x):
            model.calls.append(x)
            return super().forward(x)

    model = Host(4)
    model.calls = []
    assert carriers(model, example_input=SHAPE) == ["bn"] and model.calls == []


def test_an_example_that_the_model_extends():
    class Host(Residual):
        def forward(self, x, cache):
            cache.note(x)
            return super().forward(x)

    cache = Tracker()
    attnzoo.profile(Host(4), SHAPE, cache=cache)
    assert cache.inner.seen == []


@pytest.mark.parametrize("keep", [lambda y: y, lambda y: y * y.max().item()], ids=["meta", "real"])
def test_hooks_that_the_model_needs_run(keep):
    model = Net(lambda m, x: (m.first(x), m.second(m.found["first"]))[1], first=nn.Conv2d(3, 4, 1), second=Residual(4))
    model.found = {}
    model.first.register_forward_hook(lambda module, args, output: model.found.update(first=keep(output)))
    model.first.register_forward_pre_hook(lambda module, args, kwargs: ((args[0][:, :3],), kwargs), with_kwargs=True)
    assert carriers(model, example_input=SHAPE) == ["second.bn"]
    assert attnzoo.profile(model, SHAPE).macs == 2 * 25 * (12 + 2 * 144) and model.found == {}


def test_a_hook_that_logs_values_is_passed_over(capsys):
    model = Residual(4)
    model.bn.register_forward_hook(lambda module, args, output: print(output.mean().item()))
    assert attnzoo.profile(model, (1, 4, 10**5, 10**5)).macs == 2 * 144 * 10**10
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("family", "sites"), [("Segformer", 8), ("DPT", 15)])
def test_hidden_states_that_transformers_collects_with_hooks(family, sites):
    transformers = pytest.importorskip("transformers")
    if family == "Segformer":
        sizes = {"hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "depths": [1] * 4, "decoder_hidden_size": 8}
        model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(**sizes))
    else:
        sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 4, "intermediate_size": 8}
        neck = {"backbone_out_indices": [0, 1, 2, 3], "neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8}
        model = transformers.DPTForDepthEstimation(transformers.DPTConfig(image_size=64, **sizes, **neck))
    x, before = torch.randn(1, 3, 64, 64), snapshot(model.eval())
    assert attnzoo.profile(model, x).macs > 0 and snapshot(model) == before
    want = model(x)[0]
    assert len(attnzoo.injected(attnzoo.inject(model, "se"))) == sites
    torch.testing.assert_close(model(x)[0], want)


@ways
def test_global_random_states_and_torchs_switches_are_put_back(way):
    def forward(m, x):
        random.random(), np.random.rand(), torch.rand(1)
        return m.block(way(x))

    def states():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    model, before = Net(forward, block=Residual(4)), states()
    carriers(model, example_input=SHAPE)
    assert states() == before and torch.backends.mha.get_fastpath_enabled()


def test_an_example_that_the_model_overwrites():
    model, x = Net(lambda m, x: m.block(reads_values(x.zero_())), block=Residual(4)), torch.ones(SHAPE)
    assert carriers(model, example_input=x) == ["block.bn"] and x.all()


def test_a_dict_that_is_no_set_of_keywords_is_the_argument():
    model = Net(lambda m, batch: m.block(batch["image"]), block=Residual(4))
    assert carriers(model, example_input={"image": torch.ones(SHAPE)}) == ["block.bn"]
