"""Arrays on a card, and passes recorded as lists of launches.

Recording runs the pass once without launching anything. What is replayed is only that list, on memory that was lent
while recording, so a replay can't allocate or read a value back.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kronos_kernels.api import Budget, Recorder, Replay
from kronos_kernels.reference.memory import TorchMemory, memory_errors, rounds_products
from kronos_kernels.scratch import Scratch
from kronos_kernels.triton import tokens
from kronos_kernels.triton.cuda import CudaQueue
from kronos_kernels.triton.launch import Launch
from kronos_kernels.triton.tiling import GpuInfo, parts

_HISTORY_ROWS = 16_384
_MOST_BYTES = 8 << 30  # more fills no card better, and within it a head's cache has 32-bit offsets
_MOVED_WORDS = 256
_interpreting = threading.Lock()  # the interpreter keeps its place in globals


@dataclass
class BlasProduct:
    """A product for cuBLAS, with our kernel for what follows it.

    It stays outside the graphs, where it would pin a workspace that PyTorch may free. At its size a launch is nothing.
    """

    x: Tensor
    weight: Tensor
    ready: Tensor
    finish: Launch
    fused: Launch  # the same without cuBLAS, for while the host has TF32 switched on

    def __call__(self) -> None:
        if rounds_products(self.x.device):
            self.fused()
        else:
            torch.mm(self.x, self.weight.T, out=self.ready)
            self.finish()


Step = Launch | BlasProduct


class Recording(NamedTuple):
    scratch: Scratch
    arrivals: Tensor  # a counter for each tile of a split attention; zero between launches
    steps: list[Step]


class TritonMemory(TorchMemory):
    """On the CPU, kernels run in Triton's interpreter."""

    def __init__(self, device: str | torch.device = "cpu", card: GpuInfo | None = None) -> None:
        super().__init__(device)
        self._local, self._queue, room = threading.local(), None, self.budget.bytes
        self.card = card or GpuInfo(0, 1)
        if self.device.type == "cuda":
            if self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
            chip = torch.cuda.get_device_properties(self.device)
            self.card = card or GpuInfo.of(10 * chip.major + chip.minor, chip.multi_processor_count)
            self._queue, room = CudaQueue(self.device), min(chip.total_memory // 4, _MOST_BYTES)
        self.budget = Budget(room, _HISTORY_ROWS, buckets=self._queue is not None)

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        """PyTorch's calls inside go to our card and stream."""
        return self._queue.entered() if self._queue else contextlib.nullcontext()

    def zeros(self, shape: tuple[int, ...], dtype: type) -> Tensor:
        with self.entered():
            return super().zeros(shape, dtype)

    def constant(self, values: np.ndarray) -> Tensor:
        with self.entered():
            return super().constant(values)

    def write(self, array: Tensor, values: np.ndarray) -> None:
        if self._queue:
            self._queue.upload(array.view(-1).view(torch.int32), values.ravel().view(np.int32))
        else:
            super().write(array, values)

    def read(self, array: Tensor) -> np.ndarray:
        """The whole stretch that a view lies in is copied, since gathering it on the card would allocate."""
        extent = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, array.stride(), strict=True))
        with self.entered():
            stretch = array.as_strided((extent if array.numel() else 0,), (1,)).to("cpu", copy=True)
        return stretch.as_strided(array.shape, array.stride()).contiguous().numpy()

    def take(self, tape: Tensor, slots: Tensor | None, first: Tensor, paths: int, count: int) -> Tensor:
        dtype = np.int32 if tape.dtype == torch.int32 else np.float32
        values = self._empty((len(first), paths, count, tape.shape[3]), dtype)
        self._move(tape, slots, first, values, to_tape=False)
        return values

    def put(self, tape: Tensor, slots: Tensor, first: Tensor, values: Tensor) -> Tensor:
        self._move(tape, slots, first, values, to_tape=True)
        return tape

    def _move(self, tape: Tensor, slots: Tensor | None, first: Tensor, values: Tensor, to_tape: bool) -> None:
        series, paths, count, width = values.shape
        arrays = tape.view(torch.int32), values.view(torch.int32), first if slots is None else slots, first
        counts = slots is not None, paths, count * width, width, *tape.shape[1:3], to_tape
        grid = series * paths, parts(count * width, _MOVED_WORDS)
        self._launch(tokens.move, grid, *arrays, *counts, WORDS=_MOVED_WORDS, num_warps=2)

    def recorder(self) -> Recorder:
        scratch, arrivals = Scratch(self), self.zeros((self.card.processors,), np.int32)

        def record(run: Callable[[], None]) -> Replay:
            recording = self._local.recording = Recording(scratch, arrivals, [])
            try:
                run()
            finally:
                del self._local.recording
            return _Replay(self._sealed(recording.steps), self.entered if self._queue else None, (scratch, arrivals))

        return record

    def _sealed(self, steps: list[Step]) -> Sequence[Replay]:
        """On a card, each run of launches becomes a graph."""
        if not self._queue:
            return steps
        sealed: list[Replay] = []
        with memory_errors(), self.entered():
            for step in steps:  # compile and load, which a capture must not do
                if isinstance(step, BlasProduct):
                    step.fused()
                    step.finish()
                step()
            for is_launch, group in groupby(steps, lambda step: isinstance(step, Launch)):
                run = list(group)
                sealed += [self._queue.capture(run)] if is_launch else run
        return sealed

    @property
    def _recording(self) -> Recording:
        return self._local.recording

    def _empty(self, shape: tuple[int, ...], dtype: type = np.float32) -> Tensor:
        return self._recording.scratch.empty(shape, dtype)

    def _prepared(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> Launch:
        """It holds aliases of the arrays, so that scratch memory is free again once the pass drops them."""
        assert all(value.is_contiguous() for value in arguments if isinstance(value, Tensor))
        plain = (v.detach() if isinstance(v, Tensor) else None if v is None else int(v) for v in arguments)
        early = self.card.starts_early
        return Launch(
            kernel, grid, tuple(plain), constants | {"EARLY": early, "launch_pdl": early, "enable_fp_fusion": True}
        )

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        self._recording.steps.append(self._prepared(kernel, grid, *arguments, **constants))


@dataclass
class _Replay:
    steps: Sequence[Replay]
    entered: Callable[[], contextlib.AbstractContextManager[Any]] | None
    memory: object  # a graph holds only addresses

    def __call__(self) -> None:
        with self.entered() if self.entered else _interpreting:
            for step in self.steps:
                step()
