"""The KV cache and attention over it. A task is one block of a series' rows (paths times positions) in one head.

A cache is [slots, heads, paths, entry]. An entry holds keys as [capacity / PANEL, size, PANEL], then values as
[size / PANEL, capacity, PANEL]: both are panels for `multiply`. Behind a shared prefix the keys are [capacity, size]
instead: a path has few, each met by few queries, and writing one across a panel would dirty all of its cache lines.
"""

import math
from typing import NamedTuple

from numba import float32

from kronos_kernels.cpu.native import Floats, Ints, given, native, round_up
from kronos_kernels.cpu.product import PANEL, multiply
from kronos_kernels.cpu.vector import (
    LANES,
    copy,
    exp,
    fma,
    lane_max,
    lane_sum,
    load,
    load_some,
    maximum,
    prefetch,
    splat,
    store,
    store_some,
)


class Store(NamedTuple):
    projected: Floats  # [rows, 3, heads, size], or [rows, 2, heads, size] where there are no queries
    queries: Floats
    rotary: Floats
    slots: Ints
    prefix_length: Ints
    start: Ints
    paths: int
    length: int
    heads: int
    size: int
    block: int
    blocks: int
    suffix: Floats
    own_paths: int
    own_capacity: int
    own_follows: int


class Attend(NamedTuple):
    queries: Floats
    ids: Ints  # if given, `queries` is a table, and a row sees only what came before it
    out: Floats
    prefix: Floats
    prefix_capacity: int
    stride: int  # of a row of scores
    slots: Ints
    prefix_length: Ints
    start: Ints
    paths: int
    length: int
    heads: int
    size: int
    block: int
    blocks: int
    suffix: Floats
    own_paths: int
    own_capacity: int
    own_follows: int


@native
def _entry_floats(capacity: int, size: int) -> int:
    return capacity * (size + round_up(size, PANEL))


@native
def _rotate(target: Floats, source: Floats, angles: Floats, half: int) -> None:
    for i in range(0, half, LANES):
        left = half - i
        low, high = load_some(source + i, left), load_some(source + half + i, left)
        cos, sin = load_some(angles + i, left), load_some(angles + half + i, left)
        store_some(target + i, low * cos - high * sin, left)
        store_some(target + half + i, high * cos + low * sin, left)


@native
def store_heads(a: Store, task: int, work: Floats) -> None:
    """Rotate queries and keys, and write keys and values to the cache."""
    # Block by block, as the product that came before: a worker meets the rows that it has just written.
    (series, block), head = divmod(task // a.heads, a.blocks), task % a.heads
    first = block * a.block
    width, entry = a.heads * a.size, _entry_floats(a.own_capacity, a.size)
    entries = a.suffix + (a.slots[series] * a.heads + head) * a.own_paths * entry
    for row in range(first, min(first + a.block, a.paths * a.length)):
        path, t = divmod(row, a.length)
        at = a.start[series] + t
        flat = series * a.paths * a.length + row
        if given(a.queries):
            source = a.projected + flat * 3 * width + head * a.size
            angles = a.rotary + (a.prefix_length[series] + at) * a.size
            _rotate(a.queries + flat * width + head * a.size, source, angles, a.size // 2)
            _rotate(work, source + width, angles, a.size // 2)
            key, value = work, source + 2 * width
        else:
            key = a.projected + flat * 2 * width + head * a.size
            value = key + width
        if a.own_follows:
            copy(entries + path * entry + at * a.size, key, a.size)
        else:
            keys = entries + path * entry + at // PANEL * a.size * PANEL + at % PANEL
            for i in range(a.size):
                keys[i * PANEL] = key[i]
        values = entries + path * entry + a.own_capacity * a.size + at * PANEL
        for i in range(0, a.size, PANEL):
            copy(values + i * a.own_capacity, value + i, min(PANEL, a.size - i))


@native
def _score(q: Floats, rows: int, size: int, keys: Floats, count: int, scores: Floats, stride: int, ahead: int) -> None:
    for i in range(0, count, PANEL):
        multiply(q, size, rows, keys + i * size, size, scores + i, stride, False, keys + i * size + ahead)


@native
def _score_rows(q: Floats, size: int, keys: Floats, count: int, scores: Floats, ahead: int) -> None:
    for key in range(count):
        total = splat(0.0)
        for i in range(0, size, LANES):
            prefetch(keys + (ahead + i))
            total = fma(load_some(q + i, size - i), load_some(keys + i, size - i), total)
        scores[key] = lane_sum(total)
        keys += size


@native
def _hide(scores: Floats, first: int, end: int) -> None:
    for i in range(first, end):
        scores[i] = -math.inf


@native
def _exponentiate(scores: Floats, count: int) -> float:
    """Turn scores into weights in place, and return 1 / their sum. Hidden scores add an exact 0."""
    low = high = splat(-math.inf)
    for i in range(0, count, PANEL):
        low, high = maximum(low, load(scores + i)), maximum(high, load(scores + i + LANES))
    best = lane_max(maximum(low, high))
    total = splat(0.0)
    for i in range(0, count, PANEL):
        low, high = exp(load(scores + i) - best), exp(load(scores + i + LANES) - best)
        store(scores + i, low)
        store(scores + i + LANES, high)
        total = total + (low + high)
    return float32(1) / lane_sum(total)


@native
def attend(a: Attend, task: int, work: Floats) -> None:
    series, head = divmod(task // a.blocks, a.heads)
    first = task % a.blocks * a.block
    rows = min(a.block, a.paths * a.length - first)
    flat = series * a.paths * a.length + first
    size, wide, width = a.size, round_up(a.size, PANEL), a.heads * a.size
    scores = work
    mixed = scores + a.block * a.stride
    q = mixed + a.block * wide
    scales = q + a.block * size

    for row in range(rows):
        source = a.ids[flat + row] if given(a.ids) else flat + row
        copy(q + row * size, a.queries + source * width + head * size, size)
    pair = a.slots[series] * a.heads + head
    prefix_length = a.prefix_length[series] if given(a.prefix) else 0
    prefix = a.prefix + pair * _entry_floats(a.prefix_capacity, size)
    _score(q, rows, size, prefix, prefix_length, scores, a.stride, 2 * size * PANEL)

    # A run is the rows of one path: they share its own keys and values.
    entry = _entry_floats(a.own_capacity, size)
    own_at = round_up(prefix_length, PANEL)
    row = 0
    while row < rows:
        path, t = divmod(first + row, a.length)
        run = min(rows - row, a.length - t)
        visible = a.start[series] + t + (0 if given(a.ids) else 1)
        most = visible + run - 1
        end = own_at + round_up(most, PANEL)
        keys = a.suffix + (pair * a.own_paths + path) * entry
        line = scores + row * a.stride
        if not a.own_follows:
            _score(q + row * size, run, size, keys, most, line, a.stride, size * PANEL)
        for i in range(run):
            if a.own_follows:
                _score_rows(q + (row + i) * size, size, keys, visible + i, line + i * a.stride + own_at, entry)
            _hide(line + i * a.stride, prefix_length, own_at)
            _hide(line + i * a.stride, own_at + visible + i, end)
            scales[row + i] = _exponentiate(line + i * a.stride, end)
        for i in range(0, size, PANEL):
            values = keys + a.own_capacity * (size + i)
            ahead = values + (entry if a.paths > 1 else a.own_capacity * PANEL)
            multiply(line + own_at, a.stride, run, values, most, mixed + row * wide + i, wide, False, ahead)
        row += run

    if prefix_length:
        for i in range(0, size, PANEL):
            values = prefix + a.prefix_capacity * (size + i)
            multiply(
                scores, a.stride, rows, values, prefix_length, mixed + i, wide, True, values + a.prefix_capacity * PANEL
            )
    for row in range(rows):
        out = a.out + (flat + row) * width + head * size
        for i in range(0, size, LANES):
            store_some(out + i, load(mixed + row * wide + i) * scales[row], size - i)
