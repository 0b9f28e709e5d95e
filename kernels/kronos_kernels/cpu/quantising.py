"""Rounding a linear layer's weights and input rows to integers, in a way that outlier channels can't spoil.

Each input is multiplied by a scale, and its weights are divided by it, so that all inputs have weights of one size. An
input is then only as large as its effect on the output. Rows of int8 are rotated too, and the weights with them, which
spreads a row's few large elements over many.
"""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import float32, types

from kronos_kernels.cpu.numba_internals import define_intrinsic, jit
from kronos_kernels.cpu.primitives import Elements, Floats, round_up
from kronos_kernels.cpu.product import BYTE_OFFSET, MULTIPLIES_BYTES
from kronos_kernels.cpu.vector import (
    INTEGERS,
    LANES,
    NUMBA_VECTOR,
    ROUNDER,
    VECTOR,
    emit_fma,
    emit_load,
    emit_partners,
    emit_store,
    fma,
    lane_sum,
    load,
    load_some,
    reduction,
    splat,
    store,
)

# Rows and columns are scaled to this Euclidean length before they are rounded to int16. No element can then exceed it,
# and by Cauchy-Schwarz no sum can overflow int32. At a width of 512 that keeps 11 bits of each element, like float16.
_INT16_LENGTH = 32_000.0
_INT8_LARGEST = 127
ROTATION = 64  # This many neighbouring inputs are rotated together, by a Hadamard matrix.
_HADAMARD = reduce(np.kron, [np.array([[1.0, 1.0], [1.0, -1.0]])] * (ROTATION.bit_length() - 1))
_BALANCING_ROUNDS = 3
_TINY = 1e-30  # It keeps a row or a column of zeros from being divided by 0.


class QuantisedWeights(NamedTuple):
    """A layer's weights as integers.

    Attributes:
        groups: [outputs, groups]. Each element holds the neighbours along the depth that `multiply` takes at once.
        depth: the number of inputs, with padding.
        input_scales: what each input is multiplied by, padded with zeros to whole rotations.
        output_scales: what each output's sum is multiplied by.
    """

    groups: np.ndarray
    depth: int
    input_scales: np.ndarray
    output_scales: np.ndarray


def _over_median(sizes: np.ndarray) -> np.ndarray:
    """`sizes` as multiples of their median, or of a millionth of the largest if that is more."""
    return sizes / (max(np.median(sizes), sizes.max() * 1e-6) + _TINY)


def _input_scales(weight: np.ndarray) -> np.ndarray:
    """The size of each input's weights, in which every output counts alike (Sinkhorn's balancing).

    It uses no BLAS, whose last bits may depend on the number of threads.
    """
    largest = np.abs(weight).max(0)
    squares = np.square(weight / (largest.max() + _TINY))
    columns = np.ones(weight.shape[1], np.float32)
    for _ in range(_BALANCING_ROUNDS):
        rows = np.einsum("oi,i->o", squares, 1 / (columns + _TINY))
        columns = np.einsum("oi,o->i", squares, 1 / (rows + _TINY))
    # Balancing overrates an input that some output reads alone, so none is enlarged by more than its weights are large.
    return np.clip(_over_median(np.sqrt(columns)), _TINY, np.maximum(_over_median(largest), 1))


def quantise_weights(weight: np.ndarray, bits: int) -> QuantisedWeights:
    """Return `weight` [outputs, inputs] rounded to integers of 16 or 8 `bits`, for this CPU's product."""
    outputs, inputs = weight.shape
    by_bytes = bits == 8 and MULTIPLIES_BYTES
    depth = round_up(inputs, ROTATION if by_bytes else 2)
    input_scales = _input_scales(weight)
    # Sums of a few float32 are exact in float64, so the rotation does not depend on the order in which BLAS adds.
    balanced = np.zeros((outputs, depth), np.float64 if by_bytes else np.float32)
    balanced[:, :inputs] = weight / input_scales
    if by_bytes:
        balanced = (balanced.reshape(-1, ROTATION) @ (_HADAMARD / ROTATION)).reshape(outputs, depth).astype(np.float32)
    if bits == 16:
        output_scales = np.linalg.norm(balanced, axis=1) / _INT16_LENGTH + _TINY
    else:
        output_scales = np.abs(balanced).max(1) / _INT8_LARGEST + _TINY
    integers = np.rint(balanced / output_scales[:, None]).astype(f"int{bits}")
    if by_bytes:
        groups = np.column_stack([-BYTE_OFFSET * integers.sum(1, np.int32), integers.view(np.int32)])
    else:
        groups = integers.view(f"int{2 * bits}")
    return QuantisedWeights(groups, depth, np.pad(input_scales, (0, -inputs % ROTATION)), output_scales)


def _emit_larger_magnitude(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """The larger of |a| and |b|. They are compared as integers, so that NaN is the largest and is never lost."""
    a, b = (builder.and_(builder.bitcast(value, INTEGERS), INTEGERS([0x7FFFFFFF] * LANES)) for value in (a, b))
    return builder.bitcast(builder.select(builder.icmp_signed(">", a, b), a, b), VECTOR)


def _emit_rotate(builder: ir.IRBuilder, out: ir.Value, x: ir.Value, scales: ir.Value, largest: ir.Value) -> ir.Value:
    """Write the Hadamard transform of ROTATION elements of x * scales, and return `largest` updated with them."""
    offsets = [[ir.IntType(64)(offset)] for offset in range(0, ROTATION, LANES)]
    vectors = [builder.fmul(*(emit_load(builder, builder.gep(p, at)) for p in (x, scales))) for at in offsets]
    # Each level replaces two elements by their sum and their difference: first within vectors, and then across them.
    for level in range(LANES.bit_length() - 1):
        signs = VECTOR([-1.0 if lane >> level & 1 else 1.0 for lane in range(LANES)])
        vectors = [emit_fma(builder, value, signs, emit_partners(builder, value, 1 << level)) for value in vectors]
    for level in range(len(vectors).bit_length() - 1):
        partners = [vectors[i ^ 1 << level] for i in range(len(vectors))]
        vectors = [(builder.fsub if i >> level & 1 else builder.fadd)(partners[i], v) for i, v in enumerate(vectors)]
    for value, at in zip(vectors, offsets, strict=True):
        emit_store(builder, builder.gep(out, at), value)
    return reduce(lambda a, b: _emit_larger_magnitude(builder, a, b), [*vectors, largest])


def _emit_store_low_bits(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    narrow = builder.trunc(builder.bitcast(value, INTEGERS), ir.VectorType(pointer.type.pointee, LANES))
    builder.store(narrow, builder.bitcast(pointer, narrow.type.as_pointer()), align=4)


_rotate = define_intrinsic(NUMBA_VECTOR, _emit_rotate)
_largest_magnitude = reduction(_emit_larger_magnitude)
_store_low_bits = define_intrinsic(types.void, _emit_store_low_bits)


@jit
def _round(out: Elements, values: Floats, depth: int, scale: float, offset: int) -> None:
    """Write values / scale + offset, rounded to the nearest integers."""
    inverse, rounder = float32(1) / scale, float32(ROUNDER + offset)
    for i in range(0, depth, LANES):
        _store_low_bits(out + i, fma(load(values + i), inverse, rounder))


@jit
def quantise_to_int16(out: Elements, x: Floats, inputs: int, input_scales: Floats, work: Floats) -> float:
    """Write a row `x` of `inputs` to `out` as int16, and return its scale. `work` holds one padded row."""
    squares = splat(0.0)
    for i in range(0, inputs, LANES):
        value = load_some(x + i, inputs - i) * load(input_scales + i)
        store(work + i, value)
        squares = fma(value, value, squares)
    scale = float32(math.sqrt(lane_sum(squares) + _TINY) / _INT16_LENGTH)
    _round(out, work, inputs, scale, 0)
    return scale


@jit
def quantise_to_int8(out: Elements, x: Floats, inputs: int, input_scales: Floats, work: Floats) -> float:
    """Do as `quantise_to_int16`, for the rotated row as bytes."""
    depth, largest = round_up(inputs, ROTATION), splat(0.0)
    for i in range(0, depth, ROTATION):
        source = x + i
        if i + ROTATION > inputs:
            source = work + i
            for j in range(i, depth, LANES):
                store(work + j, load_some(x + j, inputs - j))
        largest = _rotate(work + i, source, input_scales + i, largest)
    scale = _largest_magnitude(largest) * float32(1 / _INT8_LARGEST) + float32(_TINY)
    _round(out, work, depth, scale, BYTE_OFFSET)
    return scale
