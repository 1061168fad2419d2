"""A kernel that fails or loses its first trial on a device is not used there."""

import time
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnzoo
from attnzoo.backends.triton import checks, race
from attnzoo.ops import dispatch, gating
from attnzoo.ops.convolution import convolve
from tests.helpers import output_and_gradients, pair


@pytest.fixture(autouse=True)
def unseen_device(monkeypatch):
    monkeypatch.setattr(checks, "_verdicts", {})
    monkeypatch.setattr(checks, "_reported", set())
    monkeypatch.setattr(race, "_verdicts", {})


def spoil(monkeypatch, module, spoiled):
    """Run `spoiled(launch, kernel, arguments)` in place of each launch from one of the back end's modules."""
    module = pytest.importorskip(f"attnzoo.backends.triton.{module}")
    launch = module.launch
    monkeypatch.setattr(
        module,
        "launch",
        lambda kernel, *args, **named: spoiled(lambda: launch(kernel, *args, **named), kernel.fn.__name__, named),
    )


def refuse(launch, kernel, arguments):
    raise RuntimeError("ptxas fatal: unknown architecture")


def miscompile(name, result):
    def spoiled(launch, kernel, arguments):
        launch()
        if kernel == name:
            result(arguments).mul_(1.5)

    return spoiled


@pytest.mark.parametrize(
    ("name", "module", "spoiled"),
    [
        ("rsam", "passes", refuse),
        ("cbam", "passes", miscompile("reduce", lambda arguments: arguments["out"].first)),
        ("rsam", "enlarged", refuse),
        ("rsam", "enlarged", miscompile("blend", lambda arguments: arguments["statistics"])),
        ("rsam", "enlarged", miscompile("gather", lambda arguments: arguments["grad_taps"])),
    ],
)
def test_one_warning_and_the_reference_result(name, module, spoiled, device, monkeypatch):
    spoil(monkeypatch, module, spoiled)
    block, equations = pair(name, 8, torch.float32)
    block.to(device)
    x = torch.randn(2, 8, 5, 6, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            got = output_and_gradients(lambda x: checkpoint(block, x, use_reentrant=False), block, x)
    assert len([warning for warning in caught if "Triton" in str(warning.message)]) == 1
    torch.testing.assert_close(got, output_and_gradients(equations, block, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("obstacle", ["capture", "memory"])
def test_a_kernel_gets_its_trial_once_an_obstacle_is_gone(obstacle, device, monkeypatch):
    def run_out(launch, kernel, arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    layer = torch.nn.Conv2d(4, 4, 3, padding=1, device=device, dtype=torch.float16)
    x = torch.randn(1, 4, 5, 6, device=device).half().contiguous(memory_format=torch.channels_last)
    with monkeypatch.context() as patch, dispatch.recording() as chosen:
        if obstacle == "capture":
            patch.setattr(checks, "is_capturing", lambda device: True)
        else:
            spoil(patch, "rectified", run_out)
        convolve(x, layer, True)
    assert not chosen
    with dispatch.recording() as chosen:
        convolve(x, layer, True)
    assert [form.name for form in chosen] == ["rectified"]


def test_trials_leave_the_random_numbers_alone(device):
    block, x = attnzoo.RSAM(8, device=device), torch.randn(1, 8, 4, 4, device=device)
    state = torch.get_rng_state() if device.type == "cpu" else torch.cuda.get_rng_state(device)
    with torch.inference_mode():
        block(x)
    assert torch.equal(state, torch.get_rng_state() if device.type == "cpu" else torch.cuda.get_rng_state(device))


@pytest.mark.parametrize("slow", ["kernels", "reference"])
def test_the_faster_form_wins(slow, device, monkeypatch):
    # The clock moves only when the slow side works.
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def tick(launch, kernel, arguments):
        clock[0] += 1 if slow == "kernels" else -1
        launch()

    spoil(monkeypatch, "passes", tick)
    monkeypatch.setattr(dispatch.Form, "least", lambda form, training: 0 if form.backend == "triton" else 1 << 40)
    for op in (gating.shared, gating.gated, gating.scale, gating.mean_and_max):
        monkeypatch.setitem(op._smallest, "auto", op._smallest["triton"])
        monkeypatch.setitem(op._forms, "auto", op._forms["triton"])
    block, equations = pair("cbam", 8, torch.float32)
    block.to(device)
    x = torch.randn(2, 8, 5, 6, device=device)
    with attnzoo.backend("auto"), dispatch.recording() as chosen:
        got = output_and_gradients(lambda x: checkpoint(block, x, use_reentrant=False), block, x)
    assert {form.name for form in chosen if form.backend == "triton"} == (
        set() if slow == "kernels" else {"share", "mean_and_max", "defer", "scale"}
    )
    assert all(parameter.grad is None for parameter in block.parameters())
    torch.testing.assert_close(got, output_and_gradients(equations, block, x), rtol=1e-4, atol=1e-4)
