"""The interface to what runs a bundle's stage graphs. ONNX Runtime and TensorRT each have an implementation."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from kronos_kernels.api import Budget
from kronos_rt.backends.bundle.layout import Stage

# A graph that is bound to its caches. It takes the other inputs by name, and returns the other outputs as new arrays.
Call = Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]


class DeviceBuffer(NamedTuple):
    """Memory on the device, at `address`. It is freed when `owner` is dropped."""

    address: int
    owner: Any


class Binding(NamedTuple):
    """A graph's input or output in one call.

    Only a cache has an `address`. Anything else is copied from or to the host at each call.
    """

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    address: int | None


class GraphRunner(Protocol):
    """Runs the stage graphs. Many threads may use one runner, but only one thread at a time uses each of its calls.

    Attributes:
        budget: how much work the engine should give it at once.
        device: "cpu" or "cuda:N".
    """

    budget: Budget
    device: str

    def capacity(self, stage: Stage, positions: int) -> int:
        """Return the length that a cache of this `stage` needs in order to hold so many `positions`."""

    def zeros(self, size: int) -> DeviceBuffer:
        """Return `size` bytes of zeros on the device, or raise a BackendError if it has no memory for them."""

    def prepare(self, graph: str, inputs: list[Binding], outputs: list[Binding]) -> Call:
        """Bind a graph to its shapes and caches.

        Args:
            graph: a key of STAGES.
            inputs: all of the graph's inputs.
            outputs: all of its outputs.

        Returns:
            A function that runs the graph, and raises a BackendError if that fails.
        """
