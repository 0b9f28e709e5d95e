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
    weight: Pointer,
    bias: Pointer,
    output: Block,
    wanted: Block,
    inputs: Block,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> Block:
    """The weights come from memory while the kernel before this one is still at work. Returns the bias."""
    if EARLY and PARTS > 1:
        prefetch(weight + output * inputs, wanted, inputs, 2048)
    offsets = tl.load(bias + output, wanted, 0.0)
    wait_for_inputs(EARLY)
    return offsets[None, :]


@triton.jit
def _part(rows: Pointer, exists: Block, index: Block, length: Block) -> Block:
    return tl.load(rows + index, exists & (index < length), 0.0)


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
    """[rows, columns]. `ready` is None, or x @ weight.T as cuBLAS left it.

    The tiles ask for one stage: Triton's pipeline leaves x unswizzled in shared memory, as it also feeds the squares.
    """
    ROWS: tl.constexpr = row.shape[0]
    COLUMNS: tl.constexpr = output.shape[0]
    x, weight = (x + row.to(tl.int64) * inputs)[:, None], (weight + output * inputs)[None, :]
    live, wanted = live[:, None], wanted[None, :]
    along, down = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    if PARTS > 1:
        # A batched product gives each warp its own stretch of the inputs, and their sums meet in a fixed order.
        stretch = tl.arange(0, PARTS)[:, None, None] * DEPTH
        sums, partial = tl.zeros((PARTS, ROWS, COLUMNS), tl.float32), tl.zeros((PARTS, ROWS), tl.float32)
        # The weights come a turn ahead, or their load would be issued only once x had arrived.
        weights = _part(weight, wanted, stretch + down, inputs)
        for first in range(0, inputs, PARTS * DEPTH):
            next_weights = _part(weight, wanted, first + PARTS * DEPTH + stretch + down, inputs)
            values = _part(x, live, first + stretch + along, inputs)
            if norm:
                partial += tl.sum(values * values, 2)
            sums, weights = dot(values, weights, sums), next_weights
        total = tl.sum(sums, 0)
        if norm:
            total *= tl.rsqrt(tl.sum(partial, 0) / inputs + EPSILON)[:, None]
    else:
        total, squares, needed = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, DEPTH), tl.float32), inputs
        if ready is not None:
            total = tl.load(ready + row.to(tl.int64)[:, None] * outputs + output, live & wanted, 0.0)
            needed = inputs * norm
        values, weights = _part(x, live, along, inputs), _part(weight, wanted, down, inputs)
        for first in range(DEPTH, needed + DEPTH, DEPTH):  # loads run one turn ahead, in registers
            next_values, next_weights = (
                _part(x, live, first + along, inputs),
                _part(weight, wanted, first + down, inputs),
            )
            squares += values * values
            if ready is None:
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
    added = live[:, None] & (place < width * adds)[None, :]
    if PARTS > 1:  # a small tile has the registers to ask early
        before = tl.load(residual + at, added, 0.0)
    y = product(x, weight, ready, row, live, output, wanted, inputs, outputs, norm, DEPTH, PARTS) + offsets
    if GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS, COLUMNS // 2, 2)))
        y = gate / (1 + tl.exp(tl.minimum(-gate, 80.0))) * up
    if PARTS == 1:
        before = tl.load(residual + at, added, 0.0)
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
    units: Count,
    cache_paths: Count,
    capacity: Count,
    rotates: Count,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Queries, keys and values if it `rotates`; else keys and values alone."""
    half = units * UNIT  # of a head. The known factor lets the compiler use vectors, with no kernel for each size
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
    if PARTS > 1:  # a small tile has the registers to ask early
        cos, sin = tl.load(turn, turned, 1.0), tl.load(turn + half, turned, 0.0)

    offsets = _begin(weight, bias, output, wanted, inputs, PARTS, EARLY)
    y = product(x, weight, ready, row, live, output, wanted, inputs, outputs, norm, DEPTH, PARTS) + offsets
    if PARTS == 1:
        cos, sin = tl.load(turn, turned, 1.0), tl.load(turn + half, turned, 0.0)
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
