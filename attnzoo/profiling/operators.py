"""What each operator costs: the products, fvcore's handles for norms and resampling, and our rules for the rest."""

import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnzoo.profiling import products
from attnzoo.profiling.cost import Cost
from attnzoo.profiling.counter import Rule, by_name

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # fvcore scripts its losses on import, which torch deprecates
    from fvcore.nn import jit_handles


class _Value:
    """An argument, dressed as the TorchScript value that fvcore's handles read."""

    def __init__(self, value: object) -> None:
        self._value = value.shape if isinstance(value, Tensor) else value

    def isCompleteTensor(self) -> bool:
        return isinstance(self._value, torch.Size)

    def type(self) -> "_Value":
        return self

    def sizes(self) -> list[int]:
        return list(self._value) if isinstance(self._value, torch.Size) else []

    def toIValue(self) -> object:
        return self._value


def _in_fvcore(handle: Callable[[list[_Value], list[_Value]], float], arguments: int = 1) -> Rule:
    """Arithmetic besides products that fvcore counts too."""

    def rule(output: Tensor, x: Tensor, *rest: object) -> Cost:
        flat = torch.Size((1, x.numel()))  # the handles refuse more than five axes
        args = [flat, *rest, *[None] * arguments][:arguments]
        operations = int(handle([_Value(value) for value in args], [_Value(output)]))
        return Cost(elementwise=operations, fvcore=operations)

    return rule


def _per_input(operations: int) -> Rule:
    return lambda output, x, *_: Cost(elementwise=operations * x.numel())


def _per_output(operations: int) -> Rule:
    return lambda output, *_: Cost(elementwise=operations * output.numel())


def _window(rank: int) -> Rule:
    return lambda output, x, kernel, *_: Cost(elementwise=output.numel() * math.prod((list(kernel) * rank)[:rank]))


def _fft(output: Tensor, x: Tensor, axes: Sequence[int], *_: object) -> Cost:
    """The customary 5 N log₂ N for a complex transform, and half of it for a real one."""
    signal = output if x.is_complex() else x
    points = math.prod(signal.shape[axis] for axis in axes)
    return Cost(elementwise=round((5 if signal.is_complex() else 2.5) * signal.numel() * math.log2(max(points, 1))))


_resample = jit_handles.elementwise_flop_counter

_OTHERS: dict[str, Rule] = {
    "_fft_c2c _fft_r2c _fft_c2r": _fft,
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
RULES = products.RULES | by_name(_OTHERS)
