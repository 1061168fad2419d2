"""Keep attention through Ultralytics' own `train`, and let a model's YAML file name a block.

Ultralytics builds a new model from the YAML for every run, and has no hook there. So importing this
module wraps a few of its functions, which leave models without attention alone. attnzoo imports
it when it injects into an Ultralytics model, and when a checkpoint with attention is opened.
"""

import contextlib
import contextvars
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from ultralytics.engine.model import Model
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.nn import tasks

from attnzoo import registry
from attnzoo.blocks import BUILT_IN
from attnzoo.injection.attachment import attachments
from attnzoo.injection.guard import FROZEN
from attnzoo.injection.install import check_shape, install
from attnzoo.integrations.patching import Original, around
from attnzoo.utils import storage

_PREFIX = "attnzoo."


@dataclasses.dataclass
class _Run:
    """Where the model of a training run gets its attention."""

    start: nn.Module | None = None
    """The model whose `train` was called."""
    loaded: nn.Module | None = None
    """The model whose weights the trainer took."""


_run: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("run", default=None)


class YamlBlock(nn.Module):
    """A row of a model's YAML file that names a block. Its width is its input's, however the model is scaled."""

    def __init__(self, widths: list[int], source: int | list[int], row: dict[str, Any]) -> None:
        super().__init__()
        if not isinstance(source, int):
            raise ValueError(f"The block {row['block']!r} takes one input, but its row has from={source}.")
        self.block = registry.create(row["block"], widths[source], **row["options"])
        check_shape(self.block, widths[source], row["block"])

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x)


tasks.YamlBlock = YamlBlock


@around(tasks, "parse_model")
def _parse_model(original: Original, d: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    return original({**d, **{part: list(map(_row, d[part])) for part in ("backbone", "head")}}, *args, **kwargs)


def _row(row: list[Any]) -> list[Any]:
    source, repeats, name, arguments = row
    if not name.startswith(_PREFIX):
        return row
    name = name.removeprefix(_PREFIX)
    block = {kind.__name__: key for key, kind in BUILT_IN.items()}.get(name, name)
    options = arguments[1:] if arguments and isinstance(arguments[0], int) else arguments  # a nominal width
    if len(options) > 1 or not all(isinstance(item, dict) for item in options):
        raise ValueError(f"The arguments of {_PREFIX}{name} must be [] or [{{option: value}}], got {arguments}.")
    # parse_model replaces an argument that names one of its variables: here its widths so far, and the row's input.
    return [source, repeats, "YamlBlock", ["ch", "f", {"block": block, "options": options[0] if options else {}}]]


@around(Model, "train")
def _train(original: Original, self: Model, *args: Any, **kwargs: Any) -> Any:
    start = self.model if _has_attention(self.model) else None
    if start is not None and FROZEN in vars(start):
        raise RuntimeError(
            "Ultralytics' trainer would undo attnzoo.freeze_host. Call attnzoo.unfreeze_host, "
            "and choose the layers to hold with train(freeze=...)."
        )
    if start is not None and not self.ckpt:  # or the trainer would start again from the YAML file's name
        self.ckpt = {"model": start}
    with _running(_Run(start)):
        return original(self, *args, **kwargs)


@around(BaseTrainer, "train")
def _start_training(original: Original, self: BaseTrainer) -> None:
    if (run := _run.get()) and isinstance(self.model, nn.Module):  # before the model goes to each GPU's process
        _complete(self.model, run, self.args.pretrained is False)
    return original(self)


@around(BaseTrainer, "setup_model")
def _setup_model(original: Original, self: BaseTrainer) -> dict[str, Any] | None:
    with _running(_Run()) as run:
        checkpoint = original(self)
    if checkpoint and run.loaded is None:
        run.start = checkpoint.get("ema") or checkpoint.get("model")
    _complete(getattr(self.model, "student_model", self.model), run, run.loaded is None)
    return checkpoint


@around(tasks.BaseModel, "load")
def _load(
    original: Original, self: nn.Module, weights: nn.Module | dict[str, nn.Module], *args: Any, **kwargs: Any
) -> Any:
    source = (weights.get("ema") or weights["model"]) if isinstance(weights, dict) else weights
    if run := _run.get():
        run.loaded = source  # a trainer of the user's may yet inject its own
    else:
        _complete(self, _Run(loaded=source), False)
    return original(self, weights, *args, **kwargs)


@around(Model, "predict")
def _predict(original: Original, self: Model, *args: Any, **kwargs: Any) -> Any:
    blocks = [(id(found), found.enabled) for _, _, found in attachments(self)]
    if blocks != vars(self).get("_attnzoo_predicted", []):  # the predictor keeps a copy of the model
        self.predictor, self._attnzoo_predicted = None, blocks
    return original(self, *args, **kwargs)


@contextlib.contextmanager
def _running(run: _Run) -> Iterator[_Run]:
    token = _run.set(run)
    try:
        yield run
    finally:
        _run.reset(token)


def _has_attention(model: object) -> bool:
    return isinstance(model, nn.Module) and any(attachments(model))


def _complete(model: nn.Module, run: _Run, from_scratch: bool) -> None:
    """Give `model` a copy of the run's attention, unless it has its own."""
    source = next((source for source in (run.loaded, run.start) if source and _has_attention(source)), None)
    if source is None or _has_attention(model):
        return
    modules, weight, copies = dict(model.named_modules()), next(model.parameters()), []
    for path, carrier, attachment in attachments(source):
        if path not in modules or not _has_same_widths(carrier, modules[path]):
            raise RuntimeError(
                f"The attention at {path} does not fit this model, which has other layers or another scale. "
                "Use the same YAML file, or call attnzoo.eject on the weights first."
            )
        twin = copy.deepcopy(attachment).to(weight).requires_grad_(True).train(modules[path].training)
        twin.place = dataclasses.replace(twin.place, path=path)
        if from_scratch:
            twin.apply(lambda layer: getattr(layer, "reset_parameters", lambda: None)())
        copies.append(twin)
    install(model, copies)


def _has_same_widths(first: nn.Module, second: nn.Module) -> bool:
    """One of them may be fused, and so have other keys."""
    ours, theirs = storage.shapes(first.state_dict()), storage.shapes(second.state_dict())
    return all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys())
