"""Arrays as PyTorch tensors, and passes of PyTorch's operators as CUDA graphs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kronos_kernels.api import Budget, Recorder, Replay
from kronos_kernels.reference import cuda

DTYPES: dict[type, torch.dtype] = {np.float32: torch.float32, np.float16: torch.float16, np.int32: torch.int32}
_PRODUCTS = {functional.linear, functional.scaled_dot_product_attention, torch.matmul, Tensor.matmul, Tensor.__matmul__}


def positions(first: Tensor, count: int) -> Tensor:
    """Return `count` consecutive positions from each entry of `first`, as [S, count]."""
    return first[:, None] + torch.arange(count, device=first.device)


def rounds_products(device: torch.device) -> bool:
    """Return whether the host program lets PyTorch multiply float32 as TF32 or bfloat16 on `device`.

    That setting is global and belongs to the host program, so we work around it rather than change it.
    """
    library = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return device.type in ("cuda", "cpu") and library.matmul.fp32_precision not in ("none", "ieee")  # type: ignore


class _DoubleProducts(TorchFunctionMode):
    """Takes matrix products in float64, which no setting rounds. It affects only the thread that enters it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS:
            return func(*args, **kwargs or {})
        wide = (value.double() if isinstance(value, Tensor) and value.is_floating_point() else value for value in args)
        return func(*wide, **kwargs or {}).float()


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    """Turn PyTorch's errors for a full device inside the block into MemoryError."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
            # The rest of the message is advice on PyTorch's allocator, which doesn't help our users.
            cause = str(error).splitlines()[0].split(". If reserved")[0]
            raise MemoryError(cause) from error
        raise


def with_index(device: torch.device) -> torch.device:
    """Return a CUDA `device` with its index, which is that of the current GPU if it has none."""
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


class TorchMemory:
    """`kronos_kernels.api.Memory` on a PyTorch device.

    Args:
        device: any device of PyTorch.
        graphs: whether passes are replayed as CUDA graphs, if it is a CUDA device. Otherwise a replay runs the pass
            again.
    """

    def __init__(self, device: str | torch.device = "cpu", graphs: bool = False) -> None:
        self.device = torch.device(device)
        self.budget = Budget(256 << 20, 2048) if self.device.type == "cpu" else Budget(2 << 30, 8192)
        self._queue: cuda.CudaQueue | None = None
        if graphs and self.device.type == "cuda":
            self.device = with_index(self.device)
            self._queue = cuda.pooled_queue(self.device)
            self.budget = self.budget._replace(buckets=True)

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        """A context inside which PyTorch's calls go to our device and stream."""
        return self._queue.entered() if self._queue else contextlib.nullcontext()

    # Inference mode is switched off, because a tensor made inside it can't be written outside it.
    @torch.inference_mode(False)
    @memory_errors()
    def zeros(self, shape: tuple[int, ...], dtype: type) -> Tensor:
        """Return a tensor of zeros. See `Memory.zeros`."""
        with self.entered():
            return torch.zeros(shape, dtype=DTYPES[dtype], device=self.device)

    @memory_errors()
    def constant(self, values: np.ndarray) -> Tensor:
        """Return a copy of `values` on the device."""
        with self.entered():
            return torch.tensor(np.ascontiguousarray(values), device=self.device)

    def view(self, words: Tensor, dtype: type) -> Tensor:
        """Return the memory of `words`, seen as `dtype`."""
        return words.view(DTYPES[dtype])

    def write(self, array: Tensor, values: np.ndarray | Tensor) -> None:
        """Copy `values` into `array`."""
        if isinstance(values, Tensor):
            with self.entered():
                array.copy_(values)
        elif self._queue:
            self._queue.upload(array.view(-1).view(torch.int32), values.ravel().view(np.int32))
        else:
            array.copy_(torch.from_numpy(values))

    def read(self, array: Tensor) -> np.ndarray:
        """Return a copy of `array` on the host."""
        # Gathering a view on the GPU would allocate there, so all from its first element to its last is copied.
        extent = 0
        if array.numel():
            extent = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, array.stride(), strict=True))
        with self.entered():
            flat = array.as_strided((extent,), (1,)).to("cpu", copy=True)
        return flat.as_strided(array.shape, array.stride()).contiguous().numpy()

    def take(self, buffer: Tensor, slots: Tensor | None, first: Tensor, paths: int, count: int) -> Tensor:
        """Gather positions of a buffer. See `Memory.take`."""
        buffer = (buffer if slots is None else buffer[slots])[:, :paths]
        index = positions(first, count)[:, None, :, None].expand(-1, buffer.shape[1], -1, buffer.shape[3])
        return buffer.gather(2, index).expand(-1, paths, -1, -1)

    def put(self, buffer: Tensor, slots: Tensor, first: Tensor, values: Tensor) -> Tensor:
        """Scatter positions into a buffer. See `Memory.put`."""
        _, paths, count, _ = values.shape
        buffer[slots[:, None], :paths, positions(first, count)] = values.transpose(1, 2)
        return buffer

    def recorder(self) -> Recorder:
        """Return a recorder whose replays run in full float32. See `Memory.recorder`."""
        device, queue = self.device, self._queue

        def record(run: Callable[[], None]) -> Replay:
            def run_in_float32() -> None:
                # A caller's autocast or TF32 setting would silently lower the precision.
                products = _DoubleProducts() if rounds_products(device) else contextlib.nullcontext()
                with torch.no_grad(), torch.autocast(device.type, enabled=False), products, memory_errors():
                    run()

            if queue is None:
                return run_in_float32
            with memory_errors(), queue.entered():
                run_in_float32()  # A capture must not load a kernel or start cuBLAS, so the pass runs once before it.
                return cuda.QueuedReplay([queue.capture([run_in_float32])], queue)

        return record
