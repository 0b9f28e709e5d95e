"""Passes recorded once for each shape of their inputs, and replayed with new values.

A short sequence of passes that recurs is recorded as one graph. Any other is replayed pass by pass. Either way all its
inputs reach a GPU in one upload.
"""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from kronos_kernels.api import Array, Memory, Replay
from kronos_rt.engine.pass_queue import WORD_BYTES
from kronos_rt.errors import BackendError, KronosError

MAX_GRAPHS = 256  # in one cache, not counting those that a warm-up has pinned
# Joining passes saves microseconds at each run and costs milliseconds once, so it is kept for short, frequent work.
_MOST_JOINED_PASSES = 12
_RUNS_BEFORE_JOINING = 3

Key = TypeVar("Key", bound=Hashable)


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


def first_line(error: BaseException) -> str:
    """Return the type of a library's `error` and the first line of its message, to name as a cause."""
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0].removesuffix(": ")


class _Graph(NamedTuple):
    """One or more recorded passes, and the buffer on the device from which they read all their inputs."""

    words: Array
    replay: Replay


def _as_words(inputs: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(bytearray().join(inputs), np.int32)


class GraphCache(Generic[Key]):
    """The most recently used recordings. They share temporary memory, so one thread uses them at a time.

    Each method takes the `keys` of some passes and the packed `inputs` of each. A key must determine the length of the
    inputs, and everything else that its pass depends on. A method raises OutOfMemoryError if the device is full, and
    BackendError if a pass can't be compiled or captured.

    Args:
        memory: the device.
        bind: it takes a key and that pass's inputs on the device, and returns the pass.
        staging_words: the length of the buffer on the device that takes the inputs of many passes in one upload. It is
            0 where an upload is only a copy in the host's memory.
    """

    def __init__(self, memory: Memory, bind: Callable[[Key, Array], Callable[[], None]], staging_words: int) -> None:
        self._memory, self._record, self._bind = memory, memory.recorder(), bind
        self._staging, self._staging_bytes = memory.zeros((staging_words,), np.int32), staging_words * WORD_BYTES
        self._recent: OrderedDict[tuple[Key, ...], _Graph] = OrderedDict()
        self._pinned: dict[tuple[Key, ...], _Graph] = {}
        self._runs: Counter[tuple[Key, ...]] = Counter()  # of the short sequences that are not joined yet

    def pin(self) -> None:
        """Keep every graph recorded so far for as long as this cache lives. After this, `run` joins no more passes."""
        self._pinned |= self._recent
        self._recent.clear()

    def run(self, keys: Sequence[Key], inputs: Sequence[bytes]) -> None:
        """Run passes as one graph if there is one or they recur, and otherwise one by one."""
        sequence = tuple(keys)
        if sequence in self._recent or sequence in self._pinned or self._recurs(sequence):
            self.run_joined(sequence, inputs)
        else:
            for _ in self.run_each(sequence, inputs):
                pass

    def run_joined(self, keys: Sequence[Key], inputs: Sequence[bytes]) -> None:
        """Run passes as one graph, after recording it if it is new."""
        self._replay(tuple(keys), inputs, _as_words(inputs))

    def run_each(self, keys: Sequence[Key], inputs: Sequence[bytes]) -> Iterator[int]:
        """Run each pass as a graph of its own, and yield its number as soon as it is launched."""
        for number, words in enumerate(self._staged(inputs)):
            self._replay((keys[number],), [inputs[number]], words)
            yield number

    def _recurs(self, sequence: tuple[Key, ...]) -> bool:
        """Count a run of `sequence`, and return whether it is time to join it."""
        if self._pinned or not 1 < len(sequence) <= _MOST_JOINED_PASSES:
            return False
        if len(self._runs) > MAX_GRAPHS:
            self._runs.clear()
        self._runs[sequence] += 1
        if self._runs[sequence] <= _RUNS_BEFORE_JOINING:
            return False
        del self._runs[sequence]
        return True

    def _staged(self, inputs: Sequence[bytes]) -> Iterator[Array | np.ndarray]:
        """Yield each pass's words: from the staging buffer where several passes fit in it, and else from the host."""
        first = 0
        while first < len(inputs):
            end, size = first + 1, len(inputs[first])
            while end < len(inputs) and size + len(inputs[end]) <= self._staging_bytes:
                size += len(inputs[end])
                end += 1
            group, first = inputs[first:end], end
            if len(group) == 1:
                yield _as_words(group)
                continue
            self._memory.write(self._staging[: size // WORD_BYTES], _as_words(group))
            yield from _parts(self._staging, group)

    def _replay(self, sequence: tuple[Key, ...], inputs: Sequence[bytes], words: Array | np.ndarray) -> None:
        try:
            if graph := self._recent.get(sequence):
                self._recent.move_to_end(sequence)
                self._memory.write(graph.words, words)
            elif graph := self._pinned.get(sequence):
                self._memory.write(graph.words, words)
            else:
                graph = self._recent[sequence] = self._recorded(sequence, inputs, words)
                if len(self._recent) > MAX_GRAPHS:
                    self._recent.popitem(last=False)
            graph.replay()
        except MemoryError as error:  # Using `out_of_memory_errors` here would cost every step a microsecond.
            raise OutOfMemoryError(error) from error

    def _recorded(self, sequence: tuple[Key, ...], inputs: Sequence[bytes], words: Array | np.ndarray) -> _Graph:
        buffer = self._memory.zeros((len(words),), np.int32)
        self._memory.write(buffer, words)
        passes = [self._bind(key, part) for key, part in zip(sequence, _parts(buffer, inputs), strict=True)]

        def run_all() -> None:
            for run in passes:
                run()

        try:
            return _Graph(buffer, self._record(run_all))
        except (MemoryError, KronosError):
            raise
        except Exception as error:  # The errors of compilers and of CUDA have no common base class.
            raise BackendError(f"a pass of the model can't be compiled or captured ({first_line(error)})") from error


def _parts(words: Array, inputs: Sequence[bytes]) -> Iterator[Array]:
    """Yield the part of `words` that each of `inputs` takes, when they lie one after another."""
    offset = 0
    for packed in inputs:
        length = len(packed) // WORD_BYTES
        yield words[offset : offset + length]
        offset += length
