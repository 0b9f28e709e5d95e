"""A SIMD vector of float32 for Numba, as wide as the target's registers."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import float32, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

from kronos_kernels.cpu.native import Floats, native

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_HAS = set(_FEATURES.split(","))
LANES = 16 if "+avx512f" in _HAS else 8 if "+avx" in _HAS else 4
REGISTERS = 32 if "+avx512f" in _HAS or _TRIPLE.startswith(("aarch64", "arm64")) else 16
_PREFETCH_LOCALITY = 3 if "+sse4a" in _HAS else 2  # into L1 on AMD, which streams faster so; elsewhere into L2

Vector = Any
I32 = ir.IntType(32)
VECTOR = ir.VectorType(ir.FloatType(), LANES)
INTEGERS = ir.VectorType(I32, LANES)


class _VectorType(types.Type):
    pass


_vector = _VectorType(f"float32x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


def emit_call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, INTEGERS(None))


def emit_load(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.load(builder.bitcast(pointer, VECTOR.as_pointer()), align=4)


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(pointer, VECTOR.as_pointer()), align=4)


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """For reading. Any address will do: a prefetch never faults."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(_PREFETCH_LOCALITY), I32(1))


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)


def _operation(result: Any, emit: Callable[..., Any]) -> Any:
    """An intrinsic from emit(builder, *values). Floats are spread over the lanes."""

    def typer(typing_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> Any:
            values = [
                emit_splat(builder, context.cast(builder, value, kind, float32))
                if isinstance(kind, types.Float)
                else value
                for kind, value in zip(arguments, cgutils.unpack_tuple(builder, packed[0]), strict=True)
            ]
            return emit(builder, *values) or context.get_dummy_value()

        return result(types.StarArgTuple.from_types(arguments)), generate

    return intrinsic(typer)


def _operator(python: Callable[..., Any], instruction: str) -> None:
    apply = _operation(_vector, lambda builder, a, b: getattr(builder, instruction)(a, b))
    overload(python)(lambda a, b: (lambda a, b: apply(a, b)) if _vector in (a, b) else None)


_operator(operator.add, "fadd")
_operator(operator.sub, "fsub")
_operator(operator.mul, "fmul")
_operator(operator.truediv, "fdiv")


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _reduction(combine: Callable[..., ir.Value]) -> Any:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        for level in reversed(range(LANES.bit_length() - 1)):
            partners = INTEGERS([lane ^ (1 << level) for lane in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, partners))
        return builder.extract_element(value, I32(0))

    return _operation(float32, emit)


def _emit_exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """e^x = 2^n e^r with |r| <= ln 2 / 2, for x <= 60. Below -60 it is 0, which keeps slow denormals out."""

    def constant(value: float) -> ir.Value:
        return VECTOR([value] * LANES)

    rounder = constant(1.5 * 2**23 + 127)  # adding it leaves n + 127 in the low bits
    rounded = emit_fma(builder, x, constant(1 / math.log(2)), rounder)
    n = builder.fsub(rounded, rounder)
    ln2_high = 355 / 512  # few bits, so that n times it is exact
    r = emit_fma(builder, n, constant(ln2_high - math.log(2)), emit_fma(builder, n, constant(-ln2_high), x))
    series = constant(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = emit_fma(builder, series, r, constant(1 / math.factorial(power)))
    scale = builder.bitcast(builder.shl(builder.bitcast(rounded, INTEGERS), INTEGERS([23] * LANES)), VECTOR)
    return builder.select(builder.fcmp_ordered("<", x, constant(-60.0)), constant(0.0), builder.fmul(series, scale))


def _emit_mask(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", INTEGERS(list(range(LANES))), emit_splat(builder, builder.trunc(count, I32)))


def _emit_load_masked(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value) -> ir.Value:
    name = f"llvm.masked.load.v{LANES}f32.p0"
    return emit_call(builder, name, VECTOR, pointer, I32(4), _emit_mask(builder, count), VECTOR(None))


def _emit_store_masked(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, count: ir.Value) -> None:
    name = f"llvm.masked.store.v{LANES}f32.p0"
    emit_call(builder, name, ir.VoidType(), value, pointer, I32(4), _emit_mask(builder, count))


def _emit_store_int16(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    """Rounded to the nearest: the low bits of a float near 1.5 * 2^23 are a whole number."""
    shorts = ir.VectorType(ir.IntType(16), LANES)
    rounded = builder.bitcast(builder.fadd(value, VECTOR([1.5 * 2**23] * LANES)), INTEGERS)
    builder.store(builder.trunc(rounded, shorts), builder.bitcast(pointer, shorts.as_pointer()), align=4)


splat = _operation(_vector, lambda builder, value: value)
load = _operation(_vector, emit_load)
store = _operation(types.void, emit_store)
store_int16 = _operation(types.void, _emit_store_int16)
prefetch = _operation(types.void, emit_prefetch)
fma = _operation(_vector, emit_fma)
exp = _operation(_vector, _emit_exp)
maximum = _operation(_vector, _emit_maximum)
minimum = _operation(_vector, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
# where_at_most(a, b, c) is c in the lanes where a <= b, and 0 in the others.
where_at_most = _operation(
    _vector, lambda builder, a, b, c: builder.select(builder.fcmp_ordered("<=", a, b), c, VECTOR(None))
)
lane_sum = _reduction(ir.IRBuilder.fadd)
lane_max = _reduction(_emit_maximum)
_load_masked = _operation(_vector, _emit_load_masked)
_store_masked = _operation(types.void, _emit_store_masked)


@native
def load_some(pointer: Floats, count: int) -> Vector:
    """The first `count` floats, or a whole vector if there are more; other lanes are 0."""
    return load(pointer) if count >= LANES else _load_masked(pointer, count)


@native
def store_some(pointer: Floats, value: Vector, count: int) -> None:
    if count >= LANES:
        store(pointer, value)
    else:
        _store_masked(pointer, value, count)


@native
def copy(target: Floats, source: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store_some(target + i, load_some(source + i, count - i), count - i)
