"""Token buffers and inputs as NumPy arrays on the host. They are small, so only the caches stay on the device."""

import numpy as np

from kronos_kernels.api import Budget, Recorder


class HostMemory:
    """`Memory` for a bundle's stages.

    Args:
        budget: how much work the runner takes at once.
        device: where the graphs run.
    """

    def __init__(self, budget: Budget, device: str) -> None:
        self.budget, self.device = budget, device

    def zeros(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """See `Memory.zeros`."""
        return np.zeros(shape, dtype)

    def constant(self, values: np.ndarray) -> np.ndarray:
        """See `Memory.constant`."""
        return values.copy()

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
        taken = np.empty((len(first), paths, count, buffer.shape[3]), buffer.dtype)
        for row, begin in enumerate(first.tolist()):
            taken[row] = buffer[row if slots is None else slots[row], :paths, begin : begin + count]
        return taken

    def put(self, buffer: np.ndarray, slots: np.ndarray, first: np.ndarray, values: np.ndarray) -> np.ndarray:
        """See `Memory.put`."""
        _, paths, count, _ = values.shape
        for row, begin in enumerate(first.tolist()):
            buffer[slots[row], :paths, begin : begin + count] = values[row]
        return buffer

    def recorder(self) -> Recorder:
        """See `Memory.recorder`. A pass calls only one or two graphs, so it is simply run again."""
        return lambda run: run
