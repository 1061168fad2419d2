"""A 16-lane vector type for numba.

Explicit vectors keep accumulators in registers and handle ragged ends with masks, which LLVM's
auto-vectoriser does not do on loops as short as a pixel's channels. LLVM maps them to any CPU.
Inside a kernel, vectors take `+`, `-`, `*`, `<`, `>` and `==`, with each other or with scalars.
A pointer to uint16 stands for bfloat16, which is widened to float32 as it is loaded.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.registry import cpu_target
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
HAS_PAIR_PRODUCTS = HAS_AVX512 and "+avx512bf16" in cpu_target.target_context.codegen().magic_tuple()[2]
"""Whether one instruction multiplies pairs of bfloat16 values and adds both products."""

# Untyped, since an intrinsic's first parameter is numba's and callers leave it out.
intrinsic: Any = extending.intrinsic
Definition = tuple[Signature, Callable[..., object]]
"""What an intrinsic makes of its arguments' types: its signature, and the function that emits its code."""

_INT16, _INT32 = ir.IntType(16), ir.IntType(32)
_WORDS = ir.VectorType(_INT32, LANES)
_LANE_NUMBERS = _WORDS(list(range(LANES)))


class Lanes(Protocol):
    """A vector, as the code of a kernel sees it."""

    def __add__(self, other: "Lanes | float") -> "Lanes": ...
    def __sub__(self, other: "Lanes | float") -> "Lanes": ...
    def __mul__(self, other: "Lanes | float") -> "Lanes": ...
    def __rmul__(self, other: float) -> "Lanes": ...
    def __gt__(self, other: "Lanes | float") -> "Lanes": ...


class Registers(Protocol):
    """What `registers` returns."""

    def __getitem__(self, index: int) -> Lanes: ...
    def __setitem__(self, index: int, value: Lanes) -> None: ...


class Vector(types.Type):
    """The type of `Lanes`, as the compiler sees it."""

    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


MASK = Vector(types.boolean)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        lane = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def repeat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    """For IR builders: `scalar` in every lane."""
    undefined = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(undefined, scalar, _INT32(0))
    return builder.shuffle_vector(first, undefined, ir.Constant(_LANE_NUMBERS.type, None))


def _as_vectors(
    context: BaseContext, builder: ir.IRBuilder, kinds: Sequence[types.Type], values: Sequence[ir.Value]
) -> list[ir.Value]:
    element = _vector_among(kinds).element
    return [
        value if isinstance(kind, Vector) else repeat(builder, context.cast(builder, value, kind, element))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _vector_among(kinds: Sequence[types.Type]) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", _LANE_NUMBERS, repeat(builder, builder.trunc(count, _INT32)))


def _call(
    builder: ir.IRBuilder,
    name: str,
    vector: ir.VectorType,
    result: ir.Type,
    arguments: list[ir.Value],
    **flags: list[str],
) -> ir.Value:
    suffix = f"v{LANES}{vector.element.intrinsic_name}"
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name.format(suffix))
    return builder.call(function, arguments, **flags)


def _define_operator(
    symbols: list[Callable[..., object]],
    emit: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value],
    result: Vector | None = None,
) -> None:
    def infer(context: TypingContext) -> Callable[[types.Type, types.Type], Vector | None]:
        return lambda a, b: (result or vector) if (vector := _vector_among((a, b))) else None

    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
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
def zeros(typing: TypingContext, like: types.CPointer) -> Definition:
    """A vector of zeros, of the type that is loaded from the pointer `like`."""
    vector = _loaded(like)
    return vector(like), lambda context, *_: context.get_constant_null(vector)


@intrinsic
def lane_numbers(typing: TypingContext, like: types.CPointer) -> Definition:
    """0, 1, ... 15, of the type that is loaded from the pointer `like`."""
    vector = _loaded(like)
    return vector(like), lambda context, builder, *_: builder.sitofp(_LANE_NUMBERS, context.get_value_type(vector))


@intrinsic(prefer_literal=True)
def registers(typing: TypingContext, count: types.Type, initial: types.Type) -> Definition | None:
    """A local array of `count` (a literal) vectors, each set to `initial`."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        array = cgutils.alloca_once(builder, values[1].type, size=count.literal_value)
        for index in range(count.literal_value):
            builder.store(values[1], builder.gep(array, [_INT32(index)]))
        return array

    return types.CPointer(initial)(count, initial), emit


@intrinsic(prefer_literal=True)
def stack_space(typing: TypingContext, count: types.Type, like: types.CPointer) -> Definition | None:
    """Uninitialised stack space for `count` (a literal) of what the pointer `like` points to."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        with builder.goto_entry_block():
            space = builder.alloca(context.get_value_type(like.dtype), count.literal_value)
        space.align = 64
        return space

    return like(count, like), emit


def _loaded(pointer: types.CPointer) -> Vector:
    return Vector(types.float32 if pointer.dtype == types.uint16 else pointer.dtype)


def _from_memory(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    if value.type.element != _INT16:
        return value
    bits = builder.shl(builder.zext(value, _WORDS), _WORDS([16] * LANES))
    return builder.bitcast(bits, ir.VectorType(ir.FloatType(), LANES))


def _converted(builder: ir.IRBuilder, value: ir.Value, element: ir.Type) -> ir.Value:
    target = ir.VectorType(element, LANES)
    if value.type.element == element:
        return value
    if element != _INT16:
        return (builder.fpext if element == ir.DoubleType() else builder.fptrunc)(value, target)
    # To nearest, with ties to even. The carry would turn some NaNs into zero.
    bits, sixteen = builder.bitcast(value, _WORDS), _WORDS([16] * LANES)
    odd = builder.and_(builder.lshr(bits, sixteen), _WORDS([1] * LANES))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, _WORDS([0x7FFF] * LANES))), sixteen)
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, _WORDS([0x7FC0] * LANES), rounded), target)


def _whole_or_masked(
    builder: ir.IRBuilder, count: ir.Value, whole: Callable[[], object], masked: Callable[[ir.Value], object]
) -> None:
    if HAS_AVX512:
        masked(_first_lanes(builder, count))
        return
    # Elsewhere masked access is slow, so only ragged ends use it.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (if_whole, if_ragged):
        with if_whole:
            whole()
        with if_ragged:
            masked(_first_lanes(builder, count))


def vector_address(
    builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, element: ir.Type
) -> tuple[ir.Value, ir.VectorType]:
    """For IR builders: the address of the vector at `pointer[offset:]`, and its type."""
    vector = ir.VectorType(element, LANES)
    return builder.bitcast(builder.gep(pointer, [offset]), vector.as_pointer()), vector


@intrinsic
def load(typing: TypingContext, pointer: types.CPointer, offset: types.Type, count: types.Type) -> Definition:
    """Up to `count` values from `pointer[offset:]`; the other lanes are zero, and their memory is not touched."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        address, vector = vector_address(builder, values[0], values[1], context.get_value_type(pointer.dtype))
        result = cgutils.alloca_once(builder, vector)

        def masked(mask: ir.Value) -> None:
            arguments = [address, _INT32(2), mask, vector(None)]
            builder.store(_call(builder, "llvm.masked.load.{}.p0", vector, vector, arguments), result)

        _whole_or_masked(builder, values[2], lambda: builder.store(builder.load(address, align=2), result), masked)
        return _from_memory(builder, builder.load(result))

    return _loaded(pointer)(pointer, types.int64, types.int64), emit


@intrinsic
def broadcast(typing: TypingContext, pointer: types.CPointer, offset: types.Type) -> Definition:
    """`pointer[offset]` in every lane."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        return _from_memory(builder, repeat(builder, builder.load(builder.gep(values[0], [values[1]]))))

    return _loaded(pointer)(pointer, types.int64), emit


@intrinsic
def store(
    typing: TypingContext, pointer: types.CPointer, offset: types.Type, count: types.Type, vector: Vector
) -> Definition:
    """Write up to `count` lanes to `pointer[offset:]`, rounded to its type."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> None:
        address, kind = vector_address(builder, values[0], values[1], context.get_value_type(pointer.dtype))
        value = _converted(builder, values[3], kind.element)

        def masked(mask: ir.Value) -> None:
            _call(builder, "llvm.masked.store.{}.p0", kind, ir.VoidType(), [value, address, _INT32(2), mask])

        _whole_or_masked(builder, values[2], lambda: builder.store(value, address, align=2), masked)

    return types.void(pointer, types.int64, types.int64, vector), emit


@intrinsic
def shift(typing: TypingContext, pointer: types.CPointer, offset: types.Type) -> Definition:
    """The pointer to `pointer[offset]`."""
    return pointer(pointer, types.int64), lambda context, builder, _, values: builder.gep(values[0], [values[1]])


@intrinsic
def prefetch(typing: TypingContext, pointer: types.CPointer, offset: types.Type) -> Definition:
    """Start to fetch `pointer[offset]` into the core's cache. Any address is allowed."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> None:
        address = builder.bitcast(builder.gep(values[0], [values[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT32(0), _INT32(2), _INT32(1)])

    return types.void(pointer, types.int64), emit


@intrinsic
def opaque(typing: TypingContext, number: types.Type) -> Definition:
    """`number`, unknown to LLVM. A loop that steps by it is not unrolled, which costs dearly on short ones."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        return builder.asm(ir.FunctionType(values[0].type, [values[0].type]), "", "=r,0", list(values), False)

    return types.int64(types.int64), emit


@intrinsic
def widen(typing: TypingContext, vector: Vector) -> Definition:
    """`vector` in float64."""
    return Vector(types.float64)(vector), lambda context, builder, _, values: _converted(
        builder, values[0], ir.DoubleType()
    )


@intrinsic
def paired(typing: TypingContext, even: Vector, odd: Vector) -> Definition:
    """Two float32 vectors, rounded to bfloat16, in the halves of each lane of one."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        halves = [_converted(builder, value, _INT16) for value in values]
        lanes = ir.VectorType(_INT32, 2 * LANES)([lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)])
        return builder.bitcast(builder.shuffle_vector(*halves, lanes), _WORDS)

    return Vector(types.int32)(even, odd), emit


@intrinsic(prefer_literal=True)
def reinterpret(
    typing: TypingContext, pointer: types.CPointer, element: types.CPointer | types.NumberClass
) -> Definition:
    """`pointer`, as one to another of numba's types, or to what another pointer points to."""
    result = element if isinstance(element, types.CPointer) else types.CPointer(element.instance_type)
    return result(pointer, element), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(result)
    )


@intrinsic
def transpose(typing: TypingContext, square: types.CPointer) -> Definition:
    """Exchange the rows and lanes of 16 `registers`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> None:
        places, half = [builder.gep(values[0], [_INT32(row)]) for row in range(LANES)], LANES // 2
        rows = [builder.load(place) for place in places]
        zips = [_WORDS([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
        for _ in range(4):
            rows = [builder.shuffle_vector(rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]
        for place, row in zip(places, rows, strict=True):
            builder.store(row, place)

    return types.void(square), emit


@intrinsic
def first(typing: TypingContext, count: types.Type) -> Definition:
    """The mask of the first `count` lanes."""
    return MASK(types.int64), lambda context, builder, _, values: _first_lanes(builder, values[0])


@intrinsic
def where(typing: TypingContext, mask: Vector, a: types.Type, b: types.Type) -> Definition:
    """`a` in the lanes of `mask` and `b` in the others. One of the two may be a scalar."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        return builder.select(values[0], *_as_vectors(context, builder, signature.args[1:], values[1:]))

    return _vector_among((a, b))(mask, a, b), emit


@intrinsic
def total(typing: TypingContext, vector: Vector) -> Definition:
    """The sum of the lanes."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        kind = values[0].type
        arguments = [kind.element(-0.0), values[0]]
        return _call(builder, "llvm.vector.reduce.fadd.{}", kind, kind.element, arguments, fastmath=["reassoc"])

    return vector.element(vector), emit


@intrinsic
def largest(typing: TypingContext, vector: Vector) -> Definition:
    """The greatest lane, or NaN if any lane is."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        kind = values[0].type
        nans = builder.fcmp_unordered("uno", values[0], values[0])
        numbers = builder.select(nans, kind(None), values[0])
        greatest = _call(builder, "llvm.vector.reduce.fmax.{}", kind, kind.element, [numbers], fastmath=["nnan"])
        clean = builder.icmp_unsigned("==", builder.bitcast(nans, _INT16), _INT16(0))
        return builder.select(clean, greatest, kind.element(float("nan")))

    return vector.element(vector), emit


@intrinsic
def pack(typing: TypingContext, mask: Vector) -> Definition:
    """A mask as 16 bits."""
    return types.int16(mask), lambda context, builder, _, values: builder.bitcast(values[0], ir.IntType(LANES))


@intrinsic
def unpack(typing: TypingContext, bits: types.Type) -> Definition:
    """The mask that `pack` made `bits` from."""
    return MASK(bits), lambda context, builder, _, values: builder.bitcast(values[0], context.get_value_type(MASK))
