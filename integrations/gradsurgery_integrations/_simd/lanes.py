"""A numba type for 16 float32 values, with the arithmetic of a scalar.

Kernels written on it are vectorised by construction. LLVM maps a value to one AVX-512 register,
two AVX2 registers or four NEON ones. Scalars broadcast, and comparisons give a mask.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

WIDTH = 16
FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
INTEGERS = ir.VectorType(ir.IntType(32), WIDTH)
FLAGS = ir.VectorType(ir.IntType(1), WIDTH)

Lanes: TypeAlias = Any  # exists only inside compiled code


class LanesType(types.Type):  # type: ignore[misc]
    """numba's type for 16 float32 values."""


class MaskType(types.Type):  # type: ignore[misc]
    """numba's type for 16 flags, one per lane."""


LANES, MASK = LanesType("Lanes"), MaskType("LaneMask")
extending.register_model(LanesType)(lambda m, t: extending.models.PrimitiveModel(m, t, FLOATS))
extending.register_model(MaskType)(lambda m, t: extending.models.PrimitiveModel(m, t, FLAGS))


def instruction(result: Any, *parameters: Any) -> Callable[[Any], Callable[..., Any]]:
    """Turn `emit(builder, *values)` into a function that kernels can call.

    Arguments are converted to `parameters`. An array parameter arrives as a pointer to its data.
    """

    def define(emit: Any) -> Callable[..., Any]:
        def name() -> None:
            raise TypeError(f"{emit.__name__} can only be called from a compiled kernel")

        name.__doc__ = emit.__doc__
        _register(name, result, parameters, emit)
        return name

    return define


def _register(key: Any, result: Any, parameters: tuple[Any, ...], emit: Any) -> None:
    def accepts(parameter: Any, given: Any) -> bool:
        if parameter is types.Array:
            return isinstance(given, types.Array) and given.layout == "C"
        return given == parameter or (parameter != MASK and isinstance(given, types.Number))

    def infer(*given: Any) -> Any:
        fits = len(given) == len(parameters) and all(map(accepts, parameters, given))
        # Operators on two scalars stay numba's own.
        is_ours = key.__module__ != "_operator" or LANES in given or MASK in given
        return result if fits and is_ours else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        triples = zip(values, signature.args, parameters, strict=True)
        emitted = emit(builder, *(convert(context, builder, *triple) for triple in triples))
        return context.get_dummy_value() if result == types.none else emitted

    typers = (
        lambda a: infer(a),
        lambda a, b: infer(a, b),
        lambda a, b, c: infer(a, b, c),
    )  # numba reads the parameter list, so it cannot be variadic
    extending.type_callable(key)(lambda context: typers[len(parameters) - 1])
    if key.__module__ != "_operator":
        extending.lower_builtin(key, types.VarArg(types.Any))(lower)
        return
    extending.lower_builtin(key, *parameters)(lower)
    if parameters == (LANES, LANES):
        extending.lower_builtin(key, LANES, types.Number)(lower)
        extending.lower_builtin(key, types.Number, LANES)(lower)


def convert(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if wanted is types.Array:
        return context.make_array(given)(context, builder, value).data
    if wanted == LANES and given != LANES:
        return broadcast(builder, context.cast(builder, value, given, types.float32))
    return context.cast(builder, value, given, wanted)


def shuffle(builder: Any, first: Any, second: Any, order: Any) -> Any:
    indices = ir.Constant(ir.VectorType(ir.IntType(32), len(order)), list(order))
    return builder.shuffle_vector(first, second, indices)


def broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, WIDTH), ir.Undefined)
    return shuffle(
        builder, builder.insert_element(empty, scalar, ir.IntType(32)(0)), empty, [0] * WIDTH
    )


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, values)


def _define_operators() -> None:
    pair = (LANES, LANES)
    for name, opcode in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():

        def arithmetic(builder: Any, a: Any, b: Any, opcode: str = opcode) -> Any:
            return getattr(builder, opcode)(a, b, flags=["contract"])

        _register(getattr(operator, name), LANES, pair, arithmetic)
        _register(getattr(operator, f"i{name}"), LANES, pair, arithmetic)
    for name, symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():

        def compare(builder: Any, a: Any, b: Any, symbol: str = symbol) -> Any:
            return builder.fcmp_ordered(symbol, a, b)

        _register(getattr(operator, name), MASK, pair, compare)
    _register(operator.neg, LANES, (LANES,), lambda builder, a: builder.fneg(a))
    _register(operator.and_, MASK, (MASK, MASK), lambda builder, a, b: builder.and_(a, b))
    _register(operator.invert, MASK, (MASK,), lambda builder, a: builder.not_(a))


def _elementwise(name: str) -> Callable[..., Any]:
    return instruction(LANES, LANES)(
        lambda builder, a: call_llvm(builder, f"{name}.v16f32", FLOATS, a)
    )


_define_operators()
sqrt, floor, ceil, absolute = map(_elementwise, ("sqrt", "floor", "ceil", "fabs"))


@instruction(LANES, LANES)
def splat(builder: Any, value: Any) -> Any:
    """A scalar in every lane."""
    return value


@instruction(LANES, MASK, LANES, LANES)
def where(builder: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    return builder.select(mask, chosen, otherwise)


@instruction(LANES, LANES, LANES)
def at_most(builder: Any, value: Any, limit: Any) -> Any:
    """The smaller of the two; NaN gives `limit`."""
    return builder.select(builder.fcmp_ordered("<", value, limit), value, limit)


@instruction(LANES, LANES, LANES)
def at_least(builder: Any, value: Any, limit: Any) -> Any:
    """The larger of the two; NaN gives `limit`."""
    return builder.select(builder.fcmp_ordered(">", value, limit), value, limit)


@instruction(types.int64, MASK)
def count_true(builder: Any, mask: Any) -> Any:
    return builder.ctpop(builder.zext(builder.bitcast(mask, ir.IntType(WIDTH)), ir.IntType(64)))


@instruction(LANES, LANES, types.int32)
def lane(builder: Any, value: Any, index: Any) -> Any:
    """One lane's value in every lane."""
    return broadcast(builder, builder.extract_element(value, index))


@instruction(types.float32, LANES)
def total(builder: Any, value: Any) -> Any:
    """The sum of the lanes, in a fixed order."""
    for half in (8, 4, 2, 1):
        low, high = (shuffle(builder, value, value, range(at, at + half)) for at in (0, half))
        value = builder.fadd(low, high)
    return builder.extract_element(value, ir.IntType(32)(0))


@instruction(LANES, LANES, LANES)
def shift_exponent(builder: Any, value: Any, carrier: Any) -> Any:
    """Add the integer in the low mantissa bits of `carrier` to the exponent of `value`."""
    shifted = builder.shl(builder.bitcast(carrier, INTEGERS), INTEGERS([23] * WIDTH))
    return builder.bitcast(builder.add(builder.bitcast(value, INTEGERS), shifted), FLOATS)


@instruction(LANES, LANES)
def biased_exponent(builder: Any, value: Any) -> Any:
    """floor(log2(value)) + 127 for positive values."""
    bits = builder.lshr(builder.bitcast(value, INTEGERS), INTEGERS([23] * WIDTH))
    return builder.sitofp(bits, FLOATS)
