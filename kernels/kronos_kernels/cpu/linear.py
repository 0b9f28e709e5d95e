"""The linear layer, y = residual + f(RMSNorm(x) W + b) where f is SwiGLU or nothing, and RMSNorm alone."""

import math
from typing import NamedTuple

from numba import float32, int8, int16

from kronos_kernels.api import NORM_EPSILON
from kronos_kernels.cpu.numba_internals import jit, pointer_to
from kronos_kernels.cpu.primitives import Floats, not_null, round_up
from kronos_kernels.cpu.product import MULTIPLIES_BYTES, PANEL, TILE, multiply
from kronos_kernels.cpu.quantising import ROTATION, quantise_to_int8, quantise_to_int16
from kronos_kernels.cpu.vector import (
    LANES,
    exp,
    fma,
    load,
    load_some,
    minimum,
    prefetch_some,
    store_some,
    sum_of_squares,
)

# A CPU that can't multiply bytes takes rows of int16, and widens int8 weights as it reads them.
_INT8_ROW, _quantise_for_int8 = (int8, quantise_to_int8) if MULTIPLIES_BYTES else (int16, quantise_to_int16)
_PREFETCH_PER_ROW = 512  # words of the weights, while each row is prepared


class LinearCall(NamedTuple):
    """The arguments of `linear`."""

    x: Floats  # [rows, inputs]
    weight: Floats  # [panels, depth, PANEL]. A gated panel is LANES gate columns, then their up columns.
    bias: Floats  # [panels, PANEL]
    output_scales: Floats  # [panels, PANEL]: the quantisation scale of each column, or 1 for float32
    input_scales: Floats  # These two are as in `QuantisedWeights`. The scales are null for float32.
    depth: int
    residual: Floats  # [rows, outputs], or null
    out: Floats  # [rows, outputs]
    rows: int
    inputs: int
    outputs: int
    panels: int
    panel_words: int  # the 32-bit words of one panel of `weight`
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
def _inverse_rms(squares: float, width: int) -> float:
    return float32(1 / math.sqrt(squares / width + NORM_EPSILON))


def linear_work_floats(call: LinearCall) -> int:
    """The size of the `work` that `linear` needs for this call: a block's sums, scales and rounded rows."""
    padded = round_up(call.inputs, ROTATION)
    return padded + call.block_rows * (PANEL + padded // 2 + 1)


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
    padded = round_up(inputs, ROTATION)
    sums = work + padded
    rounded = sums + call.block_rows * PANEL
    row_scales = rounded + call.block_rows * padded // 2
    rows_16, rows_8 = pointer_to(rounded, int16), pointer_to(rounded, _INT8_ROW)

    weight, depth = call.weight + panel * call.panel_words, call.depth

    # RMSNorm is applied as a factor on each row's sums. A thread that stays in the same block still has those factors,
    # and the rounded rows.
    if previous_task < 0 or previous_task // call.panels != block:
        for row in range(rows):
            if rows <= TILE:  # Such a product waits on memory, which would be idle until it begins.
                prefetch_some(weight + row * _PREFETCH_PER_ROW, _PREFETCH_PER_ROW)
            source = x + row * inputs
            scale = _inverse_rms(sum_of_squares(source, inputs), inputs) if call.norm else float32(1)
            if bits == 16:
                scale *= quantise_to_int16(rows_16 + row * padded, source, inputs, call.input_scales, work)
            elif bits == 8:
                scale *= _quantise_for_int8(rows_8 + row * padded, source, inputs, call.input_scales, work)
            row_scales[row] = scale

    ahead = weight + call.panel_words
    if bits == 32:
        multiply(x, inputs, rows, weight, depth, sums, PANEL, False, ahead)
    elif bits == 16:
        multiply(rows_16, padded, rows, pointer_to(weight, int16), depth, sums, PANEL, False, pointer_to(ahead, int16))
    else:
        multiply(rows_8, padded, rows, pointer_to(weight, int8), depth, sums, PANEL, False, pointer_to(ahead, int8))

    # A row of the panel is two vectors, `low` and `high`. SwiGLU joins them into one.
    scales, bias = call.output_scales + panel * PANEL, call.bias + panel * PANEL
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
    scale = _inverse_rms(sum_of_squares(x, call.width), call.width)
    for i in range(0, call.width, LANES):
        left = call.width - i
        store_some(out + i, load_some(x + i, left) * scale * load_some(call.gain + i, left), left)
