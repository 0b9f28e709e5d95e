"""One tile of x @ weight.T, and the RMSNorm of x. The kernels of product.py and fused.py are built on it.

A tile of many rows is shared out among its warps. A tile of few rows is bound by the instructions that each warp
issues, so there each warp takes a slice of the inputs (SPLIT_K), and loads it straight into the registers that the
tensor cores read. That code is unrolled where it can be, so it needs the number of inputs as the constant INPUTS.

Rows and columns past the end repeat the last one, so their loads need no mask. The caller doesn't store them.
"""

import triton
import triton.language as tl

from kronos_kernels.api import NORM_EPSILON
from kronos_kernels.triton.launch import Block, Pointer, Rows, dot, prefetch

EPSILON = tl.constexpr(NORM_EPSILON)
SAFE_IN_FLOAT16 = tl.constexpr(2.0**15)


@triton.jit
def rows_of(array: Pointer, row: Block, rows: Block) -> Rows:
    """Each `row` of an `array` that has so many `rows`, or its last row for those past the end."""
    return array, tl.minimum(row, rows - 1)


@triton.jit
def row_starts(rows: Rows, width: Block) -> Pointer:
    """The address of each of the `rows`, in an array of this `width`."""
    array, row = rows
    return array + row.to(tl.int64) * width


@triton.jit
def inverse_rms(squares: Block, width: Block) -> Block:
    """The factor by which RMSNorm multiplies a row of this `width`, given the sum of its `squares`."""
    return tl.rsqrt(squares / width + EPSILON)


@triton.jit
def _load_slice(rows: Rows, first: Block, inputs: Block, DEPTH: tl.constexpr) -> Block:
    """[row, DEPTH] of the inputs from `first` on."""
    index = first + tl.arange(0, DEPTH)[None, :]
    return tl.load(row_starts(rows, inputs)[:, None] + index, index < inputs, 0.0)


@triton.jit
def _load_warp_slices(
    rows: Rows,
    first: Block,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
    HALF: tl.constexpr,
) -> Block:
    """[warp, row, DEPTH] of the inputs from `first` on, in float32 and in an order of their own.

    A TF32 product wants row r in the four threads from 4 * (r % 8) on, and input k in number k % 4 of them. A thread
    loads four neighbouring inputs at once. The order of a sum is free, so we renumber the inputs to match, in the same
    way for both operands. Triton then finds that each value is already in place, and moves none through shared memory.
    If a version of Triton lays out the load differently, the result is the same and only slower.
    """
    GROUPS: tl.constexpr = rows[1].shape[0] // 8
    RUNS: tl.constexpr = DEPTH // 16
    TOGETHER: tl.constexpr = 2 if HALF else 1  # If the weights are float16, Triton deals out the inputs in pairs.
    array, row = rows
    # Each line of the load is a run of 16 inputs, and the lines are in the order [group, run, warp, row of the group].
    LINES: tl.constexpr = GROUPS * RUNS * SPLIT_K * 8
    row = tl.reshape(tl.broadcast_to(tl.reshape(row, (GROUPS, 1, 8)), (GROUPS, RUNS * SPLIT_K, 8)), (LINES,))
    run = tl.arange(0, LINES) // 8 % (RUNS * SPLIT_K)
    index = first + run[:, None] * 16 + tl.arange(0, 16)[None, :]
    addresses = tl.max_contiguous(array + (row[:, None] * INPUTS + index), (1, 4))
    TURN: tl.constexpr = SPLIT_K * DEPTH
    if INPUTS // TURN * TURN == INPUTS:  # noqa: SIM108
        values = tl.load(addresses)
    else:
        values = tl.load(addresses, index < INPUTS, 0.0)
    values = tl.reshape(values.to(tl.float32), (GROUPS, RUNS, SPLIT_K, 8, 4, 4 // TOGETHER, TOGETHER))
    return tl.reshape(tl.permute(values, (2, 0, 3, 1, 5, 4, 6)), (SPLIT_K, GROUPS * 8, DEPTH))


@triton.jit
def first_weights(
    weight_rows: Rows,
    inputs: Block,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PDL: tl.constexpr,
) -> Block:
    """Load the weights of the first turn, and prefetch the rest. Call it before `wait_for_inputs`."""
    HALF: tl.constexpr = weight_rows[0].dtype.element_ty == tl.float16
    if SPLIT_K > 1:
        weights = _load_warp_slices(weight_rows, 0, INPUTS, DEPTH, SPLIT_K, HALF)
    else:
        weights = _load_slice(weight_rows, 0, inputs, DEPTH)
    if PDL:
        # Many programs of a large product share their weights, and only the first of them overlap the kernel before.
        is_early = tl.program_id(0) < 256
        if is_early & (inputs > SPLIT_K * DEPTH):
            prefetch(row_starts(weight_rows, inputs), inputs, 2048 if SPLIT_K > 1 else 512)
    return weights


@triton.jit
def _add_turn(
    sums: Block, x_terms: Block, weights: Block, first: Block, INPUTS: tl.constexpr, HALF: tl.constexpr
) -> Block:
    """Add the inputs that `weights` cover, from `first` on, to the warps' `sums`: the products, and the squares."""
    SPLIT_K: tl.constexpr = weights.shape[0]
    DEPTH: tl.constexpr = weights.shape[2]
    total, squares = sums
    values = _load_warp_slices(x_terms[0], first, INPUTS, DEPTH, SPLIT_K, HALF)
    for term in tl.static_range(1, len(x_terms)):
        values += _load_warp_slices(x_terms[term], first, INPUTS, DEPTH, SPLIT_K, HALF)
    if HALF:
        # TF32 has the precision of float16 and the range of float32, so no activation can overflow. The product drops
        # the 13 lowest bits, so adding half of their range rounds to the nearest.
        rounded = (values.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
        total = tl.dot(rounded, tl.permute(weights, (0, 2, 1)), total, input_precision="tf32")
    else:
        total = dot(values, tl.permute(weights, (0, 2, 1)), total)
    return total, squares + tl.sum(values * values, 2)


@triton.jit
def _split_product(x_terms: Block, weight_rows: Rows, weights: Block, inputs: Block, INPUTS: tl.constexpr) -> Block:
    """The product and the rows' sums of squares, from a slice of the inputs in each warp, added in a fixed order."""
    HALF: tl.constexpr = weight_rows[0].dtype.element_ty == tl.float16
    ROWS: tl.constexpr = x_terms[0][1].shape[0]
    SPLIT_K: tl.constexpr = weights.shape[0]
    DEPTH: tl.constexpr = weights.shape[2]
    sums = tl.zeros((SPLIT_K, ROWS, weights.shape[1]), tl.float32), tl.zeros((SPLIT_K, ROWS), tl.float32)
    if len(x_terms) == 1 and (HALF or INPUTS <= 2 * SPLIT_K * DEPTH):
        for first in tl.static_range(0, INPUTS, SPLIT_K * DEPTH):
            if first > 0:
                weights = _load_warp_slices(weight_rows, first, INPUTS, DEPTH, SPLIT_K, HALF)
            sums = _add_turn(sums, x_terms, weights, first, INPUTS, HALF)
    else:
        # Unrolled, this would start the loads of several turns at once, and spill.
        for first in range(0, inputs, SPLIT_K * DEPTH):
            sums = _add_turn(sums, x_terms, weights, first, INPUTS, HALF)
            if first + SPLIT_K * DEPTH < INPUTS:
                weights = _load_warp_slices(weight_rows, first + SPLIT_K * DEPTH, INPUTS, DEPTH, SPLIT_K, HALF)
    return tl.sum(sums[0], 0), tl.sum(sums[1], 0)


@triton.jit
def _shared_product(x_rows: Rows, weight_rows: Rows, weights: Block, inputs: Block, scale: Block) -> Block:
    """The product of `scale` * x, and the sums of squares of x, with the tile shared out among the warps.

    The loop loads one turn ahead by hand, and the tiles ask for one stage. Triton's own pipeline would leave x
    unswizzled in shared memory, because x also feeds the sum of squares.
    """
    DEPTH: tl.constexpr = weights.shape[1]
    total = tl.zeros((x_rows[1].shape[0], weight_rows[1].shape[0]), tl.float32)
    squares = tl.zeros((x_rows[1].shape[0], DEPTH), tl.float32)
    values = _load_slice(x_rows, 0, inputs, DEPTH)
    for first in range(DEPTH, inputs + DEPTH, DEPTH):
        next_values = _load_slice(x_rows, first, inputs, DEPTH)
        next_weights = _load_slice(weight_rows, first, inputs, DEPTH)
        squares += values * values
        total = dot(values * scale, tl.trans(weights), total)
        values, weights = next_values, next_weights
    return total, tl.sum(squares, 1)


@triton.jit
def multiply(
    x_terms: Block,
    weight_rows: Rows,
    weights: Block,
    blas_tile: Pointer,
    inputs: Block,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> Block:
    """Return the tile [row, column] of x @ weight.T, and `inverse_rms` of each row of x as [row, 1].

    The compiler drops the work for the second result if the caller doesn't use it.

    Args:
        x_terms: a tuple of `Rows` that add up to x. Only with SPLIT_K may there be more than one.
        weight_rows: the weights of each column.
        weights: the result of `first_weights`.
        blas_tile: None, or the addresses at which cuBLAS left the tile.
        inputs: the length of a row. It must not be a constant if there are several terms.
        INPUTS: the same as a constant, which only SPLIT_K needs.
        DEPTH: see `ProductTile`.
        SPLIT_K: see `ProductTile`.
    """
    if blas_tile is not None:
        total = tl.load(blas_tile)
        partial_squares = tl.zeros((total.shape[0], DEPTH), tl.float32)
        for first in range(0, inputs, DEPTH):
            values = _load_slice(x_terms[0], first, inputs, DEPTH)
            partial_squares += values * values
        squares = tl.sum(partial_squares, 1)
    elif SPLIT_K > 1:
        total, squares = _split_product(x_terms, weight_rows, weights, inputs, INPUTS)
    else:
        total, squares = _shared_product(x_terms[0], weight_rows, weights, inputs, 1.0)
        if weights.dtype == tl.float16:  # noqa: SIM102
            # If a row is so long that its cast may have overflowed, which is rare, scale it down and multiply again.
            if tl.max(squares) > SAFE_IN_FLOAT16 * SAFE_IN_FLOAT16:
                scale = tl.minimum(tl.rsqrt(squares + 1) * SAFE_IN_FLOAT16, 1.0)[:, None]
                weights = _load_slice(weight_rows, 0, inputs, DEPTH)
                total = _shared_product(x_terms[0], weight_rows, weights, inputs, scale)[0] / scale
    return total, inverse_rms(squares, inputs)[:, None]
