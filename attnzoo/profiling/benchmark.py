"""Time blocks or whole models side by side."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import nn

from attnzoo import registry
from attnzoo.blocks.options import positive_int, positive_number
from attnzoo.profiling import machine
from attnzoo.profiling.runs import DTYPES, FORMATS, MODES, Case, Run, Shape, Subject, build
from attnzoo.profiling.timings import Timings
from attnzoo.tracing.inputs import as_inputs, guess_inputs, is_shape
from attnzoo.tracing.operators import Observer
from attnzoo.tracing.run import dry_run
from attnzoo.tracing.shadow import unwrap
from attnzoo.utils.devices import as_device
from attnzoo.utils.messages import unknown
from attnzoo.utils.progress import track

_T = TypeVar("_T")
_DEFAULT_SHAPE = (16, 64, 48, 48)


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
    **options: object,
) -> Timings:
    """Time every subject in every combination of the settings.

    Within a combination the subjects take turns, so that a drifting machine treats them alike.
    One that runs out of memory is marked, and the rest go on.

    Args:
        subjects: Blocks (name, class or factory; built for each shape's channels and rank) or models
            (copied, so they stay as they are). A mapping gives them labels.
        shapes: Input shapes. The default is 16 × 64 × 48 × 48 for blocks, and a guess for a model.
        device: Where to run. The default is the best available.
        modes: "inference" (eval mode, no gradients) and "training" (forward and backward).
        dtypes: "fp32", "fp16" and "bf16", for weights and input alike. "fp16-mixed" and "bf16-mixed" keep
            float32 weights and run under autocast. On CUDA, "tf32" allows TF32 products and "fp32" does not.
        formats: "contiguous" and "channels_last", which for volumes is torch's `channels_last_3d`.
        compiled: Whether to use torch.compile; `(False, True)` times both.
        cuda_graphs: Replay CUDA graphs, which leaves out the cost of launching kernels.
        seconds: Time to spend on each measurement.
        rounds: How many turns that time is spread over.
        progress: Whether to show a bar on a terminal.
        **options: For the blocks, such as `R=1.2`.

    Returns:
        A row for each subject in each combination, and a description of the machine.
    """
    target = as_device(device)
    if cuda_graphs and target.type != "cuda":
        raise ValueError(f"cuda_graphs needs a CUDA device, and this run uses {target.type}.")
    turn = positive_number("seconds", seconds) / positive_int("rounds", rounds)
    named = _labelled(subjects)
    settings = (
        _among("mode", modes, MODES),
        _among("dtype", dtypes, DTYPES),
        _among("format", formats, FORMATS),
    )
    if "tf32" in settings[1] and target.type != "cuda":
        raise ValueError(f"tf32 needs a CUDA device, and this run uses {target.type}. Use fp32.")
    cases = [Case(*case) for case in itertools.product(_checked_shapes(named, shapes, options), *settings)]
    entrants = list(itertools.product(named, _listed(compiled)))
    timings = []
    devices = [target] if target.type == "cuda" else []
    with torch.random.fork_rng(devices), torch.cuda.device(target) if devices else contextlib.nullcontext():
        for case in track(cases, "Timing", progress):
            if any(_listed(compiled)):
                torch.compiler.reset()  # or a long run would meet the limit on recompiles
            runs = [Run(label, named[label], case, target, compile) for label, compile in entrants]
            for run in runs:
                run.attempt(functools.partial(run.prepare, options, cuda_graphs))
            for _, run in itertools.product(range(rounds), runs):
                run.attempt(functools.partial(run.take_turn, turn))
            timings += [run.result() for run in runs]
    return Timings(timings, {**machine.describe(target), "cuda_graphs": cuda_graphs})


def _labelled(subjects: Subject | Sequence[Subject] | Mapping[str, Subject]) -> dict[str, Subject]:
    if isinstance(subjects, Mapping):
        named = dict(subjects)
    else:
        listed: list[Subject] = _listed(subjects)
        named = {type(s).__name__ if isinstance(s, nn.Module) else registry.label(s): s for s in listed}
        if len(named) < len(listed):
            raise ValueError("Two subjects have the same name. Pass a dict to label them.")
    if not named:
        raise ValueError("There is nothing to time. Pass a block's name or a model.")
    return named


def _checked_shapes(named: dict[str, Subject], shapes: Any, options: Mapping[str, object]) -> list[tuple[int, ...]]:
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
    weightless = {**options, "device": "meta"}
    for subject, shape in itertools.product(named.values(), listed):
        module = unwrap(subject) if isinstance(subject, nn.Module) else build(subject, shape, weightless)
        dry_run(module, [as_inputs(module, shape)], Observer, remedy)
    return [tuple(shape) for shape in listed]


def _listed(value: _T | Sequence[_T]) -> list[_T]:
    return list(value) if isinstance(value, list | tuple) else [cast(_T, value)]


def _among(kind: str, given: str | Sequence[str], known: Mapping[str, object]) -> list[str]:
    """The names of the `given` settings, which may also be torch's own dtypes and formats."""
    names = {value: name for name, value in reversed(list(known.items())) if not isinstance(value, bool)}
    values: list[str] = _listed(given)
    listed = [names.get(value, value) for value in values]
    for name in listed or [""]:
        if name not in known:
            raise ValueError(unknown(kind, name, known))
    return listed
