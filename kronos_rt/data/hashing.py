"""A 64-bit hash for compiled code. Random numbers and a stream's renewal bars are made from it."""

from functools import lru_cache

import numpy as np

from kronos_rt.data.compiled import ByteVector, entry_point, jitable

# The constants of the SplitMix64 generator (Steele, Lea and Flood, 2014).
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


@jitable
def _scramble(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND_MULTIPLIER
    return bits ^ (bits >> np.uint64(31))


@jitable
def combine(key: int, value: int) -> int:
    """Return the hash of a key and one more value. All three are int64, and every bit of the result is uniform."""
    return np.int64(_scramble(np.uint64(key) ^ _scramble(np.uint64(value) + _INCREMENT)))  # type: ignore[return-value]


@jitable
def hash_name(name: ByteVector) -> int:
    """Return the key of a symbol, given its UTF-8 bytes."""
    key = combine(0, len(name))
    for i in range(len(name)):
        key = combine(key, name[i])
    return key


_hash_name = entry_point(hash_name)


@lru_cache(maxsize=8192, typed=True)
def series_key(series: str | int) -> int:
    """Return the key of a series: the hash of its symbol, or its position if it has no symbol."""
    if isinstance(series, str):
        return _hash_name(np.frombuffer(series.encode(errors="surrogatepass"), np.uint8))
    return int(series)
