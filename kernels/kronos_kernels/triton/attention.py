"""softmax(q k) v with an online softmax: prefill, steps, decoding and the fine head.

A tile is consecutive (path, position) rows of one series and one head. Its keys are one list: the shared prefix, which
all the rows meet in one product, then the own keys of each path in the tile. A row sees one range of each part.

Where there are few tiles, several programs share out a tile's blocks of keys. Each leaves its partial sums in memory,
and the last to arrive adds them up in a fixed order, so it is one launch and no program ever waits for another.
"""

import triton
import triton.language as tl

from kronos_kernels.triton.launch import Block, Count, Pointer, dot, kernel, prefetch, wait_for_inputs
from kronos_kernels.triton.tiling import HEAD_CHUNK

CHUNK = tl.constexpr(HEAD_CHUNK)
LOWEST = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet makes no NaN


@triton.jit
def _keys(
    block: Block,
    prefix: Pointer,
    prefix_keys: Block,
    own: Pointer,
    own_keys: Block,
    each: Block,
    capacity: Block,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> Block:
    """A block's addresses, which of them exist, their numbers in their part, and whether that is the prefix."""
    prefix_blocks = tl.cdiv(prefix_keys, KEYS)
    in_prefix = block < prefix_blocks
    index = tl.where(in_prefix, block, block - prefix_blocks) * KEYS + tl.arange(0, KEYS)
    entry = tl.where(in_prefix, index, index // each * capacity + index % each)
    exists = index < tl.where(in_prefix, prefix_keys, own_keys)
    return tl.where(in_prefix, prefix, own) + entry * (2 * SIZE), exists, index, in_prefix


@triton.jit
def _chunk(rows: Pointer, exists: Block, first: Block, SIZE: tl.constexpr) -> Block:
    column = first + tl.arange(0, CHUNK)[None, :]
    return tl.load(rows[:, None] + column, exists[:, None] & (column < SIZE), 0.0)


@triton.jit
def _merged(sums: Pointer, scales: Pointer, active: Block, live: Block, SPLITS: tl.constexpr) -> Block:
    """The splits' partial results as one. They were written on other processors, so L1 is bypassed."""
    ROWS: tl.constexpr = live.shape[0]
    split = tl.arange(0, SPLITS)[:, None]
    at, there = split * ROWS + tl.arange(0, ROWS)[None, :], (split < active) & live[None, :]
    best = tl.load(scales + 2 * at, there, LOWEST, cache_modifier=".cg")
    mass = tl.load(scales + 2 * at + 1, there, 0.0, cache_modifier=".cg")
    mixed = tl.load(sums + at[:, :, None] * CHUNK + tl.arange(0, CHUNK), there[:, :, None], 0.0, cache_modifier=".cg")
    weight = tl.exp(best - tl.max(best, 0)[None, :])
    return tl.sum(mixed * weight[:, :, None], 0) / tl.maximum(tl.sum(mass * weight, 0), 1e-30)[:, None]


@kernel
def attend(
    queries: Pointer,
    ids: Pointer,
    own: Pointer,
    prefix: Pointer,
    slots: Pointer,
    shared: Pointer,
    start: Pointer,
    out: Pointer,
    sums: Pointer,
    scales: Pointer,
    arrivals: Pointer,
    paths: Count,
    count: Count,
    heads: Count,
    own_paths: Count,
    capacity: Count,
    prefix_entries: Count,
    fine: Count,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """If `fine`, a row's query is queries[ids[row]], and it has no key of its own. SPAN covers a key and its value."""
    CHUNKS: tl.constexpr = (SIZE + CHUNK - 1) // CHUNK
    unit, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    tiles = tl.cdiv(paths * count, ROWS)
    first_column, first_row = unit % CHUNKS * CHUNK, unit // CHUNKS % tiles * ROWS
    head, series = unit // CHUNKS // tiles % heads, unit // CHUNKS // tiles // heads
    row, last_row = first_row + tl.arange(0, ROWS), tl.minimum(first_row + ROWS, paths * count) - 1
    live, first_path, last_path = row <= last_row, first_row // count, last_row // count

    place = tl.load(slots + series).to(tl.int64) * heads + head
    prefix_keys = tl.minimum(tl.load(shared + series), prefix_entries)
    earliest = tl.load(start + series) + 1 - fine  # the own keys that the first new position sees
    each = earliest + tl.where(first_path == last_path, last_row % count, count - 1)
    own_keys = each * (last_path - first_path + 1)
    own_from = (row // count - first_path) * each
    own_to = own_from + earliest + row % count
    each = tl.maximum(each, 1)
    prefix += place * prefix_entries * (2 * SIZE)
    own += (place * own_paths + first_path) * capacity * (2 * SIZE)
    blocks = tl.cdiv(prefix_keys, KEYS) + tl.cdiv(own_keys, KEYS)
    active = tl.maximum(tl.minimum(splits, blocks), 1)

    if EARLY and SPLITS > 1:
        coming, there, _, _ = _keys(split, prefix, prefix_keys, own, own_keys, each, capacity, SIZE, KEYS)
        prefetch(coming, there, 2 * SIZE, SPAN)
    wait_for_inputs(EARLY)
    if split >= active:
        return

    number = series.to(tl.int64) * paths * count + row
    source = number
    if fine:
        source = tl.load(ids + number, live, 0).to(tl.int64)
    queries += (source * heads + head) * SIZE
    if CHUNKS == 1:
        query = _chunk(queries, live, 0, SIZE)
    best, mass = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, CHUNK), tl.float32)
    for block in range(split, blocks, splits):
        keys, exists, index, in_prefix = _keys(block, prefix, prefix_keys, own, own_keys, each, capacity, SIZE, KEYS)
        values = _chunk(keys + SIZE, exists, first_column, SIZE)
        scores = tl.zeros((ROWS, KEYS), tl.float32)
        if CHUNKS == 1:
            scores = dot(query, tl.trans(_chunk(keys, exists, 0, SIZE)), scores)
        else:
            for first in range(0, SIZE, CHUNK):
                scores = dot(_chunk(queries, live, first, SIZE), tl.trans(_chunk(keys, exists, first, SIZE)), scores)
        begin, end = tl.where(in_prefix, 0, own_from), tl.where(in_prefix, prefix_keys, own_to)
        scores = tl.where((index[None, :] >= begin[:, None]) & (index[None, :] < end[:, None]), scores, -float("inf"))
        higher = tl.maximum(best, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(best - higher)
        mass = mass * shrink + tl.sum(weights, 1)
        mixed = dot(weights, values, mixed * shrink[:, None])
        best = higher

    column = first_column + tl.arange(0, CHUNK)[None, :]
    out, inside = out + ((number * heads + head) * SIZE)[:, None] + column, live[:, None] & (column < SIZE)
    if SPLITS == 1 or active == 1:
        tl.store(out, mixed / tl.maximum(mass, 1e-30)[:, None], inside)
    else:
        sums += unit * splits * (ROWS * CHUNK)
        scales += unit * splits * (ROWS * 2)
        mine = split * ROWS + tl.arange(0, ROWS)
        tl.store(sums + mine[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :], mixed, live[:, None])
        tl.store(scales + 2 * mine, best, live)
        tl.store(scales + 2 * mine + 1, mass, live)
        tl.debug_barrier()  # one thread announces the stores of all
        if tl.atomic_add(arrivals + unit, 1, sem="acq_rel", scope="gpu") == active - 1:
            tl.debug_barrier()
            tl.store(arrivals + unit, 0)  # for the next launch
            tl.store(out, _merged(sums, scales, active, live, SPLITS), inside)
