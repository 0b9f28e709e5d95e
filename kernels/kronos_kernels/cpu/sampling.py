"""Temperature, top-k, top-p and the inverse CDF, without a sort. A task is one path."""

import math
from typing import NamedTuple

from numba import float32, int32

from kronos_kernels.cpu.native import Floats, Ints, given, native, pointer_to, round_up
from kronos_kernels.cpu.vector import LANES, copy, exp, lane_max, lane_sum, load, maximum, splat, store, where_at_most

_INFINITY_BITS = 0x7F800000


class Sample(NamedTuple):
    logits: Floats
    uniforms: Floats
    settings: Floats
    coarse: Ints
    out: Ints
    vocabulary: int


@native
def _within(gaps: Floats, weights: Floats, count: int, limit: float, by_count: bool) -> float:
    """The number, or the weight, of the tokens at most `limit` below the best."""
    total = splat(0.0)
    for i in range(0, count, LANES):
        total = total + where_at_most(load(gaps + i), limit, splat(1.0) if by_count else load(weights + i))
    return lane_sum(total)


@native
def sample(a: Sample, row: int, work: Floats) -> None:
    temperature, top_k, top_p = a.settings[0], a.settings[1], a.settings[2]
    count = round_up(a.vocabulary, LANES)
    gaps, weights, limit = work, work + count, work + 2 * count
    store(gaps + (count - LANES), -math.inf)
    copy(gaps, a.logits + row * a.vocabulary, a.vocabulary)
    highest = splat(-math.inf)
    for i in range(0, count, LANES):
        highest = maximum(highest, load(gaps + i))
    best = lane_max(highest)
    for i in range(0, count, LANES):
        gap = best - load(gaps + i)
        store(gaps + i, gap)
        store(weights + i, exp((0.0 - gap) / temperature))

    # Both filters keep the tokens within some gap of the best. Gaps order as their bits do, so bisect on those.
    limit[0] = math.inf
    if top_k == 1:
        limit[0] = 0
    elif top_k > 0 or top_p < 1:
        by_count = top_k > 0
        enough = top_k - float32(0.5) if by_count else top_p * _within(gaps, weights, count, limit[0], by_count)
        bits = pointer_to(limit, int32)
        low, high = 0, _INFINITY_BITS
        while low < high:
            bits[0] = (low + high) // 2
            if _within(gaps, weights, count, limit[0], by_count) > enough:
                high = bits[0]
            else:
                low = bits[0] + 1
        bits[0] = low

    half = 1 if given(a.coarse) else 0
    target = a.uniforms[2 * row + half] * _within(gaps, weights, count, limit[0], False)
    # Walk by vectors, then by tokens. The last token with any weight takes what rounding leaves over.
    first, before, reached = 0, 0.0, 0.0
    for i in range(0, count, LANES):
        kept = where_at_most(load(gaps + i), limit[0], load(weights + i))
        store(weights + i, kept)
        weight = lane_sum(kept)
        if weight > 0:
            first, before = i, reached
            reached += weight
            if reached > target:
                break
    drawn = 0
    for i in range(first, min(first + LANES, a.vocabulary)):
        if weights[i] > 0:
            drawn = i
            before += weights[i]
            if before > target:
                break
    if half:
        a.out[2 * row], a.out[2 * row + 1] = a.coarse[row], drawn
    else:
        a.out[row] = drawn
