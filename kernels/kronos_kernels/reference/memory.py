"""Arrays as PyTorch tensors."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kronos_kernels.api import Budget, Recorder, Replay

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


class TorchMemory:
    """`kronos_kernels.api.Memory` on a PyTorch `device`. It records nothing: a replay runs the pass again."""

    def __init__(self, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)
        self.budget = Budget(256 << 20, 2048) if self.device.type == "cpu" else Budget(2 << 30, 8192)

    # Inference mode is switched off, because a tensor made inside it can't be written outside it.
    @torch.inference_mode(False)
    @memory_errors()
    def zeros(self, shape: tuple[int, ...], dtype: type) -> Tensor:
        """Return a tensor of zeros. See `Memory.zeros`."""
        return torch.zeros(shape, dtype=DTYPES[dtype], device=self.device)

    @memory_errors()
    def constant(self, values: np.ndarray) -> Tensor:
        """Return a copy of `values` on the device."""
        return torch.tensor(np.ascontiguousarray(values), device=self.device)

    def view(self, words: Tensor, dtype: type) -> Tensor:
        """Return the memory of `words`, seen as `dtype`."""
        return words.view(DTYPES[dtype])

    def write(self, array: Tensor, values: np.ndarray) -> None:
        """Copy `values` into `array`."""
        array.copy_(torch.from_numpy(values))

    @memory_errors()
    def read(self, array: Tensor) -> np.ndarray:
        """Return a copy of `array` on the host."""
        return array.to("cpu", copy=True).numpy()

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

        def record(run: Callable[[], None]) -> Replay:
            def replay() -> None:
                # A caller's autocast or TF32 setting would silently lower the precision.
                products = _DoubleProducts() if rounds_products(self.device) else contextlib.nullcontext()
                with torch.no_grad(), torch.autocast(self.device.type, enabled=False), products, memory_errors():
                    run()

            return replay

        return record
