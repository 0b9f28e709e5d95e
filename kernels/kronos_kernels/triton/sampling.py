"""Temperature, top-k, top-p and the inverse CDF, without a sort. A program is one path."""

import triton.language as tl

from kronos_kernels.triton.launch import Count, Pointer, kernel, wait_for_inputs


@kernel
def sample(
    logits: Pointer,
    uniforms: Pointer,
    settings: Pointer,
    coarse: Pointer,
    out: Pointer,
    half: Count,
    VOCABULARY: tl.constexpr,
    TOKENS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`half` is 0 for the coarse subtoken, and 1 for the fine one, which is written after `coarse`."""
    row, token = tl.program_id(0).to(tl.int64), tl.arange(0, TOKENS)
    wait_for_inputs(EARLY)
    values = tl.load(logits + row * VOCABULARY + token, token < VOCABULARY, -float("inf"))
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    number, earlier = tl.load(uniforms + 2 * row + half), tl.load(coarse + row, half != 0, 0)
    gaps = tl.abs(tl.max(values) - values)
    weights = tl.exp(-gaps / temperature)

    # Both filters keep the tokens within some gap of the best. Gaps order as their bits do, so find, bit by bit,
    # the widest gap such that the likelier tokens are not yet more than enough.
    order = gaps.to(tl.int32, bitcast=True)
    if top_k == 1:
        weights = tl.where(order == 0, weights, 0.0)
    elif (top_k > 0) | (top_p < 1):
        shares = tl.where(top_k > 0, 1.0, weights)
        enough = tl.where(top_k > 0, top_k - 0.5, top_p * tl.sum(weights))
        widest = tl.zeros((), tl.int32)
        for step in range(31):
            trial = widest + (1 << 30 >> step)
            widest = tl.where(tl.sum(tl.where(order < trial, shares, 0.0)) > enough, widest, trial)
        weights = tl.where(order <= widest, weights, 0.0)

    # The last token with any weight also takes what rounding leaves over. Even NaN gives a token that exists.
    cdf, possible = tl.cumsum(weights, 0), weights > 0
    last = tl.max(tl.where(possible, token, 0))
    drawn = tl.min(tl.where(possible & (cdf > number * tl.max(cdf)), token, last))
    tl.store(out + 2 * row, earlier, half != 0)
    tl.store(out + row * (1 + half) + half, drawn)
