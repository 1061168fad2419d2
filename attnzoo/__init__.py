"""Fast attention blocks for PyTorch, added to any residual network in one line."""

import importlib
from typing import TYPE_CHECKING, Any

from attnzoo.integrations.patching import follow_imports as _follow_imports

__version__ = "0.2.0"

# Names load on first use, so that the command line answers without waiting for torch.
_EXPORTS = {
    "blocks": "BAM CA CBAM CSAM RCAM REMA RSAM SE Block Ghost BottleneckAM ECA SimAM PA ESA CCA Triplet EMA GC LKA",
    "blocks.stack": "Stack",
    "injection.reasons": "Reason",
    "ops.selection": "backend",
    "registry": "create list_blocks register",
    "injection.inject": "SkippedSitesWarning",
    "injecting": "inject",
    "injection.sites": "Site find_sites",
    "injection.lifecycle": "disabled eject freeze_host injected unfreeze_host",
    "injection.persistence": "load save",
    "injection.ghostify": "ghostify",
    "comparing.api": "compare",
    "comparing.candidates": "Candidate",
    "comparing.comparison": "Comparison",
    "profiling.count": "profile",
    "profiling.cost": "Profile",
    "profiling.benchmark": "benchmark",
    "profiling.timings": "Timings",
    "maps.recording": "attention_maps",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from attnzoo.blocks import *  # noqa: F403
    from attnzoo.blocks.stack import Stack as Stack
    from attnzoo.comparing.api import compare as compare
    from attnzoo.comparing.candidates import Candidate as Candidate
    from attnzoo.comparing.comparison import Comparison as Comparison
    from attnzoo.injecting import inject as inject
    from attnzoo.injection.ghostify import ghostify as ghostify
    from attnzoo.injection.inject import SkippedSitesWarning as SkippedSitesWarning
    from attnzoo.injection.lifecycle import disabled as disabled
    from attnzoo.injection.lifecycle import eject as eject
    from attnzoo.injection.lifecycle import freeze_host as freeze_host
    from attnzoo.injection.lifecycle import injected as injected
    from attnzoo.injection.lifecycle import unfreeze_host as unfreeze_host
    from attnzoo.injection.persistence import load as load
    from attnzoo.injection.persistence import save as save
    from attnzoo.injection.reasons import Reason as Reason
    from attnzoo.injection.sites import Site as Site
    from attnzoo.injection.sites import find_sites as find_sites
    from attnzoo.maps.recording import attention_maps as attention_maps
    from attnzoo.ops.selection import backend as backend
    from attnzoo.profiling.benchmark import benchmark as benchmark
    from attnzoo.profiling.cost import Profile as Profile
    from attnzoo.profiling.count import profile as profile
    from attnzoo.profiling.timings import Timings as Timings
    from attnzoo.registry import create as create
    from attnzoo.registry import list_blocks as list_blocks
    from attnzoo.registry import register as register


def __getattr__(name: str) -> Any:
    if name == "sr":
        return importlib.import_module("attnzoo.sr")
    if name not in _HOMES:
        raise AttributeError(f"module 'attnzoo' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"attnzoo.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", "sr"]


_follow_imports()
