"""The small kernels: packing and unpacking bits, embedding, RMSNorm alone, and copies to and from a buffer."""

import triton.language as tl

from kronos_kernels.triton.launch import Count, Pointer, Width, dot, kernel, wait_for_inputs
from kronos_kernels.triton.product import EPSILON, product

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
    wait_for_inputs(PDL)
    latents = product(x, weight, None, row, row_mask, bit, column_mask, inputs, bits, norm=0, DEPTH=64, SPLIT_K=1)
    latents += biases[None, :]
    values = tl.where(latents > 0, (1 << tl.where(is_fine, bit - coarse_bits, bit))[None, :], 0)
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
    y = dot(signs, weights, tl.zeros((ROWS, COLUMNS), tl.float32)) + biases[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * width + column[None, :], y, row_mask[:, None] & column_mask[None, :])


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
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row_mask = row < rows
    mask = row_mask & (column < width)
    stamps += (row // (paths * count) * count + row % count) * FIELDS  # The paths of a series share their stamps.
    wait_for_inputs(PDL)
    # NO_TOKEN reads a table's first row.
    y = tl.load(coarse + tl.maximum(tl.load(tokens + 2 * row, row_mask, 0), 0) * width + column, mask, 0.0)
    y += tl.load(fine + tl.maximum(tl.load(tokens + 2 * row + 1, row_mask, 0), 0) * width + column, mask, 0.0)
    for field in tl.static_range(FIELDS):
        entry = tl.load(calendar_offsets + field) + tl.load(stamps + field, row_mask, 0)
        y += tl.load(calendar + entry * width + column, mask, 0.0)
    tl.store(out + row.to(tl.int64) * width + column, y, mask)


@kernel
def norm(x: Pointer, gain: Pointer, out: Pointer, width: Width, COLUMNS: tl.constexpr, PDL: tl.constexpr) -> None:
    """Write x / rms(x) * gain to `out`, one row in each program."""
    column = tl.arange(0, COLUMNS)
    offset, mask = tl.program_id(0).to(tl.int64) * width + column, column < width
    gains = tl.load(gain + column, mask, 0.0)
    wait_for_inputs(PDL)
    values = tl.load(x + offset, mask, 0.0)
    tl.store(out + offset, values * tl.rsqrt(tl.sum(values * values) / width + EPSILON) * gains, mask)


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
    slot = tl.where(has_slots != 0, tl.load(slots + series), series).to(tl.int64)
    buffer_path = slot * buffer_paths + series_path % paths % buffer_paths  # A buffer of one path serves all paths.
    buffer += (buffer_path * buffer_length + tl.load(first + series)) * width + word
    values += series_path.to(tl.int64) * words + word
    wait_for_inputs(PDL)
    if to_buffer:
        tl.store(buffer, tl.load(values, mask), mask)
    else:
        tl.store(values, tl.load(buffer, mask), mask)
