"""Passes recorded once for each shape of their inputs, and replayed with new values."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from kronos_kernels.api import Array, Memory
from kronos_rt.errors import BackendError

MAX_GRAPHS = 256  # in one cache, not counting those that a warm-up has pinned
_ALIGNMENT = 4  # in words, so each input starts at a multiple of 16 bytes


class OutOfMemoryError(BackendError):
    """The device is full. Less work at once may still fit."""

    def __init__(self, cause: object) -> None:
        super().__init__(
            f"out of memory: {cause}. Free some, or use fewer series, a shorter lookback or a smaller model"
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        # Unpickling it as its own class would add the advice to the message a second time.
        return BackendError, (str(self),)


@contextlib.contextmanager
def out_of_memory_errors() -> Iterator[None]:
    """Turn a kernel set's MemoryError inside the block into an OutOfMemoryError."""
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(error) from error


class _RecordedPass:
    """One pass and its inputs. The inputs lie in one buffer, so that a replay takes one upload."""

    def __init__(self, memory: Memory, inputs: tuple[np.ndarray, ...]) -> None:
        offsets, words = [], 0
        for values in inputs:
            offsets.append(words)
            words += values.size + -values.size % _ALIGNMENT
        self._memory = memory
        self._host_buffer = np.zeros(words, np.int32)
        self._device_buffer = memory.zeros((words,), np.int32)
        self._host_inputs: list[np.ndarray] = []
        self.device_inputs: list[Array] = []
        for offset, values in zip(offsets, inputs, strict=True):
            part = slice(offset, offset + values.size)
            dtype = np.float32 if values.dtype.kind == "f" else np.int32
            self._host_inputs.append(self._host_buffer[part].view(dtype).reshape(values.shape))
            self.device_inputs.append(memory.view(self._device_buffer[part], dtype).reshape(values.shape))
        self.replay: Callable[[], None]

    def upload(self, inputs: tuple[np.ndarray, ...]) -> None:
        for target, values in zip(self._host_inputs, inputs, strict=True):
            target[...] = values
        self._memory.write(self._device_buffer, self._host_buffer)


class GraphCache:
    """The most recently used recordings on `memory`. They share temporary memory, so one thread uses them at a time."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._record = memory, memory.recorder()
        self._recent: OrderedDict[Hashable, _RecordedPass] = OrderedDict()
        self._pinned: dict[Hashable, _RecordedPass] = {}

    def pin(self) -> None:
        """Keep every pass recorded so far for as long as this cache lives."""
        self._pinned |= self._recent
        self._recent.clear()

    def run(self, key: Hashable, body: Callable[..., None], *inputs: np.ndarray) -> None:
        """Replay a pass, after recording it if it is new.

        Args:
            key: it must determine the shapes of the inputs, and everything else that `body` depends on.
            body: the pass. It is called with the inputs on the device.
            *inputs: host arrays. Floats arrive as float32, and all others as int32.

        Raises:
            OutOfMemoryError: if the device is full.
        """
        try:
            if recorded := self._recent.get(key):
                self._recent.move_to_end(key)
                recorded.upload(inputs)
            elif recorded := self._pinned.get(key):
                recorded.upload(inputs)
            else:
                recorded = _RecordedPass(self._memory, inputs)
                recorded.upload(inputs)
                device_inputs = recorded.device_inputs
                recorded.replay = self._record(lambda: body(*device_inputs))
                self._recent[key] = recorded
                if len(self._recent) > MAX_GRAPHS:
                    self._recent.popitem(last=False)
            recorded.replay()
        except MemoryError as error:  # Using `out_of_memory_errors` here would cost every step a microsecond.
            raise OutOfMemoryError(error) from error
