"""The public `inject`: injection, and above it the profiler, which a budget needs."""

from collections.abc import Mapping
from typing import Any

from attnzoo.injection import inject as injection
from attnzoo.injection.inject import ModelT
from attnzoo.injection.selection import Selector
from attnzoo.injection.sites import Where
from attnzoo.registry import BlockSpec


def inject(
    model: ModelT,
    block: BlockSpec,
    *,
    targets: Selector | None = None,
    exclude: Selector | None = None,
    where: Where = "branch",
    identity: bool = True,
    example_input: object = None,
    budget: Mapping[str, float] | None = None,
    **options: Any,
) -> ModelT:
    """Add a block to every residual branch of `model`, in place, and return the model.

    The model's output and its state-dict keys stay as they were. On any error it is untouched.
    Build the optimiser after this call.

    Args:
        block: A registered name, `timm:NAME`, a class, or a factory `channels -> module`. A list stacks
            blocks in its order, and a pair `(block, options)` in it gives one options of its own.
        targets: Name patterns, classes or a predicate `(name, module) -> bool`. A match narrows the
            injection to the residual blocks in it; a match with none gets a block on its output.
        exclude: Likewise, modules to leave alone.
        where: "branch" is before each residual addition, and "output" after the whole residual block.
            "after" is on the output of each target, and "skip" on what a U-Net's encoder hands to its decoder.
        identity: Start each block as an exact no-op, which keeps pretrained behaviour.
        example_input: A shape, a tensor, a tuple of arguments or a dict of keywords, for models
            whose input cannot be guessed.
        budget: In place of `R`, the share of the host's cost that the blocks may add, such as
            `{"macs": 0.25}` or `{"params": 0.05}`. They get the largest R that fits.
        **options: The block's own, such as `R=1.2`.

    >>> import torchvision
    >>> model = inject(torchvision.models.resnet18(), "se", targets="layer4")
    >>> [key for key in model.state_dict() if key.endswith("fc1.weight")]
    ['layer4.0.bn2.attnzoo.block.mlp.fc1.weight', 'layer4.1.bn2.attnzoo.block.mlp.fc1.weight']
    """
    options |= {"targets": targets, "exclude": exclude, "where": where, "identity": identity}
    if budget is not None:
        from attnzoo.profiling.budget import fit_budget  # other injections should not wait for the profiler

        options |= fit_budget(model, block, budget, example_input=example_input, **options)
    return injection.inject(model, block, example_input=example_input, **options)
