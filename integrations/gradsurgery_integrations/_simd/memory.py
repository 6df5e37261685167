"""Loads and stores of lanes in contiguous arrays. Offsets count elements, whatever the shape."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from gradsurgery_integrations._simd.lanes import (
    FLOATS,
    INTEGERS,
    LANES,
    WIDTH,
    broadcast,
    call_llvm,
    convert,
    instruction,
    shuffle,
)

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_EVEN, _ODD = range(0, 2 * WIDTH, 2), range(1, 2 * WIDTH, 2)
_intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic(prefer_literal=True)


def _address(builder: Any, data: Any, offset: Any, vector: Any = FLOATS) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


@instruction(LANES, types.Array, types.int64)
def load(builder: Any, data: Any, offset: Any) -> Any:
    return builder.load(_address(builder, data, offset), align=4)


@instruction(types.none, types.Array, types.int64, LANES)
def store(builder: Any, data: Any, offset: Any, value: Any) -> None:
    builder.store(value, _address(builder, data, offset), align=4)


@instruction(types.none, types.Array, types.int64)
def prefetch(builder: Any, data: Any, offset: Any) -> None:
    address = _address(builder, data, offset, ir.IntType(8))
    call_llvm(builder, "prefetch.p0", ir.VoidType(), address, _I32(0), _I32(3), _I32(1))


@instruction(types.int64, types.Array)
def claim(builder: Any, counter: Any) -> Any:
    """The next task number from a counter that threads share."""
    return builder.atomic_rmw("add", counter, _I64(1), "monotonic")


@instruction(types.UniTuple(types.int64, 2), types.int64)
def pop_lowest_bit(builder: Any, bits: Any) -> Any:
    """The index of the lowest set bit, and the other bits."""
    rest = builder.and_(bits, builder.sub(bits, _I64(1)))
    return cgutils.pack_array(builder, [builder.cttz(bits, ir.IntType(1)(1)), rest])


def _pieces(context: Any, builder: Any, signature: Any, values: Any, width: int) -> Any:
    """The address and in-bounds mask of each vector that 16 rows of `width` values occupy."""
    data = convert(context, builder, values[0], signature.args[0], types.Array)
    offset, rows = (
        convert(context, builder, values[i], signature.args[i], types.int64) for i in (1, 2)
    )
    rows = builder.select(builder.icmp_signed("<", rows, _I64(WIDTH)), rows, _I64(WIDTH))
    end = broadcast(builder, builder.mul(builder.trunc(rows, _I32), _I32(width)))
    vector = ir.VectorType(context.get_data_type(signature.args[0].dtype), WIDTH)
    for start in range(0, width * WIDTH, WIDTH):
        inside = builder.icmp_signed("<", INTEGERS(list(range(start, start + WIDTH))), end)
        yield _address(builder, data, builder.add(offset, _I64(start)), vector), inside


def _transpose(builder: Any, vectors: list[Any], rows: int) -> list[Any]:
    """Read the vectors as a row-major matrix with `rows` rows, and lay out its transpose."""
    count = len(vectors)
    columns = count * WIDTH // rows
    if count == 3:
        order = [row * columns + column for column in range(columns) for row in range(rows)]
        head = shuffle(builder, vectors[0], vectors[1], range(2 * WIDTH))
        tail = shuffle(builder, vectors[2], vectors[2], range(2 * WIDTH))
        return [
            shuffle(builder, head, tail, order[at : at + WIDTH]) for at in (0, WIDTH, 2 * WIDTH)
        ]
    if count == 1:
        return vectors
    # For powers of two, each even/odd split rotates the bits of an element's index by one.
    for _ in range(columns.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [shuffle(builder, a, b, order) for order in (_EVEN, _ODD) for a, b in pairs]
    return vectors


@_intrinsic
def load_columns(typing: Any, array: Any, offset: Any, rows: Any, width: Any) -> Any:
    """The columns of up to 16 rows of `width` (3, or a power of two) floats; other lanes are 0."""
    if not isinstance(width, types.IntegerLiteral):
        return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [
            call_llvm(
                builder, "masked.load.v16f32.p0", FLOATS, address, _I32(4), inside, FLOATS(None)
            )
            for address, inside in _pieces(context, builder, signature, values, width.literal_value)
        ]
        return cgutils.pack_array(builder, _transpose(builder, vectors, WIDTH))

    return types.UniTuple(LANES, width.literal_value)(array, offset, rows, width), lower


@_intrinsic
def store_columns(typing: Any, array: Any, offset: Any, rows: Any, columns: Any) -> Any:
    """The reverse of `load_columns`, into a float32 or int32 array."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = _transpose(builder, cgutils.unpack_tuple(builder, values[3]), len(columns))
        pieces = _pieces(context, builder, signature, values, len(columns))
        for vector, (address, inside) in zip(vectors, pieces, strict=True):
            name = "masked.store.v16f32.p0"
            if array.dtype == types.int32:
                name, vector = "masked.store.v16i32.p0", builder.fptosi(vector, INTEGERS)
            call_llvm(builder, name, ir.VoidType(), vector, address, _I32(4), inside)
        return context.get_dummy_value()

    return types.none(array, offset, rows, columns), lower


@_intrinsic
def totals(typing: Any, addends: Any) -> Any:
    """Lane i holds the sum over the lanes of `addends[i]`; the remaining lanes are 0."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, values[0])
        for _ in range(4):
            vectors += [FLOATS(None)] * (len(vectors) % 2)
            vectors = [
                builder.fadd(shuffle(builder, a, b, _EVEN), shuffle(builder, a, b, _ODD))
                for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]

    return LANES(addends), lower
