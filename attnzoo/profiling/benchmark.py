"""Time blocks or whole models side by side."""

import contextlib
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
from attnzoo.blocks.base import Block, positive_int, positive_number
from attnzoo.compat import tree_leaves
from attnzoo.ops import dispatch
from attnzoo.ops.layout import CHANNELS_LAST, dense
from attnzoo.profiling import measure, products
from attnzoo.profiling.counter import CostCounter
from attnzoo.profiling.timings import Timing, Timings
from attnzoo.registry import BlockSpec
from attnzoo.tracing.inputs import as_inputs, guess_inputs, is_shape
from attnzoo.tracing.operators import Observer
from attnzoo.tracing.run import dry_run
from attnzoo.tracing.shadow import unwrap
from attnzoo.utils.devices import as_device, is_out_of_memory
from attnzoo.utils.messages import unknown
from attnzoo.utils.progress import track

Subject = BlockSpec | nn.Module
Shape = Sequence[int]

_MODES = {"inference": False, "training": True}
_MIXED = {"fp16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
_DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, **_MIXED}
_FORMATS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
_DEFAULT_SHAPE = (16, 64, 48, 48)
_MOST_INPUTS = 2048


@dataclass(frozen=True)
class _Case:
    shape: tuple[int, ...]
    mode: str
    dtype: str
    format: str


def benchmark(
    subjects: Subject | Sequence[Subject] | Mapping[str, Subject],
    shapes: Shape | Sequence[Shape] | None = None,
    *,
    device: torch.device | str | None = None,
    modes: str | Sequence[str] = ("inference", "training"),
    dtypes: str | Sequence[str] = "fp32",
    formats: str | Sequence[str] = ("contiguous", "channels_last"),
    compiled: bool | Sequence[bool] = False,
    cuda_graphs: bool = False,
    seconds: float = 0.5,
    rounds: int = 5,
    progress: bool = True,
    **options: Any,
) -> Timings:
    """Time every subject in every combination of the settings.

    Within a combination the subjects take turns, so that a drifting machine treats them alike.
    One that runs out of memory is marked, and the rest go on.

    Args:
        subjects: Blocks (name, class or factory; built for each shape's channels and rank) or models
            (copied, so they stay as they are). A mapping gives them labels.
        shapes: Input shapes. The default is 16 × 64 × 48 × 48 for blocks, and a guess for a model.
        modes: "inference" (eval mode, no gradients) and "training" (forward and backward).
        dtypes: "fp32", "fp16" and "bf16", for weights and input alike. "fp16-mixed" and "bf16-mixed" keep
            float32 weights and run under autocast. On CUDA, "tf32" allows TF32 products and "fp32" does not.
        formats: "contiguous" and "channels_last", which for volumes is torch's `channels_last_3d`.
        compiled: Whether to use torch.compile; `(False, True)` times both.
        seconds: Time to spend on each measurement, spread over `rounds` turns.
        **options: For the blocks, such as `R=1.2`.
    """
    target = as_device(device)
    if cuda_graphs and target.type != "cuda":
        raise ValueError(f"cuda_graphs needs a CUDA device, and this run uses {target.type}.")
    turn = positive_number("seconds", seconds) / positive_int("rounds", rounds)
    named = _labelled(subjects)
    settings: list[Any] = [
        _among("mode", modes, _MODES),
        _among("dtype", dtypes, _DTYPES),
        _among("format", formats, _FORMATS),
    ]
    if "tf32" in settings[1] and target.type != "cuda":
        raise ValueError(f"tf32 needs a CUDA device, and this run uses {target.type}. Use fp32.")
    cases = [_Case(*case) for case in itertools.product(_checked_shapes(named, shapes, options), *settings)]
    entrants = list(itertools.product(named, _listed(compiled)))
    timings = []
    devices = [target] if target.type == "cuda" else []
    with torch.random.fork_rng(devices), torch.cuda.device(target) if devices else contextlib.nullcontext():
        for case in track(cases, "Timing", progress):
            if any(_listed(compiled)):
                torch.compiler.reset()  # or a long run would meet the limit on recompiles
            runs = [_Run(label, named[label], case, target, compile) for label, compile in entrants]
            for run in runs:
                run.attempt(functools.partial(run.prepare, options, cuda_graphs))
            for _, run in itertools.product(range(rounds), runs):
                run.attempt(functools.partial(run.take_turn, turn))
            timings += [run.result() for run in runs]
    return Timings(timings, {**measure.describe(target), "cuda_graphs": cuda_graphs})


class _Run:
    """One subject in one case."""

    def __init__(self, label: str, subject: Subject, case: _Case, device: torch.device, compiled: bool) -> None:
        self._subject, self._case, self._device = subject, case, device
        self._timing = Timing(label, **vars(case), compiled=compiled)
        self._steps: Iterator[measure.Step] = iter(())
        self._times: list[float] = []

    def attempt(self, action: Callable[[], None]) -> None:
        try:
            if self._timing.error is None:
                with measure.memory_limit(self._device), measure.float32_precision(self._case.dtype == "tf32"):
                    action()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._timing.error, self._steps = "out of memory", iter(())

    def prepare(self, options: dict[str, Any], cuda_graphs: bool) -> None:
        case, device, timing = self._case, self._device, self._timing
        dtype, training, mixed = _DTYPES[case.dtype], _MODES[case.mode], case.dtype in _MIXED
        is_block = not isinstance(self._subject, nn.Module)
        last = case.format == "channels_last" and (is_block or len(case.shape) in CHANNELS_LAST)
        module = (
            _build(self._subject, case.shape, options).to(device, torch.float32 if mixed else dtype).train(training)
        )
        if last:
            _to_channels_last(module)
        x = dense(torch.empty_like(as_inputs(module, case.shape).args[0], device=device), last)
        macs = dry_run(module, [as_inputs(module, x)], lambda: CostCounter(products.RULES), "")[0].macs
        function: Callable[[Tensor], Any] = torch.compile(module, dynamic=False) if timing.compiled else module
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
        timing.peak_bytes = measure.peak_bytes(steps[0], device)
        if training:
            timing.saved_bytes = measure.saved_bytes(module, lambda: function(inputs[0]))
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


def _step(module: nn.Module, function: Callable[[Tensor], Any], x: Tensor, grads: list[Tensor] | None) -> None:
    with torch.set_grad_enabled(grads is not None):
        output = function(x)
    if grads:
        outputs = [tensor for tensor in _floating(output) if tensor.requires_grad]
        leaves = [tensor for tensor in (x, *module.parameters()) if tensor.requires_grad]
        torch.autograd.grad(outputs, leaves, grads, allow_unused=True)


def _floating(output: Any) -> list[Tensor]:
    leaves = [output] if isinstance(output, Tensor) else tree_leaves(output)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _inputs(like: Tensor, gradient: bool) -> list[Tensor]:
    """On a GPU, enough inputs in rotation that none is still in the cache when its turn comes."""
    if not like.is_floating_point():
        return [like.zero_()]
    count = min(measure.cache_bytes(like.device) // like.nbytes + 1, _MOST_INPUTS)
    return [torch.randn_like(like).requires_grad_(gradient) for _ in range(count)]


def _build(subject: Subject, shape: Shape, options: dict[str, Any], **factory: Any) -> nn.Module:
    if isinstance(subject, nn.Module):
        return copy.deepcopy(unwrap(subject))
    if len(shape) - 2 in registry.entry(subject).ranks:
        options = {"spatial_dims": len(shape) - 2, **options}
    return registry.create(subject, shape[1], **options, **factory)


def _labelled(subjects: Any) -> dict[str, Subject]:
    if isinstance(subjects, Mapping):
        named = dict(subjects)
    else:
        listed = _listed(subjects)
        named = {type(s).__name__ if isinstance(s, nn.Module) else registry.label(s): s for s in listed}
        if len(named) < len(listed):
            raise ValueError("Two subjects have the same name. Pass a dict to label them.")
    if not named:
        raise ValueError("There is nothing to time. Pass a block's name or a model.")
    return named


def _checked_shapes(named: dict[str, Subject], shapes: Any, options: dict[str, Any]) -> list[tuple[int, ...]]:
    """The shapes, once every subject is known to run on them: a mistake must not wait for its turn."""
    models = [unwrap(subject) for subject in named.values() if isinstance(subject, nn.Module)]
    if options and len(models) == len(named):
        raise TypeError(f"{', '.join(options)}: such options are for blocks, and every subject is a built model.")
    remedy = "Pass shapes that it takes."
    if shapes is None and models:
        shapes = [tuple(dry_run(models[0], guess_inputs(models[0], 1), Observer, remedy)[1].tensors()[0].shape)]
    listed = [_DEFAULT_SHAPE] if shapes is None else [shapes] if is_shape(shapes) else list(shapes)
    if not listed or not all(is_shape(shape) and len(shape) > 1 for shape in listed):
        raise ValueError(f"shapes must be one or more shapes such as {_DEFAULT_SHAPE}, got {shapes!r}.")
    for subject, shape in itertools.product(named.values(), listed):
        module = unwrap(subject) if isinstance(subject, nn.Module) else _build(subject, shape, options, device="meta")
        dry_run(module, [as_inputs(module, shape)], Observer, remedy)
    return [tuple(shape) for shape in listed]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _among(kind: str, given: str | Sequence[str], known: Mapping[str, Any]) -> list[str]:
    names = {value: name for name, value in reversed(list(known.items())) if not isinstance(value, bool)}
    listed = [names.get(value, value) for value in _listed(given)]
    for name in listed or [None]:
        if name not in known:
            raise ValueError(unknown(kind, name, known))
    return listed
