"""softmax(q k) v with an online softmax. One kernel serves prefill, steps, the decoder and the fine head.

A tile is consecutive (path, position) rows of one series and one head. Its keys form one list: first the shared prefix,
which all the rows meet in one product, and then the suffix of each path in the tile. A row sees the whole prefix, and
one range of the suffixes.

When there are few tiles, several programs (splits) share out a tile's blocks of keys. Each leaves its partial sums in
memory, and the last to finish adds them up in a fixed order. So it takes one launch, and no program waits for another.
"""

import triton
import triton.language as tl

from kronos_kernels.triton.launch import Block, Count, Pointer, dot, kernel, prefetch, wait_for_inputs
from kronos_kernels.triton.tiling import HEAD_CHUNK

CHUNK = tl.constexpr(HEAD_CHUNK)
LOWEST = tl.constexpr(-1e30)  # It is finite, so that a row that has seen no key yet makes no NaN.


@triton.jit
def _key_block(
    block: Block,
    prefix: Pointer,
    prefix_keys: Block,
    suffix: Pointer,
    suffix_keys: Block,
    path_keys: Block,
    capacity: Block,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> Block:
    """Find one block of the tile's list of keys, in which each path's suffix takes `path_keys` keys.

    Returns:
        The keys' addresses, their indices within the prefix or the suffixes, and whether the block is in the prefix.
        Indices past the end get the address of the last key, so loads need no mask.
    """
    prefix_blocks = tl.cdiv(prefix_keys, KEYS)
    in_prefix = block < prefix_blocks
    index = tl.where(in_prefix, block, block - prefix_blocks) * KEYS + tl.arange(0, KEYS)
    key = tl.minimum(index, tl.where(in_prefix, prefix_keys, suffix_keys) - 1)
    # This is key // path_keys in a quarter of the instructions. It is exact for the first million keys of a tile.
    path = ((key.to(tl.float32) + 0.5) * (1.0 / path_keys)).to(tl.int32)
    entry = key + path * tl.where(in_prefix, 0, capacity - path_keys)
    return tl.where(in_prefix, prefix, suffix) + entry * (2 * SIZE), index, in_prefix


@triton.jit
def _load_chunk(rows: Pointer, first: Block, SIZE: tl.constexpr) -> Block:
    """CHUNK columns of each row, from `first` on. Those that don't exist are 0."""
    column = first + tl.arange(0, CHUNK)[None, :]
    if SIZE % CHUNK.value == 0:
        chunk = tl.load(rows[:, None] + column)
    else:
        chunk = tl.load(rows[:, None] + column, column < SIZE, 0.0)
    return chunk


@triton.jit
def _exp(x: Block) -> Block:
    """Like tl.exp, but it spends no instructions on results below 1e-38, which become 0."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _merged(
    split_sums: Pointer, split_stats: Pointer, active: Block, ROWS: tl.constexpr, SPLITS: tl.constexpr
) -> Block:
    """Join the partial results of the `active` splits. Other multiprocessors wrote them, so the loads bypass L1."""
    split = tl.arange(0, SPLITS)[:, None]
    split_row, mask = split * ROWS + tl.arange(0, ROWS)[None, :], split < active
    row_max = tl.load(split_stats + 2 * split_row, mask, LOWEST, cache_modifier=".cg")
    row_sum = tl.load(split_stats + 2 * split_row + 1, mask, 0.0, cache_modifier=".cg")
    # Loaded in two dimensions, all the splits of an element come to one thread, which adds them up on its own.
    addresses = split_sums + split * (ROWS * CHUNK) + tl.arange(0, ROWS * CHUNK)[None, :]
    sums = tl.reshape(tl.load(addresses, mask, 0.0, cache_modifier=".cg"), (SPLITS, ROWS, CHUNK))
    weight = _exp(row_max - tl.max(row_max, 0)[None, :])
    weight *= (1 / tl.maximum(tl.sum(row_sum * weight, 0), 1e-30))[None, :]
    return tl.sum(sums * weight[:, :, None], 0)


@kernel
def attend(
    queries: Pointer,
    ids: Pointer,
    suffix: Pointer,
    prefix: Pointer,
    slots: Pointer,
    prefix_length: Pointer,
    start: Pointer,
    out: Pointer,
    split_sums: Pointer,
    split_stats: Pointer,
    arrivals: Pointer,
    paths: Count,
    count: Count,
    heads: Count,
    suffix_paths: Count,
    capacity: Count,
    prefix_entries: Count,
    has_ids: Count,
    SIZE: tl.constexpr,
    PADDED_ENTRY: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write the attention of `count` new positions of each of `paths` paths to `out`, on a grid of (tiles, splits).

    `slots`, `prefix_length` and `start` are a `Span`. If `has_ids`, a row's query is queries[ids[row]], and the row has
    no key of its own. Each split leaves its weighted values in `split_sums`, and the maximum and the sum of its softmax
    in `split_stats`. `arrivals` counts the splits of each tile that have finished. PADDED_ENTRY is a power of two that
    covers a key and its value.
    """
    CHUNKS: tl.constexpr = (SIZE + CHUNK - 1) // CHUNK
    # Tiles are numbered in the order [series, head, row tile, chunk of the head].
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row_tiles = tl.cdiv(paths * count, ROWS)
    first_column = tile % CHUNKS * CHUNK
    first_row = tile // CHUNKS % row_tiles * ROWS
    head = tile // CHUNKS // row_tiles % heads
    series = tile // CHUNKS // row_tiles // heads
    row = first_row + tl.arange(0, ROWS)
    last_row = tl.minimum(first_row + ROWS, paths * count) - 1
    row_mask = row <= last_row
    first_path, last_path = first_row // count, last_row // count

    slot_head = tl.load(slots + series).to(tl.int64) * heads + head
    prefix_keys = tl.minimum(tl.load(prefix_length + series), prefix_entries)
    # A path's first new position sees `first_sees` keys of its suffix, and no row of the tile more than `path_keys`.
    first_sees = tl.load(start + series) + 1 - has_ids
    path_keys = first_sees + tl.where(first_path == last_path, last_row % count, count - 1)
    suffix_keys = path_keys * (last_path - first_path + 1)
    suffix_begin = (row // count - first_path) * path_keys
    suffix_end = suffix_begin + first_sees + row % count
    path_keys = tl.maximum(path_keys, 1)  # From here on it is only a divisor.
    prefix += slot_head * prefix_entries * (2 * SIZE)
    suffix += (slot_head * suffix_paths + first_path) * capacity * (2 * SIZE)
    blocks = tl.cdiv(prefix_keys, KEYS) + tl.cdiv(suffix_keys, KEYS)
    active = tl.maximum(tl.minimum(splits, blocks), 1)  # the splits that have any keys

    if PDL and SPLITS > 1:
        first_keys, _, _ = _key_block(split, prefix, prefix_keys, suffix, suffix_keys, path_keys, capacity, SIZE, KEYS)
        prefetch(first_keys, tl.where(split < blocks, 2 * SIZE, 0), PADDED_ENTRY)
    wait_for_inputs(PDL)
    if split >= active:
        return

    batch_row = series.to(tl.int64) * paths * count + tl.minimum(row, last_row)
    query_row = batch_row
    if has_ids:
        query_row = tl.maximum(tl.load(ids + batch_row), 0).to(tl.int64)  # NO_TOKEN reads the first row.
    queries += (query_row * heads + head) * SIZE
    if CHUNKS == 1:
        query = _load_chunk(queries, 0, SIZE)
    row_max = tl.full((ROWS,), LOWEST, tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, CHUNK), tl.float32)
    for block in range(split, blocks, splits):
        keys, index, in_prefix = _key_block(
            block, prefix, prefix_keys, suffix, suffix_keys, path_keys, capacity, SIZE, KEYS
        )
        values = _load_chunk(keys + SIZE, first_column, SIZE)
        scores = tl.zeros((ROWS, KEYS), tl.float32)
        if CHUNKS == 1:
            scores = dot(query, tl.trans(_load_chunk(keys, 0, SIZE)), scores)
        else:
            for first in range(0, SIZE, CHUNK):
                query_chunk = _load_chunk(queries, first, SIZE)
                scores = dot(query_chunk, tl.trans(_load_chunk(keys, first, SIZE)), scores)
        begin, end = tl.where(in_prefix, 0, suffix_begin), tl.where(in_prefix, prefix_keys, suffix_end)
        scores = tl.where((index[None, :] >= begin[:, None]) & (index[None, :] < end[:, None]), scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = _exp(scores - new_max[:, None])
        rescale = _exp(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        sums = dot(weights, values, sums * rescale[:, None])
        row_max = new_max

    column = first_column + tl.arange(0, CHUNK)[None, :]
    out = out + ((batch_row * heads + head) * SIZE)[:, None] + column
    out_mask = row_mask[:, None] & (column < SIZE)
    if SPLITS == 1 or active == 1:
        tl.store(out, sums * (1 / tl.maximum(row_sum, 1e-30))[:, None], out_mask)
    else:
        split_sums += tile * splits * (ROWS * CHUNK)
        split_stats += tile * splits * (ROWS * 2)
        split_row = split * ROWS + tl.arange(0, ROWS)
        tl.store(split_sums + split_row[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :], sums)
        tl.store(split_stats + 2 * split_row, row_max)
        tl.store(split_stats + 2 * split_row + 1, row_sum)
        tl.debug_barrier()  # One thread does the atomic addition, so all the others must have stored by then.
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel", scope="gpu") == active - 1:
            tl.debug_barrier()
            tl.store(arrivals + tile, 0)  # The next launch expects zero.
            tl.store(out, _merged(split_sums, split_stats, active, ROWS, SPLITS), out_mask)
