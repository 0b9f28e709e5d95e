"""The peak arithmetic and memory bandwidth of this machine's cores, measured by two loops that do nothing else."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from numba import float32, int64, njit

from kronos_kernels.cpu.memory import CpuMemory
from kronos_kernels.cpu.numba_internals import pointer_to
from kronos_kernels.cpu.vector import LANES, fma, lane_sum, load, splat

_SECONDS = 0.04  # Each measurement lasts at least this long.
_FLOPS_PER_ROUND = 12 * 2 * LANES  # A round of `multiply_add` is twelve fused multiply-adds.


@cache
def _loops() -> tuple[Callable[..., float], Callable[..., float]]:
    def multiply_add(address: int, floats: int, rounds: int) -> float:
        # Twelve independent sums keep the pipeline full. Each starts from another address, or LLVM would merge them.
        p, half = pointer_to(address, float32), splat(0.5)
        a, b, c, d, e, f = load(p), load(p + 1), load(p + 2), load(p + 3), load(p + 4), load(p + 5)
        g, h, i, j, k, m = load(p + 6), load(p + 7), load(p + 8), load(p + 9), load(p + 10), load(p + 11)
        for _ in range(rounds):
            a, b, c, d = fma(a, half, half), fma(b, half, half), fma(c, half, half), fma(d, half, half)
            e, f, g, h = fma(e, half, half), fma(f, half, half), fma(g, half, half), fma(h, half, half)
            i, j, k, m = fma(i, half, half), fma(j, half, half), fma(k, half, half), fma(m, half, half)
        return lane_sum(a + b + c + d + e + f + g + h + i + j + k + m)

    def read(address: int, floats: int, rounds: int) -> float:
        # Reading at four addresses at once gets more bandwidth than reading at one.
        p, part = pointer_to(address, float32), floats // 4
        a = b = splat(0.0)
        for _ in range(rounds):
            for i in range(0, part, LANES):
                a = a + (load(p + i) + load(p + part + i))
                b = b + (load(p + 2 * part + i) + load(p + 3 * part + i))
        return lane_sum(a + b)

    compiled = njit(float32(int64, int64, int64), nogil=True)
    return compiled(multiply_add), compiled(read)


class Ceilings:
    """Measures the peak rates of the CPU.

    Args:
        threads: how many threads run at once.
        working_set: the bytes that they read between them. Bandwidth depends on which cache the data fits in, so this
            should be the working set of the job that is compared with the result.
    """

    def __init__(self, threads: int, working_set: int) -> None:
        self._floats = max(working_set // threads // 1024, 1) * 256  # for each thread, in whole KiB
        self._data = CpuMemory(1).constant(np.broadcast_to(np.float32(1), (threads, self._floats)))

    def measure(self) -> tuple[float, float]:
        """Return the float32 operations a second, and the bytes read a second."""
        multiply_add, read = _loops()
        return self._rate(multiply_add, _FLOPS_PER_ROUND), self._rate(read, 4 * self._floats)

    def _rate(self, loop: Callable[..., float], amount: int) -> float:
        """Run `loop` on every thread, for more and more rounds until it lasts long enough. A round does `amount`."""

        def timed(row: np.ndarray, rounds: int) -> tuple[float, float]:
            started = time.perf_counter()
            loop(row.ctypes.data, self._floats, rounds)
            return started, time.perf_counter()

        rounds = 1
        with ThreadPoolExecutor(len(self._data)) as pool:
            while True:
                starts, ends = zip(*pool.map(timed, self._data, [rounds] * len(self._data)), strict=True)
                seconds = max(ends) - min(starts)
                if seconds >= _SECONDS:
                    return len(self._data) * rounds * amount / seconds
                rounds = int(rounds * min(100, 1.2 * _SECONDS / seconds)) + 1
