import contextlib
import csv
import gc
import json
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import attnzoo
from attnzoo.profiling import machine, measure
from tests.helpers import snapshot, tiny_resnet

QUICK = {"seconds": 0.004, "rounds": 2, "device": "cpu"}


class Greedy(nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, x):
        return x + x.new_ones(10**12)[0]


def test_every_combination_with_its_memory(tmp_path):
    timings = attnzoo.benchmark(["se", "timm:se"], (2, 16, 32, 32), dtypes=("fp32", torch.bfloat16), **QUICK)
    assert len({(row.name, row.mode, row.dtype, row.format) for row in timings}) == len(timings.rows) == 16
    for row in timings:
        size = 2 * 16 * 32 * 32 * (4 if row.dtype == "fp32" else 2)
        assert row.median_ms > 0 and row.iqr_ms >= 0 and row.over_floor > 0 and row.peak_bytes >= size
        assert size <= row.saved_bytes < 1.1 * size if row.mode == "training" else row.saved_bytes is None
    for name in ("t.json", "t.csv", "t.png"):
        timings.save(tmp_path / name)
    saved = json.loads((tmp_path / "t.json").read_text())
    assert saved["machine"]["torch"] == torch.__version__ and len(saved["results"]) == 16
    first = next(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert (float(first["median_ms"]), first["torch"]) == (timings.rows[0].median_ms, torch.__version__)
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_is_left_as_it_was():
    model = tiny_resnet().train()
    before = (snapshot(model), torch.get_rng_state().tolist())
    timings = attnzoo.benchmark(model, **QUICK)
    assert {row.shape for row in timings} == {(1, 3, 224, 224)}
    assert (snapshot(model), torch.get_rng_state().tolist()) == before


def test_says_which_back_end_ran():
    settings = {"modes": "training", "formats": "contiguous", **QUICK}
    timings = attnzoo.benchmark(["se", "timm:se"], [(1, 4, 4, 4), (2, 64, 48, 48)], **settings)
    assert [row.backend for row in timings] == ["reference", None, "numba", None]
    assert "numba" in str(timings)


def test_mixed_precision_keeps_float32_weights_and_fp32_is_not_tf32():
    seen = set()

    class Spy(nn.Conv2d):
        def __init__(self, channels):
            super().__init__(channels, channels, 1)

        def forward(self, x):
            y = super().forward(x)
            if not x.is_meta:
                seen.add((x.dtype, self.weight.dtype, y.dtype, torch.backends.cudnn.allow_tf32))
            return y

    attnzoo.benchmark(Spy, (1, 4, 4, 4), dtypes=("fp32", "bf16-mixed"), **QUICK)
    assert seen == {(*[torch.float32] * 3, False), (torch.bfloat16, torch.float32, torch.bfloat16, False)}
    assert torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


def test_graph_replays_keep_their_tensors_and_use_the_devices_own_stream():
    """What is asked of torch.cuda. tests/test_cuda.py replays real graphs."""
    x = torch.zeros(1)
    alive, device = weakref.ref(x), torch.device("cuda:1")
    with mock.patch("torch.cuda") as cuda:
        replays = measure.as_cuda_graphs([x.neg], device)
    del x
    gc.collect()
    assert alive() is not None and len(replays) == 1
    cuda.Stream.assert_called_once_with(device)
    assert cuda.graph.call_args.kwargs["stream"] is cuda.Stream.return_value


def test_small_inputs_rotate_out_of_a_gpus_cache(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=5 << 20))
    size, seen = measure.cache_bytes(torch.device("cuda")), set()
    monkeypatch.setattr(measure, "cache_bytes", lambda device: size)
    watch = nn.Identity()
    watch.register_forward_hook(lambda module, args, y: seen.add(0 if y.is_meta else y.data_ptr()))
    attnzoo.benchmark(
        lambda channels: watch, (1, 16, 32, 32), modes="inference", formats="contiguous", device="cpu", seconds=0.05
    )
    assert len(seen) * 16 * 32 * 32 * 4 > 5 << 20


def test_an_apple_gpu_is_not_captioned_as_a_cpu():
    caption = attnzoo.Timings([], machine.describe(torch.device("mps"))).caption()
    assert "GPU, MPS" in caption and "threads" not in caption


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "MPS backend out of memory (MPS allocated: 17.9 GB)",
        "Invalid buffer size: 58.07 GB",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 9663676416 bytes.",
        "mat1 and mat2 shapes cannot be multiplied",
    ],
)
def test_each_librarys_way_of_running_out_of_memory(message):
    class Failing(nn.Identity):
        def forward(self, x):
            if not x.is_meta:
                raise RuntimeError(message)
            return x

    with pytest.raises(RuntimeError) if "mat1" in message else contextlib.nullcontext():
        timings = attnzoo.benchmark([Failing, "se"], (1, 4, 4, 4), modes="inference", formats="contiguous", **QUICK)
        assert [row.error for row in timings] == ["out of memory", None]


def test_goes_on_past_running_out_of_memory():
    timings = attnzoo.benchmark([Greedy, "se"], (1, 4, 4, 4), modes="inference", formats="contiguous", **QUICK)
    assert [(row.error, row.median_ms is None) for row in timings] == [("out of memory", True), (None, False)]
    assert "out of memory" in str(timings)


@pytest.mark.parametrize(
    ("subjects", "options", "message"),
    [
        (["se", "cbm"], {}, "Did you mean 'cbam'"),
        ("se", {"dtypes": "fp8"}, "Unknown dtype"),
        ("se", {"shapes": [(1, 4, 4, 4), (2, 8)]}, "at least 3 dimensions, got 2"),
        ("se", {"device": "tpu"}, "not available here"),
        ("se", {"cuda_graphs": True, "device": "cpu"}, "needs a CUDA device"),
        ("se", {"dtypes": "tf32", "device": "cpu"}, "needs a CUDA device"),
        ("se", {"seconds": 0}, "positive"),
        (["se", "se"], {}, "same name"),
        (nn.ReLU(), {"R": 2}, "options are for blocks"),
    ],
)
def test_mistakes(subjects, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attnzoo.benchmark(subjects, **options)
