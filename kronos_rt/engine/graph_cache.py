"""Passes recorded once for each shape of their inputs, and replayed with new values."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from itertools import accumulate

import numpy as np

from kronos_kernels.api import Memory
from kronos_rt.errors import BackendError

MAX_GRAPHS = 256  # besides those of a warm-up


class OutOfMemoryError(BackendError):
    """The device is full. Less work at once may still fit."""

    def __init__(self, cause: object) -> None:
        super().__init__(
            f"out of memory: {cause}. Free some, or use fewer series, a shorter lookback or a smaller model"
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return BackendError, (str(self),)


@contextlib.contextmanager
def out_of_memory_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(error) from error


class _Program:
    """Inputs lie in one buffer, so that a replay takes one upload."""

    def __init__(self, memory: Memory, inputs: tuple[np.ndarray, ...]) -> None:
        *offsets, words = accumulate(((values.size + 3) // 4 * 4 for values in inputs), initial=0)  # 16-byte aligned
        self._memory, self._staged, self._buffer = memory, np.zeros(words, np.int32), memory.zeros((words,), np.int32)
        self._fields, self.arrays = [], []
        for offset, values in zip(offsets, inputs, strict=True):
            place, dtype = slice(offset, offset + values.size), np.float32 if values.dtype.kind == "f" else np.int32
            self._fields.append(self._staged[place].view(dtype).reshape(values.shape))
            self.arrays.append(memory.view(self._buffer[place], dtype).reshape(values.shape))
        self.replay: Callable[[], None]

    def upload(self, inputs: tuple[np.ndarray, ...]) -> None:
        for field, values in zip(self._fields, inputs, strict=True):
            field[...] = values
        self._memory.write(self._buffer, self._staged)


class GraphCache:
    """The most recently used programs. They share temporary memory, so one thread uses them at a time."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._record = memory, memory.recorder()
        self._programs: OrderedDict[Hashable, _Program] = OrderedDict()
        self._kept: dict[Hashable, _Program] = {}

    def keep(self) -> None:
        """Never drop those recorded so far."""
        self._kept |= self._programs
        self._programs.clear()

    def run(self, key: Hashable, body: Callable[..., None], *inputs: np.ndarray) -> None:
        """body(*inputs on the device). `key` must settle the inputs' shapes, and all else that `body` depends on."""
        try:
            if program := self._programs.get(key):
                self._programs.move_to_end(key)
                program.upload(inputs)
            elif program := self._kept.get(key):
                program.upload(inputs)
            else:
                program = _Program(self._memory, inputs)
                program.upload(inputs)
                arrays = program.arrays
                program.replay = self._record(lambda: body(*arrays))
                self._programs[key] = program
                if len(self._programs) > MAX_GRAPHS:
                    self._programs.popitem(last=False)
            program.replay()
        except MemoryError as error:  # not `shortages`, which would cost every step a microsecond
            raise OutOfMemoryError(error) from error
