"""Small matrix products inside a kernel, on data that is already in the core's caches."""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import register_jitable

from attnzoo.backends import loops
from attnzoo.backends.numba.compiler import never_inline, routine
from attnzoo.backends.numba.launch import Pointer
from attnzoo.backends.numba.simd import HAS_AVX512, LANES, Definition, intrinsic, repeat, shift, vector_address

ROWS, VECTORS = 4, 3
"""Rows are rounded up to a multiple of the one. Products are fastest in groups of the other."""


class Matrix(NamedTuple):
    """A matrix of scalars or of vectors, with the steps to its next row and its next column."""

    data: Pointer
    row: int
    column: int


divide_up = register_jitable(loops.divide_up)


@register_jitable
def share_of(count: int, part: int, parts: int) -> tuple[int, int]:
    """The start and the end of one of several even parts."""
    return count * part // parts, count * (part + 1) // parts


@routine
def multiply(out: Matrix, a: Matrix, b: Matrix, rows: int, vectors: int, depth: int, add: bool) -> None:
    """out (+)= a @ b, where `a` has rows × depth scalars, and `b` has depth × vectors vectors.

    In `a` and `b`, int32 stands for a pair of bfloat16 values.
    """
    never_inline()
    roomy, vector = _has_registers_for_24(out.data), 0
    while vector < vectors:
        held, row = min(vectors - vector, VECTORS if roomy else 1), 0
        right = Matrix(shift(b.data, vector * b.column), b.row, b.column)
        while row < rows:
            target = Matrix(shift(out.data, row * out.row + vector * out.column), out.row, out.column)
            left, tall = Matrix(shift(a.data, row * a.row), a.row, a.column), roomy and rows - row > ROWS
            if tall and held == 3:
                _block(target, left, right, depth, add, 8, 3)
            elif tall and held == 2:
                _block(target, left, right, depth, add, 8, 2)
            elif tall:
                _block(target, left, right, depth, add, 8, 1)
            elif roomy and held == 3:
                _block(target, left, right, depth, add, 4, 3)
            elif roomy and held == 2:
                _block(target, left, right, depth, add, 4, 2)
            else:
                _block(target, left, right, depth, add, 4, 1)
            row += 2 * ROWS if tall else ROWS
        vector += held


@intrinsic
def _has_registers_for_24(typing: TypingContext, like: types.CPointer) -> Definition:
    return types.boolean(like), lambda *_: ir.IntType(1)(HAS_AVX512 and like.dtype == types.float32)


def _add_product(builder: ir.IRBuilder, running: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    if a.type == running.type:
        return builder.fadd(running, builder.fmul(a, b, flags=["contract"]), flags=["contract"])
    # LLVM still takes this older signature, for which llvmlite has the types.
    kind = ir.FunctionType(running.type, [running.type, a.type, b.type])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512"), [running, a, b]
    )


@intrinsic(prefer_literal=True)
def _block(
    typing: TypingContext,
    out: types.NamedTuple,
    a: types.NamedTuple,
    b: types.NamedTuple,
    depth: types.Type,
    add: types.Type,
    rows: types.Type,
    vectors: types.Type,
) -> Definition | None:
    """One block of the product, with its sums in registers. Written as IR, so that it is unrolled for certain."""
    if not isinstance(rows, types.IntegerLiteral) or not isinstance(vectors, types.IntegerLiteral):
        return None

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> None:
        target, left, right = (Matrix(*cgutils.unpack_tuple(builder, value)) for value in values[:3])
        integer, zero = ir.IntType(64), ir.VectorType(context.get_value_type(out[0].dtype), LANES)(None)

        def offset(matrix: Matrix, row: ir.Value, column: ir.Value) -> ir.Value:
            return builder.add(builder.mul(row, matrix.row), builder.mul(column, matrix.column))

        def address(matrix: Matrix, row: ir.Value, column: int) -> ir.Value:
            element = zero.type.element if matrix is target else context.get_value_type(b[0].dtype)
            return vector_address(builder, matrix.data, offset(matrix, row, integer(column)), element)[0]

        sums = {
            (row, vector): cgutils.alloca_once_value(builder, zero)
            for row in range(rows.literal_value)
            for vector in range(vectors.literal_value)
        }
        with cgutils.for_range(builder, values[3]) as loop:
            factors = [builder.load(address(right, loop.index, v), align=4) for v in range(vectors.literal_value)]
            for row in range(rows.literal_value):
                scalar = repeat(builder, builder.load(builder.gep(left.data, [offset(left, integer(row), loop.index)])))
                for vector, factor in enumerate(factors):
                    running = sums[row, vector]
                    builder.store(_add_product(builder, builder.load(running), scalar, factor), running)
        with builder.if_then(values[4]):
            for (row, vector), running in sums.items():
                earlier = builder.load(address(target, integer(row), vector), align=4)
                builder.store(builder.fadd(builder.load(running), earlier), running)
        for (row, vector), running in sums.items():
            builder.store(builder.load(running), address(target, integer(row), vector), align=4)

    return types.void(out, a, b, types.int64, types.boolean, rows, vectors), emit
