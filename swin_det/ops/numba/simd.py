"""Pointers, and vectors of `LANES` float32 values, for use inside kernels.

LLVM maps a vector to the CPU's registers: one with AVX-512, two with AVX2 and four with NEON.
Vectors support `+`, `-`, `*` and `/`, also with scalars. Pointers support `+` and indexing.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_jitable, register_model, type_callable

from swin_det.ops.numba import LANES

LOG2_E = math.log2(math.e)

Pointer = Any
Vector = Any

FLOAT32_POINTER = types.CPointer(types.float32)
BFLOAT16_POINTER = types.CPointer(types.uint16)

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_BFLOAT16_NAN = 0x7FC0
_MANTISSA_BITS = 23
# Adding it rounds to an integer, and leaves that integer as a biased exponent in the lowest bits.
_ROUNDING_OFFSET = 1.5 * 2**_MANTISSA_BITS + 127
# A minimax fit of 2**x on [-0.5, 0.5], with a relative error of 1e-7.
_EXP2_COEFFICIENTS = (0.00132647461, 0.0096715204, 0.0555073377, 0.24022242, 0.693146978, 1.0)
_MIN_EXPONENT = -72.0

# Decorates a kernel, or a function that kernels call.
jit = register_jitable(error_model="numpy")
inline = register_jitable(error_model="numpy", forceinline=True)
# Decorates a function that returns a signature and LLVM code. Callers omit its first parameter.
intrinsic: Callable[[Any], Any] = extending.intrinsic


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, _FLOATS)


_VECTOR = _VectorType()


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    if value_type == _VECTOR:
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    first = builder.insert_element(_FLOATS(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _define_elementwise(emit: Callable[..., Any]) -> Any:
    """Return a kernel function that broadcasts its arguments and calls `emit(builder, *them)`."""

    @intrinsic
    def function(_: Any, *argument_types: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(cgutils.unpack_tuple(builder, arguments[0]), argument_types, strict=True)
            return emit(builder, *(_emit_broadcast(context, builder, *pair) for pair in pairs))

        return _VECTOR(types.StarArgTuple.from_types(argument_types)), generate

    return function


def _define_operator(name: str, instruction: str) -> None:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        operands = [_emit_broadcast(context, builder, *pair) for pair in pairs]
        # "contract" lets a product and a sum become one fused multiply-add.
        return getattr(builder, instruction)(*operands, flags=["contract"])

    for function in (getattr(operator, name), getattr(operator, f"i{name}")):
        type_callable(function)(lambda _: lambda a, b: _VECTOR if _VECTOR in (a, b) else None)
        for operand_types in ((_VECTOR, _VECTOR), (_VECTOR, types.Number), (types.Number, _VECTOR)):
            lower_builtin(function, *operand_types)(generate)


_define_operator("add", "fadd")
_define_operator("sub", "fsub")
_define_operator("mul", "fmul")
_define_operator("truediv", "fdiv")

broadcast = _define_elementwise(lambda builder, x: x)
# `select_if_less(a, b, x, y)` is `x if a < b else y`.
select_if_less = _define_elementwise(
    lambda builder, a, b, x, y: builder.select(builder.fcmp_ordered("<", a, b), x, y)
)
_shift_to_exponent = _define_elementwise(
    lambda builder, x: builder.bitcast(
        builder.shl(builder.bitcast(x, _INTEGERS), _INTEGERS(_MANTISSA_BITS)), _FLOATS
    )
)


type_callable(operator.add)(lambda _: lambda a, b: a if isinstance(a, types.CPointer) else None)


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _emit_pointer_sum(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(arguments[0], arguments[1:])


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    """Return the vector at a float32 or bfloat16 `pointer`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if pointer == FLOAT32_POINTER:
            return builder.load(builder.bitcast(arguments[0], _FLOATS.as_pointer()), align=4)
        bits = builder.load(builder.bitcast(arguments[0], _SHORTS.as_pointer()), align=2)
        return builder.bitcast(builder.shl(builder.zext(bits, _INTEGERS), _INTEGERS(16)), _FLOATS)

    return _VECTOR(pointer), generate


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    """Write `vector` at a float32 or bfloat16 `pointer`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, value = arguments
        if pointer == BFLOAT16_POINTER:
            value = _emit_round_to_bfloat16(builder, value)
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=2)

    return types.void(pointer, _VECTOR), generate


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start to load a line into the second-level cache. An invalid address is ignored."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = [builder.bitcast(arguments[0], cgutils.voidptr_t), *map(ir.IntType(32), (0, 2, 1))]
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"),
            values,
        )

    return types.void(pointer), generate


def _emit_round_to_bfloat16(builder: Any, value: Any) -> Any:
    """Round to the nearest value, and a tie to the even one."""
    bits = builder.bitcast(value, _INTEGERS)
    is_odd = builder.and_(builder.lshr(bits, _INTEGERS(16)), _INTEGERS(1))
    rounded = builder.lshr(builder.add(builder.add(bits, _INTEGERS(0x7FFF)), is_odd), _INTEGERS(16))
    is_nan = builder.fcmp_unordered("!=", value, value)
    return builder.trunc(builder.select(is_nan, _INTEGERS(_BFLOAT16_NAN), rounded), _SHORTS)


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the values of `vector`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (total,) = arguments
        for bit in reversed(range(LANES.bit_length() - 1)):
            partners = _INTEGERS([lane ^ 1 << bit for lane in range(LANES)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, partners))
        return builder.extract_element(total, ir.IntType(32)(0))

    return types.float32(_VECTOR), generate


@intrinsic
def transpose_4x4(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Copy 4×4 float32 values, transposed."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def locate_rows(pointer: Any, stride: Any) -> list[Any]:
            rows = [builder.gep(pointer, [builder.mul(stride, stride.type(i))]) for i in range(4)]
            return [
                builder.bitcast(row, ir.VectorType(ir.FloatType(), 4).as_pointer()) for row in rows
            ]

        rows = [builder.load(row, align=4) for row in locate_rows(*arguments[:2])]
        orders = [ir.VectorType(ir.IntType(32), 4)(x) for x in ([0, 4, 1, 5], [2, 6, 3, 7])]
        for _ in range(2):
            rows = [builder.shuffle_vector(*rows[i::2], order) for i in (0, 1) for order in orders]
        for row, pointer in zip(rows, locate_rows(*arguments[2:]), strict=True):
            builder.store(row, pointer, align=4)

    return types.void(source, types.int64, target, types.int64), generate


@inline
def maximum(a: Vector, b: Vector) -> Vector:
    return select_if_less(a, b, b, a)


@inline
def evaluate_polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    """Evaluate a polynomial of degree 5 from its highest power, in a short dependency chain."""
    c5, c4, c3, c2, c1, c0 = coefficients
    square = x * x
    return ((x * c5 + c4) * square + (x * c3 + c2)) * square + (x * c1 + c0)


@inline
def exp2(x: Vector) -> Vector:
    """Return `2**x` for `x < 127`. Results under 2e-22 are zero: subnormal products are slow."""
    rounded = x + _ROUNDING_OFFSET
    mantissa = evaluate_polynomial(_EXP2_COEFFICIENTS, x - (rounded - _ROUNDING_OFFSET))
    return select_if_less(x, _MIN_EXPONENT, 0, mantissa * _shift_to_exponent(rounded))


@inline
def accumulate(pointer: Pointer, vector: Vector) -> None:
    """Add `vector` to the values at `pointer`."""
    store(pointer, load(pointer) + vector)


@inline
def fill_zeros(pointer: Pointer, count: int) -> None:
    """Write `count` zeros, which is a multiple of `LANES`."""
    for offset in range(0, count, LANES):
        store(pointer + offset, broadcast(0))
