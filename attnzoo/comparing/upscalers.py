"""Compare blocks in a super-resolution network."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from attnzoo import sr
from attnzoo.comparing.candidates import Candidate
from attnzoo.comparing.comparison import Comparison, Metric
from attnzoo.comparing.costs import Metering
from attnzoo.comparing.hosts import Hosts
from attnzoo.comparing.study import Study
from attnzoo.comparing.trials import Trial
from attnzoo.sr.run import RULES
from attnzoo.sr.splits import Folders, split
from attnzoo.sr.upscalers import as_upscaler
from attnzoo.utils import storage
from attnzoo.utils.processes import Processes

_PSNR = Metric("psnr", "PSNR", decimals=2)


def own_network(name: str, options: Mapping[str, Any]) -> Hosts:
    """One of our networks, which are built around their blocks."""

    def rebuild(host: nn.Module, candidate: Candidate) -> nn.Module:
        keywords = {**options, **candidate.options, "attention": candidate.block}
        keywords.pop("example_input", None)
        is_weightless = next(host.parameters()).is_meta
        with torch.device("meta" if is_weightless else "cpu"):
            network = sr.create_model(name, **keywords)
        if not is_weightless:  # the blocks drew random numbers between the host's layers
            network.load_state_dict(host.state_dict(), strict=False)
        return network

    plain: dict[str, Any] = {**options, "attention": None}
    return Hosts(lambda: sr.create_model(name, **plain), rebuild)


def compare_upscalers(
    hosts: Hosts,
    candidates: Sequence[Candidate],
    data: storage.StrPath,
    *,
    recipe: sr.Recipe,
    seeds: Sequence[int],
    metering: Metering,
    processes: Processes,
    val: storage.StrPath | None = None,
    out: storage.StrPath | None = None,
) -> Comparison:
    """Train each row once a seed, and score it by its best validation PSNR."""
    scale = as_upscaler(hosts.plain())[1]
    images = split(Folders(data, None, val, None), scale, recipe.protocol, RULES, processes)
    study = Study(hosts, metering, processes)
    fixed = {name: value for name, value in dataclasses.asdict(recipe).items() if name != "seed"}
    study.keep_in(out, study.facts(**fixed, **{"the set of images": images.fingerprint(processes, progress=True)}))
    rows = study.measure(candidates)

    def work(model: nn.Module, trial: Trial) -> float:
        with tempfile.TemporaryDirectory() as folder:
            device = str(processes.device)
            return sr.train(
                model, data, folder, recipe=recipe, seed=trial.seed, val=val, device=device, progress=False
            ).psnr

    study.run([trial for row in rows for trial in row.plan(seeds)], work)
    return study.report(rows, _PSNR)
