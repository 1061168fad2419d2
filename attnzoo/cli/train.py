"""attnzoo train"""

import os
from pathlib import Path
from typing import Annotated

import typer

from attnzoo.cli import common
from attnzoo.cli.common import parse_options
from attnzoo.utils.tables import printable, to_json


def train(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NETWORK",
            help="rema_srnet, rema_srnet_m, gran, unet_sr, tiny_sr, a checkpoint, or package.module:factory.",
        ),
    ],
    data: Annotated[Path, typer.Option(metavar="DIR", help='High-resolution images, or "demo" for a first try.')],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder. Default: a new one in runs/.")
    ] = None,
    scale: common.Scale = None,
    attention: Annotated[str | None, typer.Option(metavar="BLOCK|none", help="Default: the network's own.")] = None,
    block: common.Inject = None,
    R: common.Ratio = None,
    budget: common.Budget = None,
    options: common.BlockOptions = None,
    targets: common.Targets = None,
    exclude: common.Exclude = None,
    where: common.Where = "branch",
    small: Annotated[bool, typer.Option("--small", help="Narrow the network to train in minutes.")] = False,
    model_options: common.ModelOptions = None,
    recipe: Annotated[
        str | None, typer.Option(metavar="rema|gran|quick|finetune", help="Default: our network's own, or finetune.")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="The length of the run.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Over all processes together.")] = None,
    lr: Annotated[float | None, typer.Option(help="The peak learning rate.")] = None,
    seed: Annotated[int | None, typer.Option(help="Sets the weights and the batches. Default: 0.")] = None,
    settings: common.Settings = None,
    low_res: common.LowRes = None,
    val: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a few held-out images.")] = None,
    val_low_res: Annotated[Path | None, typer.Option(metavar="DIR", help="As --low-res, for --val.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Add to the same command to go on.")] = False,
    device: common.Device = None,
    workers: Annotated[int | None, typer.Option(min=0, help="Loading processes. Default: 0, or 4 on a GPU.")] = None,
    as_json: common.Json = False,
) -> None:
    """Train a super-resolution network on a folder of images.

    Example: attnzoo train tiny_sr --data demo --scale 2 --steps 300 --out runs/first
    """
    import torch

    from attnzoo import sr
    from attnzoo.cli.injection import block_spec, injection, site_choice
    from attnzoo.cli.models import is_factory, open_model

    # R belongs to the injected block if there is one, and otherwise to the network's own.
    block_options = parse_options(options, R=R if block else None, budget=budget)
    own = {"scale": scale, "attention": attention, "R": None if block else R, "small": small or None}
    changes = parse_options(settings, steps=steps, batch_size=batch_size, lr=lr, seed=seed)
    network: str | torch.nn.Module = name
    if is_factory(name):
        torch.manual_seed(changes.get("seed", 0))
        network, model_options = open_model(name, model_options), None
    result = sr.train(
        network,
        data,
        out,
        model_options=parse_options(model_options, **own),
        inject=block and block_spec(block),
        inject_options=injection(block, site_choice(targets, exclude, where, None), block_options),
        recipe=recipe,
        resume=resume,
        device=device,
        workers=workers,
        low_res=low_res,
        val=val,
        val_low_res=val_low_res,
        **changes,
    )
    if os.environ.get("RANK", "0") == "0":
        summary = (
            f"{result.best}: step {result.best_step}, validation PSNR {result.psnr:.2f} dB, SSIM {result.ssim:.4f}"
        )
        print(to_json(vars(result)) if as_json else printable(summary))
