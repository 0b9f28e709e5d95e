"""A SIMD vector of float32 for Numba, as wide as the target's registers.

The functions named emit_* write LLVM instructions while a kernel is being compiled. The kernels themselves use the
operators + - * / and the functions at the end of this file.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import float32, types
from numba.extending import overload

from kronos_kernels.cpu.numba_internals import (
    TARGET_FEATURES,
    TARGET_TRIPLE,
    VectorType,
    define_intrinsic,
    emit_call,
    jit,
)
from kronos_kernels.cpu.primitives import Floats

if "+avx512f" in TARGET_FEATURES:
    LANES, REGISTERS = 16, 32
elif "+avx" in TARGET_FEATURES:
    LANES, REGISTERS = 8, 16
elif TARGET_TRIPLE.startswith(("aarch64", "arm64")):
    LANES, REGISTERS = 4, 32
else:
    LANES, REGISTERS = 4, 16

# AMD's cores, which alone have SSE4a, stream faster if they prefetch into L1 (3). The others prefetch into L2 (2).
_PREFETCH_LOCALITY = 3 if "+sse4a" in TARGET_FEATURES else 2
# Adding this to a small float rounds it to a whole number, and leaves that number in the low bits of the sum.
_ROUNDER = 1.5 * 2**23

Vector = Any  # A vector's annotation in compiled code.
_NUMBA_VECTOR = VectorType(LANES)
# LLVM's types.
_INT32 = ir.IntType(32)
BYTE_POINTER = ir.IntType(8).as_pointer()
VECTOR = ir.VectorType(ir.FloatType(), LANES)
INTEGERS = ir.VectorType(_INT32, LANES)


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    """Emit and return a vector with `scalar` in every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, _INT32(0)), empty, INTEGERS(None))


def emit_load(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """Emit a load of the vector at `pointer`, which needs no more than a float's alignment, and return it."""
    return builder.load(builder.bitcast(pointer, VECTOR.as_pointer()), align=4)


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    """Emit a store of the vector `value` at `pointer`, which needs no more than a float's alignment."""
    builder.store(value, builder.bitcast(pointer, VECTOR.as_pointer()), align=4)


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Emit a prefetch of the cache line at `pointer`. Any address will do, because a prefetch never faults."""
    address = builder.bitcast(pointer, BYTE_POINTER)
    for_reading, data_cache = _INT32(0), _INT32(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, _INT32(_PREFETCH_LOCALITY), data_cache)


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Emit and return a * b + c, as one instruction where the target has it."""
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)


def _constant(value: float) -> ir.Value:
    return VECTOR([value] * LANES)


def _operation(result: Any, emit: Callable[..., Any]) -> Any:
    """A function for kernels, from emit(builder, *values). A float argument becomes a vector of that float."""

    def emit_on_vectors(builder: ir.IRBuilder, *values: ir.Value) -> Any:
        vectors = [emit_splat(builder, value) if value.type == ir.FloatType() else value for value in values]
        return emit(builder, *vectors)

    return define_intrinsic(result, emit_on_vectors)


def _overload_operator(python_operator: Callable[..., Any], emit: Callable[..., ir.Value]) -> None:
    """Make a binary operator work on two vectors, or on a vector and a float."""
    apply = _operation(_NUMBA_VECTOR, emit)

    # This has no annotations, because Numba wants its signature to equal the lambda's.
    @overload(python_operator)
    def on_vectors(a, b):  # type: ignore[no-untyped-def]
        if _NUMBA_VECTOR in (a, b):
            return lambda a, b: apply(a, b)
        return None


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_minimum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _emit_where_at_most(builder: ir.IRBuilder, value: ir.Value, limit: ir.Value, kept: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<=", value, limit), kept, VECTOR(None))


def _reduction(combine: Callable[..., ir.Value]) -> Any:
    """A function that combines a vector's lanes into one float, pairwise and always in the same order."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        for level in reversed(range(LANES.bit_length() - 1)):
            partners = INTEGERS([lane ^ (1 << level) for lane in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, partners))
        return builder.extract_element(value, _INT32(0))

    return _operation(float32, emit)


def _emit_exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """e^x for x <= 60, as 2^n e^r with a whole n and |r| <= ln 2 / 2.

    Below -60 the result is 0, which keeps slow denormal numbers out of what follows.
    """
    rounder = _constant(_ROUNDER + 127)  # The low bits then hold n + 127, which is the exponent field of 2^n.
    rounded = emit_fma(builder, x, _constant(1 / math.log(2)), rounder)
    n = builder.fsub(rounded, rounder)
    # r = x - n ln 2, in two steps. The first takes a part of ln 2 with so few bits that its product with n is exact.
    ln2_high = 355 / 512
    r = emit_fma(builder, n, _constant(-ln2_high), x)
    r = emit_fma(builder, n, _constant(ln2_high - math.log(2)), r)
    taylor = _constant(1 / math.factorial(7))
    for power in reversed(range(7)):
        taylor = emit_fma(builder, taylor, r, _constant(1 / math.factorial(power)))
    power_of_two = builder.bitcast(builder.shl(builder.bitcast(rounded, INTEGERS), INTEGERS([23] * LANES)), VECTOR)
    underflows = builder.fcmp_ordered("<", x, _constant(-60.0))
    return builder.select(underflows, _constant(0.0), builder.fmul(taylor, power_of_two))


def _emit_mask(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """True in the first `count` lanes."""
    return builder.icmp_signed("<", INTEGERS(list(range(LANES))), emit_splat(builder, builder.trunc(count, _INT32)))


def _emit_load_masked(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value) -> ir.Value:
    name, alignment = f"llvm.masked.load.v{LANES}f32.p0", _INT32(4)
    return emit_call(builder, name, VECTOR, pointer, alignment, _emit_mask(builder, count), VECTOR(None))


def _emit_store_masked(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, count: ir.Value) -> None:
    name, alignment = f"llvm.masked.store.v{LANES}f32.p0", _INT32(4)
    emit_call(builder, name, ir.VoidType(), value, pointer, alignment, _emit_mask(builder, count))


def _emit_store_int16(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    shorts = ir.VectorType(ir.IntType(16), LANES)
    rounded = builder.bitcast(builder.fadd(value, _constant(_ROUNDER)), INTEGERS)
    builder.store(builder.trunc(rounded, shorts), builder.bitcast(pointer, shorts.as_pointer()), align=4)


splat = _operation(_NUMBA_VECTOR, lambda builder, value: value)
load = _operation(_NUMBA_VECTOR, emit_load)
store = _operation(types.void, emit_store)
store_int16 = _operation(types.void, _emit_store_int16)  # Each lane is rounded to the nearest whole number.
prefetch = _operation(types.void, emit_prefetch)
fma = _operation(_NUMBA_VECTOR, emit_fma)
exp = _operation(_NUMBA_VECTOR, _emit_exp)
maximum = _operation(_NUMBA_VECTOR, _emit_maximum)
minimum = _operation(_NUMBA_VECTOR, _emit_minimum)
# where_at_most(value, limit, kept) is `kept` in the lanes where value <= limit, and 0 in the others.
where_at_most = _operation(_NUMBA_VECTOR, _emit_where_at_most)
lane_sum = _reduction(ir.IRBuilder.fadd)
lane_max = _reduction(_emit_maximum)
_load_masked = _operation(_NUMBA_VECTOR, _emit_load_masked)
_store_masked = _operation(types.void, _emit_store_masked)


@jit
def load_some(pointer: Floats, count: int) -> Vector:
    """Load the first `count` floats at `pointer`, or a whole vector if there are more. The other lanes are 0."""
    return load(pointer) if count >= LANES else _load_masked(pointer, count)


@jit
def store_some(pointer: Floats, value: Vector, count: int) -> None:
    """Store the first `count` lanes of `value` at `pointer`: all of them if there are fewer, and none if count <= 0."""
    if count >= LANES:
        store(pointer, value)
    else:
        _store_masked(pointer, value, count)


@jit
def copy(target: Floats, source: Floats, count: int) -> None:
    """Copy `count` 32-bit words from `source` to `target`."""
    for i in range(0, count, LANES):
        store_some(target + i, load_some(source + i, count - i), count - i)
