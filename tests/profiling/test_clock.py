"""What a benchmark reports, on a clock that only the subject advances."""

import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import attnzoo
from attnzoo.profiling import measure

FORWARD_MS, BACKWARD_MS = 0.1, 0.3
SETTINGS = {"device": "cpu", "seconds": 0.01, "rounds": 2, "progress": False}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(ms=0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.ms / 1e3)
    monkeypatch.setattr(measure, "copy_rate", lambda *_: 1e6)
    monkeypatch.setattr(measure, "product_rate", lambda *_: 1e6)
    return clock


def ticking(clock, calls):
    def tick(ms):
        clock.ms += ms

    class Ticking(nn.Conv2d):
        def __init__(self, channels):
            super().__init__(channels, channels, 1, bias=False)

        def forward(self, x):
            y = super().forward(x)
            if not x.is_meta:
                tick(FORWARD_MS)
                calls.add((self.training, torch.is_grad_enabled(), x.requires_grad, x.is_contiguous()))
                if y.requires_grad:
                    y.register_hook(lambda grad: tick(BACKWARD_MS))
            return y

    return Ticking


@pytest.mark.parametrize("format", ["contiguous", "channels_last"])
@pytest.mark.parametrize("mode", ["inference", "training"])
def test_a_row_is_one_step_of_its_mode(clock, mode, format):
    calls, training = set(), mode == "training"
    (row,) = attnzoo.benchmark(ticking(clock, calls), (1, 4, 5, 5), modes=mode, formats=format, **SETTINGS)
    assert row.median_ms == pytest.approx(FORWARD_MS + training * BACKWARD_MS)
    assert row.iqr_ms == pytest.approx(0, abs=1e-9)
    assert calls == {(training, training, training, format == "contiguous")}
    # A map has 400 bytes and takes 400 multiply-accumulates, at 1000 of either a millisecond.
    assert (row.copy_ms, row.product_ms) == pytest.approx((2.0, 1.2) if training else (0.8, 0.4))
    assert row.over_floor == pytest.approx(0.4 / 2.0 if training else 0.1 / 0.8)


def test_median_and_spread_are_over_the_bursts_of_all_rounds(clock, monkeypatch):
    rounds = iter([[0.001, 0.1, 0.002], [0.004, 0.003]])
    monkeypatch.setattr(measure, "time_bursts", lambda *_: next(rounds))
    (row,) = attnzoo.benchmark("se", (1, 4, 5, 5), modes="inference", formats="contiguous", **SETTINGS)
    assert (row.median_ms, row.iqr_ms) == pytest.approx((3, 2))


def test_bursts_fill_the_time_and_leave_out_the_cold_call(clock):
    costs = iter([0.5])

    def step():
        clock.ms += next(costs, 0.25)

    times = measure.time_bursts(step, torch.device("cpu"), 0.02)
    assert times == pytest.approx([0.25e-3] * 20) and clock.ms == pytest.approx(20.5)


def test_cuda_events_are_read_as_milliseconds_for_a_whole_burst(clock, monkeypatch):
    """What is asked of torch.cuda. tests/test_cuda.py uses real events."""

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.ms = clock.ms

        def elapsed_time(self, end):
            return end.ms - self.ms

    def step():
        clock.ms += 0.25

    monkeypatch.setattr(torch.cuda, "Event", Event)
    assert measure.time_bursts(step, torch.device("cuda"), 0.004) == pytest.approx([0.25e-3] * 2)
