"""y = (x @ weight.T) / rms(x) + bias, followed by SwiGLU, a residual, or rotation and the write to the cache.

RMSNorm scales a whole row, so it is applied to the sums. SwiGLU and rotation each join two outputs that lie far apart.
A tile gathers their rows of the weights side by side, which costs nothing since each row is contiguous. So a `column`
of a tile and the `output` that it holds can differ.

`blas_result` is None, or the whole product as cuBLAS left it, in which case only the rest remains to be done.
"""

import triton
import triton.language as tl

from kronos_kernels.triton.launch import Block, Count, Pointer, Width, kernel, wait_for_inputs
from kronos_kernels.triton.multiply import first_weights, multiply, row_starts, rows_of


@triton.jit
def own_tile(outputs: Block, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    """This program's rows, and its first column, in a product with so many `outputs`."""
    column_tiles = tl.cdiv(outputs, COLUMNS)
    return tl.program_id(0) // column_tiles * ROWS + tl.arange(0, ROWS), tl.program_id(0) % column_tiles * COLUMNS


@triton.jit
def paired_output(column: Block, half: Block) -> Block:
    """The output that a `column` holds when outputs i and i + `half` of each head lie side by side."""
    pair = column // 2
    return pair // half * 2 * half + pair % half + column % 2 * half


@triton.jit
def load_biases(bias: Pointer, output: Block, outputs: Block) -> Block:
    """The `bias` of each `output` as [1, column], or 0 for those past the last of the `outputs`."""
    return tl.load(bias + output, output < outputs, 0.0)[None, :]


@triton.jit
def _blas_tile(blas_result: Pointer, row: Block, rows: Block, output: Block, outputs: Block) -> Block:
    return row_starts(rows_of(blas_result, row, rows), outputs)[:, None] + tl.minimum(output, outputs - 1)[None, :]


@kernel
def linear(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    blas_result: Pointer,
    rows: Count,
    inputs: Width,
    outputs: Width,
    out: Pointer,
    residual: Pointer,
    has_residual: Count,
    NORM: tl.constexpr,
    GATED: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write residual + product + bias to `out`. If GATED, SwiGLU first joins the `outputs` into half as many."""
    row, first = own_tile(outputs, ROWS, COLUMNS)
    column = first + tl.arange(0, COLUMNS)
    if GATED:
        width = outputs // 2
        output = column // 2 + column % 2 * width
        out_column = first // 2 + tl.arange(0, COLUMNS // 2)
    else:
        width = outputs
        output = column
        out_column = column
    offset = row.to(tl.int64)[:, None] * width + out_column[None, :]
    out_mask = (row < rows)[:, None] & (out_column < width)[None, :]
    residual_mask = (row < rows)[:, None] & (out_column < width * has_residual)[None, :]
    x_rows, weight_rows = rows_of(x, row, rows), rows_of(weight, output, outputs)
    blas_tile = None if blas_result is None else _blas_tile(blas_result, row, rows, output, outputs)
    weights, biases = (
        first_weights(weight_rows, inputs, INPUTS, DEPTH, SPLIT_K, PDL),
        load_biases(bias, output, outputs),
    )

    wait_for_inputs(PDL)
    if SPLIT_K > 1:  # A small tile has enough registers to load the residual before the product.
        residuals = tl.load(residual + offset, residual_mask, 0.0)
    y, scale = multiply((x_rows,), weight_rows, weights, blas_tile, inputs, INPUTS, DEPTH, SPLIT_K)
    if NORM:
        y *= scale
    y += biases
    if GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS, COLUMNS // 2, 2)))
        y = gate / (1 + tl.exp(tl.minimum(-gate, 80.0))) * up
    if SPLIT_K == 1:
        residuals = tl.load(residual + offset, residual_mask, 0.0)
    tl.store(out + offset, residuals + y, out_mask)


@triton.jit
def head_pairs(first: Block, heads: Block, half: Block, has_queries: Block, COLUMNS: tl.constexpr) -> Block:
    """What each pair of columns from `first` on holds: its kind, its head, and its angle within `half` a head.

    The kind is 0 for queries, 1 for keys, 2 for values, and more past them.
    """
    pair = (first // 2 + tl.arange(0, COLUMNS // 2))[None, :]
    return pair // (half * heads) + 1 - has_queries, pair // half % heads, pair % half


@triton.jit
def row_positions(row: Block, rows: Block, slots: Pointer, start: Pointer, paths: Block, count: Block) -> Block:
    """The series, slot, path and position in the cache of each `row`, as [row, 1]. The arrays are a `Span`'s."""
    row = tl.minimum(row, rows - 1)[:, None]
    series = row // (paths * count)
    return series, tl.load(slots + series).to(tl.int64), row // count % paths, tl.load(start + series) + row % count


@triton.jit
def cache_pointers(
    cache: Pointer, positions: Block, pairs: Block, heads: Block, paths: Block, capacity: Block, half: Block
) -> Block:
    """Where the `pairs` of rows at `positions` begin in a `cache` of [slots, heads, paths, capacity, 2, 2 * half]."""
    _, slot, path, position = positions
    kind, head, angle = pairs
    entry = (slot * heads * paths + path) * capacity + position
    return cache + entry * 4 * half + ((head.to(tl.int64) * paths * capacity * 2 + kind - 1) * 2 * half + angle)


@triton.jit
def load_angles(
    rotary: Pointer, prefix_length: Pointer, positions: Block, pairs: Block, half: Block, on: Block
) -> Block:
    """The cosines and sines for the `pairs` of rows at `positions`. Values, and all unless `on`, get 1 and 0."""
    series, _, _, position = positions
    kind, _, angle = pairs
    angles = rotary + (tl.load(prefix_length + series) + position) * 2 * half + angle
    return tl.load(angles, kind < 2 * on, 1.0), tl.load(angles + half, kind < 2 * on, 0.0)


@triton.jit
def store_heads(
    y: Block,
    angles: Block,
    queries: Pointer,
    cached: Pointer,
    row: Block,
    rows: Block,
    pairs: Block,
    heads: Block,
    half: Block,
) -> None:
    """Rotate the `pairs` of the tile `y` by `angles`, and write them to `queries` or at the addresses `cached`."""
    cos, sin = angles
    kind, head, angle = pairs
    low, high = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
    low, high = low * cos - high * sin, high * cos + low * sin
    exists = (row < rows)[:, None]
    query = queries + (row.to(tl.int64) * heads * 2 * half)[:, None] + (head * 2 * half + angle)
    is_query, is_cached = exists & (kind == 0), exists & ((kind == 1) | (kind == 2))
    tl.store(query, low, is_query)
    tl.store(query + half, high, is_query)
    tl.store(cached, low, is_cached)
    tl.store(cached + half, high, is_cached)


@kernel
def project_heads(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    blas_result: Pointer,
    rows: Count,
    inputs: Width,
    outputs: Width,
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
    INPUTS: tl.constexpr,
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
    row, first = own_tile(outputs, ROWS, COLUMNS)
    output = paired_output(first + tl.arange(0, COLUMNS), half)
    x_rows, weight_rows = rows_of(x, row, rows), rows_of(weight, output, outputs)
    blas_tile = None if blas_result is None else _blas_tile(blas_result, row, rows, output, outputs)
    weights, biases = (
        first_weights(weight_rows, inputs, INPUTS, DEPTH, SPLIT_K, PDL),
        load_biases(bias, output, outputs),
    )
    pairs = head_pairs(first, heads, half, has_queries, COLUMNS)
    positions = row_positions(row, rows, slots, start, paths, count)
    cached = cache_pointers(cache, positions, pairs, heads, cache_paths, capacity, half)
    if SPLIT_K > 1:  # A small tile has enough registers to load the angles before the product.
        angles = load_angles(rotary, prefix_length, positions, pairs, half, has_queries)

    wait_for_inputs(PDL)
    y, scale = multiply((x_rows,), weight_rows, weights, blas_tile, inputs, INPUTS, DEPTH, SPLIT_K)
    if SPLIT_K == 1:
        angles = load_angles(rotary, prefix_length, positions, pairs, half, has_queries)
    store_heads(y * scale + biases, angles, queries, cached, row, rows, pairs, heads, half)
