"""Compare blocks in an image classifier, against strong baselines."""

import dataclasses
import math
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import nn

from attnzoo.comparing.candidates import Candidate
from attnzoo.comparing.class_folders import ClassFolders, read_class_folders
from attnzoo.comparing.classifier_hosts import BLOCKS, PARTS, data_config, parameter_groups, with_classes
from attnzoo.comparing.comparison import Comparison, Metric, Result
from attnzoo.comparing.costs import Metering
from attnzoo.comparing.finetuning import Recipe, Trainer
from attnzoo.comparing.hosts import Hosts
from attnzoo.comparing.study import Study
from attnzoo.comparing.trials import Settings, Trial
from attnzoo.injection import persistence
from attnzoo.utils import storage
from attnzoo.utils.processes import Processes
from attnzoo.utils.tables import to_json

_ACCURACY = Metric("accuracy", "Accuracy", decimals=1)
_BASELINES = {"head": "head only", "norms": "head and norms", "everything": "everything"}
# At its default R, REMA costs several times as much as a classifier.
_CEILING = {"macs": 0.25}


def compare_classifiers(
    build: Callable[[], nn.Module],
    candidates: Sequence[Candidate],
    data: storage.StrPath,
    *,
    pretrained: bool,
    seeds: Sequence[int],
    settings: Mapping[str, object],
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
    given = metering.example_input if isinstance(metering.example_input, Sequence) else ()
    size = recipe.size or (given[-1] if given else None)
    config = data_config(hosts.plain(), size, folders)
    recipe = recipe.resolve(len(folders.final.training), config["input_size"][-1], processes.device)
    shape = given or (1, *config["input_size"])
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
        settings = [Settings(lr=lr, rates=kept | dict.fromkeys(own, lr), images="validation") for lr in recipe.lr]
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
            storage.write(file(trial), "injection", *persistence.pack(model))
        return accuracy

    for row in rows:
        if best := _best_trial(row):
            row.plan(seeds, {**best.settings, "images": "test"})
        elif row.search:
            row.error = f"Every learning rate failed: {row.search[0].error}"
    trials = [trial for row in rows for trial in row.trials]
    study.run(trials, work, is_kept=lambda trial: trial.seed != seeds[0] or file(trial).exists())
    for row in rows:
        row.file = file(row.trials[0]) if seeds[0] in row.scores else None


def _keep(source: Path, target: Path, about: Mapping[str, object]) -> None:
    if source.exists():  # machines that share no folder have only the models that they trained
        with storage.atomic(target) as temporary:
            shutil.copyfile(source, temporary)
        storage.write_text(target.with_suffix(".json"), to_json(about))
