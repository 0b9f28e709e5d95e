"""Sampling by inverse CDF with temperature, top-k and top-p, and without a sort."""

import math
from typing import NamedTuple

from numba import float32, int32

from kronos_kernels.api import NO_TOKEN
from kronos_kernels.cpu.numba_internals import jit, pointer_to
from kronos_kernels.cpu.primitives import Floats, Ints, not_null, round_up
from kronos_kernels.cpu.vector import LANES, exp, lane_max, lane_sum, load, maximum, splat, store, where_at_most

_INFINITY_BITS = 0x7F800000


class SampleCall(NamedTuple):
    """The arguments of `sample`. There is a row for each path of each series."""

    logits: Floats  # [rows, vocabulary]
    uniforms: Floats  # [rows, 2]
    settings: Floats  # temperature, top-k, top-p
    order: Ints  # [vocabulary]: the token id at each rank
    coarse: Ints  # [rows] when the fine subtoken is drawn, and null when the coarse one is
    out: Ints  # [rows, 2] with `coarse`, and [rows] without
    vocabulary: int


@jit
def _within(gaps: Floats, weights: Floats, count: int, limit: float, by_count: bool) -> float:
    """The total weight, or `by_count` the number, of the tokens whose logit is at most `limit` below the best."""
    total = splat(0.0)
    for i in range(0, count, LANES):
        total = total + where_at_most(load(gaps + i), limit, splat(1.0) if by_count else load(weights + i))
    return lane_sum(total)


def sample_work_floats(call: SampleCall) -> int:
    """The size of the `work` that `sample` needs for this call: each token's gap and weight, and the limit."""
    return 2 * round_up(call.vocabulary, LANES) + 1


@jit
def _draw(call: SampleCall, row: int, work: Floats) -> int:
    """The subtoken of one `row`, or NO_TOKEN if any of its logits is not finite."""
    temperature, top_k, top_p = call.settings[0], call.settings[1], call.settings[2]
    count = round_up(call.vocabulary, LANES)
    gaps, weights, limit = work, work + count, work + 2 * count

    # From here on, tokens lie in the order of their ranks. The padding gets an infinite gap, and so no weight.
    store(gaps + (count - LANES), -math.inf)
    logits, all_finite = call.logits + row * call.vocabulary, True
    for i in range(call.vocabulary):
        all_finite &= abs(logits[i]) < math.inf
    if not all_finite:
        return NO_TOKEN
    for rank in range(call.vocabulary):
        gaps[rank] = logits[call.order[rank]]

    # A token's gap is how far its logit lies below the best.
    highest = splat(-math.inf)
    for i in range(0, count, LANES):
        highest = maximum(highest, load(gaps + i))
    best = lane_max(highest)
    for i in range(0, count, LANES):
        gap = best - load(gaps + i)
        store(gaps + i, gap)
        store(weights + i, exp((0.0 - gap) / temperature))

    # Both filters keep the tokens whose gap is within some limit. Floats that are not negative are in the same order
    # as their bits, so bisection on the bits finds the least limit that keeps more than enough.
    limit[0] = math.inf
    if top_k == 1:
        limit[0] = 0
    elif top_k > 0 or top_p < 1:
        by_count = top_k > 0
        enough = top_k - float32(0.5) if by_count else top_p * _within(gaps, weights, count, limit[0], by_count)
        limit_bits = pointer_to(limit, int32)
        low, high = 0, _INFINITY_BITS
        while low < high:
            limit_bits[0] = (low + high) // 2
            if _within(gaps, weights, count, limit[0], by_count) > enough:
                high = limit_bits[0]
            else:
                low = limit_bits[0] + 1
        limit_bits[0] = low

    # Find the vector in which the CDF passes the target, and then the token in it. If rounding keeps the CDF short of
    # the target, the last token with any weight is drawn.
    subtoken = 1 if not_null(call.coarse) else 0
    target = call.uniforms[2 * row + subtoken] * _within(gaps, weights, count, limit[0], False)
    first, cdf_before, cdf = 0, 0.0, 0.0
    for i in range(0, count, LANES):
        kept = where_at_most(load(gaps + i), limit[0], load(weights + i))
        store(weights + i, kept)
        weight = lane_sum(kept)
        if weight > 0:
            first, cdf_before = i, cdf
            cdf += weight
            if cdf > target:
                break
    drawn, cdf = 0, cdf_before
    for i in range(first, min(first + LANES, call.vocabulary)):
        if weights[i] > 0:
            drawn = i
            cdf += weights[i]
            if cdf > target:
                break
    return call.order[drawn]


@jit
def sample(call: SampleCall, row: int, work: Floats) -> None:
    """Draw the subtoken of one `row` into call.out. `work` is this thread's temporary memory."""
    drawn = _draw(call, row, work)
    if not_null(call.coarse):
        call.out[2 * row], call.out[2 * row + 1] = call.coarse[row], drawn
    else:
        call.out[row] = drawn
