"""A float32 SIMD vector as a Numba type, for explicit vectorization in kernels.

LLVM lowers these vectors to whatever the target has, so the same kernels run without AVX.
A *packed* lane holds two bfloat16 numbers, which halves the bytes that a gather moves.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16 if vars(config)["CPU_NAME"] is None and binding.get_host_cpu_features().get("avx512f") else 8
LOOKAHEAD = 32  # the prefetch distance of a gather, in rows

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT_VECTOR = ir.VectorType(_I32, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOAT_VECTOR)


def _register_binary_operator(operation: Callable[..., Any], instruction: str) -> None:
    @type_callable(operation)
    def infer_type(context: Any) -> Any:
        return lambda left, right: vector if left == right == vector else None

    @lower_builtin(operation, _VectorType, _VectorType)
    def lower_call(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return getattr(builder, instruction)(*operands, flags=("contract",))


_register_binary_operator(operator.add, "fadd")
_register_binary_operator(operator.sub, "fsub")
_register_binary_operator(operator.mul, "fmul")
_register_binary_operator(operator.truediv, "fdiv")


def _define_intrinsic(return_type: Any, *parameter_types: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *operands)` into a function that kernels can call.

    A parameter type of `None` is any contiguous array, and arrives as a pointer to its first element.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = [
                context.make_array(actual_type)(context, builder, value).data
                if declared_type is None
                else value
                for declared_type, actual_type, value in zip(
                    parameter_types, signature.args, values, strict=True
                )
            ]
            return emit(builder, *operands)

        def make_signature(*argument_types: Any) -> Any:
            operand_types = [
                declared_type or actual_type
                for declared_type, actual_type in zip(parameter_types, argument_types, strict=True)
            ]
            return return_type(*operand_types), lower_call

        # Numba reads the number of operands from the Python signature.
        typer_by_arity = {
            1: lambda _, a: make_signature(a),
            2: lambda _, a, b: make_signature(a, b),
            3: lambda _, a, b, c: make_signature(a, b, c),
            8: lambda _, a, b, c, d, e, f, g, h: make_signature(a, b, c, d, e, f, g, h),
        }
        infer_type = typer_by_arity[len(parameter_types)]
        infer_type.__name__ = emit.__name__
        return intrinsic(infer_type)

    return decorate


def _emit_pointer(builder: Any, data: Any, offset: Any, pointee_type: Any) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), pointee_type.as_pointer())


def _emit_shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector with `value` in every lane."""
    first_lane = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, _I32(0))
    return _emit_shuffle(builder, first_lane, first_lane, [0] * lanes)


@_define_intrinsic(vector, None, types.int64)
def load(builder: Any, data: Any, offset: Any) -> Any:
    return builder.load(_emit_pointer(builder, data, offset, _FLOAT_VECTOR), align=4)


@_define_intrinsic(types.void, None, types.int64, vector)
def store(builder: Any, data: Any, offset: Any, value: Any) -> None:
    builder.store(value, _emit_pointer(builder, data, offset, _FLOAT_VECTOR), align=4)


@_define_intrinsic(vector, types.float32)
def splat(builder: Any, value: Any) -> Any:
    return broadcast(builder, value, LANES)


@_define_intrinsic(vector, vector)
def sqrt(builder: Any, value: Any) -> Any:
    function_type = ir.FunctionType(_FLOAT_VECTOR, [_FLOAT_VECTOR])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.sqrt.v{LANES}f32")
    return builder.call(function, [value])


@_define_intrinsic(types.float32, vector)
def reduce_sum(builder: Any, value: Any) -> Any:
    """Return the horizontal sum of the lanes."""
    while (half := value.type.count // 2) > 0:
        lower_half = _emit_shuffle(builder, value, value, list(range(half)))
        upper_half = _emit_shuffle(builder, value, value, list(range(half, 2 * half)))
        value = builder.fadd(lower_half, upper_half)
    return builder.extract_element(value, _I32(0))


@_define_intrinsic(vector, vector)
def unpack_low(builder: Any, packed: Any) -> Any:
    """Return the bfloat16 in the low 16 bits of each lane, as float32."""
    words = builder.bitcast(packed, _INT_VECTOR)
    return builder.bitcast(builder.shl(words, ir.Constant(_INT_VECTOR, [16] * LANES)), _FLOAT_VECTOR)


@_define_intrinsic(vector, vector)
def unpack_high(builder: Any, packed: Any) -> Any:
    """Return the bfloat16 in the high 16 bits of each lane, as float32."""
    words = builder.bitcast(packed, _INT_VECTOR)
    return builder.bitcast(builder.and_(words, ir.Constant(_INT_VECTOR, [-(1 << 16)] * LANES)), _FLOAT_VECTOR)


@_define_intrinsic(vector, vector, vector)
def pack(builder: Any, low: Any, high: Any) -> Any:
    """Round two vectors to bfloat16 and pack them. The inverse of `unpack_low` and `unpack_high`."""
    rounding_offset = ir.Constant(_INT_VECTOR, [1 << 15] * LANES)
    shift = ir.Constant(_INT_VECTOR, [16] * LANES)
    low_bits = builder.lshr(builder.add(builder.bitcast(low, _INT_VECTOR), rounding_offset), shift)
    high_bits = builder.lshr(builder.add(builder.bitcast(high, _INT_VECTOR), rounding_offset), shift)
    return builder.bitcast(builder.or_(low_bits, builder.shl(high_bits, shift)), _FLOAT_VECTOR)


def _emit_prefetch(builder: Any, address: Any) -> None:
    address = builder.bitcast(address, ir.IntType(8).as_pointer())
    function_type = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
    builder.call(function, [address, _I32(0), _I32(3), _I32(1)])


@_define_intrinsic(types.void, None, types.int64)
def prefetch(builder: Any, data: Any, offset: Any) -> None:
    _emit_prefetch(builder, builder.gep(data, [offset]))


@_define_intrinsic(
    types.void, None, types.int64, types.int64, None, types.int64, None, types.int64, types.int64
)
def gather_tile(
    builder: Any,
    table: Any,
    width: Any,
    column: Any,
    indices: Any,
    start: Any,
    out: Any,
    out_offset: Any,
    stride: Any,
) -> None:
    """Set out[out_offset + w * stride + j] = table[indices[start + j], column + w], for w, j < LANES.

    It prefetches the rows that the next tiles need, so `indices` must extend LOOKAHEAD past the tile.
    """

    def emit_row_pointer(j: int) -> Any:
        index = builder.zext(builder.load(builder.gep(indices, [builder.add(start, _I64(j))])), _I64)
        return _emit_pointer(builder, builder.gep(table, [column]), builder.mul(index, width), _FLOAT_VECTOR)

    tile = []
    for j in range(LANES):
        tile.append(builder.load(emit_row_pointer(j), align=4))
        _emit_prefetch(builder, emit_row_pointer(j + LOOKAHEAD))
    # Transpose the tile in registers, in log2(LANES) butterfly stages.
    for step in (1, 2, 4, 8)[: LANES.bit_length() - 1]:
        low = [LANES + lane - step if lane & step else lane for lane in range(LANES)]
        high = [LANES + lane if lane & step else lane + step for lane in range(LANES)]
        for j in (j for j in range(LANES) if not j & step):
            pair = tile[j], tile[j + step]
            tile[j], tile[j + step] = _emit_shuffle(builder, *pair, low), _emit_shuffle(builder, *pair, high)
    for w in range(LANES):
        offset = builder.add(out_offset, builder.mul(stride, _I64(w)))
        builder.store(tile[w], _emit_pointer(builder, out, offset, _FLOAT_VECTOR), align=4)
