"""Training settings, and the papers' as presets."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from attnzoo.blocks.options import flag, one_of, positive_int, positive_number
from attnzoo.sr.metrics import PROTOCOLS
from attnzoo.utils.messages import check_settings

_CHOICES = {
    "crop": ("random", "center"),
    "loss": ("l1", "l2"),
    "protocol": PROTOCOLS,
    "best_by": ("psnr", "psnr+ssim"),
    "precision": ("auto", "fp32", "fp16", "bf16"),
}
# Each pair says one thing in two units, so setting one clears the other.
_ALTERNATIVES = [
    ("steps", "epochs"),
    ("patch", "output_patch"),
    ("halve_steps", "halve_epochs"),
    ("validate_steps", "validate_epochs"),
]


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a run's result, besides the network and the data. The optimiser is Adam.

    Set one of each pair: `steps` or `epochs`, `patch` or `output_patch`, `validate_steps` or `validate_epochs`.
    """

    steps: int | None = None
    epochs: int | None = None
    """An epoch takes one patch from each image."""
    batch_size: int = 16
    """Over all processes together."""
    patch: int | None = None
    """A patch's side in input pixels."""
    output_patch: int | None = None
    """A patch's side in output pixels."""
    crop: str = "random"
    """Where a patch is taken: "random" or "center"."""
    augment: bool = True
    """Flips and quarter turns."""
    loss: str = "l1"
    """Either "l1" or "l2"."""
    lr: float = 1e-4
    """The peak learning rate."""
    eps: float = 1e-8
    """Adam's epsilon."""
    halve_steps: int | None = None
    """The rate halves after this many steps, again and again."""
    halve_epochs: int | None = None
    """With neither, the rate warms up over the first 5% of the run and falls along a cosine."""
    validate_steps: int | None = None
    validate_epochs: int | None = None
    """Checkpoints are written as often."""
    protocol: str = "y"
    """How validation is scored, as in `evaluate`."""
    best_by: str = "psnr"
    """What picks the best checkpoint: "psnr" or "psnr+ssim"."""
    precision: str = "auto"
    """"auto" is fp16 autocast on CUDA, if the network can take it, and otherwise fp32."""
    seed: int = 0
    """Sets the first weights and the batches."""

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            one_of(name, getattr(self, name), choices)
        for pair in _ALTERNATIVES:
            given = [positive_int(name, getattr(self, name)) for name in pair if getattr(self, name) is not None]
            if len(given) > 1 or not (given or "halve_steps" in pair):
                raise ValueError(f"Set exactly one of {pair[0]} and {pair[1]}.")
        positive_int("batch_size", self.batch_size)
        positive_number("lr", self.lr)
        positive_number("eps", self.eps)
        flag("augment", self.augment)
        if type(self.seed) is not int or self.seed < 0:
            raise ValueError(f"seed must be an integer of at least 0, got {self.seed!r}.")

    def override(self, **settings: object) -> "Recipe":
        """A copy with some settings changed."""
        check_settings(settings, vars(self))
        cleared: dict[str, Any] = {name: None for pair in _ALTERNATIVES if settings.keys() & set(pair) for name in pair}
        return dataclasses.replace(self, **{**cleared, **settings})

    def resolve(self, images: int, scale: int) -> "Recipe":
        """The same recipe in steps and input pixels."""
        epoch = math.ceil(images / self.batch_size)
        return self.override(
            steps=self.steps or epoch * (self.epochs or 0),
            patch=self.patch or max(1, (self.output_patch or 0) // scale),
            halve_steps=self.halve_steps or (self.halve_epochs and epoch * self.halve_epochs),
            validate_steps=self.validate_steps or epoch * (self.validate_epochs or 0),
        )

    def rate(self, step: int) -> float:
        """The learning rate of a resolved recipe at `step`, counted from 0."""
        assert self.steps is not None
        if self.halve_steps:
            return self.lr * 0.5 ** (step // self.halve_steps)
        return self.lr * min(1, (step + 1) / (0.05 * self.steps)) * (1 + math.cos(math.pi * step / self.steps)) / 2


RECIPES = {
    "rema": Recipe(
        epochs=300,
        batch_size=1,
        output_patch=256,
        crop="center",
        augment=False,
        eps=1e-6,
        halve_epochs=50,
        validate_epochs=1,
        protocol="rgb",
        best_by="psnr+ssim",
    ),
    # The GRAN paper gives no length.
    "gran": Recipe(steps=1_000_000, batch_size=12, patch=48, halve_steps=200_000, validate_steps=1000),
    "quick": Recipe(steps=2000, batch_size=8, patch=32, lr=2e-3, validate_steps=250),
    "finetune": Recipe(steps=2000, batch_size=8, patch=48, lr=1e-4, validate_steps=250),
}
"""The recipes by name: the two papers', one for a first try, and one for a trained network."""
