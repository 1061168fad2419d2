"""What to do with injected attention: list, switch off, train alone or remove."""

import contextlib
from collections.abc import Iterator

from torch import nn

from attnzoo.injection import backbone
from attnzoo.injection.attachment import CHILD, Attachment, attachments, unhang
from attnzoo.injection.guard import FROZEN, guard, hold_statistics, unguard
from attnzoo.injection.inject import ModelT
from attnzoo.injection.install import refuse_distributed
from attnzoo.tracing.shadow import unwrap


def injected(model: nn.Module) -> dict[str, nn.Module]:
    """Each injected block, under the path that `model.get_submodule` takes."""
    unwrap(model)
    return {f"{path}.{CHILD}.block".lstrip("."): attachment.block for path, _, attachment in attachments(model)}


def eject(model: ModelT) -> ModelT:
    """Remove every injected block and undo `freeze_host`, in place. Returns the model."""
    refuse_distributed(model, "eject")
    require_attachments(model, "eject")
    for _, carrier, _ in list(attachments(model)):
        unhang(carrier)
    unfreeze_host(model)
    for module in model.modules():
        unguard(module)
        module.__dict__.pop(backbone.BASELINE, None)
    return model


@contextlib.contextmanager
def disabled(model: ModelT) -> Iterator[ModelT]:
    """Run the model without its injected blocks, inside a `with`."""
    before = {attachment: attachment.enabled for attachment in require_attachments(model, "disable")}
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
                if name in frozen:
                    parameter.requires_grad_(True)
            module.train(module.training)
    return model


def require_attachments(model: nn.Module, verb: str) -> list[Attachment]:
    """The model's attachments, of which there must be some."""
    if found := [attachment for _, _, attachment in attachments(unwrap(model))]:
        return found
    raise ValueError(f"{type(model).__name__} has no injected attention to {verb}. Call attnzoo.inject first.")
