"""What becomes of a block when another tool replaces a layer."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn

from attnzoo import compat
from attnzoo.injection.adapters import is_wrapper
from attnzoo.injection.arguments import copy_output
from attnzoo.injection.attachment import CHILD, attachment_of, attachments, hang, has_hook, unhang
from attnzoo.injection.grid_source import is_source_hook

COUNT = "_attnzoo_carriers"
CARRIED = "_attnzoo_carried"

_Hooks = dict[int, Callable[..., Any]]


def count_carriers(parent: nn.Module) -> None:
    """Note which children have a block, so that a loss can be noticed."""
    carried = {name: attachment for name, child in parent._modules.items() if (attachment := attachment_of(child))}
    parent.__dict__.update({COUNT: len(carried), CARRIED: carried})


def recover(parent: nn.Module) -> bool:
    """Whether no block is lost. torch's quantisation swaps layers unannounced, and copies hooks but not children."""
    if _has_carriers(parent):
        return True
    for name, attachment in parent.__dict__.get(CARRIED, {}).items():
        if (child := parent._modules.get(name)) is not None and CHILD not in child._modules and has_hook(child):
            hang(attachment, child)
    return _has_carriers(parent)


def require_carriers(parent: nn.Module) -> None:
    """Raise if a block was lost since `count_carriers`."""
    if not recover(parent):
        raise RuntimeError(_order_of_calls(f"A layer of {type(parent).__name__} that carried attention is gone"))


def _has_carriers(parent: nn.Module) -> bool:
    count = parent.__dict__.get(COUNT, 0)
    return not count or count <= sum(
        child is not None and CHILD in child._modules for child in parent._modules.values()
    )


def pass_on(parent: nn.Module, name: str, new: object) -> list[str]:
    """Give `new` the attention that ran on the output of the child `name`. Returns the carriers' paths in `new`."""
    old = parent._modules.get(name)
    if old is None or new is old:
        return []
    _refuse_fusing_across(parent, name, new)
    if isinstance(new, nn.Module):
        _pass_on_hooks(old, new)
    lost = list(attachments(old))
    if not lost:
        return []
    path, carrier, attachment = lost[0]
    carriers = list(attachments(new)) if isinstance(new, nn.Module) else []
    if carrier is old and isinstance(new, nn.Module) and _adapts(new, old):
        unhang(old)
        hang(attachment, new)
        return [""]
    if carrier is old and attachment.place.argument is not None and isinstance(new, nn.Module) and _fused_layers(new):
        for _, first, _ in carriers:  # the input of the first layer is that of them all
            unhang(first)
        hang(attachment, new)
        return [""]
    for _, kept, carried in carriers:
        if carried.place.argument is not None:
            unhang(kept)  # fusing gives a copy of the first layer that layer's pre-hooks a second time
        hang(carried, kept)  # a converter may copy children but not hooks
    if carriers:
        return [path for path, _, _ in carriers]
    depth = path.count(".") + bool(path)
    at_output = depth <= attachment.place.levels
    if not at_output and _is_dropped(new):
        return []  # a whole residual block is being dropped
    if not at_output or len(lost) > 1 or not isinstance(new, nn.Module):
        raise RuntimeError(_order_of_calls(f"{name!r} carries attention, which this change would lose"))
    attachment.place = dataclasses.replace(attachment.place, levels=attachment.place.levels - depth)
    if not has_hook(carrier):  # it lives on at the end of a fused module
        del carrier._modules[CHILD]
    hang(attachment, new)
    return [""]


def _pass_on_hooks(old: nn.Module, new: nn.Module) -> None:
    """Some blocks depend on a hook elsewhere, which shows a grid's size or copies a skip connection."""
    if old in new.modules():  # it is only wrapped
        return
    successors = dict(new.named_modules())
    for path, module in old.named_modules():
        if (successor := successors.get(path)) is None:
            continue
        for key, hook in _missing(compat.forward_pre_hooks(module), compat.forward_pre_hooks(successor)):
            successor.register_forward_pre_hook(hook, with_kwargs=compat.hook_takes_keywords(module, key))
        for _, hook in _missing(compat.forward_hooks(module), compat.forward_hooks(successor)):
            successor.register_forward_hook(hook)


def _missing(old: _Hooks, new: _Hooks) -> list[tuple[int, Callable[..., Any]]]:
    present = [getattr(hook, "__func__", hook) for hook in new.values()]  # a copy has hooks of its own
    ours = [(key, hook) for key, hook in old.items() if hook is copy_output or is_source_hook(hook)]
    return [(key, hook) for key, hook in ours if getattr(hook, "__func__", hook) not in present]


def _order_of_calls(problem: str) -> str:
    return f"{problem}. Change or fuse the model first and call attnzoo.inject after, or call attnzoo.eject first."


def _adapts(new: nn.Module, old: nn.Module) -> bool:
    """Whether `new` is `old` plus an update that can be merged into it, which the block must therefore follow."""
    is_adapter = is_wrapper(new) or any("lora" in name.lower() for name, _ in new.named_parameters())
    return is_adapter and any(child is old for child in new.children())


def _has_block_after(layer: nn.Module | None) -> bool:
    return (attachment := attachment_of(layer)) is not None and attachment.place.argument is None


def _is_dropped(new: object) -> bool:
    return new is None or isinstance(new, nn.Identity)


def _fused_layers(module: object) -> list[nn.Module]:
    is_fused = isinstance(module, nn.Sequential) and type(module).__module__.startswith("torch.ao.nn.intrinsic")
    return list(module) if is_fused else []  # type: ignore[call-overload]


def _refuse_fusing_across(parent: nn.Module, name: str, new: object) -> None:
    """Two layers with a block between them cannot become one."""
    names = list(parent._modules)
    old, index = parent._modules[name], names.index(name)
    before = parent._modules[names[index - 1]] if index else None
    between = any(map(_has_block_after, _fused_layers(new)[:-1]))
    if isinstance(old, compat.BatchNorm) and _is_dropped(new):  # folded into the layer before it
        between |= hasattr(before, "weight") and _has_block_after(before)
        between |= attachment_of(old) is not None and any(isinstance(layer, nn.ReLU) for layer in _fused_layers(before))
    if between:
        raise RuntimeError(_order_of_calls(f"Fusing {name!r} would move the attention that lies between its layers"))
