"""y = residual + f(RMSNorm(x) W + b), where f is SwiGLU or nothing. A task is one block of rows times one panel."""

import math
from typing import NamedTuple

from numba import float32

from kronos_kernels.api import NORM_EPSILON
from kronos_kernels.cpu.native import Floats, given, native
from kronos_kernels.cpu.product import PANEL, multiply
from kronos_kernels.cpu.vector import LANES, exp, fma, lane_sum, load, load_some, minimum, splat, store_some


class Linear(NamedTuple):
    x: Floats
    weight: Floats  # [panels, inputs, PANEL]; a gated panel is LANES gate columns, then their up columns
    bias: Floats  # [panels, PANEL]
    residual: Floats
    out: Floats
    rows: int
    inputs: int
    outputs: int
    panels: int
    block: int
    norm: int
    gated: int


class Norm(NamedTuple):
    x: Floats
    gain: Floats
    out: Floats
    width: int


@native
def _inverse_rms(x: Floats, width: int) -> float:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        value = load_some(x + i, width - i)
        squares = fma(value, value, squares)
    return float32(1 / math.sqrt(lane_sum(squares) / width + NORM_EPSILON))


@native
def linear(a: Linear, task: int, previous: int, work: Floats) -> None:
    block, panel = divmod(task, a.panels)
    first = block * a.block
    rows = min(a.block, a.rows - first)
    x = a.x + first * a.inputs
    sums, scales = work, work + a.block * PANEL
    # The norm is a factor on each row's sums, which this worker still holds if it stays in the block.
    if previous < 0 or previous // a.panels != block:
        for row in range(rows):
            scales[row] = _inverse_rms(x + row * a.inputs, a.inputs) if a.norm else float32(1)

    weight = a.weight + panel * a.inputs * PANEL
    multiply(x, a.inputs, rows, weight, a.inputs, sums, PANEL, False, weight + a.inputs * PANEL)

    low_bias, high_bias = load(a.bias + panel * PANEL), load(a.bias + panel * PANEL + LANES)
    column = panel * (LANES if a.gated else PANEL)
    left = a.outputs - column
    for row in range(rows):
        low = fma(load(sums + row * PANEL), scales[row], low_bias)
        high = fma(load(sums + row * PANEL + LANES), scales[row], high_bias)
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
def norm(a: Norm, row: int) -> None:
    x = a.x + row * a.width
    scale = _inverse_rms(x, a.width)
    for i in range(0, a.width, LANES):
        left = a.width - i
        store_some(a.out + row * a.width + i, load_some(x + i, left) * scale * load_some(a.gain + i, left), left)
