"""What the engine is asked, and what it answers. Plain NumPy: no frames, prices or clocks."""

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
        """The three numbers as the kernels read them."""
        if self.temperature == 0:
            return np.array([1, 1, 1], np.float32)
        return np.array([self.temperature, self.top_k, 1 if self.top_k else self.top_p], np.float32)


class Rollout(NamedTuple):
    """The sampled future, in normalised units."""

    bars: np.ndarray  # float32 [series, paths, horizon, 6]
    tokens: np.ndarray  # int32 [series, paths, horizon, 2]: coarse, fine
    history: list[np.ndarray]  # for each series, float32 [n, 6]: its last n >= 1 bars as the tokenizer rebuilds them


class _Key(ISeedSequence):
    """Philox(key=...) gives the same numbers, but first asks the system for entropy that it then throws away."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(self._key, "<u8").astype(dtype)


def draw_uniforms(seed: int, series: str | int, instant: int, paths: int, horizon: int) -> np.ndarray:
    """One series' random numbers in [0, 1), float32 [paths, horizon, 2].

    `series` is its symbol, or its position if it has none; `instant` is its last bar's, in nanoseconds.
    A number depends on its path, step and subtoken, and not on how many paths or steps are asked for.
    """
    name = f"symbol {series}" if isinstance(series, str) else f"position {series}"
    key = hashlib.blake2b(f"{int(seed)} {int(instant)} {name}".encode(), digest_size=16).digest()
    philox = np.random.Philox(_Key(key))  # type: ignore[arg-type]
    blocks = (paths + 1) // 2  # the counter gives four numbers a tick
    raw = np.empty((horizon, 4 * blocks), np.uint64)
    for step in range(horizon):
        raw[step] = philox.random_raw(4 * blocks)
        philox.advance(2**64 - blocks)  # each step starts at its own multiple of 2**64
    top_bits = raw[:, : 2 * paths].reshape(horizon, paths, 2).transpose(1, 0, 2) >> np.uint64(40)
    return top_bits.astype(np.float32, order="C") * np.float32(2**-24)
