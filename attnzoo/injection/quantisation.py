"""Keep a block in floating point while torch's eager mode quantises the layers around it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.ao import quantization

STUB = "requantise"
_OBSERVER = "activation_post_process"


def configure(attachment: nn.Module, qconfig: object) -> None:
    """Called as torch hands `qconfig` down the model, before it reaches the block."""
    for layer in attachment.get_submodule("block").modules():
        layer.__dict__["qconfig"] = None
    if qconfig is not None and STUB not in attachment._modules:
        attachment.add_module(STUB, quantization.QuantStub())


def in_float(run: Callable[[Tensor], Tensor], stub: nn.Module | None, x: Tensor) -> Tensor:
    """`run(x)`, quantised again to its own calibrated range if `x` was quantised."""
    if stub is None:
        return run(x)
    if isinstance(x, Tensor) and x.is_quantized:
        return stub(run(x.dequantize()))
    return _observed(stub, stub(run(x))) if _OBSERVER in stub._modules else run(x)


def requantised(y: Tensor, like: Tensor) -> Tensor:
    """`y`, quantised to its own range. For a layer's input, where torch keeps no observer."""
    return torch.quantize_per_tensor_dynamic(y, like.dtype, reduce_range=True)


def observe(carrier: nn.Module, attachment: nn.Module, output: Tensor) -> Tensor:
    """Add the observer that `prepare` leaves out: it takes a layer with children for a container, or skips them."""
    qconfig, stub = carrier.__dict__.get("qconfig"), attachment.get_submodule(STUB)
    if qconfig is not None and (_OBSERVER in carrier._modules) != (_OBSERVER in stub._modules):
        if _OBSERVER in carrier._modules:
            _add_observer(stub, qconfig, output)
        elif type(carrier) in quantization.get_default_qconfig_propagation_list():
            _add_observer(carrier, qconfig, output)
    return _observed(carrier, output)


def _add_observer(module: nn.Module, qconfig: quantization.QConfig, sample: Tensor) -> None:
    observer = qconfig.activation().to(sample.device)
    observer.has_no_hook = True
    module.add_module(_OBSERVER, observer)


def _observed(module: nn.Module, x: Tensor) -> Tensor:
    observer = module._modules.get(_OBSERVER)
    return observer(x) if observer is not None and getattr(observer, "has_no_hook", False) else x
