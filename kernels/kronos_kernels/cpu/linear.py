"""y = residual + f(RMSNorm(x) W + b), where f is SwiGLU or nothing. A task is one block of rows times one panel."""

import math
from typing import NamedTuple

from numba import float32

from kronos_kernels.api import NORM_EPSILON
from kronos_kernels.cpu.native import Floats, given, native, round_up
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

# Rows and columns are scaled to this length before rounding to int16. No element can then pass it, and by
# Cauchy-Schwarz no sum can overflow int32. At a width of 512 that keeps 11 bits of each element, as float16 does.
INT16_LENGTH = 32_000.0


class Linear(NamedTuple):
    x: Floats
    weight: Floats  # [panels, depth, PANEL]; a gated panel is LANES gate columns, then their up columns
    bias: Floats  # [panels, PANEL]
    steps: Floats  # [panels, PANEL]: what a unit of each column of integer weights stands for
    residual: Floats
    out: Floats
    rows: int
    inputs: int
    outputs: int
    panels: int
    block: int
    norm: int
    gated: int
    bits: int


class NormCall(NamedTuple):
    x: Floats
    gain: Floats
    out: Floats
    width: int


@native
def _sum_of_squares(x: Floats, width: int) -> float:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        value = load_some(x + i, width - i)
        squares = fma(value, value, squares)
    return lane_sum(squares)


@native
def _inverse_rms(squares: float, width: int) -> float:
    return float32(1 / math.sqrt(squares / width + NORM_EPSILON))


@native
def linear(a: Linear, task: int, previous: int, work: Floats) -> None:
    block, panel = divmod(task, a.panels)
    first = block * a.block
    rows = min(a.block, a.rows - first)
    x = a.x + first * a.inputs
    sums, scales, rounded = work, work + a.block * PANEL, work + a.block * (PANEL + 1)
    stride = round_up(a.inputs, LANES) // 2
    # The norm is a factor on each row's sums. A worker that stays in the block still holds it, and the rounded rows.
    if previous < 0 or previous // a.panels != block:
        for row in range(rows):
            source = x + row * a.inputs
            squares = _sum_of_squares(source, a.inputs) if a.norm or a.bits < 32 else float32(0)
            scales[row] = _inverse_rms(squares, a.inputs) if a.norm else float32(1)
            if a.bits < 32:
                step = math.sqrt(squares + 1e-30) / INT16_LENGTH
                scales[row] *= step
                for i in range(0, a.inputs, LANES):
                    store_int16(rounded + row * stride + i // 2, load_some(source + i, a.inputs - i) * (1 / step))

    depth = a.inputs if a.bits == 32 else (a.inputs + 1) // 2
    size = depth * (LANES if a.bits == 8 else PANEL)
    weight = a.weight + panel * size
    if a.bits == 32:
        multiply(x, a.inputs, rows, weight, depth, sums, PANEL, False, weight + size)
    elif a.bits == 16:
        multiply_int16(rounded, stride, rows, weight, depth, sums, PANEL, False, weight + size)
    else:
        multiply_int8(rounded, stride, rows, weight, depth, sums, PANEL, False, weight + size)

    low_step, high_step = load(a.steps + panel * PANEL), load(a.steps + panel * PANEL + LANES)
    low_bias, high_bias = load(a.bias + panel * PANEL), load(a.bias + panel * PANEL + LANES)
    column = panel * (LANES if a.gated else PANEL)
    left = a.outputs - column
    for row in range(rows):
        low = fma(load(sums + row * PANEL), low_step * scales[row], low_bias)
        high = fma(load(sums + row * PANEL + LANES), high_step * scales[row], high_bias)
        at = (first + row) * a.outputs + column
        if a.gated:
            low = low * high / (1.0 + exp(minimum(0.0 - low, 60.0)))
        if given(a.residual):
            low = low + load_some(a.residual + at, left)
        store_some(a.out + at, low, left)
        if not a.gated:
            if given(a.residual):
                high = high + load_some(a.residual + at + LANES, left - LANES)
            store_some(a.out + at + LANES, high, left - LANES)


@native
def norm(a: NormCall, row: int) -> None:
    x = a.x + row * a.width
    scale = _inverse_rms(_sum_of_squares(x, a.width), a.width)
    for i in range(0, a.width, LANES):
        left = a.width - i
        store_some(a.out + row * a.width + i, load_some(x + i, left) * scale * load_some(a.gain + i, left), left)
