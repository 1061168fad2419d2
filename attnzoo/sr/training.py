"""Train a network, on one process or many."""

import contextlib
import dataclasses
import hashlib
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnzoo import storage
from attnzoo.messages import import_extra, unknown
from attnzoo.progress import progress_bar
from attnzoo.sr import checkpoints
from attnzoo.sr.data import Batches
from attnzoo.sr.evaluation import load_for_scoring, score_pair
from attnzoo.sr.models import Network, create_model, default_recipe
from attnzoo.sr.pairs import Pair, find_pairs
from attnzoo.sr.processes import Processes
from attnzoo.sr.recipes import RECIPES, Recipe
from attnzoo.sr.run_folder import RunFolder
from attnzoo.tables import printable

_MOST_HELD_OUT = 10


@dataclass(frozen=True)
class TrainingResult:
    """Where the checkpoints are, and the best one's validation scores."""

    best: Path
    last: Path
    steps: int
    best_step: int
    psnr: float
    ssim: float


def train(
    name: str,
    data: storage.StrPath,
    out: storage.StrPath | None = None,
    *,
    model_options: dict[str, Any] | None = None,
    recipe: str | Recipe | None = None,
    low_res: storage.StrPath | None = None,
    val: storage.StrPath | None = None,
    val_low_res: storage.StrPath | None = None,
    resume: bool = False,
    device: str | None = None,
    workers: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> TrainingResult:
    """Train the network `create_model(name, **model_options)` on the images in `data`.

    Args:
        out: The run's folder, which must be new or empty. The default is a new one under runs/.
        recipe: "rema", "gran", "quick" or a `Recipe`. The default is the network's own.
        low_res: A folder of ready-made low-resolution twins. Without it they are made as MATLAB would.
        val: Validation images. Without them, every twentieth image (ten at most) is held out.
        resume: Go on from `out`'s last checkpoint. All else must be as it was.
        workers: Loading processes. The default is none on the CPU and 4 on a GPU.
        **settings: Fields of the recipe to change, such as `steps=500`.
    """
    options = model_options or {}
    with torch.device("meta"):
        config = checkpoints.describe(create_model(name, **options))
    scale, chosen = config["scale"], recipe or default_recipe(name, options.get("small", False))
    if not isinstance(chosen, Recipe) and chosen not in RECIPES:
        raise ValueError(unknown("recipe", chosen, RECIPES))
    plan = (chosen if isinstance(chosen, Recipe) else RECIPES[chosen]).override(**settings)
    if resume and out is None:
        raise ValueError("Resuming needs the run's folder. Pass --out.")
    training_pairs, validation_pairs = _split(find_pairs(data, scale, low_res), val, val_low_res, scale)
    plan = plan.resolve(len(training_pairs), scale)
    processes = Processes(device)
    _autocast_type(processes.device, plan)
    import_extra("tensorboard", "sr")
    if plan.batch_size % processes.count:
        raise ValueError(
            f"{processes.count} processes cannot share a batch of {plan.batch_size}. "
            f"Set batch_size to a multiple of {processes.count}."
        )
    folder = RunFolder.unused(f"{name}-x{scale}") if out is None else RunFolder(out)
    folder.check(resume)
    processes.wait()  # until all have seen the folder as it was
    with processes.on_device(), folder.claimed(resume) if processes.is_main else contextlib.nullcontext():
        run = _Run(processes, folder, plan, config, training_pairs, validation_pairs, progress)
        return run.finish((0 if processes.device.type == "cpu" else 4) if workers is None else workers)


def _split(pairs: list[Pair], val: Any, val_low_res: Any, scale: int) -> tuple[list[Pair], list[Pair]]:
    if val is not None:
        return pairs, find_pairs(val, scale, val_low_res)
    if val_low_res is not None:
        raise ValueError("Low-resolution validation images need their high-resolution ones. Pass --val too.")
    if len(pairs) < 2:
        raise ValueError("One image cannot be split into training and validation. Add more, or pass --val.")
    held_out = pairs[:: max(20, math.ceil(len(pairs) / _MOST_HELD_OUT))]
    return [pair for pair in pairs if pair not in held_out], held_out


def _autocast_type(device: torch.device, recipe: Recipe) -> torch.dtype | None:
    if recipe.precision == "fp16" and device.type == "cpu":
        raise ValueError("precision=fp16 needs a GPU. On the CPU use fp32 or bf16.")
    automatic = torch.float16 if device.type == "cuda" else None
    return {"auto": automatic, "fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}[recipe.precision]


class _Run:
    def __init__(
        self,
        processes: Processes,
        folder: RunFolder,
        recipe: Recipe,
        config: dict[str, Any],
        training: list[Pair],
        validation: list[Pair],
        progress: bool,
    ) -> None:
        self.processes, self.folder, self.recipe = processes, folder, recipe
        self.progress = progress and processes.is_main
        rank, count, scale = processes.rank, processes.count, config["scale"]
        self.validation = validation
        for pair in validation:  # a bad file must not wait for the first validation
            load_for_scoring(pair, scale, recipe.protocol)
        self.batches = Batches(training, folder.cache, recipe, scale, range(rank, recipe.batch_size, count))
        self.state: dict[str, Any] = {"step": 0, "best": None, "scaler": None, "recipe": dataclasses.asdict(recipe)}
        self.state["data"] = _fingerprint(training + validation)
        torch.manual_seed(recipe.seed)
        self.network: Network = create_model(**config)
        moments = self._restore(config) if folder.last.exists() else {}
        self.model = processes.replicate(self.network.train(), all_used=True)
        self.adam = torch.optim.Adam(self.network.parameters(), recipe.lr, eps=recipe.eps, fused=True)
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in moments.items():
            index, _, part = key.partition(".")
            state.setdefault(int(index), {})[part] = tensor
        self.adam.load_state_dict({**self.adam.state_dict(), "state": state})
        self.autocast = _autocast_type(processes.device, recipe)
        self.scaler = torch.GradScaler(processes.device.type, enabled=self.autocast == torch.float16)
        if self.state["scaler"]:
            self.scaler.load_state_dict(self.state["scaler"])

    def finish(self, workers: int) -> TrainingResult:
        processes, steps = self.processes, self.recipe.steps or 0
        if self.state["step"] < steps:
            self._prepare()
            self._loop(steps, workers)
        processes.wait()
        if processes.is_main:
            self.folder.drop_cache()
        best = self.state["best"]
        return TrainingResult(self.folder.best, self.folder.last, steps, best["step"], best["psnr"], best["ssim"])

    def _restore(self, config: dict[str, Any]) -> dict[str, Tensor]:
        self.network, saved, moments = checkpoints.read(self.folder.last)
        with storage.understanding(self.folder.last):
            before = {**self.network.config, **saved["recipe"], "the set of images": saved["data"]}
        now = json.loads(json.dumps({**config, **self.state["recipe"], "the set of images": self.state["data"]}))
        for key in now | before:
            if before.get(key) != now.get(key):
                raise ValueError(
                    f"Cannot resume {self.folder.path}: {key} was {before.get(key)} and is now {now.get(key)}. "
                    "Repeat the first command with --resume added, or start a new run."
                )
        self.state = saved
        return moments

    def _prepare(self) -> None:
        is_new = not self.folder.last.exists()
        self.processes.wait()
        if is_new:
            self._save_last()  # from here on the folder is a run, whenever it is killed
        try:
            self.batches.prepare(self.processes, self.progress)
        except ValueError:
            if (
                self.state["step"] == 0 and self.processes.is_main
            ):  # nothing is lost, and the mended data can start afresh
                self.folder.drop_cache()
                self.folder.last.unlink(missing_ok=True)
            raise

    def _loop(self, steps: int, workers: int) -> None:
        first, every = self.state["step"], self.recipe.validate_steps or steps
        on_gpu = self.processes.device.type == "cuda"
        loader = torch.utils.data.DataLoader(
            self.batches, batch_size=None, sampler=range(first, steps), num_workers=workers, pin_memory=on_gpu
        )
        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(progress_bar(self.progress))
            task = bar.add_task("Training", total=steps, completed=first)
            log = None
            if self.processes.is_main:
                writer = import_extra("torch.utils.tensorboard", "sr").SummaryWriter
                log = stack.enter_context(writer(self.folder.logs, purge_step=first + 1))
            losses = []
            for step, (low, high) in enumerate(loader, first):
                losses.append(self._step(step, low, high))
                self.state["step"] = done = step + 1
                bar.update(task, advance=1, description=f"Training, loss {losses[-1]:.4f}")
                if done % every == 0 or done == steps:
                    figures = {"loss": sum(losses) / len(losses), **self._validate_and_save()}
                    losses.clear()
                    if log is not None:
                        for key, value in {**figures, "lr": self.recipe.rate(step)}.items():
                            log.add_scalar(key, value, done)
                        log.flush()
                    if self.progress:
                        shown = ", ".join(f"{key} {value:.4f}" for key, value in figures.items())
                        print(printable(f"{self.folder.path}: step {done} of {steps}, {shown}"), file=sys.stderr)

    def _step(self, step: int, low: Tensor, high: Tensor) -> float:
        processes = self.processes
        # A user's block may draw random numbers, which must not depend on where a run resumed.
        torch.manual_seed(hash((self.recipe.seed, step, processes.rank)) % 2**63)
        low, high = (batch.to(processes.device, non_blocking=True) / 255 for batch in (low, high))
        for group in self.adam.param_groups:
            group["lr"] = self.recipe.rate(step)
        with torch.autocast(processes.device.type, self.autocast) if self.autocast else contextlib.nullcontext():
            result = self.model(low)
        loss = (F.l1_loss if self.recipe.loss == "l1" else F.mse_loss)(result.float(), high)
        value = processes.mean(loss)
        if not math.isfinite(value):
            raise self._diverged(f"The loss is {value} at step {step + 1}")
        self.scaler.scale(loss).backward()
        self.scaler.step(self.adam)
        self.scaler.update()
        self.adam.zero_grad()
        return value

    def _validate_and_save(self) -> dict[str, float]:
        processes, protocol = self.processes, self.recipe.protocol

        def score(pair: Pair) -> tuple[float, float]:
            try:
                return score_pair(self.network, load_for_scoring(pair, self.network.scale, protocol), protocol)
            except FloatingPointError:
                return math.nan, math.nan

        psnr, ssim = torch.tensor(processes.map(score, self.validation)).mean(0).tolist()
        if math.isnan(psnr) or not all(parameter.isfinite().all() for parameter in self.network.parameters()):
            raise self._diverged(f"The network is no longer finite at step {self.state['step']}")
        merit = psnr + ssim * (self.recipe.best_by == "psnr+ssim")
        if self.state["best"] is None or merit > self.state["best"]["merit"]:
            self.state["best"] = {"step": self.state["step"], "psnr": psnr, "ssim": ssim, "merit": merit}
            if processes.is_main:  # before `last`, so that a resumed run writes it again
                checkpoints.write(self.network, self.folder.best, self.state, {})
        self._save_last()
        return {"psnr": psnr, "ssim": ssim}

    def _save_last(self) -> None:
        if self.processes.is_main:
            self.state["scaler"] = self.scaler.state_dict() or None
            parts = self.adam.state_dict()["state"]
            moments = {f"{index}.{part}": tensor for index in parts for part, tensor in parts[index].items()}
            checkpoints.write(self.network, self.folder.last, self.state, moments)

    def _diverged(self, problem: str) -> FloatingPointError:
        return FloatingPointError(
            f"{problem}. {self.folder.last} holds the last good state. Start again with a lower lr."
        )


def _fingerprint(pairs: list[Pair]) -> str:
    files = [(path.name, path.stat().st_size) for pair in pairs for path in (pair.high, pair.low) if path]
    return hashlib.sha256(repr(files).encode()).hexdigest()[:12]
