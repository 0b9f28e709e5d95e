"""The engine's inputs and results. They are plain NumPy arrays, with no frames, prices or time zones."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.random.bit_generator import ISeedSequence


class Window(NamedTuple):
    """One series' history."""

    bars: np.ndarray  # float32 [lookback, 6], normalised and clipped
    stamps: np.ndarray  # int32 [lookback + horizon, 5]: minute, hour, weekday, day, month


@dataclass(frozen=True)
class Sampling:
    """How a subtoken is drawn. Temperature 0 is greedy; as in the reference, top-k overrides top-p."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def settings(self) -> np.ndarray:
        """Return float32 [temperature, top-k, top-p] as the kernels read them, with at most one filter on."""
        if self.temperature == 0:  # Greedy sampling is a top-k of 1.
            return np.array([1, 1, 1], np.float32)
        return np.array([self.temperature, self.top_k, 1 if self.top_k else self.top_p], np.float32)


class Rollout(NamedTuple):
    """The sampled future, in normalised units."""

    bars: np.ndarray  # float32 [series, paths, horizon, 6]
    tokens: np.ndarray  # int32 [series, paths, horizon, 2]: coarse, fine
    history: list[np.ndarray]  # for each series, float32 [n, 6]: its last n >= 1 bars as the tokenizer rebuilds them


class _PhiloxKey(ISeedSequence):
    """A seed sequence that gives Philox a fixed key.

    Philox(key=...) gives the same numbers, but is slower: it first asks the system for entropy that it throws away.
    """

    def __init__(self, key: bytes) -> None:
        self._key = key

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(self._key, "<u8").astype(dtype)


def draw_uniforms(seed: int, series: str | int, instant: int, paths: int, horizon: int) -> np.ndarray:
    """Return the random numbers with which one series' paths are sampled.

    A number depends on its path, step and subtoken, and not on how many paths or steps are asked for.

    Args:
        seed: the forecast's seed.
        series: the series' symbol, or its position among the series if it has none.
        instant: the time of its last bar, in nanoseconds.
        paths: the number of paths.
        horizon: the length of each path.

    Returns:
        Uniform numbers in [0, 1), float32 [paths, horizon, 2], for the coarse and the fine subtoken.
    """
    name = f"symbol {series}" if isinstance(series, str) else f"position {series}"
    key = hashlib.blake2b(f"{int(seed)} {int(instant)} {name}".encode(), digest_size=16).digest()
    philox = np.random.Philox(_PhiloxKey(key))  # type: ignore[arg-type]
    blocks = (paths + 1) // 2  # Each value of the counter gives four numbers, which serve two paths.
    raw = np.empty((horizon, 4 * blocks), np.uint64)
    for step in range(horizon):
        raw[step] = philox.random_raw(4 * blocks)
        philox.advance(2**64 - blocks)  # Each step starts at its own multiple of 2**64.
    # A float32 holds 24 bits exactly, so no number rounds up to 1.
    top_bits = raw[:, : 2 * paths].reshape(horizon, paths, 2).transpose(1, 0, 2) >> np.uint64(40)
    return top_bits.astype(np.float32, order="C") * np.float32(2**-24)
