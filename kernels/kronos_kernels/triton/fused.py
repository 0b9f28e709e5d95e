"""Kernels that each do the work of several operations of a step. fusion.py says when they are used.

All of them take few rows, one for each path, and so a tile with SPLIT_K. Arguments that are not described here are
those of the kernels that they replace, in product.py and tokens.py. Each product has more outputs than inputs, so its
tiles also cover the columns of any result that is as wide as its input.
"""

import triton.language as tl

from kronos_kernels.triton.launch import Count, Pointer, Width, kernel, wait_for_inputs
from kronos_kernels.triton.multiply import first_weights, multiply, row_starts, rows_of
from kronos_kernels.triton.product import (
    cache_pointers,
    head_pairs,
    load_angles,
    load_biases,
    own_tile,
    paired_output,
    row_positions,
    store_heads,
)
from kronos_kernels.triton.tokens import buffer_position, embedding_rows, sum_of_rows


@kernel
def embed_and_project(
    buffer: Pointer,
    buffer_slots: Pointer,
    buffer_first: Pointer,
    buffer_paths: Count,
    buffer_length: Count,
    tokens: Pointer,
    stamps: Pointer,
    coarse: Pointer,
    fine: Pointer,
    calendar: Pointer,
    calendar_offsets: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    rows: Count,
    outputs: Width,
    queries: Pointer,
    rotary: Pointer,
    cache: Pointer,
    slots: Pointer,
    prefix_length: Pointer,
    start: Pointer,
    paths: Count,
    heads: Count,
    units: Count,
    cache_paths: Count,
    capacity: Count,
    FIELDS: tl.constexpr,
    UNIT: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Take `tokens` from the `buffer`, embed them as `x`, and project `x` to queries, keys and values.

    Each program adds up the tables' rows for itself, and writes only the columns of `x` that its tile has.
    """
    half = units * UNIT
    row, first = own_tile(outputs, ROWS, COLUMNS)
    column = first + tl.arange(0, COLUMNS)
    output = paired_output(column, half)
    weight_rows = rows_of(weight, output, outputs)
    weights = first_weights(weight_rows, INPUTS, INPUTS, DEPTH, SPLIT_K, PDL)
    biases = load_biases(bias, output, outputs)
    pairs = head_pairs(first, heads, half, 1, COLUMNS)
    positions = row_positions(row, rows, slots, start, paths, 1)
    cached = cache_pointers(cache, positions, pairs, heads, cache_paths, capacity, half)
    angles = load_angles(rotary, prefix_length, positions, pairs, half, 1)
    series, path = tl.minimum(row, rows - 1) // paths, tl.minimum(row, rows - 1) % paths
    slot, position = tl.load(buffer_slots + series), tl.load(buffer_first + series)
    token = buffer + 2 * buffer_position(slot, path, position, buffer_paths, buffer_length)

    wait_for_inputs(PDL)
    terms = embedding_rows(token, stamps + series * FIELDS, coarse, fine, calendar, calendar_offsets, FIELDS)
    y, scale = multiply(terms, weight_rows, weights, None, outputs // 3, INPUTS, DEPTH, SPLIT_K)
    store_heads(y * scale + biases, angles, queries, cached, row, rows, pairs, heads, half)
    x_mask = (row < rows)[:, None] & (column < INPUTS)[None, :]
    tl.store(x + row[:, None] * INPUTS + column[None, :], sum_of_rows(terms, INPUTS, column, x_mask), x_mask)
    for subtoken in tl.static_range(2):
        tl.store(tokens + 2 * row + subtoken, tl.load(token + subtoken), (row < rows) & (first == 0))


@kernel
def project_and_score(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    rows: Count,
    outputs: Width,
    gain: Pointer,
    hidden: Pointer,
    logits: Pointer,
    cache: Pointer,
    slots: Pointer,
    start: Pointer,
    paths: Count,
    heads: Count,
    units: Count,
    cache_paths: Count,
    capacity: Count,
    UNIT: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write the keys and values of `x` to the `cache`, its RMSNorm times `gain` to `hidden`, and that one's `logits`.

    `weight` has the rows for the keys and values, and then those for the logits, with the gain folded in.
    """
    half = units * UNIT
    head_outputs = 4 * half * heads
    row, first = own_tile(outputs, ROWS, COLUMNS)
    column = first + tl.arange(0, COLUMNS)
    output = tl.where(column < head_outputs, paired_output(column, half), column)
    x_rows, weight_rows = rows_of(x, row, rows), rows_of(weight, output, outputs)
    weights = first_weights(weight_rows, INPUTS, INPUTS, DEPTH, SPLIT_K, PDL)
    biases = load_biases(bias, output, outputs)
    pairs = head_pairs(first, heads, half, 0, COLUMNS)
    positions = row_positions(row, rows, slots, start, paths, 1)
    cached = cache_pointers(cache, positions, pairs, heads, cache_paths, capacity, half)
    row, column = row[:, None], column[None, :]
    gains = tl.load(gain + column, column < INPUTS, 0.0)
    hidden_mask = (row < rows) & (column < INPUTS)

    wait_for_inputs(PDL)
    values = tl.load(row_starts(x_rows, INPUTS)[:, None] + column, hidden_mask, 0.0)
    y, scale = multiply((x_rows,), weight_rows, weights, None, INPUTS, INPUTS, DEPTH, SPLIT_K)
    y = y * scale + biases
    low, high = tl.split(tl.reshape(y, (ROWS, COLUMNS // 2, 2)))
    is_cached = (row < rows) & (pairs[0] <= 2)
    tl.store(cached, low, is_cached)
    tl.store(cached + half, high, is_cached)
    tl.store(hidden + row * INPUTS + column, values * scale * gains, hidden_mask)
    is_logit = (row < rows) & (column >= head_outputs) & (column < outputs)
    tl.store(logits + row * (outputs - head_outputs) + (column - head_outputs), y, is_logit)


@kernel
def linear_pair(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    rows: Count,
    outputs: Width,
    residual: Pointer,
    second_weight: Pointer,
    out: Pointer,
    second_out: Pointer,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write `residual` + a square linear layer of `x` to `out`, and `out` @ `second_weight`.T to `second_out`.

    The second result doesn't wait for the first, because a product distributes over the sum. `weight` and `bias` hold
    the first layer, and then its product with `second_weight`.
    """
    second_outputs = outputs - INPUTS
    row, first = own_tile(outputs, ROWS, COLUMNS)
    column = first + tl.arange(0, COLUMNS)
    x_rows, residual_rows = rows_of(x, row, rows), rows_of(residual, row, rows)
    weight_rows = rows_of(weight, column, outputs)
    second_rows = rows_of(second_weight, tl.maximum(column - INPUTS, 0), second_outputs)
    weights = first_weights(weight_rows, INPUTS, INPUTS, DEPTH, SPLIT_K, PDL)
    ONE_TURN: tl.constexpr = INPUTS <= SPLIT_K * DEPTH
    if ONE_TURN:  # With more turns, there are no registers to spare for these.
        second_weights = first_weights(second_rows, INPUTS, INPUTS, DEPTH, SPLIT_K, PDL)
    biases = load_biases(bias, column, outputs)
    row, column = row[:, None], column[None, :]
    is_first = (row < rows) & (column < INPUTS)
    is_second = (row < rows) & (column >= INPUTS) & (column < outputs)

    wait_for_inputs(PDL)
    residuals = tl.load(row_starts(residual_rows, INPUTS)[:, None] + column, is_first, 0.0)
    y = multiply((x_rows,), weight_rows, weights, None, INPUTS, INPUTS, DEPTH, SPLIT_K)[0] + biases
    tl.store(out + row * INPUTS + column, y + residuals, is_first)
    if not ONE_TURN:
        second_weights = first_weights(second_rows, INPUTS, INPUTS, DEPTH, SPLIT_K, PDL=False)
    y += multiply((residual_rows,), second_rows, second_weights, None, INPUTS, INPUTS, DEPTH, SPLIT_K)[0]
    tl.store(second_out + row * second_outputs + (column - INPUTS), y, is_second)
