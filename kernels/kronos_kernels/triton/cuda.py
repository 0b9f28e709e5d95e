"""All that needs a card: a stream of our own, uploads that don't wait, and graph capture."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kronos_kernels.api import Replay

STAGING_WORDS = 1 << 20  # in each of two pinned buffers

_capturing = threading.Lock()  # PyTorch allows one capture at a time
_retired: list[torch.cuda.CUDAGraph] = []


@functools.cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    """PyTorch hands out 32 streams of each priority in turn. At this one, no queue's work can land in a capture."""
    return torch.cuda.Stream(index, priority=-1)


@contextlib.contextmanager
def _on(index: int, stream: torch.cuda.Stream) -> Iterator[None]:
    """As torch.cuda.stream, but it never touches another card, and skips that one's slow search for the device."""
    with torch.cuda.device(index):
        before = torch.cuda.current_stream(index)
        torch.cuda.set_stream(stream)
        try:
            yield
        finally:
            torch.cuda.set_stream(before)


def _retire(graph: torch.cuda.CUDAGraph) -> None:
    """The garbage collector may run inside a capture, which destroying a graph would break."""
    if _capturing.locked():
        _retired.append(graph)


class CudaQueue:
    """One stream orders all of an engine's work, whichever thread asks for it and whatever stream that thread is on."""

    def __init__(self, device: torch.device) -> None:
        self._index, self._stream = device.index, torch.cuda.Stream(device.index)
        with self.entered(), torch.inference_mode(False):
            self._staging = torch.empty((2, STAGING_WORDS), dtype=torch.int32, device="cpu", pin_memory=True)
        self._words, self._drained = self._staging.numpy(), [torch.cuda.Event(), torch.cuda.Event()]
        self._side, self._used, self._uploading = 0, 0, threading.Lock()

    def entered(self) -> contextlib.AbstractContextManager[None]:
        return _on(self._index, self._stream)

    def upload(self, target: Tensor, words: np.ndarray) -> None:
        """Copy flat int32 through pinned memory. It waits only if the card is a whole buffer behind."""
        with self._uploading, self.entered():
            for first in range(0, len(words), STAGING_WORDS):
                piece = words[first : first + STAGING_WORDS]
                if self._used + len(piece) > STAGING_WORDS:
                    self._drained[self._side].record(self._stream)
                    self._drained[1 - self._side].synchronize()
                    self._side, self._used = 1 - self._side, 0
                place = self._side, slice(self._used, self._used + len(piece))
                self._used += len(piece)
                self._words[place] = piece
                target[first : first + len(piece)].copy_(self._staging[place], non_blocking=True)

    def capture(self, launches: Sequence[Callable[[], None]]) -> Replay:
        """Launches that have run before, so are compiled and loaded, as a graph to replay inside `entered`.

        Not torch.cuda.graph, which waits for the whole card and empties its host's caches of memory.
        """
        graph = torch.cuda.CUDAGraph()
        replay = functools.partial(graph.replay)
        weakref.finalize(replay, _retire, graph)
        with _capturing, _on(self._index, _capture_stream(self._index)), torch.inference_mode(False):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for launch in launches:
                    launch()
            finally:
                graph.capture_end()
            _retired.clear()
        return replay
