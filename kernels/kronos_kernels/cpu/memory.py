"""Arrays as NumPy arrays, and recorded passes as lists of calls that the pool runs without Python."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from kronos_kernels.api import Budget, Recorder, Replay
from kronos_kernels.cpu.native import round_up
from kronos_kernels.cpu.pool import ThreadPool
from kronos_kernels.cpu.runner import CALL_WORDS, CODES, LINE, CallList
from kronos_kernels.cpu.tokens import Move
from kronos_kernels.scratch import Scratch

_HUGE_PAGE = 2 << 20
_SLAB = 32 << 20


def _aligned(size: int, alignment: int) -> np.ndarray:
    """Zeroed bytes."""
    raw = np.zeros(size + alignment, np.uint8)
    return raw[-raw.ctypes.data % alignment :][:size]


def _words(arguments: tuple[Any, ...]) -> list[int]:
    return [value.ctypes.data if isinstance(value, np.ndarray) else int(value or 0) for value in arguments]


class _Program:
    """The calls of one pass: collected, sealed, then replayed."""

    def __init__(self, pool: ThreadPool, scratch: Scratch, workspace: Scratch) -> None:
        self.scratch = scratch
        self._pool, self._workspace = pool, workspace
        self._calls: list[list[int]] = []
        self._work_floats = 1

    def add(self, arguments: tuple[Any, ...], tasks: int, work_floats: int) -> None:
        call = [CODES[type(arguments)], tasks, *_words(arguments)]
        self._calls.append(call + [0] * (CALL_WORDS - len(call)))
        self._work_floats = max(self._work_floats, round_up(work_floats, 2 * LINE))

    def seal(self) -> Replay:
        workers, length = self._pool.workers, len(self._calls)
        self._table = np.array(self._calls, np.int64)
        counters = self._workspace.empty((length, workers + 1, LINE, 2), np.int32)
        work = self._workspace.empty((workers, self._work_floats), np.float32)
        self._job = np.array(_words(CallList(self._table, length, counters, work, self._work_floats)), np.int64)
        self._address = self._job.ctypes.data
        return self._replay

    def _replay(self) -> None:
        self._pool.run(self._address)


class CpuMemory:
    budget = Budget(384 << 20, 1024)

    def __init__(self, threads: int) -> None:
        self.pool = ThreadPool(threads)
        self._local = threading.local()

    def zeros(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        size = np.dtype(dtype).itemsize * math.prod(shape)
        if size < _HUGE_PAGE // 16:
            block = _aligned(size, 128)
        else:
            # NumPy asks for huge pages only for large arrays, and streaming from small pages is slower.
            slab: Any = getattr(self._local, "slab", ())
            if size > len(slab):
                slab = _aligned(max(size, _SLAB), _HUGE_PAGE)
            block, self._local.slab = slab[:size], slab[round_up(size, 128) :]
        return block.view(dtype).reshape(shape)

    def constant(self, values: np.ndarray) -> np.ndarray:
        array = self.zeros(values.shape, values.dtype.type)
        array[...] = values
        return array

    def view(self, words: np.ndarray, dtype: type) -> np.ndarray:
        return words.view(dtype)

    def write(self, array: np.ndarray, values: np.ndarray) -> None:
        array[...] = values

    def read(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def take(
        self, buffer: np.ndarray, slots: np.ndarray | None, first: np.ndarray, paths: int, count: int
    ) -> np.ndarray:
        values = self._empty((len(first), paths, count, buffer.shape[3]), buffer.dtype.type)
        self._move(buffer, slots, first, values, to_tape=False)
        return values

    def put(self, buffer: np.ndarray, slots: np.ndarray, first: np.ndarray, values: np.ndarray) -> np.ndarray:
        self._move(buffer, slots, first, values, to_tape=True)
        return buffer

    def _move(
        self, buffer: np.ndarray, slots: np.ndarray | None, first: np.ndarray, values: np.ndarray, to_tape: bool
    ) -> None:
        series, paths, count, width = values.shape
        move = Move(buffer, values, slots, first, buffer.shape[1], buffer.shape[2], paths, count, width, to_tape)
        self._call(move, series * paths)

    def recorder(self) -> Recorder:
        scratch, workspace = Scratch(self), Scratch(self)

        def record(run: Callable[[], None]) -> Replay:
            program = self._local.program = _Program(self.pool, scratch, workspace)
            try:
                run()
            finally:
                del self._local.program
            return program.seal()

        return record

    def _empty(self, shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
        return self._local.program.scratch.empty(shape, dtype)

    def _call(self, arguments: tuple[Any, ...], tasks: int, work_floats: int = 0) -> None:
        self._local.program.add(arguments, tasks, work_floats)
