"""Arrays on a GPU, and passes recorded as lists of launches.

Recording runs the pass once without launching anything. Only the list of launches is replayed, on memory that was lent
while recording, so a replay can neither allocate nor read a value back.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from kronos_kernels.api import Budget, Recorder, Replay
from kronos_kernels.reference.cuda import CudaQueue, QueuedReplay
from kronos_kernels.reference.memory import TorchMemory, memory_errors, rounds_products, with_index
from kronos_kernels.scratch import Scratch
from kronos_kernels.triton import tokens
from kronos_kernels.triton.launch import Launch
from kronos_kernels.triton.tiling import GpuInfo

_HISTORY_ROWS = 16_384
# A larger budget keeps no GPU busier, and within this one, offsets into a head's cache fit in 32 bits.
_MOST_BYTES = 8 << 30
_MOVE_WORDS = 256  # for each program of the `move` kernel
_INTERPRETER = GpuInfo(capability=0, multiprocessors=1)
_interpreter_lock = threading.Lock()  # Triton's interpreter keeps its state in globals.
# If two threads compile one kernel, Triton keeps the later copy and unloads the earlier, which a graph may be using.
# With one at a time, each kernel is loaded once and stays in Triton's cache.
_compile_lock = threading.Lock()


@dataclass
class BlasProduct:
    """A matrix product by cuBLAS, followed by our kernel for the norm, the bias and the rest.

    It stays outside the CUDA graphs, where it would pin a workspace that PyTorch may free. It is large enough that the
    cost of launching it doesn't matter.
    """

    x: Tensor
    weight: Tensor
    result: Tensor
    epilogue: Launch
    fused: Launch  # The same without cuBLAS, for as long as the host program has TF32 switched on.

    def __call__(self) -> None:
        """Launch the product on the current stream."""
        if rounds_products(self.x.device):
            self.fused()
        else:
            torch.mm(self.x, self.weight.T, out=self.result)
            self.epilogue()


Step = Launch | BlasProduct


class _TritonRecording(NamedTuple):
    """The pass that a thread is recording."""

    scratch: Scratch
    arrivals: Tensor  # A counter for each tile of a split attention. All are zero between launches.
    steps: list[Step]


def _interpret(steps: Sequence[Step]) -> None:
    with _interpreter_lock:
        for step in steps:
            step()


def _launch_argument(value: Any) -> Tensor | int | None:
    """An argument as a `Launch` holds it.

    A tensor becomes an alias, so that its scratch memory is free again once the pass drops the tensor itself.
    """
    if isinstance(value, Tensor):
        assert value.is_contiguous()
        return value.detach()
    return None if value is None else int(value)


class TritonMemory(TorchMemory):
    """`kronos_kernels.api.Memory` on an NVIDIA GPU.

    Args:
        device: a CUDA device, or "cpu" for Triton's interpreter.
        gpu: the GPU to choose tiles for, if not the device's own.
    """

    def __init__(self, device: str | torch.device = "cpu", gpu: GpuInfo | None = None) -> None:
        super().__init__(device)
        self._local = threading.local()
        if self.device.type == "cuda":
            self.device = with_index(self.device)
            properties = torch.cuda.get_device_properties(self.device)
            self._gpu = gpu or GpuInfo.of(10 * properties.major + properties.minor, properties.multi_processor_count)
            self._queue = CudaQueue(self.device)
            self.budget = Budget(min(properties.total_memory // 4, _MOST_BYTES), _HISTORY_ROWS, buckets=True)
        else:
            self._gpu = gpu or _INTERPRETER
            self.budget = Budget(self.budget.bytes, _HISTORY_ROWS)

    @property
    def gpu(self) -> GpuInfo:
        """The GPU that tiles are chosen for, in the passes that this thread records."""
        return getattr(self._local, "gpu", self._gpu)

    @contextlib.contextmanager
    def tiled_for(self, gpu: GpuInfo) -> Iterator[None]:
        """Choose tiles as for `gpu`, in the passes that this thread records inside the block.

        With `GpuInfo.variants`, this lets a small job try every family of tiles. Passes that were recorded before the
        block keep their tiles, and those recorded inside it keep theirs afterwards.

        Raises:
            ValueError: if `gpu` has more multiprocessors than this set was made for.
        """
        if gpu.multiprocessors > self._gpu.multiprocessors:
            raise ValueError(f"these kernels have counters for {self._gpu.multiprocessors} multiprocessors, not {gpu}")
        before = self.gpu
        self._local.gpu = gpu
        try:
            yield
        finally:
            self._local.gpu = before

    def take(self, buffer: Tensor, slots: Tensor | None, first: Tensor, paths: int, count: int) -> Tensor:
        """See `Memory.take`."""
        dtype = np.int32 if buffer.dtype == torch.int32 else np.float32
        values = self._empty((len(first), paths, count, buffer.shape[3]), dtype)
        self._move(buffer, slots, first, values, to_buffer=False)
        return values

    def put(self, buffer: Tensor, slots: Tensor, first: Tensor, values: Tensor) -> Tensor:
        """See `Memory.put`."""
        self._move(buffer, slots, first, values, to_buffer=True)
        return buffer

    def _move(self, buffer: Tensor, slots: Tensor | None, first: Tensor, values: Tensor, to_buffer: bool) -> None:
        series, paths, count, width = values.shape
        self._record(
            tokens.move,
            grid=(series * paths, cdiv(count * width, _MOVE_WORDS)),
            buffer=buffer.view(torch.int32),
            values=values.view(torch.int32),
            slots=first if slots is None else slots,
            first=first,
            has_slots=slots is not None,
            paths=paths,
            words=count * width,
            width=width,
            buffer_paths=buffer.shape[1],
            buffer_length=buffer.shape[2],
            to_buffer=to_buffer,
            WORDS=_MOVE_WORDS,
            num_warps=2,
        )

    def recorder(self) -> Recorder:
        """See `Memory.recorder`. On a GPU, recording compiles the pass's kernels, runs it and captures it as graphs."""
        scratch = Scratch(self)
        # Attention is split only while it has fewer tiles than the GPU has multiprocessors.
        arrivals = self.zeros((self._gpu.multiprocessors,), np.int32)

        def record(run: Callable[[], None]) -> Replay:
            recording = self._local.recording = _TritonRecording(scratch, arrivals, [])
            try:
                run()
            finally:
                del self._local.recording
            if self._queue is None:
                return partial(_interpret, recording.steps)
            return QueuedReplay(self._captured(self._queue, recording.steps), self._queue, (scratch, arrivals))

        return record

    @staticmethod
    def _captured(queue: CudaQueue, steps: list[Step]) -> Sequence[Replay]:
        """The steps, with each unbroken run of launches turned into one CUDA graph."""
        captured: list[Replay] = []
        with memory_errors(), queue.entered():
            # A capture must not compile or load a kernel, so every kernel that may be needed runs once before it.
            with _compile_lock:
                for step in steps:
                    if isinstance(step, BlasProduct):
                        step.fused()
                        step.epilogue()
                    step()
            for is_launch, group in groupby(steps, lambda step: isinstance(step, Launch)):
                if is_launch:
                    captured.append(queue.capture(list(group)))
                else:
                    captured.extend(group)
        return captured

    @property
    def _recording(self) -> _TritonRecording:
        return self._local.recording

    def _empty(self, shape: tuple[int, ...], dtype: type = np.float32) -> Tensor:
        return self._recording.scratch.empty(shape, dtype)

    def _launch_of(self, kernel: Any, grid: tuple[int, ...], **named: Any) -> Launch:
        """A launch of `kernel`. `named` holds its arguments, its constants (in capitals) and Triton's options."""
        arguments = tuple(_launch_argument(named.pop(name)) for name in kernel.arg_names if not name.isupper())
        pdl = self.gpu.has_pdl
        return Launch(kernel, grid, arguments, named | {"PDL": pdl, "launch_pdl": pdl, "enable_fp_fusion": True})

    def _record(self, kernel: Any, grid: tuple[int, ...], **named: Any) -> None:
        """Add a launch to the pass that this thread is recording."""
        self._recording.steps.append(self._launch_of(kernel, grid, **named))
