"""The small kernels: packing and unpacking bits, embedding, RMSNorm alone, and copies to and from a buffer."""

import triton
import triton.language as tl

from kronos_kernels.triton.launch import Block, Count, Pointer, Width, dot, kernel, wait_for_inputs
from kronos_kernels.triton.multiply import first_weights, inverse_rms, multiply, row_starts, rows_of

BITS = tl.constexpr(32)  # A token has at most this many bits.


@kernel
def binarise(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    rows: Count,
    inputs: Width,
    bits: Count,
    coarse_bits: Count,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Project `x` to `bits` latents, and write their signs to `out` as a coarse and a fine subtoken."""
    row, bit = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BITS)
    row_mask, column_mask, is_fine = row < rows, bit < bits, bit >= coarse_bits
    biases = tl.load(bias + bit, column_mask, 0.0)
    x_rows, weight_rows = rows_of(x, row, rows), rows_of(weight, bit, bits)
    weights = first_weights(weight_rows, inputs, INPUTS=None, DEPTH=64, SPLIT_K=1, PDL=PDL)
    wait_for_inputs(PDL)
    latents, _ = multiply((x_rows,), weight_rows, weights, None, inputs, INPUTS=None, DEPTH=64, SPLIT_K=1)
    latents += biases[None, :]
    values = tl.where(
        (latents > 0) & column_mask[None, :], (1 << tl.where(is_fine, bit - coarse_bits, bit))[None, :], 0
    )
    tl.store(out + 2 * row, tl.sum(tl.where(is_fine[None, :], 0, values), 1), row_mask)
    tl.store(out + 2 * row + 1, tl.sum(tl.where(is_fine[None, :], values, 0), 1), row_mask)


@kernel
def unbinarise(
    tokens: Pointer,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    rows: Count,
    width: Width,
    bits: Count,
    coarse_bits: Count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Unpack `tokens` to signs of -1 and 1, and write signs @ weight.T + bias to `out`."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    bit = tl.arange(0, BITS)
    row_mask, column_mask, is_fine = row < rows, column < width, bit >= coarse_bits
    addresses = weight + column[None, :] * bits + bit[:, None]
    weights = tl.load(addresses, column_mask[None, :] & (bit < bits)[:, None], 0.0)
    biases = tl.load(bias + column, column_mask, 0.0)
    wait_for_inputs(PDL)
    ids = tl.load(tokens + 2 * row[:, None] + is_fine.to(tl.int32)[None, :], row_mask[:, None], 0)
    signs = ((ids >> tl.where(is_fine, bit - coarse_bits, bit)[None, :]) & 1) * 2 - 1
    y = dot(signs.to(tl.float32), weights, tl.zeros((ROWS, COLUMNS), tl.float32)) + biases[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * width + column[None, :], y, row_mask[:, None] & column_mask[None, :])


@triton.jit
def embedding_rows(
    token: Pointer,
    stamps: Pointer,
    coarse: Pointer,
    fine: Pointer,
    calendar: Pointer,
    calendar_offsets: Pointer,
    FIELDS: tl.constexpr,
) -> Block:
    """A tuple of the tables' `Rows` that add up to the embedding of each `token` and its `stamps`."""
    # NO_TOKEN reads a table's first row.
    terms: Block = ((coarse, tl.maximum(tl.load(token), 0)), (fine, tl.maximum(tl.load(token + 1), 0)))
    for field in tl.static_range(FIELDS):
        terms += ((calendar, tl.load(calendar_offsets + field) + tl.load(stamps + field)),)
    return terms


@triton.jit
def sum_of_rows(terms: Block, width: Block, column: Block, mask: Block) -> Block:
    """The tile [row, `column`] of the sum of a tuple of `Rows` of this `width`, where `mask` holds."""
    total = tl.load(row_starts(terms[0], width)[:, None] + column[None, :], mask, 0.0)
    for term in tl.static_range(1, len(terms)):
        total += tl.load(row_starts(terms[term], width)[:, None] + column[None, :], mask, 0.0)
    return total


@kernel
def embed(
    tokens: Pointer,
    stamps: Pointer,
    coarse: Pointer,
    fine: Pointer,
    calendar: Pointer,
    calendar_offsets: Pointer,
    out: Pointer,
    rows: Count,
    paths: Count,
    count: Count,
    width: Width,
    FIELDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write coarse[id] + fine[id] + the sum of calendar[calendar_offsets[field] + stamp[field]] to `out`."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = (row < rows)[:, None] & (column < width)[None, :]
    row = tl.minimum(row, rows - 1)
    stamps += (row // (paths * count) * count + row % count) * FIELDS  # The paths of a series share their stamps.
    wait_for_inputs(PDL)
    terms = embedding_rows(tokens + 2 * row, stamps, coarse, fine, calendar, calendar_offsets, FIELDS)
    tl.store(out + row.to(tl.int64)[:, None] * width + column[None, :], sum_of_rows(terms, width, column, mask), mask)


@kernel
def norm(x: Pointer, gain: Pointer, out: Pointer, width: Width, COLUMNS: tl.constexpr, PDL: tl.constexpr) -> None:
    """Write x / rms(x) * gain to `out`, one row in each program."""
    column = tl.arange(0, COLUMNS)
    offset, mask = tl.program_id(0).to(tl.int64) * width + column, column < width
    gains = tl.load(gain + column, mask, 0.0)
    wait_for_inputs(PDL)
    values = tl.load(x + offset, mask, 0.0)
    tl.store(out + offset, values * inverse_rms(tl.sum(values * values), width) * gains, mask)


@triton.jit
def buffer_position(slot: Block, path: Block, position: Block, paths: Block, length: Block) -> Block:
    """The index of [`slot`, `path`, `position`] in a buffer of [slots, `paths`, `length`]. A lone path serves all."""
    return (slot.to(tl.int64) * paths + path % paths) * length + position


@kernel
def move(
    buffer: Pointer,
    values: Pointer,
    slots: Pointer,
    first: Pointer,
    has_slots: Count,
    paths: Count,
    words: Count,
    width: Count,
    buffer_paths: Count,
    buffer_length: Count,
    to_buffer: Count,
    WORDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Copy the `words` words of each path in `values` to the `buffer` if `to_buffer`, and from it otherwise."""
    series_path, word = tl.program_id(0), tl.program_id(1) * WORDS + tl.arange(0, WORDS)
    series, mask = series_path // paths, word < words
    slot = tl.where(has_slots != 0, tl.load(slots + series), series)
    position = buffer_position(slot, series_path % paths, tl.load(first + series), buffer_paths, buffer_length)
    buffer += position * width + word
    values += series_path.to(tl.int64) * words + word
    wait_for_inputs(PDL)
    if to_buffer:
        tl.store(buffer, tl.load(values, mask), mask)
    else:
        tl.store(values, tl.load(buffer, mask), mask)
