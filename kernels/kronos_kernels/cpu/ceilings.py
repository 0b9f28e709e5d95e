"""The most arithmetic and memory traffic that this machine's cores can do: two loops with nothing else in them."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from numba import float32, int64, njit

from kronos_kernels.cpu.memory import CpuMemory
from kronos_kernels.cpu.native import pointer_to
from kronos_kernels.cpu.vector import LANES, fma, lane_sum, load, splat

_SECONDS = 0.04  # for each measurement


@cache
def _loops() -> tuple[Callable[..., float], Callable[..., float]]:
    def multiply_add(address: int, floats: int, rounds: int) -> float:
        # Twelve sums that start apart, so that none waits for another and none is merged with another.
        p, half = pointer_to(address, float32), splat(0.5)
        a, b, c, d, e, f = load(p), load(p + 1), load(p + 2), load(p + 3), load(p + 4), load(p + 5)
        g, h, i, j, k, m = load(p + 6), load(p + 7), load(p + 8), load(p + 9), load(p + 10), load(p + 11)
        for _ in range(rounds):
            a, b, c, d = fma(a, half, half), fma(b, half, half), fma(c, half, half), fma(d, half, half)
            e, f, g, h = fma(e, half, half), fma(f, half, half), fma(g, half, half), fma(h, half, half)
            i, j, k, m = fma(i, half, half), fma(j, half, half), fma(k, half, half), fma(m, half, half)
        return lane_sum(a + b + c + d + e + f + g + h + i + j + k + m)

    def read(address: int, floats: int, rounds: int) -> float:
        # Four streams draw more from memory than one.
        p, part = pointer_to(address, float32), floats // 4
        a = b = splat(0.0)
        for _ in range(rounds):
            for i in range(0, part, LANES):
                a, b = a + (load(p + i) + load(p + part + i)), b + (load(p + 2 * part + i) + load(p + 3 * part + i))
        return lane_sum(a + b)

    compiled = njit(float32(int64, int64, int64), nogil=True)
    return compiled(multiply_add), compiled(read)


class Ceilings:
    """Bandwidth depends on which cache the data fits in, so it is measured over the job's `working_set` of bytes."""

    def __init__(self, threads: int, working_set: int) -> None:
        self._floats = max(working_set // threads // 1024, 1) * 256
        self._data = CpuMemory(1).constant(np.broadcast_to(np.float32(1), (threads, self._floats)))

    def measure(self) -> tuple[float, float]:
        """Float32 operations a second, and bytes read a second."""
        multiply_add, read = _loops()
        return self._rate(multiply_add, 24 * LANES), self._rate(read, 4 * self._floats)

    def _rate(self, loop: Callable[..., float], amount: int) -> float:
        def timed(row: np.ndarray, rounds: int) -> tuple[float, float]:
            started = time.perf_counter()
            loop(row.ctypes.data, self._floats, rounds)
            return started, time.perf_counter()

        rounds = 1
        with ThreadPoolExecutor(len(self._data)) as pool:
            while True:
                starts, ends = zip(*pool.map(timed, self._data, [rounds] * len(self._data)), strict=True)
                if (seconds := max(ends) - min(starts)) >= _SECONDS:
                    return len(self._data) * rounds * amount / seconds
                rounds = int(rounds * min(100, 1.2 * _SECONDS / seconds)) + 1
