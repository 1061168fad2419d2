"""Let accelerate load the checkpoints of blocks. It takes every key for a parameter or a buffer."""

import contextvars
from typing import Any

import torch
from accelerate.utils import modeling
from torch import Tensor, nn

from attnzoo.blocks.records import RECORD, Recorded
from attnzoo.integrations.patching import Original, around

_awaiting: contextvars.ContextVar[Recorded | None] = contextvars.ContextVar("awaiting", default=None)
"""The module whose record is about to be offloaded."""


@around(modeling, "set_module_tensor_to_device")
def _set_tensor(
    original: Original,
    module: nn.Module,
    tensor_name: str,
    device: int | str | torch.device,
    value: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    path, _, name = tensor_name.rpartition(".")
    if name != RECORD or not isinstance(owner := module.get_submodule(path), Recorded):
        original(module, tensor_name, device, value, *args, **kwargs)
    elif value is None:
        _awaiting.set(owner)
    else:
        owner.set_extra_state(value)


@around(modeling, "offload_weight")
def _offload(original: Original, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    if (owner := _awaiting.get()) is not None:
        _awaiting.set(None)
        owner.set_extra_state(weight)
    return original(weight, *args, **kwargs)
