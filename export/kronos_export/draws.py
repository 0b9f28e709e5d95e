"""Which tokens a draw may give when its logits are known only up to rounding.

Two correct backends can draw different tokens from the same random number, and their paths differ from then on. That
is allowed only where `possible_tokens` finds more than one token.
"""

import numpy as np

from kronos_rt.engine.job import Sampling
from kronos_rt.engine.token_order import TokenOrder


def possible_tokens(
    logits: np.ndarray, uniforms: np.ndarray, sampling: Sampling, order: np.ndarray, tolerance: float
) -> np.ndarray:
    """Find every token that `Kernels.sample` could draw from logits that are close to these.

    Args:
        logits: [..., vocabulary].
        uniforms: [...], the random number of each draw.
        sampling: the temperature and the filter.
        order: [vocabulary], the token id at each rank of the CDF.
        tolerance: how far each logit may be from the given one.

    Returns:
        bool [..., vocabulary]. Most draws have just one possible token. A draw has more if its number is within
        rounding of a boundary of the CDF, or if rounding decides which tokens the filter keeps.
    """
    temperature, top_k, top_p = sampling.settings().tolist()
    scores = (logits[..., order].astype(np.float64) - logits.max(-1, keepdims=True)) / temperature
    # This is the most that the difference of two scores can change by.
    slack = 2 * tolerance / temperature
    # The kernels add up the CDF in float32.
    sum_error = np.sqrt(logits.shape[-1]) * np.finfo(np.float32).eps
    surely_kept, maybe_kept = _kept_tokens(scores, int(top_k), top_p, slack, sum_error)
    least_weights = np.exp(scores - slack) * surely_kept
    most_weights = np.exp(scores) * maybe_kept

    # A token's interval of the CDF begins earliest when the tokens before it weigh the least and the rest the most.
    # It ends latest when the tokens after it weigh the least and the rest the most.
    least_before = least_weights.cumsum(-1) - least_weights
    least_after = least_weights.sum(-1, keepdims=True) - least_weights.cumsum(-1)
    most_through = most_weights.cumsum(-1)
    most_from = most_weights.sum(-1, keepdims=True) - most_through + most_weights
    numbers = uniforms[..., None].astype(np.float64)
    can_begin_below = least_before <= (numbers + sum_error) * (least_before + most_from)
    can_end_above = most_through >= (numbers - sum_error) * (most_through + least_after)
    return (maybe_kept & can_begin_below & can_end_above)[..., np.argsort(order)]


def uncertain_steps(
    coarse_logits: np.ndarray,
    fine_logits: np.ndarray,
    uniforms: np.ndarray,
    sampling: Sampling,
    order: TokenOrder,
    tolerance: float,
) -> np.ndarray:
    """Find the steps at which rounding could change either subtoken.

    Args:
        coarse_logits: [paths, horizon, vocabulary], along the sampled paths.
        fine_logits: the same for the fine head.
        uniforms: [paths, horizon, 2], the random numbers that the paths were sampled with.
        sampling: the temperature and the filter.
        order: the order of the engine that sampled them.
        tolerance: how far each logit may be from the given one.

    Returns:
        bool [paths, horizon].
    """
    coarse = possible_tokens(coarse_logits, uniforms[..., 0], sampling, order.coarse, tolerance)
    fine = possible_tokens(fine_logits, uniforms[..., 1], sampling, order.fine, tolerance)
    return (coarse.sum(-1) > 1) | (fine.sum(-1) > 1)


def _kept_tokens(
    scores: np.ndarray, top_k: int, top_p: float, slack: float, sum_error: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return which tokens the filter keeps whatever the rounding, and which it may keep."""
    vocabulary = scores.shape[-1]
    ranked = -np.sort(-scores)
    if top_k or top_p == 1:
        fewest = most = np.full_like(scores[..., :1], top_k or vocabulary, np.int64)
    else:
        # Top-p keeps one token more than those whose cumulative probability is at most p.
        weights = np.exp(ranked)
        cumulative = weights.cumsum(-1) / weights.sum(-1, keepdims=True)
        error = np.expm1(slack) * cumulative * (1 - cumulative) + sum_error
        fewest = (cumulative + error <= top_p).sum(-1, keepdims=True) + 1
        most = (cumulative - error <= top_p).sum(-1, keepdims=True) + 1
    # Past the end of the vocabulary there is no token to compete with.
    ranked = np.concatenate([ranked, np.full_like(ranked[..., :1], -np.inf)], -1)
    best_dropped = np.take_along_axis(ranked, np.minimum(fewest, vocabulary), -1)
    worst_kept = np.take_along_axis(ranked, np.minimum(most, vocabulary) - 1, -1)
    return scores - slack > best_dropped, scores + slack >= worst_kept
