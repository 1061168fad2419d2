"""Train a classifier briefly, and score it."""

import copy
import dataclasses
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import timm.data
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from attnzoo.blocks.options import flag, one_of, positive_int, positive_number
from attnzoo.comparing.class_folders import Example
from attnzoo.comparing.classifier_hosts import PARTS, DataConfig, logits_of, parameter_groups
from attnzoo.injection.guard import hold_statistics
from attnzoo.sr import images
from attnzoo.sr.upscalers import like_weights
from attnzoo.utils.devices import free_bytes
from attnzoo.utils.messages import check_settings

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16}
_WARM_UP = 0.1
_FEWEST_STEPS = 125


@dataclass(frozen=True)
class Recipe:
    """What decides a classifier's score, besides the model and the images. The optimiser is AdamW."""

    steps: int | None = None
    """None for two passes over the training images, and at least 125."""
    batch_size: int = 32
    size: int | None = None
    """The input's side. None for the model's own, or less for small images."""
    lr: Sequence[float] = (1e-4, 1e-3, 1e-2)
    """The peak rates to search."""
    train: str = "norms"
    """How much of a pretrained host is trained along with a block."""
    frozen_statistics: bool = True
    """Whether a pretrained host's BatchNorm layers keep their running statistics."""
    flip: bool = True
    precision: str = "auto"
    """Of training. "auto" is bf16 autocast where the device computes in it, and otherwise fp32."""

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Recipe":
        """The checked recipe. `lr` may be one number."""
        check_settings(settings, vars(cls()))
        recipe = cls(**settings)
        one_of("train", recipe.train, PARTS)
        one_of("precision", recipe.precision, ("auto", *_PRECISIONS))
        for name in settings.keys() & {"steps", "batch_size", "size"}:
            positive_int(name, settings[name])
        for name in ("frozen_statistics", "flip"):
            flag(name, getattr(recipe, name))
        rates = recipe.lr if isinstance(recipe.lr, list | tuple) and recipe.lr else [recipe.lr]
        return dataclasses.replace(recipe, lr=sorted({positive_number("lr", rate) for rate in rates}))

    def resolve(self, examples: int, size: int, device: torch.device) -> "Recipe":
        """The same recipe with nothing left open."""
        return dataclasses.replace(
            self,
            steps=self.steps or max(_FEWEST_STEPS, math.ceil(2 * examples / self.batch_size)),
            size=size,
            precision=self.precision if self.precision != "auto" else "bf16" if _has_bf16(device) else "fp32",
        )


class Scores(NamedTuple):
    accuracy: float
    """In percent."""
    loss: float


class Trainer:
    """Trains and scores variants of `host` by one resolved recipe."""

    def __init__(self, host: nn.Module, recipe: Recipe, config: DataConfig, device: torch.device) -> None:
        self._recipe, self._device = recipe, device
        self._format = _fastest_format(host, config["input_size"])
        self._mode = "L" if config["input_size"][0] == 1 else "RGB"
        self._plain = timm.data.create_transform(**config)
        # Mild crops, since a short run cannot make up for strong ones.
        self._augmented = timm.data.create_transform(
            **config, is_training=True, scale=(0.9, 1.0), ratio=(0.95, 1.05), hflip=0.5 * recipe.flip, color_jitter=0
        )
        self._longest_kept = 2 * max(config["input_size"][1:])
        self._decoded: dict[str, Image.Image] = {}
        self._room = free_bytes(torch.device("cpu")) / 8

    def fit(self, model: nn.Module, examples: Sequence[Example], rates: Mapping[str, float], seed: int) -> None:
        """Train the parameter groups that have a rate, in place."""
        steps = self._recipe.steps or 0
        model.to(self._device, memory_format=self._format).train().requires_grad_(False)  # type: ignore[call-overload]
        if self._recipe.frozen_statistics:
            hold_statistics(model)
        groups = parameter_groups(model)
        optimiser = torch.optim.AdamW(
            [{"params": [p.requires_grad_() for p in groups[name]], "lr": rate} for name, rate in rates.items()],
            fused=True,
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min(1, (step + 1) / (_WARM_UP * steps)) * (1 + math.cos(math.pi * step / steps)) / 2
        )
        for step, batch in enumerate(self._batches(examples, seed)):
            # Afresh at each step, so that a block which draws random numbers does not change the crops.
            random.seed(step_seed := hash((seed, step)) % 2**63)
            torch.manual_seed(step_seed)
            loss = F.cross_entropy(*self._forward(model, batch, self._augmented))
            if not loss.isfinite():
                raise FloatingPointError(f"The loss is {loss.item()} at step {step + 1}.")
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()

    @torch.no_grad()
    def score(self, model: nn.Module, examples: Sequence[Example]) -> Scores:
        model.eval()
        right, loss, size = 0, 0.0, 2 * self._recipe.batch_size
        for start in range(0, len(examples), size):
            logits, labels = self._forward(model, examples[start : start + size], self._plain)
            right += int((logits.argmax(1) == labels).sum())
            loss += float(F.cross_entropy(logits, labels, reduction="sum"))
        if not math.isfinite(loss):
            raise FloatingPointError("The trained model's output is not finite.")
        return Scores(100 * right / len(examples), loss / len(examples))

    def _batches(self, examples: Sequence[Example], seed: int) -> Iterator[list[Example]]:
        size, steps = self._recipe.batch_size, self._recipe.steps or 0
        generator = torch.Generator().manual_seed(seed)
        order = torch.utils.data.RandomSampler(examples, num_samples=steps * size, generator=generator)
        for indices in torch.utils.data.BatchSampler(order, size, drop_last=True):
            yield [examples[index] for index in indices]

    def _forward(
        self, model: nn.Module, batch: Sequence[Example], transform: Callable[[Image.Image], Tensor]
    ) -> tuple[Tensor, Tensor]:
        with ThreadPoolExecutor(8) as pool:
            is_decoded = all(example.digest in self._decoded for example in batch)
            pictures = list((map if is_decoded else pool.map)(self._picture, batch))
        x = torch.stack(list(map(transform, pictures))).to(self._device, memory_format=self._format)
        dtype = _PRECISIONS[self._recipe.precision] if torch.is_grad_enabled() else None
        with torch.autocast(self._device.type, dtype, enabled=dtype is not None):
            logits = logits_of(model(x))
        return logits.float(), torch.tensor([example.label for example in batch], device=self._device)

    def _picture(self, example: Example) -> Image.Image:
        if (picture := self._decoded.get(example.digest)) is None:
            pixels = images.at_depth(images.read(example.path).samples(), np.uint8)
            picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0]).convert(self._mode)
            picture = picture.reduce(max(1, example.side // self._longest_kept))
            if self._room > 0:
                self._decoded[example.digest] = picture
                self._room -= 4 * picture.width * picture.height
        return picture


@torch.no_grad()
def _fastest_format(host: nn.Module, size: Sequence[int]) -> torch.memory_format:
    """Channels last, unless the model cannot take it, as when it flattens a map with `view`."""
    try:
        twin = copy.deepcopy(host).eval().to(memory_format=torch.channels_last)
        twin(like_weights(torch.zeros(2, *size), twin).contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return torch.contiguous_format
    return torch.channels_last


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
