"""What the operators with multiply-accumulates cost. Timing needs only these rules, and so no fvcore."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from attnzoo.profiling.cost import Cost
from attnzoo.profiling.counter import Rule, by_name
from attnzoo.tracing.operators import tensors_in

_SOFTMAX = 3  # exponential, sum, division


def _macs(count: Callable[..., int]) -> Rule:
    def rule(output: Tensor, *args: object) -> Cost:
        macs = count(output, *args)
        return Cost(macs=macs, fvcore=macs)

    return rule


def _direct(output: Tensor, x: Tensor, weight: Tensor, *_: object) -> int:
    return output.numel() * math.prod(weight.shape[1:])


def _transposed(output: Tensor, x: Tensor, weight: Tensor, *_: object) -> int:
    return x.numel() * math.prod(weight.shape[1:])


def _convolution(output: Tensor, x: Tensor, weight: Tensor, *options: object) -> int:
    _bias, _stride, _padding, _dilation, is_transposed, *_ = options
    return (_transposed if is_transposed else _direct)(output, x, weight)


def _attention(output: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> Cost:
    scores = math.prod(output.shape[:-1]) * key.shape[-2]
    macs = scores * (query.shape[-1] + value.shape[-1])
    return Cost(macs=macs, elementwise=(1 + _SOFTMAX) * scores, fvcore=macs)


def _recurrent(gates: int, elementwise: int) -> Rule:
    """Counted from shapes alone, so that every back end and packed weights give the same."""

    def rule(output: Tensor, x: Tensor, *rest: Tensor | Sequence[Tensor]) -> Cost:
        is_packed_sequence = isinstance(rest[0], Tensor) and not rest[0].is_floating_point()
        states = list(tensors_in([rest[is_packed_sequence]]))
        width, hidden = states[0].shape[-1], states[-1].shape[-1]  # they differ in an LSTM with projections
        cells = states[0].shape[0] if states[0].ndim == 3 else 1
        directions = output.shape[-1] // width
        inputs = directions * x.shape[-1] + (cells - directions) * directions * width
        steps = math.prod(x.shape[:-1])
        macs = steps * hidden * (gates * (inputs + cells * width) + (cells * width if width != hidden else 0))
        return Cost(macs=macs, fvcore=macs, elementwise=steps * cells * hidden * elementwise)

    return rule


RULES = by_name(
    {
        "convolution _convolution": _macs(_convolution),
        # Taken whole, since torch would make three real convolutions of a complex one.
        "conv1d conv2d conv3d deform_conv2d": _macs(_direct),
        "conv_transpose1d conv_transpose2d conv_transpose3d": _macs(_transposed),
        "lstm lstm_cell quantized_lstm quantized_lstm_cell_dynamic": _recurrent(gates=4, elementwise=13),
        "gru gru_cell quantized_gru quantized_gru_cell_dynamic": _recurrent(gates=3, elementwise=10),
        "rnn_tanh rnn_relu rnn_tanh_cell rnn_relu_cell "
        "quantized_rnn_tanh_cell_dynamic quantized_rnn_relu_cell_dynamic": _recurrent(gates=1, elementwise=2),
        # `matmul` and `einsum` are taken apart into these, which gets broadcasting right.
        "linear mm bmm _int_mm _scaled_mm _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu": _macs(
            lambda output, x, *_: output.numel() * x.shape[-1]
        ),
        "addmm baddbmm addbmm": _macs(lambda output, added, a, b, *_: a.numel() * b.shape[-1]),
        "mv dot vdot": _macs(lambda output, a, *_: a.numel()),
        "addmv": _macs(lambda output, added, matrix, *_: matrix.numel()),
        "bilinear": _macs(lambda output, a, b, weight, *_: output.numel() * (weight[0].numel() + weight.shape[2])),
        "scaled_dot_product_attention": _attention,
    }
)
