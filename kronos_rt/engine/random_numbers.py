"""The uniform numbers that paths are sampled with, in code that Python and the native library share.

By default, the paths' numbers depend on each other in three ways, so that their errors cancel:

- Paths 2j and 2j + 1 are an antithetic pair: where one has u, the other has 1 - u.
- At each step and subtoken, the N paths fall one into each of N equal strata of [0, 1), in a new random order.
- Which path of a pair takes the higher number is chosen so that, across the paths, a step is not correlated with the
  sum of the steps before it. The paths then spread out at the right rate, which steadies their quantiles.

Any one path still gets independent uniform numbers, so it has the model's distribution. If the number of paths is odd,
the last one is independent of the others.

No number depends on a later step, so a longer horizon begins with a shorter one's numbers.
"""

import math

import numpy as np

from kronos_rt.data.compiled import Float32MatrixOut, jitable
from kronos_rt.data.hashing import combine, series_key

# A float32 holds 24 bits exactly, so no number rounds up to 1.
_BITS = 24
_LEVELS = 1 << _BITS
_LARGEST = (_LEVELS - 1) / _LEVELS
# Of a pair's hash, the low bits place it within its stratum, the next says which path is the lower, and the rest
# shuffle the pairs.
_SHUFFLE_BITS = 64 - _BITS - 1


def seed_key(seed: int) -> int:
    """Return a seed of any size as int64. One that fits is unchanged."""
    return seed if seed < 2**63 else series_key(hex(seed))


@jitable
def _write_strata(key: int, out: np.ndarray) -> None:
    """Write a number for the first path of each pair. With their mirror images, they fill each stratum once."""
    pairs = len(out)
    for pair in range(pairs):
        bits = combine(key, pair)
        number = (pair * _LEVELS + (bits & (_LEVELS - 1))) // (2 * pairs) / _LEVELS
        # This is Fisher and Yates's shuffle, done while `out` is filled.
        place = ((bits >> (_BITS + 1)) & ((1 << _SHUFFLE_BITS) - 1)) * (pair + 1) >> _SHUFFLE_BITS
        out[pair] = out[place]
        out[place] = _LARGEST - number if bits & _LEVELS else number


@jitable
def _normal_score(number: float) -> float:
    """Nearly a multiple of the normal quantile: Tukey's lambda distribution at 1/8, which needs only exact roots."""
    return math.sqrt(math.sqrt(math.sqrt(number))) - math.sqrt(math.sqrt(math.sqrt(_LARGEST - number)))


@jitable
def _balance(numbers: np.ndarray, sums: np.ndarray) -> None:
    """Mirror some of a step's `numbers`, so that their scores are nearly uncorrelated with `sums`, and add them to it.

    Mirroring all of the input would mirror all of the result, so each number stays uniform whatever came before it.
    """
    covariance = 0.0
    for pair in range(len(numbers)):
        number = np.float64(numbers[pair])
        score = _normal_score(number)
        if covariance * sums[pair] * score > 0:
            numbers[pair], score = _LARGEST - number, -score
        covariance += sums[pair] * score
        sums[pair] += score


@jitable
def write_uniforms(seed: int, series: int, instant: int, independent: bool, out: Float32MatrixOut) -> None:
    """Write one series' random numbers.

    Args:
        seed: the forecast's seed, as `seed_key` gives it.
        series: the series' `series_key`.
        instant: the time of its last bar, in nanoseconds.
        independent: whether every path is independent of the others.
        out: [paths, 2 * horizon]. Each step has a number for its coarse subtoken, and then one for its fine subtoken.
    """
    paths, draws = out.shape
    pairs = 0 if independent else paths // 2
    if draws == 0:
        return
    key = combine(combine(combine(0, seed), series), instant)
    firsts, seconds = out[0 : 2 * pairs : 2], out[1 : 2 * pairs : 2]
    # Until the second paths are written, their first column holds the sum of each first path's scores.
    for pair in range(pairs):
        seconds[pair, 0] = 0
    for draw in range(draws):
        draw_key = combine(key, draw)
        _write_strata(draw_key, firsts[:, draw])
        if draw % 2 == 0:  # The coarse subtoken decides most of the price.
            _balance(firsts[:, draw], seconds[:, 0])
        for path in range(2 * pairs, paths):
            out[path, draw] = (combine(draw_key, path) & (_LEVELS - 1)) / _LEVELS
    for pair in range(pairs):
        for draw in range(draws):
            seconds[pair, draw] = _LARGEST - firsts[pair, draw]
