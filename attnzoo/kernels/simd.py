"""A 16-lane vector type for numba.

Explicit vectors keep accumulators in registers and handle ragged ends with masks, which LLVM's
auto-vectoriser does not do on loops as short as a pixel's channels. LLVM maps them to any CPU.
Inside a kernel, vectors take `+`, `-`, `*`, `<`, `>` and `==`, with each other or with scalars.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16

# Untyped, since an intrinsic's first parameter is numba's and callers leave it out.
intrinsic: Any = extending.intrinsic

_INT32 = ir.IntType(32)
_LANE_NUMBERS = ir.Constant(ir.VectorType(_INT32, LANES), list(range(LANES)))


class Vector(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


MASK = Vector(types.boolean)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def _repeat(builder: Any, scalar: Any) -> Any:
    undefined = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(undefined, scalar, _INT32(0))
    return builder.shuffle_vector(first, undefined, ir.Constant(_LANE_NUMBERS.type, None))


def _as_vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    element = _vector_among(kinds).element
    return [
        value if isinstance(kind, Vector) else _repeat(builder, context.cast(builder, value, kind, element))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _vector_among(kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _LANE_NUMBERS, _repeat(builder, builder.trunc(count, _INT32)))


def _call(builder: Any, name: str, vector: Any, result: Any, arguments: list[Any], **flags: Any) -> Any:
    suffix = f"v{LANES}f{32 if vector.element == ir.FloatType() else 64}"
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name.format(suffix))
    return builder.call(function, arguments, **flags)


def _define_operator(symbols: list[Any], emit: Callable[[Any, Any, Any], Any], result: Any = None) -> None:
    def infer(context: Any) -> Any:
        return lambda a, b: (result or vector) if (vector := _vector_among((a, b))) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_as_vectors(context, builder, signature.args, values))

    for symbol in symbols:
        type_callable(symbol)(infer)
        for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(symbol, *kinds)(lower)


_FUSABLE = ("contract",)
_define_operator([operator.add, operator.iadd], lambda builder, a, b: builder.fadd(a, b, flags=_FUSABLE))
_define_operator([operator.sub], lambda builder, a, b: builder.fsub(a, b, flags=_FUSABLE))
_define_operator([operator.mul], lambda builder, a, b: builder.fmul(a, b, flags=_FUSABLE))
_define_operator([operator.lt], lambda builder, a, b: builder.fcmp_ordered("<", a, b), MASK)
_define_operator([operator.gt], lambda builder, a, b: builder.fcmp_ordered(">", a, b), MASK)
_define_operator([operator.eq], lambda builder, a, b: builder.fcmp_ordered("==", a, b), MASK)


@intrinsic
def zeros(typing: Any, like: Any) -> Any:
    """A vector of zeros, of the element type that the pointer `like` points to."""
    vector = Vector(like.dtype)
    return vector(like), lambda context, *_: context.get_constant_null(vector)


@intrinsic
def splat(typing: Any, scalar: Any) -> Any:
    """`scalar` in every lane."""
    return Vector(scalar)(scalar), lambda context, builder, _, values: _repeat(builder, values[0])


@intrinsic
def lane_numbers(typing: Any, like: Any) -> Any:
    """0, 1, ... 15, of the element type that the pointer `like` points to."""
    vector = Vector(like.dtype)
    return vector(like), lambda context, builder, *_: builder.sitofp(_LANE_NUMBERS, context.get_value_type(vector))


@intrinsic(prefer_literal=True)
def registers(typing: Any, count: Any, initial: Any) -> Any:
    """A local array of `count` (a literal) vectors, each set to `initial`."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = cgutils.alloca_once(builder, values[1].type, size=count.literal_value)
        for index in range(count.literal_value):
            builder.store(values[1], builder.gep(array, [_INT32(index)]))
        return array

    return types.CPointer(initial)(count, initial), emit


@intrinsic(prefer_literal=True)
def scratch(typing: Any, count: Any, like: Any) -> Any:
    """Uninitialised stack space for `count` (a literal) of what the pointer `like` points to."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(context.get_value_type(like.dtype), count.literal_value)
        space.align = 64
        return space

    return like(count, like), emit


@intrinsic
def load(typing: Any, pointer: Any, offset: Any, count: Any) -> Any:
    """Up to `count` values from `pointer[offset:]`; the other lanes are zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        address = builder.bitcast(builder.gep(values[0], [values[1]]), vector.as_pointer())
        result = cgutils.alloca_once(builder, vector)
        # Masked access is slow on CPUs without AVX-512, so only ragged ends use it.
        with builder.if_else(builder.icmp_signed(">=", values[2], values[2].type(LANES))) as (whole, ragged):
            with whole:
                builder.store(builder.load(address, align=4), result)
            with ragged:
                arguments = [address, _INT32(4), _first_lanes(builder, values[2]), vector(None)]
                builder.store(_call(builder, "llvm.masked.load.{}.p0", vector, vector, arguments), result)
        return builder.load(result)

    return Vector(pointer.dtype)(pointer, types.int64, types.int64), emit


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Write up to `count` lanes to `pointer[offset:]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        value = values[3]
        address = builder.bitcast(builder.gep(values[0], [values[1]]), value.type.as_pointer())
        with builder.if_else(builder.icmp_signed(">=", values[2], values[2].type(LANES))) as (whole, ragged):
            with whole:
                builder.store(value, address, align=4)
            with ragged:
                arguments = [value, address, _INT32(4), _first_lanes(builder, values[2])]
                _call(builder, "llvm.masked.store.{}.p0", value.type, ir.VoidType(), arguments)

    return types.void(pointer, types.int64, types.int64, Vector(pointer.dtype)), emit


@intrinsic
def first(typing: Any, count: Any) -> Any:
    """The mask of the first `count` lanes."""
    return MASK(types.int64), lambda context, builder, _, values: _first_lanes(builder, values[0])


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes of `mask` and `b` in the others. One of the two may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], *_as_vectors(context, builder, signature.args[1:], values[1:]))

    return _vector_among((a, b))(mask, a, b), emit


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = values[0].type
        arguments = [kind.element(-0.0), values[0]]
        return _call(builder, "llvm.vector.reduce.fadd.{}", kind, kind.element, arguments, fastmath=["reassoc"])

    return vector.element(vector), emit


@intrinsic
def largest(typing: Any, vector: Any) -> Any:
    """The greatest lane. No lane may be NaN."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = values[0].type
        return _call(builder, "llvm.vector.reduce.fmax.{}", kind, kind.element, list(values), fastmath=["nnan"])

    return vector.element(vector), emit


@intrinsic
def pack(typing: Any, mask: Any) -> Any:
    """A mask as 16 bits."""
    return types.int16(mask), lambda context, builder, _, values: builder.bitcast(values[0], ir.IntType(LANES))


@intrinsic
def unpack(typing: Any, bits: Any) -> Any:
    """The mask that `pack` made `bits` from."""
    return MASK(bits), lambda context, builder, _, values: builder.bitcast(values[0], context.get_value_type(MASK))
