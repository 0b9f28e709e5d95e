"""Arrays as NumPy arrays, and recorded passes as lists of calls that the thread pool runs without Python."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from kronos_kernels.api import Budget, Recorder, Replay
from kronos_kernels.cpu.pool import ThreadPool
from kronos_kernels.cpu.primitives import round_up
from kronos_kernels.cpu.runner import CALL_WORDS, COUNTER_STRIDE, OPCODES, CallList
from kronos_kernels.cpu.tokens import MoveCall
from kronos_kernels.scratch import Scratch

_ALIGNMENT = 128  # bytes: a pair of cache lines
_HUGE_PAGE = 2 << 20
_SLAB = 32 << 20


def _aligned_zeros(size: int, alignment: int) -> np.ndarray:
    """`size` zero bytes at an address that is a multiple of `alignment`."""
    raw = np.zeros(size + alignment, np.uint8)
    first = -raw.ctypes.data % alignment
    return raw[first : first + size]


def _words(fields: tuple[Any, ...]) -> list[int]:
    """A NamedTuple as the words that `unpack` reads. An array becomes its address, and None a null pointer."""
    words = []
    for value in fields:
        if isinstance(value, np.ndarray):
            words.append(value.ctypes.data)
        elif isinstance(value, tuple):
            words += _words(value)
        else:
            words.append(0 if value is None else int(value))
    return words


class _CpuRecording:
    """The calls of one pass. `add` collects them, and `finish` turns them into a job for the pool."""

    def __init__(self, pool: ThreadPool, scratch: Scratch, workspace: Scratch) -> None:
        self.scratch = scratch  # lends the results of operations
        self._workspace = workspace  # lends the pool's counters and each worker's temporary memory
        self._pool = pool
        self._calls: list[list[int]] = []
        self._work_floats = 1

    def add(self, call: tuple[Any, ...], tasks: int, work_floats: int) -> None:
        words = [OPCODES[type(call)], tasks, *_words(call)]
        self._calls.append(words + [0] * (CALL_WORDS - len(words)))
        self._work_floats = max(self._work_floats, round_up(work_floats, _ALIGNMENT // 4))

    def finish(self) -> Replay:
        workers, length = self._pool.workers, len(self._calls)
        # The job holds only addresses, so this object keeps the table and the job alive.
        self._table = np.array(self._calls, np.int64)
        counters = self._workspace.empty((length, workers + 1, COUNTER_STRIDE, 2), np.int32)  # Two make an int64.
        work = self._workspace.empty((workers, self._work_floats), np.float32)
        job = CallList(calls=self._table, length=length, counters=counters, work=work, work_floats=self._work_floats)
        self._job = np.array(_words(job), np.int64)
        self._job_address = self._job.ctypes.data
        return self._replay

    def _replay(self) -> None:
        self._pool.run(self._job_address)


class CpuMemory:
    """`kronos_kernels.api.Memory` on NumPy arrays. Recorded passes run on a pool of `threads` threads."""

    budget = Budget(bytes=384 << 20, rows=1024)

    def __init__(self, threads: int) -> None:
        self.pool = ThreadPool(threads)
        self._local = threading.local()

    def zeros(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """See `Memory.zeros`. The array starts on a cache line."""
        size = np.dtype(dtype).itemsize * math.prod(shape)
        if size < _HUGE_PAGE // 16:
            block = _aligned_zeros(size, _ALIGNMENT)
        else:
            # Streaming from small pages is slower, and NumPy asks for huge pages only for large arrays. So arrays of
            # middling size are cut from one large slab.
            slab: Any = getattr(self._local, "slab", ())
            if size > len(slab):
                slab = _aligned_zeros(max(size, _SLAB), _HUGE_PAGE)
            block = slab[:size]
            self._local.slab = slab[round_up(size, _ALIGNMENT) :]
        return block.view(dtype).reshape(shape)

    def constant(self, values: np.ndarray) -> np.ndarray:
        """See `Memory.constant`."""
        array = self.zeros(values.shape, values.dtype.type)
        array[...] = values
        return array

    def view(self, words: np.ndarray, dtype: type) -> np.ndarray:
        """See `Memory.view`."""
        return words.view(dtype)

    def write(self, array: np.ndarray, values: np.ndarray) -> None:
        """See `Memory.write`."""
        array[...] = values

    def read(self, array: np.ndarray) -> np.ndarray:
        """See `Memory.read`."""
        return array.copy()

    def take(
        self, buffer: np.ndarray, slots: np.ndarray | None, first: np.ndarray, paths: int, count: int
    ) -> np.ndarray:
        """See `Memory.take`."""
        values = self._empty((len(first), paths, count, buffer.shape[3]), buffer.dtype.type)
        self._move(buffer, slots, first, values, to_buffer=False)
        return values

    def put(self, buffer: np.ndarray, slots: np.ndarray, first: np.ndarray, values: np.ndarray) -> np.ndarray:
        """See `Memory.put`."""
        self._move(buffer, slots, first, values, to_buffer=True)
        return buffer

    def _move(
        self, buffer: np.ndarray, slots: np.ndarray | None, first: np.ndarray, values: np.ndarray, to_buffer: bool
    ) -> None:
        series, paths, count, width = values.shape
        call = MoveCall(
            buffer=buffer,
            values=values,
            slots=slots,
            first=first,
            buffer_paths=buffer.shape[1],
            buffer_length=buffer.shape[2],
            paths=paths,
            length=count,
            width=width,
            to_buffer=to_buffer,
        )
        self._record(call, tasks=series * paths)

    def recorder(self) -> Recorder:
        """See `Memory.recorder`. Recording a pass computes nothing, and a replay is one call of compiled code."""
        scratch, workspace = Scratch(self), Scratch(self)

        def record(run: Callable[[], None]) -> Replay:
            recording = self._local.recording = _CpuRecording(self.pool, scratch, workspace)
            try:
                run()
            finally:
                del self._local.recording
            return recording.finish()

        return record

    def _empty(self, shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
        return self._local.recording.scratch.empty(shape, dtype)

    def _record(self, call: tuple[Any, ...], tasks: int, work_floats: int = 0) -> None:
        """Add a kernel's call to the pass that this thread is recording."""
        self._local.recording.add(call, tasks, work_floats)
