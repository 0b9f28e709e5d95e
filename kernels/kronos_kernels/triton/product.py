"""y = (x @ weight.T) / rms(x) + bias, followed by SwiGLU, a residual, or rotation and the write to the cache.

RMSNorm scales a whole row, so it is applied to the sums. SwiGLU and rotation each join two outputs that lie far apart.
A tile gathers their rows of the weights side by side, which costs nothing since each row is contiguous. So a `column`
of a tile and the `output` that it holds can differ.
"""

import triton
import triton.language as tl

from kronos_kernels.api import NORM_EPSILON
from kronos_kernels.triton.launch import Block, Count, Pointer, Width, dot, kernel, prefetch, wait_for_inputs

EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def _tile(rows: Block, outputs: Block, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    """This program's rows, which of them exist, and its first column."""
    column_tiles = tl.cdiv(outputs, COLUMNS)
    row = tl.program_id(0) // column_tiles * ROWS + tl.arange(0, ROWS)
    return row, row < rows, tl.program_id(0) % column_tiles * COLUMNS


@triton.jit
def _paired_output(column: Block, half: Block) -> Block:
    """The output that a column holds when outputs i and i + `half` of each head lie side by side."""
    pair = column // 2
    return pair // half * 2 * half + pair % half + column % 2 * half


@triton.jit
def _prologue(
    weight: Pointer,
    bias: Pointer,
    output: Block,
    column_mask: Block,
    inputs: Block,
    SPLIT_K: tl.constexpr,
    PDL: tl.constexpr,
) -> Block:
    """Prefetch the weights and load the bias while the kernel before still runs, then wait for it. Returns the bias."""
    if PDL and SPLIT_K > 1:
        prefetch(weight + output * inputs, column_mask, inputs, 2048)
    biases = tl.load(bias + output, column_mask, 0.0)
    wait_for_inputs(PDL)
    return biases[None, :]


@triton.jit
def _load_slice(rows: Pointer, exists: Block, index: Block, length: Block) -> Block:
    return tl.load(rows + index, exists & (index < length), 0.0)


@triton.jit
def product(
    x: Pointer,
    weight: Pointer,
    blas_result: Pointer,
    row: Block,
    row_mask: Block,
    output: Block,
    column_mask: Block,
    inputs: Block,
    outputs: Block,
    norm: Block,
    DEPTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> Block:
    """Return the tile [row, output] of x @ weight.T, divided by rms(x) if `norm`.

    `blas_result` is None, or the whole product as cuBLAS left it, in which case only the norm remains to be applied.

    The loops load one turn ahead by hand, and the tiles ask for one stage. Triton's own pipeline would leave x
    unswizzled in shared memory, because x also feeds the sum of squares.
    """
    ROWS: tl.constexpr = row.shape[0]
    COLUMNS: tl.constexpr = output.shape[0]
    x = (x + row.to(tl.int64) * inputs)[:, None]
    weight = (weight + output * inputs)[None, :]
    row_mask, column_mask = row_mask[:, None], column_mask[None, :]
    x_index, weight_index = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    if SPLIT_K > 1:
        # A batched product gives each warp its own slice of the inputs. Their sums are then added in a fixed order.
        warp_offset = tl.arange(0, SPLIT_K)[:, None, None] * DEPTH
        warp_sums = tl.zeros((SPLIT_K, ROWS, COLUMNS), tl.float32)
        warp_squares = tl.zeros((SPLIT_K, ROWS), tl.float32)
        # The weights are loaded one turn ahead. Otherwise their load would be issued only once x had arrived.
        weights = _load_slice(weight, column_mask, warp_offset + weight_index, inputs)
        for first in range(0, inputs, SPLIT_K * DEPTH):
            next_index = first + SPLIT_K * DEPTH + warp_offset + weight_index
            next_weights = _load_slice(weight, column_mask, next_index, inputs)
            values = _load_slice(x, row_mask, first + warp_offset + x_index, inputs)
            if norm:
                warp_squares += tl.sum(values * values, 2)
            warp_sums = dot(values, weights, warp_sums)
            weights = next_weights
        total = tl.sum(warp_sums, 0)
        if norm:
            total *= tl.rsqrt(tl.sum(warp_squares, 0) / inputs + EPSILON)[:, None]
    else:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        squares = tl.zeros((ROWS, DEPTH), tl.float32)
        inputs_to_read = inputs
        if blas_result is not None:
            total = tl.load(blas_result + row.to(tl.int64)[:, None] * outputs + output, row_mask & column_mask, 0.0)
            inputs_to_read = inputs * norm  # Without a norm, the loop has nothing to do.
        values = _load_slice(x, row_mask, x_index, inputs)
        weights = _load_slice(weight, column_mask, weight_index, inputs)
        for first in range(DEPTH, inputs_to_read + DEPTH, DEPTH):
            next_values = _load_slice(x, row_mask, first + x_index, inputs)
            next_weights = _load_slice(weight, column_mask, first + weight_index, inputs)
            squares += values * values
            if blas_result is None:
                total = dot(values, weights, total)
            values, weights = next_values, next_weights
        if norm:
            total *= tl.rsqrt(tl.sum(squares, 1) / inputs + EPSILON)[:, None]
    return total


@kernel
def linear(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    blas_result: Pointer,
    rows: Count,
    inputs: Width,
    outputs: Width,
    norm: Count,
    out: Pointer,
    residual: Pointer,
    has_residual: Count,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write residual + product + bias to `out`. If GATED, SwiGLU first joins the `outputs` into half as many."""
    row, row_mask, first = _tile(rows, outputs, ROWS, COLUMNS)
    column = first + tl.arange(0, COLUMNS)
    column_mask = column < outputs
    if GATED:
        width = outputs // 2
        output = column // 2 + column % 2 * width
        out_column = first // 2 + tl.arange(0, COLUMNS // 2)
    else:
        width = outputs
        output = column
        out_column = column
    biases = _prologue(weight, bias, output, column_mask, inputs, SPLIT_K, PDL)
    offset = row.to(tl.int64)[:, None] * width + out_column[None, :]
    out_mask = row_mask[:, None] & (out_column < width)[None, :]
    residual_mask = row_mask[:, None] & (out_column < width * has_residual)[None, :]
    if SPLIT_K > 1:  # A small tile has enough registers to load the residual before the product.
        residuals = tl.load(residual + offset, residual_mask, 0.0)
    y = product(x, weight, blas_result, row, row_mask, output, column_mask, inputs, outputs, norm, DEPTH, SPLIT_K)
    y += biases
    if GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS, COLUMNS // 2, 2)))
        y = gate / (1 + tl.exp(tl.minimum(-gate, 80.0))) * up
    if SPLIT_K == 1:
        residuals = tl.load(residual + offset, residual_mask, 0.0)
    tl.store(out + offset, residuals + y, out_mask)


@kernel
def project_heads(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    blas_result: Pointer,
    rows: Count,
    inputs: Width,
    outputs: Width,
    norm: Count,
    queries: Pointer,
    rotary: Pointer,
    cache: Pointer,
    slots: Pointer,
    prefix_length: Pointer,
    start: Pointer,
    paths: Count,
    count: Count,
    heads: Count,
    units: Count,
    cache_paths: Count,
    capacity: Count,
    has_queries: Count,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Project `x` to keys and values, and write them to the `cache`.

    If `has_queries`, also write `queries`, and rotate the queries and the keys. `slots`, `prefix_length` and `start`
    are a `Span`. Half a head is `units` * UNIT: with that known factor the compiler can use vectors, and yet there is
    no kernel for each size of head.
    """
    half = units * UNIT
    row, row_mask, first = _tile(rows, outputs, ROWS, COLUMNS)
    column = first + tl.arange(0, COLUMNS)
    output, column_mask = _paired_output(column, half), column < outputs
    pair = first // 2 + tl.arange(0, COLUMNS // 2)
    head, angle = pair // half % heads, pair % half
    kind = pair // (half * heads) + 1 - has_queries  # 0 for queries, 1 for keys, 2 for values, more past the end

    series = row // (paths * count)
    slot = tl.load(slots + series, row_mask, 0).to(tl.int64)
    position = tl.load(start + series, row_mask, 0) + row % count
    rotary_row = tl.load(prefix_length + series, row_mask, 0) + position
    angles = rotary + (rotary_row * 2 * half)[:, None] + angle[None, :]
    # What is not rotated gets a cosine of 1 and a sine of 0.
    rotated = row_mask[:, None] & (kind < 2 * has_queries)[None, :]
    if SPLIT_K > 1:  # A small tile has enough registers to load the angles before the product.
        cos, sin = tl.load(angles, rotated, 1.0), tl.load(angles + half, rotated, 0.0)

    biases = _prologue(weight, bias, output, column_mask, inputs, SPLIT_K, PDL)
    y = product(x, weight, blas_result, row, row_mask, output, column_mask, inputs, outputs, norm, DEPTH, SPLIT_K)
    y += biases
    if SPLIT_K == 1:
        cos, sin = tl.load(angles, rotated, 1.0), tl.load(angles + half, rotated, 0.0)
    low, high = tl.split(tl.reshape(y, (ROWS, COLUMNS // 2, 2)))
    low, high = low * cos - high * sin, high * cos + low * sin

    query = queries + (row.to(tl.int64) * heads * 2 * half)[:, None] + (head * 2 * half + angle)[None, :]
    is_query = row_mask[:, None] & (kind == 0)[None, :]
    tl.store(query, low, is_query)
    tl.store(query + half, high, is_query)

    # The cache is [slots, heads, paths, capacity, 2, size]. A row gives the slot, the path and the position, and a
    # column gives the rest.
    entry = (slot * heads * cache_paths + row // count % paths) * capacity + position
    column_offset = (head.to(tl.int64) * cache_paths * capacity * 2 + kind - 1) * 2 * half + angle
    cached = cache + (entry * 4 * half)[:, None] + column_offset[None, :]
    is_cached = row_mask[:, None] & ((kind == 1) | (kind == 2))[None, :]
    tl.store(cached, low, is_cached)
    tl.store(cached + half, high, is_cached)
