"""Tapes and inputs as NumPy arrays on the host. They are small: only a bundle's caches need stay on a device."""

import numpy as np

from kronos_kernels.api import Budget, Recorder


class HostMemory:
    def __init__(self, budget: Budget, device: str) -> None:
        self.budget, self.device = budget, device  # where the graphs run

    def zeros(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        return np.zeros(shape, dtype)

    def constant(self, values: np.ndarray) -> np.ndarray:
        return values.copy()

    def view(self, words: np.ndarray, dtype: type) -> np.ndarray:
        return words.view(dtype)

    def write(self, array: np.ndarray, values: np.ndarray) -> None:
        array[...] = values

    def read(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def take(
        self, buffer: np.ndarray, slots: np.ndarray | None, first: np.ndarray, paths: int, count: int
    ) -> np.ndarray:
        taken = np.empty((len(first), paths, count, buffer.shape[3]), buffer.dtype)
        for row, begin in enumerate(first.tolist()):
            taken[row] = buffer[row if slots is None else slots[row], :paths, begin : begin + count]
        return taken

    def put(self, buffer: np.ndarray, slots: np.ndarray, first: np.ndarray, values: np.ndarray) -> np.ndarray:
        _, paths, count, _ = values.shape
        for row, begin in enumerate(first.tolist()):
            buffer[slots[row], :paths, begin : begin + count] = values[row]
        return buffer

    def recorder(self) -> Recorder:
        return lambda run: run  # a pass is one or two graphs, which are recordings already
