"""What each operator costs: fvcore's handles where they are right, and ours for the rest."""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnzoo import compat
from attnzoo.profiling.cost import Cost
from attnzoo.profiling.packed import quantised_cost
from attnzoo.tracing.operators import tensors_in

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # fvcore scripts its losses on import, which torch deprecates
    from fvcore.nn import jit_handles

Rule = Callable[[Sequence[Any], Tensor], Cost]


class _Value:
    """An argument, dressed as the TorchScript value that fvcore's handles read."""

    def __init__(self, value: Any) -> None:
        self._value = value.shape if isinstance(value, Tensor) else value

    def isCompleteTensor(self) -> bool:
        return isinstance(self._value, torch.Size)

    def type(self) -> "_Value":
        return self

    def sizes(self) -> list[int]:
        return list(self._value)

    def toIValue(self) -> Any:
        return self._value


def _ask(handle: Any, args: Sequence[Any], output: Tensor) -> int:
    result = handle([_Value(value) for value in args], [_Value(output)])
    return int(sum(result.values()) if isinstance(result, dict) else result)


def _macs(count: Callable[[Sequence[Any], Tensor], int]) -> Rule:
    def rule(args: Sequence[Any], output: Tensor) -> Cost:
        macs = count(args, output)
        return Cost(macs=macs, fvcore=macs)

    return rule


def _product(handle: Any, operands: slice = slice(None)) -> Rule:
    return _macs(lambda args, output: _ask(handle, args[operands], output))


def _in_fvcore(handle: Any, arguments: int = 1) -> Rule:
    """Arithmetic besides products that fvcore counts too."""

    def rule(args: Sequence[Any], output: Tensor) -> Cost:
        flat = torch.Size((1, args[0].numel()))  # the handles refuse more than five axes
        operations = _ask(handle, [flat, *args[1:], *[None] * arguments][:arguments], output)
        return Cost(elementwise=operations, fvcore=operations)

    return rule


def _per_input(operations: int) -> Rule:
    return lambda args, output: Cost(elementwise=operations * args[0].numel())


def _per_output(operations: int) -> Rule:
    return lambda args, output: Cost(elementwise=operations * output.numel())


def _window(rank: int) -> Rule:
    return lambda args, output: Cost(elementwise=output.numel() * math.prod((list(args[1]) * rank)[:rank]))


def _convolution(args: Sequence[Any], output: Tensor) -> int:
    return _ask(jit_handles.conv_flop_jit, [*args, None, None, None][:12], output)  # it expects `_convolution`'s


def _attention(args: Sequence[Any], output: Tensor) -> Cost:
    query, key, value = args[:3]
    scores = math.prod(output.shape[:-1]) * key.shape[-2]
    macs = scores * (query.shape[-1] + value.shape[-1])
    return Cost(macs=macs, elementwise=(1 + _SOFTMAX) * scores, fvcore=macs)


def _recurrent(gates: int, elementwise: int) -> Rule:
    """Counted from shapes alone, so that every back end and packed weights give the same."""

    def rule(args: Sequence[Any], output: Tensor) -> Cost:
        is_packed_sequence = isinstance(args[1], Tensor) and not args[1].is_floating_point()
        states = list(tensors_in([args[1 + is_packed_sequence]]))
        width, hidden = states[0].shape[-1], states[-1].shape[-1]  # they differ in an LSTM with projections
        cells = states[0].shape[0] if states[0].ndim == 3 else 1
        directions = output.shape[-1] // width
        inputs = directions * args[0].shape[-1] + (cells - directions) * directions * width
        steps = math.prod(args[0].shape[:-1])
        macs = steps * hidden * (gates * (inputs + cells * width) + (cells * width if width != hidden else 0))
        return Cost(macs=macs, fvcore=macs, elementwise=steps * cells * hidden * elementwise)

    return rule


def _fft(args: Sequence[Any], output: Tensor) -> Cost:
    """The customary 5 N log₂ N for a complex transform, and half of it for a real one."""
    signal = output if args[0].is_complex() else args[0]
    points = math.prod(signal.shape[axis] for axis in args[1])
    return Cost(elementwise=round((5 if signal.is_complex() else 2.5) * signal.numel() * math.log2(max(points, 1))))


def _in_real_numbers(cost: Cost, name: str, args: Sequence[Any]) -> Cost:
    """A complex product is four real ones and two sums. Other work is done on both parts."""
    operands = sum(x.is_complex() for x in tensors_in(args)) + sum(isinstance(x, complex) for x in args)
    if not operands or name.startswith("_fft"):
        return cost
    each = 6 if name in ("mul", "div") and operands > 1 else 2
    return Cost(macs=4 * cost.macs, fvcore=cost.fvcore + 3 * cost.macs, elementwise=each * cost.elementwise)


_SOFTMAX = 3  # exponential, sum, division
_resample = jit_handles.elementwise_flop_counter

_RULES_BY_NAMES: dict[str, Rule] = {
    "convolution _convolution": _macs(_convolution),
    # Taken whole, since torch would make three real convolutions of a complex one.
    "conv1d conv2d conv3d": _macs(lambda args, output: output.numel() * math.prod(args[1].shape[1:])),
    "conv_transpose1d conv_transpose2d conv_transpose3d": _macs(
        lambda args, output: args[0].numel() * math.prod(args[1].shape[1:])
    ),
    "lstm lstm_cell quantized_lstm quantized_lstm_cell_dynamic": _recurrent(gates=4, elementwise=13),
    "gru gru_cell quantized_gru quantized_gru_cell_dynamic": _recurrent(gates=3, elementwise=10),
    "rnn_tanh rnn_relu rnn_tanh_cell rnn_relu_cell quantized_rnn_tanh_cell_dynamic quantized_rnn_relu_cell_dynamic": (
        _recurrent(gates=1, elementwise=2)
    ),
    "_fft_c2c _fft_r2c _fft_c2r": _fft,
    "_int_mm _scaled_mm _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu": _macs(
        lambda args, output: output.numel() * args[0].shape[-1]
    ),
    "linear": _product(jit_handles.linear_flop_jit),
    "addmm": _product(jit_handles.addmm_flop_jit),
    # `matmul` and `einsum` are taken apart into these, which gets broadcasting right.
    "mm": _product(jit_handles.matmul_flop_jit, slice(2)),
    "bmm": _product(jit_handles.bmm_flop_jit, slice(2)),
    "baddbmm addbmm": _product(jit_handles.bmm_flop_jit, slice(1, 3)),
    "mv dot vdot": _macs(lambda args, output: args[0].numel()),
    "addmv": _macs(lambda args, output: args[1].numel()),
    "bilinear": _macs(lambda args, output: output.numel() * (args[2][0].numel() + args[2].shape[2])),
    "deform_conv2d": _macs(lambda args, output: output.numel() * math.prod(args[1].shape[1:])),
    "scaled_dot_product_attention": _attention,
    "batch_norm": _in_fvcore(jit_handles.batchnorm_flop_jit, 6),
    "layer_norm group_norm": _in_fvcore(jit_handles.norm_flop_counter(2), 3),
    "instance_norm": _in_fvcore(jit_handles.norm_flop_counter(1), 2),
    "upsample_nearest2d": _in_fvcore(_resample(0, 1)),
    "upsample_bilinear2d grid_sampler": _in_fvcore(_resample(0, 4)),
    "adaptive_avg_pool2d": _in_fvcore(_resample(1, 0)),
    "upsample_nearest1d upsample_nearest3d _upsample_nearest_exact2d": _per_output(1),
    "upsample_linear1d": _per_output(2),
    "_upsample_bilinear2d_aa": _per_output(4),
    "upsample_trilinear3d": _per_output(8),
    "upsample_bicubic2d _upsample_bicubic2d_aa": _per_output(16),
    "max_pool1d avg_pool1d max_pool1d_with_indices": _window(1),
    "max_pool2d avg_pool2d max_pool2d_with_indices": _window(2),
    "max_pool3d avg_pool3d max_pool3d_with_indices": _window(3),
    "adaptive_avg_pool1d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d "
    "sum mean prod amax amin max min argmax argmin any all cumsum cumprod glu": _per_input(1),
    "norm linalg_vector_norm": _per_input(2),
    "softmax log_softmax _softmax _log_softmax _safe_softmax logsumexp var std var_mean std_mean": _per_input(3),
    "rms_norm": _per_input(4),
    "relu6 prelu hardswish hardsigmoid hardtanh leaky_relu elu gelu silu mish softplus log_sigmoid "
    "floor_divide masked_fill where": _per_output(1),
    # These move or make data and compute nothing.
    "alias arange cat stack clone contiguous copy to _to_copy detach type_as reshape flatten _unsafe_view "
    "empty empty_like empty_strided zeros zeros_like ones ones_like full full_like fill zero eye linspace "
    "new_empty new_zeros new_ones new_full new_empty_strided scalar_tensor lift_fresh lift_fresh_copy "
    "rand randn rand_like randn_like randint randperm uniform normal bernoulli item _local_scalar_dense "
    "pad constant_pad_nd roll flip rot90 repeat repeat_interleave tile tril triu meshgrid unsafe_split "
    "index index_select index_put gather scatter embedding pixel_shuffle pixel_unshuffle channel_shuffle "
    "quantize_per_tensor quantize_per_channel dequantize dequantize_per_tensor dequantize_per_channel "
    "_pack_padded_sequence complex resolve_conj resolve_neg "
    "im2col dropout feature_dropout alpha_dropout feature_alpha_dropout": _per_output(0),
}
_NAMESPACES = {"aten", "torchvision", "quantized", "quantized_decomposed"}
_RULES = {name: rule for names, rule in _RULES_BY_NAMES.items() for name in names.split()}


def name_of(operator: Any) -> str:
    """An operator's name, the same in place and not."""
    name = operator._opname
    return name if name.endswith("__") else name.removesuffix("_")


def family_of(operator: Any) -> str:
    """The name that an operator is listed under."""
    return re.sub(r"^conv(_transpose)?\dd$", "convolution", name_of(operator))


def has_rule(operator: Any) -> bool:
    """Whether `cost_of` can count the operator as it stands."""
    return _rule(operator) is not None or operator.is_view


def cost_of(operator: Any, args: Sequence[Any], output: Any) -> Cost | None:
    """None if the operator is unknown."""
    name, result = name_of(operator), next(tensors_in([output]), None)
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return Cost()
    if result is None:  # a check or a question, unless its work goes into an argument
        return None if compat.is_mutable(operator) else Cost()
    if operator.namespace == "quantized" and "cell" not in name:
        return quantised_cost(name, args, result)
    rule = _rule(operator) or (_per_output(1) if torch.Tag.pointwise in operator.tags else None)
    return None if rule is None else _in_real_numbers(rule(args, result), name, args)


def _rule(operator: Any) -> Rule | None:
    return _RULES.get(name_of(operator)) if operator.namespace in _NAMESPACES else None
