"""What to do with injected attention: list, switch off, train alone or remove."""

import contextlib
from collections.abc import Iterator

from torch import nn

from attnzoo import compat
from attnzoo.injection import backbone
from attnzoo.injection.attachment import CHILD, Attachment, attachments
from attnzoo.injection.earlier_sites import drop_new_sites
from attnzoo.injection.guard import FROZEN, guard, hold_statistics
from attnzoo.injection.inject import ModelT
from attnzoo.injection.install import refuse_distributed, uninstall
from attnzoo.injection.paths import within
from attnzoo.injection.selection import Selector, select_with_blocks
from attnzoo.tracing.shadow import unwrap
from attnzoo.utils.messages import first_few


def injected(model: nn.Module) -> dict[str, nn.Module]:
    """Each injected block, under the path that `model.get_submodule` takes."""
    unwrap(model)
    return {f"{path}.{CHILD}.block".lstrip("."): attachment.block for path, _, attachment in attachments(model)}


def eject(model: ModelT, *, targets: Selector | None = None) -> ModelT:
    """Remove injected blocks, in place, and return the model. With the last one, `freeze_host` is undone.

    `targets` picks some, as in `inject`: the blocks in the modules that match, or blocks by their own path or class.
    """
    refuse_distributed(model, "eject")
    host, leaving = unwrap(model), set(_chosen(model, targets, "eject"))
    if len(leaving) == len(list(attachments(host))):
        unfreeze_host(host)
        for module in host.modules():
            module.__dict__.pop(backbone.BASELINE, None)
            module.__dict__.pop(backbone.SAMPLES, None)
            compat.remove_hooks(module, lambda hook: hook is drop_new_sites)
    uninstall(host, leaving)
    return model


@contextlib.contextmanager
def disabled(model: ModelT, *, targets: Selector | None = None) -> Iterator[ModelT]:
    """Run the model without its injected blocks, or without those that `targets` picks as in `eject`."""
    before = {attachment: attachment.enabled for attachment in _chosen(model, targets, "disable")}
    try:
        for attachment in before:
            attachment.enabled = False
        yield model
    finally:
        for attachment, enabled in before.items():
            attachment.enabled = enabled


def freeze_host(model: ModelT) -> ModelT:
    """Train only the injected blocks. Returns the model.

    Host parameters stop requiring gradients, and host BatchNorm layers keep their statistics, also
    after `model.train()`. To train a new head too, call its `requires_grad_(True)` afterwards.
    """
    refuse_distributed(model, "freeze_host")
    host = unwrap(model)
    attention = {id(p) for attachment in require_attachments(host, "train") for p in attachment.parameters()}
    if FROZEN not in host.__dict__:
        backbone.remember(host)
    frozen = host.__dict__.setdefault(FROZEN, [])
    for name, parameter in host.named_parameters():
        if parameter.requires_grad and id(parameter) not in attention:
            parameter.requires_grad_(False)
            frozen.append(name)
    guard(host)
    hold_statistics(host)
    return model


def unfreeze_host(model: ModelT) -> ModelT:
    """Undo `freeze_host`. Parameters that were frozen before it stay frozen. Returns the model."""
    refuse_distributed(model, "unfreeze_host")
    for module in unwrap(model).modules():
        if FROZEN in module.__dict__:
            frozen = set(module.__dict__.pop(FROZEN))
            for name, parameter in module.named_parameters():
                if name in frozen or name.replace(".base_layer.", ".") in frozen:  # peft may have wrapped it
                    parameter.requires_grad_(True)
            module.train(module.training)
    return model


def _chosen(model: nn.Module, targets: Selector | None, verb: str) -> list[Attachment]:
    found, host = require_attachments(model, verb), unwrap(model)
    if targets is None:
        return found
    matched = select_with_blocks(host, targets)
    if chosen := [each for each, path in zip(found, injected(host), strict=True) if within(path, matched)]:
        return chosen
    raise ValueError(f"The targets hold no block to {verb}. The blocks are at {first_few(injected(host))}.")


def require_attachments(model: nn.Module, verb: str) -> list[Attachment]:
    """The model's attachments, of which there must be some."""
    if found := [attachment for _, _, attachment in attachments(unwrap(model))]:
        return found
    raise ValueError(f"{type(model).__name__} has no injected attention to {verb}. Call attnzoo.inject first.")
