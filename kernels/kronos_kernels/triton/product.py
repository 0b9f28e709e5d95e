"""y = (x @ weight.T) / rms(x) + bias, then SwiGLU, a residual, or rotation and the cache write.

RMSNorm scales a whole row, so it is applied to the sums. SwiGLU and rotation each join two outputs that lie `half`
apart; a tile gathers their rows of the weights side by side, which costs nothing since each row is contiguous.
"""

import triton
import triton.language as tl

from kronos_kernels.api import NORM_EPSILON
from kronos_kernels.triton.launch import Block, Count, Pointer, Width, dot, kernel, prefetch, wait_for_inputs

EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def _tile(rows: Block, outputs: Block, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    """This program's rows, which of them exist, and its first column."""
    across = tl.cdiv(outputs, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    return row, row < rows, tl.program_id(0) % across * COLUMNS


@triton.jit
def _paired(column: Block, half: Block) -> Block:
    """The output that a column holds when partners lie side by side."""
    pair = column // 2
    return pair // half * 2 * half + pair % half + column % 2 * half


@triton.jit
def _begin(
    weight: Pointer, bias: Pointer, output: Block, wanted: Block, inputs: Block, PARTS: tl.constexpr, EARLY: tl.constexpr
) -> Block:
    """The weights come from memory while the kernel before this one is still at work. Returns the bias."""
    if EARLY and PARTS > 1:
        prefetch(weight + output * inputs, wanted, inputs, 2048)
    offsets = tl.load(bias + output, wanted, 0.0)
    wait_for_inputs(EARLY)
    return offsets[None, :]


@triton.jit
def product(
    x: Pointer,
    weight: Pointer,
    ready: Pointer,
    row: Block,
    live: Block,
    output: Block,
    wanted: Block,
    inputs: Block,
    outputs: Block,
    norm: Block,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> Block:
    """[rows, columns]. `ready` is None, or x @ weight.T as cuBLAS left it."""
    ROWS: tl.constexpr = row.shape[0]
    COLUMNS: tl.constexpr = output.shape[0]
    x += row.to(tl.int64) * inputs
    weight += output * inputs
    scale = tl.full((ROWS,), 1.0, tl.float32)
    if PARTS > 1:
        # A batched product gives each warp its own stretch of the inputs, and their sums meet in a fixed order.
        depth = tl.arange(0, PARTS)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
        sums = tl.zeros((PARTS, ROWS, COLUMNS), tl.float32)
        squares = tl.zeros((PARTS, ROWS, DEPTH), tl.float32)
        for first in range(0, inputs, PARTS * DEPTH):
            along, down = first + depth[:, None, :], first + depth[:, :, None]
            values = tl.load(x[None, :, None] + along, live[None, :, None] & (along < inputs), 0.0)
            sums = dot(values, tl.load(weight[None, None, :] + down, wanted[None, None, :] & (down < inputs), 0.0), sums)
            squares += values * values
        total = tl.sum(sums, 0)
        if norm:
            scale = tl.rsqrt(tl.sum(tl.sum(squares, 2), 0) / inputs + EPSILON)
    else:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        squares = tl.zeros((ROWS, DEPTH), tl.float32)
        needed = inputs
        if ready is not None:
            total = tl.load(ready + row.to(tl.int64)[:, None] * outputs + output, live[:, None] & wanted, 0.0)
            needed = inputs * norm
        for first in range(0, needed, DEPTH):
            along, down = first + tl.arange(0, DEPTH)[None, :], first + tl.arange(0, DEPTH)[:, None]
            values = tl.load(x[:, None] + along, live[:, None] & (along < inputs), 0.0)
            if ready is None:
                total = dot(values, tl.load(weight[None, :] + down, wanted[None, :] & (down < inputs), 0.0), total)
            squares += values * values
        if norm:
            scale = tl.rsqrt(tl.sum(squares, 1) / inputs + EPSILON)
    return total * scale[:, None]


@kernel
def linear(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    ready: Pointer,
    rows: Count,
    inputs: Width,
    outputs: Width,
    norm: Count,
    out: Pointer,
    residual: Pointer,
    adds: Count,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, live, first = _tile(rows, outputs, ROWS, COLUMNS)
    column = first + tl.arange(0, COLUMNS)
    wanted = column < outputs
    if GATED:
        width = outputs // 2
        output, place = column // 2 + column % 2 * width, first // 2 + tl.arange(0, COLUMNS // 2)
    else:
        width = outputs
        output, place = column, column
    offsets = _begin(weight, bias, output, wanted, inputs, PARTS, EARLY)
    at, inside = row.to(tl.int64)[:, None] * width + place[None, :], live[:, None] & (place < width)[None, :]
    before = tl.load(residual + at, live[:, None] & (place < width * adds)[None, :], 0.0)  # now, not after the sums
    y = product(x, weight, ready, row, live, output, wanted, inputs, outputs, norm, DEPTH, PARTS) + offsets
    if GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS, COLUMNS // 2, 2)))
        y = gate / (1 + tl.exp(tl.minimum(-gate, 80.0))) * up
    tl.store(out + at, before + y, inside)


@kernel
def project_heads(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    ready: Pointer,
    rows: Count,
    inputs: Width,
    outputs: Width,
    norm: Count,
    queries: Pointer,
    rotary: Pointer,
    cache: Pointer,
    slots: Pointer,
    shared: Pointer,
    start: Pointer,
    paths: Count,
    count: Count,
    heads: Count,
    half: Count,
    cache_paths: Count,
    capacity: Count,
    rotates: Count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Queries, keys and values if it `rotates`; else keys and values alone."""
    row, live, first = _tile(rows, outputs, ROWS, COLUMNS)
    column = first + tl.arange(0, COLUMNS)
    output, wanted = _paired(column, half), column < outputs
    pair = first // 2 + tl.arange(0, COLUMNS // 2)
    head, angle = pair // half % heads, pair % half
    kind = pair // (half * heads) + 1 - rotates  # 0 queries, 1 keys, 2 values, and more past the last column

    series = row // (paths * count)
    slot = tl.load(slots + series, live, 0).to(tl.int64)
    position = tl.load(start + series, live, 0) + row % count
    turn = rotary + ((tl.load(shared + series, live, 0) + position) * 2 * half)[:, None] + angle[None, :]
    turned = live[:, None] & (kind < 2 * rotates)[None, :]
    cos, sin = tl.load(turn, turned, 1.0), tl.load(turn + half, turned, 0.0)

    offsets = _begin(weight, bias, output, wanted, inputs, PARTS, EARLY)
    y = product(x, weight, ready, row, live, output, wanted, inputs, outputs, norm, DEPTH, PARTS) + offsets
    low, high = tl.split(tl.reshape(y, (ROWS, COLUMNS // 2, 2)))
    low, high = low * cos - high * sin, high * cos + low * sin

    at = queries + (row.to(tl.int64) * heads * 2 * half)[:, None] + (head * 2 * half + angle)[None, :]
    inside = live[:, None] & (kind == 0)[None, :]
    tl.store(at, low, inside)
    tl.store(at + half, high, inside)
    entry = (slot * heads * cache_paths + row // count % paths) * capacity + position
    within = (head.to(tl.int64) * cache_paths * capacity * 2 + kind - 1) * 2 * half + angle
    cached = cache + (entry * 4 * half)[:, None] + within[None, :]
    inside = live[:, None] & ((kind == 1) | (kind == 2))[None, :]
    tl.store(cached, low, inside)
    tl.store(cached + half, high, inside)
