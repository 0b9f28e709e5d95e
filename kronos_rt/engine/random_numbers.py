"""The uniform numbers that paths are sampled with, in code that Python and the native library share.

By default, paths 2j and 2j + 1 are an antithetic pair: where one has u, the other has 1 - u. At each step and subtoken,
the N paths of all pairs also fall one into each of N equal strata of [0, 1), in a new random order. Any one path still
gets independent uniform numbers, so it has the model's distribution. If the number of paths is odd, the last one is
independent of the others.

Every number is a hash of its key and its place, so a longer horizon begins with a shorter one's numbers.
"""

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
    key = combine(combine(combine(0, seed), series), instant)
    for draw in range(draws):
        draw_key = combine(key, draw)
        for pair in range(pairs):
            bits = combine(draw_key, pair)
            number = (pair * _LEVELS + (bits & (_LEVELS - 1))) // (2 * pairs) / _LEVELS
            if bits & _LEVELS:
                number = _LARGEST - number
            # This is Fisher and Yates's shuffle, done while the column is filled.
            place = ((bits >> (_BITS + 1)) & ((1 << _SHUFFLE_BITS) - 1)) * (pair + 1) >> _SHUFFLE_BITS
            out[2 * pair, draw] = out[2 * place, draw]
            out[2 * place, draw] = np.float32(number)
        for pair in range(pairs):
            out[2 * pair + 1, draw] = np.float32(_LARGEST) - out[2 * pair, draw]
        for path in range(2 * pairs, paths):
            out[path, draw] = (combine(draw_key, path) & (_LEVELS - 1)) / _LEVELS
