"""Sampling by inverse CDF with temperature, top-k and top-p, and without a sort."""

import triton.language as tl

from kronos_kernels import api
from kronos_kernels.triton.launch import Count, Pointer, kernel, wait_for_inputs
from kronos_kernels.triton.multiply import inverse_rms
from kronos_kernels.triton.tokens import buffer_position

NO_TOKEN = tl.constexpr(api.NO_TOKEN)


@kernel
def sample(
    logits: Pointer,
    uniforms: Pointer,
    settings: Pointer,
    order: Pointer,
    coarse: Pointer,
    out: Pointer,
    subtoken: Count,
    sums: Pointer,
    x: Pointer,
    bias: Pointer,
    buffer: Pointer,
    buffer_slots: Pointer,
    buffer_first: Pointer,
    buffer_paths: Count,
    buffer_length: Count,
    paths: Count,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    VOCABULARY: tl.constexpr,
    PADDED_VOCABULARY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Draw from one path's `logits` in each program, whose lanes are the ranks of `order`.

    If `subtoken` is 0, `out` gets the coarse subtoken. If it is 1, `out` gets `coarse` and then the fine subtoken.

    Unless `sums` is None, the kernel first writes the logits itself, as `sums` / rms(`x`) + `bias`, where `x` has rows
    of WIDTH. Unless `buffer` is None, it also puts `out` there, as `move` would for so many `paths`.
    """
    row, rank = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_VOCABULARY)
    exists = rank < VOCABULARY
    token = tl.load(order + rank, exists, 0)
    if sums is not None:
        biases = tl.load(bias + token, exists, 0.0)
    if buffer is not None:
        series, path = tl.program_id(0) // paths, tl.program_id(0) % paths
        slot, first = tl.load(buffer_slots + series), tl.load(buffer_first + series)
        buffer += buffer_position(slot, path, first, buffer_paths, buffer_length) * (1 + subtoken)
    wait_for_inputs(PDL)
    if sums is None:
        values = tl.load(logits + row * VOCABULARY + token, exists, 0.0)
    else:
        column = tl.arange(0, PADDED_WIDTH)
        inputs = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0)
        values = tl.load(sums + row * VOCABULARY + token, exists, 0.0)
        values = values * inverse_rms(tl.sum(inputs * inputs), WIDTH) + biases
        tl.store(logits + row * VOCABULARY + token, values, exists)
    is_finite = tl.abs(values) < float("inf")
    values = tl.where(exists, tl.where(is_finite, values, 0.0), -float("inf"))
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    uniform = tl.load(uniforms + 2 * row + subtoken)
    coarse_id = tl.load(coarse + row, subtoken != 0, 0)
    gaps = tl.abs(tl.max(values) - values)
    weights = tl.exp(-gaps / temperature)

    # Both filters keep the tokens whose logit is within some gap of the best. Floats that are not negative are in the
    # same order as their bits. So find, bit by bit, the widest gap whose likelier tokens are not yet more than enough.
    gap_bits = gaps.to(tl.int32, bitcast=True)
    if top_k == 1:
        weights = tl.where(gap_bits == 0, weights, 0.0)
    elif (top_k > 0) | (top_p < 1):
        shares = tl.where(top_k > 0, 1.0, weights)
        enough = tl.where(top_k > 0, top_k - 0.5, top_p * tl.sum(weights))
        widest = tl.zeros((), tl.int32)
        for step in range(31):
            trial = widest + ((1 << 30) >> step)
            widest = tl.where(tl.sum(tl.where(gap_bits < trial, shares, 0.0)) > enough, widest, trial)
        weights = tl.where(gap_bits <= widest, weights, 0.0)

    # If rounding keeps the CDF short of the target, the last token with any weight is drawn. NO_TOKEN is below every
    # rank, so the same minimum also finds a logit that is not finite.
    cdf, possible = tl.cumsum(weights, 0), weights > 0
    last = tl.max(tl.where(possible, rank, 0))
    candidates = tl.where(possible & (cdf > uniform * tl.max(cdf)), rank, last)
    drawn_rank = tl.min(tl.where(is_finite, candidates, NO_TOKEN))
    drawn = tl.load(order + drawn_rank, drawn_rank >= 0, NO_TOKEN)
    tl.store(out + 2 * row, coarse_id, subtoken != 0)
    tl.store(out + row * (1 + subtoken) + subtoken, drawn)
    if buffer is not None:
        tl.store(buffer, coarse_id, subtoken != 0)
        tl.store(buffer + subtoken, drawn)
