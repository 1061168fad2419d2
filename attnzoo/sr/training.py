"""Set up a training run, on one process or many."""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from attnzoo.injecting import inject as inject_block
from attnzoo.registry import BlockSpec
from attnzoo.sr import checkpoints, version_1
from attnzoo.sr.models import create_model, default_recipe, list_models
from attnzoo.sr.recipes import RECIPES, Recipe
from attnzoo.sr.run import RULES, Run, TrainingResult
from attnzoo.sr.run_folder import RunFolder
from attnzoo.sr.run_state import RunState
from attnzoo.sr.splits import Folders, file_digest, split
from attnzoo.sr.upscalers import as_upscaler
from attnzoo.utils import storage
from attnzoo.utils.messages import import_extra, unknown
from attnzoo.utils.processes import Processes


def train(
    name: storage.StrPath | nn.Module,
    data: storage.StrPath,
    out: storage.StrPath | None = None,
    *,
    model_options: dict[str, Any] | None = None,
    inject: BlockSpec | None = None,
    inject_options: dict[str, Any] | None = None,
    recipe: str | Recipe | None = None,
    low_res: storage.StrPath | None = None,
    val: storage.StrPath | None = None,
    val_low_res: storage.StrPath | None = None,
    resume: bool = False,
    device: str | None = None,
    workers: int | None = None,
    progress: bool = True,
    **settings: object,
) -> TrainingResult:
    """Train a network on the images in `data`.

    Args:
        name: One of our networks, built with `model_options`; a checkpoint that `load_model` opens; or any
            module that enlarges RGB in [0, 1], which is trained in place.
        data: A folder of high-resolution images, or "demo" for a first try.
        out: The run's folder, which must be new or empty. The default is a new one under runs/.
        model_options: Keywords of `create_model`. Other networks take only `scale`.
        inject: A block to inject first.
        inject_options: Keywords of `attnzoo.inject`.
        recipe: "rema", "gran", "quick", "finetune" or a `Recipe`. The default is our network's own, or "finetune".
        low_res: A folder of ready-made low-resolution images. Without it they are made as MATLAB would.
        val: Validation images. Without them, every twentieth image (ten at most) is held out.
        val_low_res: As `low_res`, for `val`.
        resume: Go on from `out`'s last checkpoint. All else must be as it was.
        device: Where to train. The default is the best available.
        workers: Loading processes. The default is none on the CPU and 4 on a GPU.
        progress: Whether to show a bar and each validation's scores.
        **settings: Fields of the recipe to change, such as `steps=500`.

    Returns:
        The paths of the `best` and `last` checkpoints, and the best one's `best_step`, `psnr` and `ssim`.
    """
    options, is_new = model_options or {}, isinstance(name, str) and name in list_models()
    if inject_options and inject is None:
        raise ValueError("inject_options describe an injection. Name its block with inject=.")
    if resume and out is None:
        raise ValueError("Resuming needs the run's folder. Pass --out.")
    build, config = _builder(name, options, is_new)
    chosen = recipe or (default_recipe(str(name), options.get("small", False)) if is_new else "finetune")
    if not isinstance(chosen, Recipe) and chosen not in RECIPES:
        raise ValueError(unknown("recipe", chosen, RECIPES))
    plan, scale = (chosen if isinstance(chosen, Recipe) else RECIPES[chosen]).override(**settings), config["scale"]
    import_extra("tensorboard", "sr")
    processes = Processes(device)
    _check_machine(plan, processes)
    label = config.get("name") or config.get("architecture") or config["module"]
    folder = RunFolder.unused(re.sub(r"\W", "_", label) + f"-x{scale}") if out is None else RunFolder(out)
    folder.check(resume)
    rules = _rules(folder)
    if rules == 1:
        plan = plan.override(protocol=version_1.protocol(plan.protocol))
    with processes.on_device():
        images = split(Folders(data, low_res, val, val_low_res), scale, plan.protocol, rules, processes)
        plan = plan.resolve(len(images.training), scale)
        start = None if is_new or not isinstance(name, str | Path) else file_digest(Path(name))
        torch.manual_seed(plan.seed)
        network = build()
        if inject is not None:
            inject_block(network, inject, **inject_options or {})
        state = RunState(
            step=0,
            best=None,
            scaler=None,
            rules=rules,
            recipe=dataclasses.asdict(plan),
            start=start,
            data=images.fingerprint(processes, progress),
        )
        processes.wait()  # until all have seen the folder as it was
        with folder.claimed(resume) if processes.is_main else contextlib.nullcontext():
            run = Run(network, config, state, images, folder, processes, progress)
            return run.finish((0 if processes.device.type == "cpu" else 4) if workers is None else workers, not is_new)


def _builder(
    name: storage.StrPath | nn.Module, options: dict[str, Any], is_new: bool
) -> tuple[Callable[[], nn.Module], dict[str, Any]]:
    """What gives the network, once the seed is set, and the network's description."""
    if is_new:
        with torch.device("meta"):
            config = checkpoints.describe(create_model(str(name), **options))
        return lambda: create_model(**config), config
    if unfit := options.keys() - {"scale"}:
        raise ValueError(
            f"{', '.join(sorted(unfit))}: only for {', '.join(list_models())}. To add attention to another network, "
            "use --inject."
        )
    if isinstance(name, str) and not Path(name).suffix and not Path(name).exists():
        raise ValueError(f"{unknown('network', name, list_models())} Or give a checkpoint.")
    model = checkpoints.load_model(name) if isinstance(name, str | Path) else name
    network = as_upscaler(model, options.get("scale"))[0]
    return lambda: network, checkpoints.describe(network)


def _rules(folder: RunFolder) -> int:
    if not folder.last.exists():
        return RULES
    with storage.understanding(folder.last):
        return version_1.migrate(storage.describe(folder.last, "sr"))["training"]["rules"]


def _check_machine(recipe: Recipe, processes: Processes) -> None:
    if recipe.precision == "fp16" and processes.device.type == "cpu":
        raise ValueError("precision=fp16 needs a GPU. On the CPU use fp32 or bf16.")
    if recipe.batch_size % processes.count:
        raise ValueError(
            f"{processes.count} processes cannot share a batch of {recipe.batch_size}. "
            f"Set batch_size to a multiple of {processes.count}."
        )
