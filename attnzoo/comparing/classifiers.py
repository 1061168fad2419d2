"""Compare blocks in an image classifier, against strong baselines."""

import dataclasses
import math
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import timm.data
import torch
from torch import nn

from attnzoo.comparing.candidates import Candidate
from attnzoo.comparing.class_folders import ClassFolders, read_class_folders
from attnzoo.comparing.comparison import Comparison, Metric, Result
from attnzoo.comparing.costs import Metering
from attnzoo.comparing.finetuning import (
    BLOCKS,
    PARTS,
    Recipe,
    Trainer,
    head_of,
    input_channels,
    logits_of,
    parameter_groups,
)
from attnzoo.comparing.hosts import Hosts
from attnzoo.comparing.study import Study
from attnzoo.comparing.trials import Trial
from attnzoo.injection import persistence
from attnzoo.injection.lifecycle import injected
from attnzoo.profiling.count import profile
from attnzoo.sr.upscalers import evaluating, like_weights
from attnzoo.utils import storage
from attnzoo.utils.processes import Processes
from attnzoo.utils.tables import to_json

_ACCURACY = Metric("accuracy", "Accuracy", decimals=1)
_BASELINES = {"head": "head only", "norms": "head and norms", "everything": "everything"}
# At its default R, REMA costs several times as much as a classifier.
_CEILING = {"macs": 0.25}
_STRIDE = 32


def compare_classifiers(
    build: Callable[[], nn.Module],
    candidates: Sequence[Candidate],
    data: storage.StrPath,
    *,
    pretrained: bool,
    seeds: Sequence[int],
    settings: Mapping[str, Any],
    metering: Metering,
    processes: Processes,
    val: storage.StrPath | None = None,
    out: storage.StrPath | None = None,
) -> Comparison:
    """Search each row's learning rate on validation images, then train it once a seed and score it on test images."""
    recipe = Recipe.of(settings if pretrained else {"frozen_statistics": False, "train": "everything", **settings})
    if not pretrained and recipe.train != "everything":
        raise ValueError(f"train={recipe.train} would leave the rest of the model random. Add --pretrained.")
    folders = read_class_folders(data, val, processes)
    hosts = Hosts(lambda: with_classes(build(), len(folders.classes)))
    size = recipe.size or (metering.example_input[-1] if metering.example_input else None)
    config = data_config(hosts.plain(), size, folders)
    recipe = recipe.resolve(len(folders.final.training), config["input_size"][-1], processes.device)
    shape = metering.example_input or (1, *config["input_size"])
    study = Study(hosts, dataclasses.replace(metering, example_input=shape, ceiling=_CEILING), processes)
    # The rates, and what is trained with a block, are in each trial's settings.
    fixed = {name: value for name, value in vars(recipe).items() if name not in ("lr", "train")}
    folder = study.keep_in(out, study.facts(**fixed, transform=config, **{"the set of images": folders.fingerprint()}))
    study.note(
        f"{len(folders.classes)} classes at {recipe.size} pixels, {recipe.steps} steps of {recipe.batch_size}. "
        f"{len(folders.final.training):,} training images, {len(folders.search.scoring):,} for validation "
        f"and {len(folders.final.scoring):,} for testing."
    )
    parts = [part for part in PARTS if parameter_groups(hosts.plain())[part]] if pretrained else ["everything"]
    candidates = [candidate.with_options(example_input=shape) for candidate in candidates]
    rows = study.measure(candidates, [Candidate(None, name=_BASELINES[part]) for part in parts])
    trainer = Trainer(hosts.plain(), recipe, config, processes.device)
    _search(study, rows, parts, recipe, folders, trainer, pretrained, seeds[0])
    _train(study, rows, folders, trainer, seeds)
    comparison = study.report(rows, _ACCURACY)
    comparison.chosen = choose(rows, len(folders.search.scoring))
    if comparison.chosen and comparison.chosen.file:
        comparison.saved = folder / "chosen.safetensors"
        about = {"name": comparison.chosen.name, "classes": folders.classes, "transform": config}
        _keep(comparison.chosen.file, comparison.saved, about)
    return comparison


def with_classes(model: nn.Module, count: int) -> nn.Module:
    """`model`, with a new head if its own has another number of classes."""
    if injected(model):
        raise ValueError("The model already has injected blocks, so it cannot be the baseline. Give it without them.")
    layer = _last_layer(head_of(model))
    if layer is not None and len(layer.weight) == count:
        return model
    if hasattr(model, "reset_classifier"):
        model.reset_classifier(count)  # type: ignore[operator]
    elif layer is not None:
        for name, weight in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(weight.new_empty(count, *weight.shape[1:])))
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", count)
        layer.reset_parameters()
    if (layer := _last_layer(head_of(model))) is not None:
        for weight in layer.parameters():  # or its random answers would disturb the host in the first steps
            weight.data *= 0.01
    return model


def data_config(model: nn.Module, size: int | None, folders: ClassFolders) -> dict[str, Any]:
    """The keywords of timm's transforms. Small images are enlarged to twice their size at most, if the model allows."""
    config = timm.data.resolve_data_config({}, model=model)
    channels, own = input_channels(model), size or profile(model).input_shapes[0][-1]
    smaller = _STRIDE * math.ceil(2 * folders.typical_side() / _STRIDE)
    if channels != len(config["mean"]):
        config |= {key: (sum(config[key]) / len(config[key]),) * channels for key in ("mean", "std")}
    for side in [smaller, own] if size is None and smaller < own else [own]:
        try:
            with evaluating(model):
                found = logits_of(model(like_weights(torch.zeros(2, channels, side, side), model))).shape
        except (RuntimeError, AssertionError, ValueError) as error:
            if side == own:
                raise ValueError(
                    f"The model fails on images of {side} pixels ({error}). Give another --size."
                ) from error
        else:
            break
    if found != (2, len(folders.classes)):
        raise ValueError(f"The model must give a score for each of {len(folders.classes)} classes, not {found[1:]}.")
    return config | {"input_size": (channels, side, side)}


def choose(rows: Sequence[Result], validation_images: int) -> Result | None:
    """The best baseline on the validation images, unless a block is ahead there by more than a standard error."""
    able = [row for row in rows if row.file and _best_trial(row)]

    def accuracy(row: Result) -> float:
        return trial.score or 0.0 if (trial := _best_trial(row)) else 0.0

    def loss(row: Result) -> float:
        return trial.notes["loss"] if (trial := _best_trial(row)) else math.inf

    baseline = min((row for row in able if row.is_baseline), key=loss, default=None)
    needed = accuracy(baseline) if baseline else 0.0
    needed += math.sqrt(needed * (100 - needed) / validation_images)
    return max((row for row in able if accuracy(row) > needed), key=accuracy, default=baseline)


def _last_layer(head: nn.Module) -> nn.Linear | nn.Conv2d | None:
    return next((layer for layer in reversed(list(head.modules())) if isinstance(layer, nn.Linear | nn.Conv2d)), None)


def _best_trial(row: Result) -> Trial | None:
    """By the validation loss, which a few hundred images measure more steadily than accuracy."""
    finished = [trial for trial in row.search if trial.score is not None]
    return min(finished, key=lambda trial: trial.notes["loss"], default=None)


def _search(
    study: Study,
    rows: Sequence[Result],
    parts: Sequence[str],
    recipe: Recipe,
    folders: ClassFolders,
    trainer: Trainer,
    pretrained: bool,
    seed: int,
) -> None:
    """Each row searches the rate of the parameters that it adds to a simpler row, and keeps that row's rates."""

    def work(model: nn.Module, trial: Trial) -> float:
        trainer.fit(model, folders.search.training, trial.settings["rates"], trial.seed)
        accuracy, trial.notes["loss"] = trainer.score(model, folders.search.scoring)
        return accuracy

    def plan(row: Result, own: Sequence[str], kept: dict[str, float]) -> list[Trial]:
        settings = [{"lr": lr, "rates": kept | dict.fromkeys(own, lr), "images": "validation"} for lr in recipe.lr]
        row.search = [] if row.error else [Trial(row.candidate, seed, each) for each in settings]
        return row.search

    baselines, candidates = rows[: len(parts)], rows[len(parts) :]
    if not pretrained:
        study.run([trial for row in rows for trial in plan(row, [*PARTS, BLOCKS], {})], work, "Search")
        return
    kept: dict[str, float] = {}
    with_blocks: dict[str, float] = {}
    for row, part in zip(baselines, parts, strict=True):
        study.run(plan(row, [part], kept), work, f"Search for {part}")
        kept = best.settings["rates"] if (best := _best_trial(row)) else kept
        if PARTS.index(part) <= PARTS.index(recipe.train):
            with_blocks = kept
    study.run([trial for row in candidates for trial in plan(row, [BLOCKS], with_blocks)], work, "Search for blocks")


def _train(study: Study, rows: Sequence[Result], folders: ClassFolders, trainer: Trainer, seeds: Sequence[int]) -> None:
    """Train each row at its best rates, and keep its first seed's model."""

    def file(trial: Trial) -> Path:
        assert study.store
        path = study.store.file("models", trial.key(), ".safetensors")
        return path.with_stem(re.sub(r"[^\w.=+]+", "-", trial.candidate.name)[:80] + f"-{path.stem[:8]}")

    def work(model: nn.Module, trial: Trial) -> float:
        trainer.fit(model, folders.final.training, trial.settings["rates"], trial.seed)
        accuracy, trial.notes["loss"] = trainer.score(model, folders.final.scoring)
        if trial.seed == seeds[0]:
            file(trial).parent.mkdir(parents=True, exist_ok=True)
            _save(model, file(trial))
        return accuracy

    for row in rows:
        if best := _best_trial(row):
            row.plan(seeds, **best.settings | {"images": "test"})
        elif row.search:
            row.error = f"Every learning rate failed: {row.search[0].error}"
    trials = [trial for row in rows for trial in row.trials]
    study.run(trials, work, is_kept=lambda trial: trial.seed != seeds[0] or file(trial).exists())
    for row in rows:
        row.file = file(row.trials[0]) if seeds[0] in row.scores else None


def _save(model: nn.Module, path: Path) -> None:
    """A baseline's file has no sites, and `attnzoo.load` opens it all the same."""
    if injected(model):
        persistence.save(model, path)
        return
    state = model.state_dict()
    description = {"host": type(model).__name__, "host_shapes": storage.shapes(state), "attention_only": False}
    storage.write(path, "injection", description | {"sites": []}, state)


def _keep(source: Path, target: Path, about: dict[str, Any]) -> None:
    if source.exists():  # machines that share no folder have only the models that they trained
        with storage.atomic(target) as temporary:
            shutil.copyfile(source, temporary)
        storage.write_text(target.with_suffix(".json"), to_json(about))
