"""What numba's own compiler cannot be told: raw addresses, and vector code for short rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

#: Rows at least this wide can use the vector code. LLVM splits the vectors on narrower hardware.
LANES = 8
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_PREFETCH_DISTANCE = 768
_INDEX = ir.IntType(64)


#: Gives a literal and an unsigned loop counter one type, so that a callee is compiled once.
signed = cast(Callable[[int], int], np.int64)


def jit(**options: Any) -> Callable[[Function], Function]:
    # Sums may be reordered, which lets them vectorise; infinities and NaNs are still honoured.
    decorator = numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy", **options)
    return cast(Callable[[Function], Function], decorator)


def _intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(definition))


@_intrinsic
def pointer(typing_context: Any, address: Any, sample: Any) -> Any:
    """An address as a pointer to the element type of the array `sample`."""
    pointer_type = numba.types.CPointer(sample.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

    return pointer_type(address, sample), generate


class _Row:
    """One row of two gradients, read as whole vectors and a last one that may overlap them."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder = builder
        self.element = context.get_value_type(signature.args[0].dtype)
        self.vector = ir.VectorType(self.element, LANES)
        *self.pointers, self.start, width = arguments[:4]
        self.last = builder.sub(width, _INDEX(LANES))

    def whole_vectors(self) -> Any:
        return cgutils.for_range_slice(self.builder, _INDEX(0), self.last, _INDEX(LANES))

    def _address(self, base: Any, offset: Any) -> Any:
        place = self.builder.gep(base, [self.builder.add(self.start, offset)])
        return self.builder.bitcast(place, self.vector.as_pointer())

    def load(self, offset: Any) -> list[Any]:
        builder = self.builder
        loaded = [builder.load(self._address(base, offset), align=4) for base in self.pointers]
        return [
            each if self.vector == _DOUBLES else builder.fpext(each, _DOUBLES) for each in loaded
        ]

    def prefetch(self, offset: Any) -> None:
        """The hardware falls behind when every row ends in a reduction or an overlapping store."""
        builder, byte_pointer, word = self.builder, ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte_pointer, word, word, word])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], kind)
        for base in self.pointers:
            ahead = self._address(base, builder.add(offset, _INDEX(_PREFETCH_DISTANCE)))
            builder.call(
                prefetch, [builder.bitcast(ahead, byte_pointer), word(0), word(3), word(1)]
            )

    def store(self, values: Any, offset: Any) -> None:
        values = values if self.vector == _DOUBLES else self.builder.fptrunc(values, self.vector)
        self.builder.store(values, self._address(self.pointers[0], offset), align=4)

    def splat(self, scalar: Any) -> Any:
        vector = ir.VectorType(scalar.type, LANES)(None)
        vector = self.builder.insert_element(vector, scalar, ir.IntType(32)(0))
        return self.builder.shuffle_vector(
            vector, vector, ir.VectorType(ir.IntType(32), LANES)(None)
        )

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.builder.fadd(self.builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


@_intrinsic
def row_products(typing_context: Any, first: Any, second: Any, start: Any, width: Any) -> Any:
    """(a·a, a·b, b·b) over `width` values from `start` on."""
    index = numba.types.int64

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row = _Row(context, builder, signature, arguments)
        lanes = ir.VectorType(_INDEX, LANES)(list(range(LANES)))
        overlap = builder.and_(builder.neg(row.last), _INDEX(LANES - 1))
        fresh = builder.icmp_signed(">=", lanes, row.splat(overlap))
        a, b = (builder.select(fresh, each, _DOUBLES(None)) for each in row.load(row.last))
        pairs = (a, a), (a, b), (b, b)
        sums = [cgutils.alloca_once_value(builder, builder.fmul(x, y)) for x, y in pairs]
        with row.whole_vectors() as (offset, _):
            row.prefetch(offset)
            a, b = row.load(offset)
            for total, (x, y) in zip(sums, ((a, a), (a, b), (b, b)), strict=True):
                builder.store(row.multiply_add(x, y, builder.load(total)), total)
        double = ir.DoubleType()
        reduce = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(double, [double, _DOUBLES]),
            f"llvm.vector.reduce.fadd.v{LANES}f64",
        )
        totals = [
            builder.call(reduce, [double(-0.0), builder.load(total)], fastmath=["reassoc"])
            for total in sums
        ]
        return context.make_tuple(builder, signature.return_type, totals)

    return numba.types.UniTuple(numba.types.float64, 3)(first, second, index, index), generate


@_intrinsic
def row_blend(
    typing_context: Any, first: Any, second: Any, start: Any, width: Any, u: Any, v: Any
) -> Any:
    """a = u·a + v·b over `width` values from `start` on."""
    index, double = numba.types.int64, numba.types.float64

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row = _Row(context, builder, signature, arguments)
        weights = [row.splat(weight) for weight in arguments[4:]]

        def blended(offset: Any) -> Any:
            a, b = row.load(offset)
            return row.multiply_add(weights[0], a, builder.fmul(weights[1], b))

        last = blended(row.last)  # Before the values that it overlaps are overwritten.
        with row.whole_vectors() as (offset, _):
            row.prefetch(offset)
            row.store(blended(offset), offset)
        row.store(last, row.last)

    return numba.types.void(first, second, index, index, double, double), generate
