"""The small operations: to and from bits, embedding, RMSNorm alone, and tapes."""

import triton.language as tl

from kronos_kernels.triton.launch import Count, Pointer, Width, dot, kernel, wait_for_inputs
from kronos_kernels.triton.product import EPSILON, product

BITS = tl.constexpr(32)  # of a token, at most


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
    EARLY: tl.constexpr,
) -> None:
    """The sum of 2**i over the positive outputs i, for each half."""
    row, bit = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BITS)
    live, wanted, is_fine = row < rows, bit < bits, bit >= coarse_bits
    offsets = tl.load(bias + bit, wanted, 0.0)
    wait_for_inputs(EARLY)
    latents = product(x, weight, None, row, live, bit, wanted, inputs, bits, 0, 64, 1) + offsets[None, :]
    values = tl.where(latents > 0, (1 << tl.where(is_fine, bit - coarse_bits, bit))[None, :], 0)
    tl.store(out + 2 * row, tl.sum(tl.where(is_fine[None, :], 0, values), 1), live)
    tl.store(out + 2 * row + 1, tl.sum(tl.where(is_fine[None, :], values, 0), 1), live)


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
    EARLY: tl.constexpr,
) -> None:
    """(2 bits - 1) @ weight.T + bias."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    bit = tl.arange(0, BITS)
    live, wanted, is_fine = row < rows, column < width, bit >= coarse_bits
    weights = tl.load(weight + column[None, :] * bits + bit[:, None], wanted[None, :] & (bit < bits)[:, None], 0.0)
    offsets = tl.load(bias + column, wanted, 0.0)
    wait_for_inputs(EARLY)
    ids = tl.load(tokens + 2 * row[:, None] + is_fine.to(tl.int32)[None, :], live[:, None], 0)
    signs = (ids >> tl.where(is_fine, bit - coarse_bits, bit)[None, :] & 1) * 2 - 1
    y = dot(signs, weights, tl.zeros((ROWS, COLUMNS), tl.float32)) + offsets[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * width + column[None, :], y, live[:, None] & wanted[None, :])


@kernel
def embed(
    tokens: Pointer,
    stamps: Pointer,
    coarse: Pointer,
    fine: Pointer,
    calendar: Pointer,
    firsts: Pointer,
    out: Pointer,
    rows: Count,
    paths: Count,
    count: Count,
    width: Width,
    FIELDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """coarse[id] + fine[id] + the sum of calendar[firsts[field] + stamp[field]]."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = row < rows
    inside = live & (column < width)
    stamps += (row // (paths * count) * count + row % count) * FIELDS
    wait_for_inputs(EARLY)
    y = tl.load(coarse + tl.load(tokens + 2 * row, live, 0) * width + column, inside, 0.0)
    y += tl.load(fine + tl.load(tokens + 2 * row + 1, live, 0) * width + column, inside, 0.0)
    for field in tl.static_range(FIELDS):
        entry = tl.load(firsts + field) + tl.load(stamps + field, live, 0)
        y += tl.load(calendar + entry * width + column, inside, 0.0)
    tl.store(out + row.to(tl.int64) * width + column, y, inside)


@kernel
def norm(x: Pointer, gain: Pointer, out: Pointer, width: Width, COLUMNS: tl.constexpr, EARLY: tl.constexpr) -> None:
    """x / rms(x) * gain, a row for each program."""
    column = tl.arange(0, COLUMNS)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    gains = tl.load(gain + column, inside, 0.0)
    wait_for_inputs(EARLY)
    values = tl.load(x + at, inside, 0.0)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / width + EPSILON) * gains, inside)


@kernel
def move(
    tape: Pointer,
    values: Pointer,
    slots: Pointer,
    first: Pointer,
    has_slots: Count,
    paths: Count,
    words: Count,
    width: Count,
    tape_paths: Count,
    length: Count,
    to_tape: Count,
    WORDS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Copy each path's run of `words` to or from a tape."""
    run, word = tl.program_id(0), tl.program_id(1) * WORDS + tl.arange(0, WORDS)
    series, inside = run // paths, word < words
    slot = tl.where(has_slots != 0, tl.load(slots + series), series).to(tl.int64)
    tape += ((slot * tape_paths + run % paths % tape_paths) * length + tl.load(first + series)) * width + word
    values += run.to(tl.int64) * words + word
    wait_for_inputs(EARLY)
    if to_tape:
        tl.store(tape, tl.load(values, inside), inside)
    else:
        tl.store(values, tl.load(tape, inside), inside)
