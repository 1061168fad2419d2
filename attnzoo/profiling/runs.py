"""Prepare and time one subject under one combination of settings."""

import copy
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnzoo import registry
from attnzoo.blocks import Block
from attnzoo.compat import tree_leaves
from attnzoo.ops import dispatch
from attnzoo.ops.layout import CHANNELS_LAST, dense
from attnzoo.profiling import measure, memory, products
from attnzoo.profiling.counter import CostCounter
from attnzoo.profiling.timings import Timing
from attnzoo.registry import BlockSpec
from attnzoo.tracing.inputs import as_inputs
from attnzoo.tracing.run import dry_run
from attnzoo.tracing.shadow import unwrap
from attnzoo.utils.devices import is_out_of_memory

Subject = BlockSpec | nn.Module
Shape = Sequence[int]

MODES = {"inference": False, "training": True}
_MIXED = {"fp16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, **_MIXED}
FORMATS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
_MOST_INPUTS = 2048


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    mode: str
    dtype: str
    format: str


class Run:
    """One subject in one case."""

    def __init__(self, label: str, subject: Subject, case: Case, device: torch.device, compiled: bool) -> None:
        self._subject, self._case, self._device = subject, case, device
        self._timing = Timing(label, **vars(case), compiled=compiled)
        self._steps: Iterator[measure.Step] = iter(())
        self._times: list[float] = []

    def attempt(self, action: Callable[[], None]) -> None:
        try:
            if self._timing.error is None:
                with memory.memory_limit(self._device), measure.float32_precision(self._case.dtype == "tf32"):
                    action()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._timing.error, self._steps = "out of memory", iter(())

    def prepare(self, options: Mapping[str, object], cuda_graphs: bool) -> None:
        case, device, timing = self._case, self._device, self._timing
        dtype, training, mixed = DTYPES[case.dtype], MODES[case.mode], case.dtype in _MIXED
        is_block = not isinstance(self._subject, nn.Module)
        last = case.format == "channels_last" and (is_block or len(case.shape) in CHANNELS_LAST)
        module = build(self._subject, case.shape, options).to(device, torch.float32 if mixed else dtype).train(training)
        if last:
            _to_channels_last(module)
        x = dense(torch.empty_like(as_inputs(module, case.shape).args[0], device=device), last)
        macs = dry_run(module, [as_inputs(module, x)], lambda: CostCounter(products.RULES), "")[0].macs
        function: Callable[[Tensor], object] = torch.compile(module, dynamic=False) if timing.compiled else module
        if mixed:
            # Weights that autocast had cached would be freed under a CUDA graph.
            function = torch.autocast(device.type, dtype, cache_enabled=not cuda_graphs)(function)
        # A host's layers would hand a block half precision.
        inputs = _inputs(x.to(dtype) if mixed and is_block else x, gradient=training and is_block)
        with torch.set_grad_enabled(training):
            outputs = _floating(function(inputs[0]))
        written = sum(output.nbytes for output in outputs)
        grads = [[torch.randn_like(output) for output in outputs if output.requires_grad] for _ in inputs]
        del outputs
        steps = [
            functools.partial(_step, module, function, x, own if training else None)
            for x, own in zip(inputs, grads, strict=True)
        ]
        for _ in range(1 if device.type == "cpu" else 5):
            with dispatch.recording() as forms:
                steps[0]()
        if any(isinstance(part, Block) for part in module.modules()):
            timing.backend = ", ".join(sorted({form.backend for form in forms} - {dispatch.REWRITES})) or "reference"
        timing.peak_bytes = memory.peak_bytes(steps[0], device)
        if training:
            timing.saved_bytes = memory.saved_bytes(module, lambda: function(inputs[0]))
        # Forward reads x and writes y. Backward reads x and y's gradient, and writes x's.
        moved = (3 * inputs[0].nbytes + 2 * written) if training else inputs[0].nbytes + written
        timing.copy_ms = 1e3 * moved / measure.copy_rate(device, min(inputs[0].nbytes, 1 << 28))
        timing.product_ms = (
            1e3 * macs * (3 if training else 1) / measure.product_rate(device, dtype, case.dtype == "tf32")
        )
        self._steps = itertools.cycle(measure.as_cuda_graphs(steps, device) if cuda_graphs else steps)

    def take_turn(self, seconds: float) -> None:
        self._times += measure.time_bursts(lambda: next(self._steps)(), self._device, seconds)

    def result(self) -> Timing:
        if self._timing.error is None:
            low, median, high = statistics.quantiles(self._times * 2, n=4, method="inclusive")
            self._timing.median_ms, self._timing.iqr_ms = 1e3 * median, 1e3 * (high - low)
        return self._timing


def _to_channels_last(module: nn.Module) -> None:
    """Not `module.to`, which refuses a model that has weights of both ranks."""
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        if tensor.ndim in CHANNELS_LAST:
            tensor.data = tensor.data.to(memory_format=CHANNELS_LAST[tensor.ndim])


def _step(module: nn.Module, function: Callable[[Tensor], object], x: Tensor, grads: list[Tensor] | None) -> None:
    with torch.set_grad_enabled(grads is not None):
        output = function(x)
    if grads:
        outputs = [tensor for tensor in _floating(output) if tensor.requires_grad]
        leaves = [tensor for tensor in (x, *module.parameters()) if tensor.requires_grad]
        torch.autograd.grad(outputs, leaves, grads, allow_unused=True)


def _floating(output: object) -> list[Tensor]:
    leaves = [output] if isinstance(output, Tensor) else tree_leaves(output)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _inputs(like: Tensor, gradient: bool) -> list[Tensor]:
    """On a GPU, enough inputs in rotation that none is still in the cache when its turn comes."""
    if not like.is_floating_point():
        return [like.zero_()]
    count = min(measure.cache_bytes(like.device) // like.nbytes + 1, _MOST_INPUTS)
    return [torch.randn_like(like).requires_grad_(gradient) for _ in range(count)]


def build(subject: Subject, shape: Shape, options: Mapping[str, Any]) -> nn.Module:
    """A copy of a model, or a block for the channels and rank of `shape`."""
    if isinstance(subject, nn.Module):
        return copy.deepcopy(unwrap(subject))
    if len(shape) - 2 in registry.entry(subject).ranks:
        options = {"spatial_dims": len(shape) - 2, **options}
    return registry.create(subject, shape[1], **options)
