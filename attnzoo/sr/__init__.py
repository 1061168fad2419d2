"""Super-resolution: the papers' networks, and training, scoring and upscaling with them."""

from attnzoo.sr.checkpoints import load_model, save_model
from attnzoo.sr.evaluation import Scores, evaluate
from attnzoo.sr.models import Network, create_model, list_models
from attnzoo.sr.recipes import RECIPES, Recipe
from attnzoo.sr.resize import Bicubic, downscale
from attnzoo.sr.tiling import upscale
from attnzoo.sr.training import train
from attnzoo.sr.upscaling import upscale_files

__all__ = [
    "RECIPES",
    "Bicubic",
    "Network",
    "Recipe",
    "Scores",
    "create_model",
    "downscale",
    "evaluate",
    "list_models",
    "load_model",
    "save_model",
    "train",
    "upscale",
    "upscale_files",
]
