"""The linear layer, y = residual + f(RMSNorm(x) W + b) where f is SwiGLU or nothing, and RMSNorm alone."""

import math
from typing import NamedTuple

from numba import float32

from kronos_kernels.api import NORM_EPSILON
from kronos_kernels.cpu.numba_internals import jit
from kronos_kernels.cpu.primitives import Floats, not_null, round_up
from kronos_kernels.cpu.product import PANEL, multiply, multiply_int8, multiply_int16
from kronos_kernels.cpu.vector import (
    LANES,
    exp,
    fma,
    lane_sum,
    load,
    load_some,
    minimum,
    splat,
    store_int16,
    store_some,
)

# Rows and columns are scaled to this Euclidean length before they are rounded to int16. No element can then exceed it,
# and by Cauchy-Schwarz no sum can overflow int32. At a width of 512 that keeps 11 bits of each element, like float16.
INT16_LENGTH = 32_000.0


class LinearCall(NamedTuple):
    """The arguments of `linear`."""

    x: Floats  # [rows, inputs]
    weight: Floats  # [panels, depth, PANEL]. A gated panel is LANES gate columns, then their up columns.
    bias: Floats  # [panels, PANEL]
    weight_scales: Floats  # [panels, PANEL]: the quantisation scale of each column, or 1 for float32
    residual: Floats  # [rows, outputs], or null
    out: Floats  # [rows, outputs]
    rows: int
    inputs: int
    outputs: int
    panels: int
    block_rows: int
    norm: int  # whether to apply RMSNorm first
    gated: int  # whether to apply SwiGLU
    bits: int  # of a weight: 32, 16 or 8


class NormCall(NamedTuple):
    """The arguments of `norm`."""

    x: Floats  # [rows, width]
    gain: Floats  # [width]
    out: Floats  # [rows, width]
    width: int


@jit
def _sum_of_squares(x: Floats, width: int) -> float:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        value = load_some(x + i, width - i)
        squares = fma(value, value, squares)
    return lane_sum(squares)


@jit
def _inverse_rms(squares: float, width: int) -> float:
    return float32(1 / math.sqrt(squares / width + NORM_EPSILON))


def linear_work_floats(call: LinearCall) -> int:
    """The size of the `work` that `linear` needs for this call: a block's sums, row scales and int16 rows."""
    return call.block_rows * (PANEL + 1 + round_up(call.inputs, LANES) // 2)


@jit
def linear(call: LinearCall, task: int, previous_task: int, work: Floats) -> None:
    """Compute one task of a linear layer, which is one block of rows times one panel.

    Args:
        call: the arrays and sizes.
        task: the task's number, block * panels + panel.
        previous_task: the task of this call that this thread did last, or -1.
        work: this thread's temporary memory, as that task left it.
    """
    inputs, bits = call.inputs, call.bits
    block, panel = divmod(task, call.panels)
    first_row = block * call.block_rows
    rows = min(call.block_rows, call.rows - first_row)
    x = call.x + first_row * inputs
    sums = work
    row_scales = work + call.block_rows * PANEL
    int16_rows = work + call.block_rows * (PANEL + 1)
    int16_stride = round_up(inputs, LANES) // 2

    # RMSNorm is applied as a factor on each row's sums. A thread that stays in the same block still has those factors,
    # and the rows rounded to int16.
    if previous_task < 0 or previous_task // call.panels != block:
        for row in range(rows):
            source = x + row * inputs
            squares = _sum_of_squares(source, inputs) if call.norm or bits < 32 else float32(0)
            row_scales[row] = _inverse_rms(squares, inputs) if call.norm else float32(1)
            if bits < 32:
                scale = math.sqrt(squares + 1e-30) / INT16_LENGTH
                row_scales[row] *= scale
                target = int16_rows + row * int16_stride
                for i in range(0, inputs, LANES):
                    store_int16(target + i // 2, load_some(source + i, inputs - i) * (1 / scale))

    depth = inputs if bits == 32 else (inputs + 1) // 2
    panel_words = depth * (LANES if bits == 8 else PANEL)
    weight = call.weight + panel * panel_words
    next_weight = weight + panel_words
    if bits == 32:
        multiply(x, inputs, rows, weight, depth, sums, PANEL, False, next_weight)
    elif bits == 16:
        multiply_int16(int16_rows, int16_stride, rows, weight, depth, sums, PANEL, False, next_weight)
    else:
        multiply_int8(int16_rows, int16_stride, rows, weight, depth, sums, PANEL, False, next_weight)

    # A row of the panel is two vectors, `low` and `high`. SwiGLU joins them into one.
    scales, bias = call.weight_scales + panel * PANEL, call.bias + panel * PANEL
    low_scale, high_scale = load(scales), load(scales + LANES)
    low_bias, high_bias = load(bias), load(bias + LANES)
    column = panel * (LANES if call.gated else PANEL)
    columns_left = call.outputs - column
    for row in range(rows):
        low = fma(load(sums + row * PANEL), low_scale * row_scales[row], low_bias)
        high = fma(load(sums + row * PANEL + LANES), high_scale * row_scales[row], high_bias)
        offset = (first_row + row) * call.outputs + column
        if call.gated:
            low = low * high / (1.0 + exp(minimum(0.0 - low, 60.0)))
        if not_null(call.residual):
            low = low + load_some(call.residual + offset, columns_left)
        store_some(call.out + offset, low, columns_left)
        if not call.gated:
            if not_null(call.residual):
                high = high + load_some(call.residual + offset + LANES, columns_left - LANES)
            store_some(call.out + offset + LANES, high, columns_left - LANES)


@jit
def norm(call: NormCall, row: int) -> None:
    """Write RMSNorm of one `row` of call.x, times the gain, to call.out."""
    x, out = call.x + row * call.width, call.out + row * call.width
    scale = _inverse_rms(_sum_of_squares(x, call.width), call.width)
    for i in range(0, call.width, LANES):
        left = call.width - i
        store_some(out + i, load_some(x + i, left) * scale * load_some(call.gain + i, left), left)
