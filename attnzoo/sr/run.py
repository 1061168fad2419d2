"""The steps, validations and checkpoints of one training run."""

import contextlib
import json
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.sr import checkpoints, version_1
from attnzoo.sr.data import Batches
from attnzoo.sr.evaluation import means, score_pair
from attnzoo.sr.recipes import Recipe
from attnzoo.sr.run_folder import RunFolder
from attnzoo.sr.run_state import Best, RunState
from attnzoo.sr.splits import Split
from attnzoo.utils import storage
from attnzoo.utils.messages import import_extra
from attnzoo.utils.processes import Processes
from attnzoo.utils.progress import progress_bar
from attnzoo.utils.tables import printable

RULES = 2
"""How a run finds, reads and scores its images. A run keeps the rules that it began with."""

_PRECISIONS = {"fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class TrainingResult:
    """Where the checkpoints are, and the best one's validation scores."""

    best: Path
    last: Path
    steps: int
    best_step: int
    psnr: float
    ssim: float


class Run:
    def __init__(
        self,
        network: nn.Module,
        config: dict[str, Any],
        state: RunState,
        images: Split,
        folder: RunFolder,
        processes: Processes,
        progress: bool,
    ) -> None:
        self.network, self.config, self.state, self.images = network, config, state, images
        self.folder, self.processes, self.progress = folder, processes, progress and processes.is_main
        self.recipe = recipe = Recipe(**state["recipe"])
        share = range(processes.rank, recipe.batch_size, processes.count)
        self.batches = Batches(images.training, folder.cache, recipe, config["scale"], share)
        moments = self._restore() if folder.last.exists() else {}
        self.model = processes.replicate(network.train(), all_used="name" in config)
        self.adam = torch.optim.Adam(self.network.parameters(), recipe.lr, eps=recipe.eps, fused=True)
        by_index: dict[int, dict[str, Tensor]] = {}
        for key, tensor in moments.items():
            index, _, part = key.partition(".")
            by_index.setdefault(int(index), {})[part] = tensor
        self.adam.load_state_dict({**self.adam.state_dict(), "state": by_index})
        half_is_safe = processes.device.type == "cuda" and getattr(network, "supports_half", True)
        self.autocast = _PRECISIONS.get(recipe.precision, torch.float16 if half_is_safe else None)
        self.scaler = torch.GradScaler(processes.device.type, enabled=self.autocast == torch.float16)
        if self.state["scaler"]:
            self.scaler.load_state_dict(self.state["scaler"])

    def finish(self, workers: int, is_trained: bool) -> TrainingResult:
        """Train to the end. A network that `is_trained` is validated first, so that the best is never worse."""
        processes, steps = self.processes, self.recipe.steps or 0
        if self.state["step"] < steps:
            self._prepare()
            self._loop(steps, workers, is_trained)
        processes.wait()
        if processes.is_main:
            self.folder.drop_cache()
        best = self.state["best"]
        assert best is not None
        return TrainingResult(self.folder.best, self.folder.last, steps, best["step"], best["psnr"], best["ssim"])

    def _restore(self) -> dict[str, Tensor]:
        description, weights, moments = checkpoints.read_parts(self.folder.last)
        with storage.understanding(self.folder.last):
            saved: RunState = description["training"]
            before = _identity(description["model"], description["injection"], saved)
        now = _identity(self.config, checkpoints.pack(self.network)[0], self.state)
        if saved["data"] is None:
            before["the set of images"] = saved.pop("names_and_sizes")
            now["the set of images"] = version_1.names_and_sizes(self.images.training + self.images.validation)
        changes = [
            f"{key} was {before.get(key)} and is now {now.get(key)}" if key != "injection" else "the injection differs"
            for key in now | before
            if before.get(key) != now.get(key)
        ]
        mismatch = storage.mismatch(storage.shapes(weights), storage.shapes(checkpoints.pack(self.network)[1]))
        if changes or mismatch:
            raise ValueError(
                f"Cannot resume {self.folder.path}: {changes[0] if changes else mismatch}. "
                "Repeat the first command with --resume added, or start a new run."
            )
        self.network.load_state_dict(weights)
        self.state = {**saved, "data": self.state["data"]}
        return moments

    def _prepare(self) -> None:
        is_new = not self.folder.last.exists()
        self.processes.wait()
        if is_new:
            self._save_last()  # from here on the folder is a run, whenever it is killed
        try:
            self.batches.prepare(self.processes, self.progress)
        except ValueError:
            # Nothing is lost, and the mended data can start afresh.
            if self.state["step"] == 0 and self.processes.is_main:
                self.folder.drop_cache()
                self.folder.last.unlink(missing_ok=True)
            raise

    def _loop(self, steps: int, workers: int, is_trained: bool) -> None:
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

            def validate(**figures: float) -> None:
                figures |= self._validate_and_save()
                done = self.state["step"]
                if log is not None:
                    for key, value in {**figures, "lr": self.recipe.rate(max(done - 1, 0))}.items():
                        log.add_scalar(key, value, done)
                    log.flush()
                if self.progress:
                    shown = ", ".join(f"{key} {value:.4f}" for key, value in figures.items())
                    print(printable(f"{self.folder.path}: step {done} of {steps}, {shown}"), file=sys.stderr)

            if is_trained and self.state["best"] is None:
                validate()
            losses = []
            for step, (low, high) in enumerate(loader, first):
                losses.append(self._step(step, low, high))
                self.state["step"] = done = step + 1
                bar.update(task, advance=1, description=f"Training, loss {losses[-1]:.4f}")
                if done % every == 0 or done == steps:
                    validate(loss=sum(losses) / len(losses))
                    losses.clear()

    def _step(self, step: int, low: Tensor, high: Tensor) -> float:
        processes = self.processes
        # A user's block may draw random numbers, which must not depend on where a run resumed.
        torch.manual_seed(hash((self.recipe.seed, step, processes.rank)) % 2**63)
        low, high = (batch.to(processes.device, non_blocking=True) for batch in (low, high))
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

        try:
            rows = processes.map(
                lambda pair: score_pair(self.network, pair, protocol, self.config["scale"]), self.images.validation
            )
            psnr, ssim = means(rows)
        except FloatingPointError:
            psnr = ssim = math.nan
        if math.isnan(psnr) or not all(parameter.isfinite().all() for parameter in self.network.parameters()):
            raise self._diverged(f"The network is no longer finite at step {self.state['step']}")
        merit = psnr + ssim * (self.recipe.best_by == "psnr+ssim")
        if self.state["best"] is None or merit > self.state["best"]["merit"]:
            self.state["best"] = Best(step=self.state["step"], psnr=psnr, ssim=ssim, merit=merit)
            if processes.is_main:  # before `last`, so that a resumed run writes it again
                checkpoints.write(self.network, self.folder.best, self.config, self.state, {})
        self._save_last()
        return {"psnr": psnr, "ssim": ssim}

    def _save_last(self) -> None:
        if self.processes.is_main:
            self.state["scaler"] = self.scaler.state_dict() or None
            parts = self.adam.state_dict()["state"]
            moments = {f"{index}.{part}": tensor for index in parts for part, tensor in parts[index].items()}
            checkpoints.write(self.network, self.folder.last, self.config, self.state, moments)

    def _diverged(self, problem: str) -> FloatingPointError:
        return FloatingPointError(
            f"{problem}. {self.folder.last} holds the last good state. Start again with a lower lr."
        )


def _identity(
    config: Mapping[str, object], injection: Mapping[str, object] | None, state: RunState
) -> dict[str, object]:
    """All that must not change in a run, as it reads from a file."""
    facts = {**config, "injection": injection and injection["sites"], **state["recipe"]}
    facts |= {"the starting checkpoint": state["start"], "the set of images": state["data"]}
    return json.loads(json.dumps(facts, default=lambda number: number.item()))
