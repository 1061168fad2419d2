"""Build blocks for given places, and only then change the model."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attnzoo import registry
from attnzoo.blocks import BUILT_IN, Ghost
from attnzoo.blocks.foreign import Blended
from attnzoo.devices import free_bytes
from attnzoo.injection import masks
from attnzoo.injection.attachment import CHILD, Attachment, Place, hang
from attnzoo.injection.guard import guard, guard_carrier
from attnzoo.injection.selection import lineage
from attnzoo.registry import BlockSpec
from attnzoo.tracing.inputs import as_inputs
from attnzoo.tracing.operators import Observer
from attnzoo.tracing.run import dry_run

Request = tuple[Place, BlockSpec, dict[str, Any]]


def refuse_distributed(model: nn.Module, action: str) -> None:
    """DDP and FSDP list a model's parameters once, when they wrap it."""
    for module in model.modules():
        names = {kind.__name__ for kind in type(module).__mro__}
        if found := names & {"DistributedDataParallel", "FSDPModule", "FullyShardedDataParallel"}:
            raise RuntimeError(
                f"This model is already under {found.pop()}, which would not see the change. "
                f"Call attnzoo.{action} first, then wrap or shard the model, then build the optimiser."
            )


def refuse_offloaded(model: nn.Module, action: str) -> None:
    """accelerate keeps an offloaded layer's weights on the meta device, where a new block would have no values."""
    for path, module in model.named_modules():
        if "_hf_hook" in module.__dict__ and any(weight.is_meta for weight in module.parameters(recurse=False)):
            raise RuntimeError(
                f"{path or type(model).__name__} is offloaded, so a block there would have no weights. "
                f"Load the model without offloading and call attnzoo.{action} on that."
            )


def build(model: nn.Module, requests: Sequence[Request]) -> list[Attachment]:
    """One attachment a request, with the device, dtype and mode of its place."""
    weights = [_nearest_weight(model, place.path) for place, _, _ in requests]
    _check_memory(requests, weights)
    built = []
    for (place, block, options), weight in zip(requests, weights, strict=True):
        module = registry.create(block, place.channels, device=weight.device, dtype=weight.dtype, **options)
        if not weight.is_meta:  # or transformers' `post_init` would initialise the block again
            for layer in module.modules():
                layer.__dict__["_is_hf_initialized"] = True
        attachment = Attachment(module, place, {"block": registry.name_of(block), "options": options})
        built.append(attachment.train(model.get_submodule(place.path.rpartition(".")[0]).training))
    return built


def install(model: nn.Module, built: Sequence[Attachment]) -> None:
    """Put each attachment in its place."""
    guarded = {}
    for attachment in built:
        path, levels = attachment.place.path, attachment.place.levels
        hang(attachment, model.get_submodule(path))
        guard_carrier(model.get_submodule(path))
        guarded.update(dict.fromkeys(list(lineage(path))[1 : levels + 3] or [""]))
    for path in guarded:
        guard(model.get_submodule(path))
    for module in masks.listen(model, [attachment.place for attachment in built]):
        guard(module)


def _nearest_weight(model: nn.Module, path: str) -> Tensor:
    """The closest convolution or linear weight before the place. Norms may stay in float32."""
    return next(
        (weight for weight in _weights_before(model, path) if weight.ndim > 1 and weight.is_floating_point()),
        next(model.parameters(), torch.empty(0)),
    )


def _weights_before(model: nn.Module, path: str) -> Iterator[Tensor]:
    below: Any = None
    for ancestor in map(model.get_submodule, lineage(path)):
        children = [child for name, child in ancestor.named_children() if name != CHILD]
        for child in reversed(children[: children.index(below)] if below in children else children):
            yield from reversed(list(child.parameters()))
        yield from ancestor.parameters(recurse=False)
        below = ancestor


def _check_memory(requests: Sequence[Request], weights: Sequence[Tensor]) -> None:
    """Build each distinct block on the meta device: bad options and sizes fail before any allocation."""
    counts: dict[Any, int] = {}
    needed: dict[torch.device, int] = {}
    for (place, block, options), weight in zip(requests, weights, strict=True):
        key = (place.channels, id(block), id(options))
        if key not in counts:
            sample = registry.create(block, place.channels, device="meta", **options)
            check_shape(sample, place.channels, registry.label(block))
            counts[key] = sum(parameter.numel() for parameter in sample.parameters())
        needed[weight.device] = needed.get(weight.device, 0) + counts[key] * weight.element_size()
    for device, size in needed.items():
        if size > (free := free_bytes(device)):
            raise MemoryError(
                f"The new parameters need {size / 2**30:,.1f} GiB, and {device} has {free / 2**30:,.1f} GiB free. "
                "Lower R, or choose fewer sites with targets=. `attnzoo profile` counts without allocating."
            )


class _OutputShape(Observer):
    shape: Any = None

    def leave(self, path: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        self.shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        return output


def check_shape(block: nn.Module, channels: int, name: str) -> None:
    """Raise unless `block` keeps the shape of a map."""
    block = block.inner if isinstance(block, Blended) else block
    if type(block) in BUILT_IN.values() and not isinstance(block, Ghost):
        return
    shape = (2, channels, 32, 32)
    remedy = f"Block {name!r} must take any N × C × H × W tensor."
    result, _ = dry_run(block, [as_inputs(block, shape)], _OutputShape, remedy)
    if result.shape != shape:
        raise ValueError(f"Block {name!r} must keep the shape to be injected, but turns {shape} into {result.shape}.")
