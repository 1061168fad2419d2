"""Quantised layers, whose weights are packed out of sight of `parameters()` and of the float rules."""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from attnzoo.compat import tree_leaves
from attnzoo.profiling.cost import Cost
from attnzoo.tracing.operators import tensors_in

_ELEMENTWISE = {
    "add|mul|sigmoid|hardswish|c?elu|leaky_relu|prelu|relu6|threshold|clamp": 1,
    "batch_norm(.d)?": 2,
    "softmax": 3,
    "(layer|group|instance)_norm": 5,
    "cat|dropout|embedding_(byte|4bit)": 0,
}
_FUSED = re.compile(r"_(leaky_relu|relu|tanh|add)(?=_|$)")


def packed_parameters(module: nn.Module) -> int:
    """How many weights and biases the module itself holds packed."""
    if not any(kind.__module__.startswith("torch.ao.nn.") for kind in type(module).__mro__):
        return 0
    readers = [getattr(module, name, None) for name in ("weight", "bias", "get_weight", "get_bias")]
    found = tree_leaves([read() for read in readers if callable(read)])
    listed = {id(parameter) for parameter in module.parameters()}
    return sum(tensor.numel() for tensor in found if isinstance(tensor, Tensor) and id(tensor) not in listed)


def quantised_cost(name: str, args: Sequence[object], output: Tensor) -> Cost | None:
    """What the float layer would cost, for an operator in torch's `quantized` namespace. None if it is unknown."""
    base, fused = (name, 0) if name == "leaky_relu" else _FUSED.subn("", name)
    base = re.sub("_(dynamic|fp16|scalar|out)", "", base)
    if base in ("linear", "matmul"):
        macs = output.numel() * next(tensors_in(args)).shape[-1]
    elif re.fullmatch("conv(_transpose)?.d", base):
        packed = next(value for value in args if isinstance(value, torch.ScriptObject))
        weight, _ = packed.unpack()  # type: ignore[attr-defined]
        macs = (next(tensors_in(args)) if "transpose" in base else output).numel() * math.prod(weight.shape[1:])
    else:
        each = next((count for names, count in _ELEMENTWISE.items() if re.fullmatch(names, base)), None)
        if each is None:
            return None
        return Cost(elementwise=(each + fused) * output.numel(), fvcore=each * output.numel() if "norm" in base else 0)
    return Cost(macs=macs, fvcore=macs, elementwise=fused * output.numel())
