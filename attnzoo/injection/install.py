"""Build blocks for given places, and only then change the model."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnzoo import compat, registry
from attnzoo.blocks import BUILT_IN, Ghost
from attnzoo.blocks.base import Device
from attnzoo.blocks.foreign import Blended
from attnzoo.blocks.stack import Stack
from attnzoo.injection import backbone, ears
from attnzoo.injection.adapters import base_parameters, is_wrapper
from attnzoo.injection.arguments import copy_output
from attnzoo.injection.attachment import CHILD, Attachment, attachments, hang, unhang
from attnzoo.injection.grid_source import is_source_hook, source_of
from attnzoo.injection.guard import FROZEN, guard, guard_carrier, unguard
from attnzoo.injection.paths import Relative, lineage, shared_parent
from attnzoo.injection.places import Place
from attnzoo.injection.recipes import Options
from attnzoo.registry import BlockSpec
from attnzoo.tracing.inputs import as_inputs
from attnzoo.tracing.operators import Observer
from attnzoo.tracing.run import dry_run
from attnzoo.utils.devices import free_bytes


class Request(NamedTuple):
    """One block to build."""

    place: Place
    block: BlockSpec
    options: Options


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
    for place, _, _ in requests:
        for relative in place.relatives:
            _find(model, place, relative)
    built = []
    for (place, block, options), weight in zip(requests, weights, strict=True):
        module = _create(block, place, options, device=weight.device, dtype=weight.dtype)
        if not weight.is_meta:  # or transformers' `post_init` would initialise the block again
            for layer in module.modules():
                layer.__dict__["_is_hf_initialized"] = True
        attachment = Attachment(module, place, {"block": registry.name_of(block), "options": options})
        built.append(attachment.train(model.get_submodule(place.path.rpartition(".")[0]).training))
    return built


def install(model: nn.Module, built: Sequence[Attachment]) -> None:
    """Put each attachment in its place."""
    backbone.sample(model)
    _hook_up(model, built)


def _hook_up(model: nn.Module, built: Sequence[Attachment]) -> None:
    guarded = {}
    for attachment in built:
        path, levels = attachment.place.path, attachment.place.levels
        hang(attachment, model.get_submodule(path))
        guard_carrier(model.get_submodule(path))
        _connect(model, attachment)
        guarded.update(dict.fromkeys(list(lineage(path))[1 : levels + 3] or [""]))
    for path in guarded:
        guard(model.get_submodule(path))
    for module in ears.listen(model, [attachment.place for attachment in built]):
        guard(module)


def uninstall(model: nn.Module, leaving: Collection[Attachment]) -> None:
    """Take these attachments out, with the hooks and classes that the others do not need."""
    staying = []
    for path, carrier, attachment in list(attachments(model)):
        if attachment in leaving:
            unhang(carrier)
        else:
            attachment.place = dataclasses.replace(attachment.place, path=path)  # the host may have been wrapped
            staying.append(attachment)
    for module in model.modules():
        compat.remove_hooks(module, lambda hook: hook is copy_output or is_source_hook(hook))
        unguard(module)
        if FROZEN in module.__dict__:
            guard(module)
    _hook_up(model, staying)


def _create(
    block: BlockSpec, place: Place, options: Options, device: Device, dtype: torch.dtype | None = None
) -> nn.Module:
    options = {**options, "spatial_dims": place.spatial_dims}
    return registry.create(block, place.channels, device=device, dtype=dtype, **options)


def _connect(model: nn.Module, attachment: Attachment) -> None:
    """Hook the other modules that the site depends on."""
    place = attachment.place
    if place.grid is not None and place.grid.source is not None:
        path = _find(model, place, place.grid.source)
        attachment.source = source_of(model.get_submodule(path), place.grid.from_input)
        guard(model.get_submodule(path.rpartition(".")[0]))  # which passes the hook on if the layer is replaced
        above = map(model.get_submodule, lineage(shared_parent(place.path, path)))
        called = (module for module in above if not isinstance(module, nn.ModuleList | nn.ModuleDict))
        attachment.source.start_afresh_in(next(called, model))
    if place.argument is not None and place.argument.maker is not None:
        path = _find(model, place, place.argument.maker)
        maker = model.get_submodule(path)
        guard(model.get_submodule(path.rpartition(".")[0]))
        if copy_output not in compat.forward_hooks(maker).values():
            maker.register_forward_hook(copy_output)


def _find(model: nn.Module, place: Place, relative: Relative) -> str:
    if (path := relative.find(model, place.path)) is None:
        raise ValueError(
            f"The block at {place.path} needs {relative.name}, which this model lacks. Pass the whole host."
        )
    return path


def _nearest_weight(model: nn.Module, path: str) -> Tensor:
    """The closest convolution or linear weight before the place. Norms may stay in float32."""
    return next(
        (weight for weight in _weights_before(model, path) if weight.ndim > 1 and weight.is_floating_point()),
        next(model.parameters(), torch.empty(0)),
    )


def _weights_before(model: nn.Module, path: str) -> Iterator[Tensor]:
    below: nn.Module | None = None
    for ancestor in map(model.get_submodule, lineage(path)):
        children = [child for name, child in ancestor.named_children() if name != CHILD]
        children = [ancestor.get_submodule("base_layer")] if is_wrapper(ancestor) else children
        for child in reversed(children[: children.index(below)] if below in children else children):
            yield from reversed(list(base_parameters(child)))
        yield from ancestor.parameters(recurse=False)
        below = ancestor


def _check_memory(requests: Sequence[Request], weights: Sequence[Tensor]) -> None:
    """Build each distinct block on the meta device: bad options and sizes fail before any allocation."""
    counts: dict[tuple[int, ...], int] = {}
    needed: dict[torch.device, int] = {}
    for (place, block, options), weight in zip(requests, weights, strict=True):
        key = (place.channels, place.spatial_dims, id(block), id(options))
        if key not in counts:
            sample = _create(block, place, options, device="meta")
            check_shape(sample, place.channels, registry.label(block), place.spatial_dims)
            counts[key] = sum(parameter.numel() for parameter in sample.parameters())
        needed[weight.device] = needed.get(weight.device, 0) + counts[key] * weight.element_size()
    for device, size in needed.items():
        if size > (free := free_bytes(device)):
            raise MemoryError(
                f"The new parameters need {size / 2**30:,.1f} GiB, and {device} has {free / 2**30:,.1f} GiB free. "
                "Lower R, or choose fewer sites with targets=. `attnzoo profile` counts without allocating."
            )


class _OutputShape(Observer):
    shape: tuple[int, ...] | str | None = None

    def leave(self, path: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        self.shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        return output


def check_shape(block: nn.Module, channels: int, name: str, spatial_dims: int = 2) -> None:
    """Raise unless `block` keeps the shape of a map."""
    if isinstance(block, Stack):
        for member in block:
            check_shape(member, channels, name, spatial_dims)
        return
    block = block.inner if isinstance(block, Blended) else block
    if type(block) in BUILT_IN.values() and not isinstance(block, Ghost):
        return
    shape = (2, channels, *[32] * spatial_dims)
    remedy = f"Block {name!r} must take any {spatial_dims}-D map."
    result, _ = dry_run(block, [as_inputs(block, shape)], _OutputShape, remedy)
    if result.shape != shape:
        raise ValueError(f"Block {name!r} must keep the shape to be injected, but turns {shape} into {result.shape}.")
