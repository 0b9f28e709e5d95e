"""A bundle's graphs on TensorRT. Caches stay on the GPU, and a call that recurs is replayed as one CUDA graph."""

import logging
import math
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kronos_kernels.api import Budget
from kronos_rt.backends.bundle.cuda import Gpu
from kronos_rt.backends.bundle.layout import GRAPH_FILES, Stage
from kronos_rt.backends.bundle.manifest import Manifest
from kronos_rt.backends.bundle.stages import Buffer, Call, Placed
from kronos_rt.backends.bundle.trt_builder import ALIGNMENT, Library, fixed_capacity, load_engines
from kronos_rt.errors import BackendError

log = logging.getLogger("kronos_rt")


class TensorRtRunner:
    """All work goes to one stream, one call at a time, so all calls can share their temporary memory."""

    budget = Budget(512 << 20, 8192)  # modest, because caches have the limits' length whatever a job needs

    def __init__(self, folder: Path, manifest: Manifest, index: int) -> None:
        self.library, self.gpu, self.lock, self._manifest = Library(), Gpu(index), threading.Lock(), manifest
        self.device = f"cuda:{index}"
        engines, require = load_engines(self.library, folder, manifest, self.gpu), self.library.require
        with self.gpu.current():
            self._runtime = self.library.trt.Runtime(self.library.logger)
            self._engines = {
                graph: require(self._runtime.deserialize_cuda_engine(engine), f"load {graph} on {self.gpu.name}")
                for graph, engine in engines.items()
            }
            self._compiled: dict[str, Any] = {}
            self.prefix_length = {graph: self.context(graph, to_capture=False) for graph in engines}
        self._blocks: dict[str, tuple[int, Any]] = {}

    def capacity(self, stage: Stage, positions: int) -> int:
        return fixed_capacity(self._manifest, stage)

    def zeros(self, size: int) -> Buffer:
        with self.lock, self.gpu.current():
            return self.gpu.zeros(size)

    def prepare(self, graph: str, inputs: list[Placed], outputs: list[Placed]) -> Call:
        return _Call(self, graph, inputs, outputs)

    def context(self, graph: str, to_capture: bool) -> tuple[Any, ...]:
        """An execution context without memory of its own, then what must outlive it."""
        trt, engine = self.library.trt, self._engines[graph]
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if self.library.is_rtx:
            if graph not in self._compiled:
                self._compiled[graph] = config.create_runtime_cache()
            config.set_runtime_cache(self._compiled[graph])
            if to_capture:  # or the graph would keep the general kernels that stand in while better ones compile
                config.dynamic_shapes_kernel_specialization_strategy = (
                    trt.DynamicShapesKernelSpecializationStrategy.EAGER
                )
        context = self.library.require(engine.create_execution_context(config), f"make a context for {graph}")
        return context, config, self._compiled.get(graph), engine, self._runtime

    def block(self, use: str, size: int, allocate: Callable[[int], Any]) -> Any:
        """Temporary memory. An outgrown block lasts as long as a captured call holds it."""
        if use not in self._blocks or self._blocks[use][0] < size:
            size = 1 << (max(size, ALIGNMENT) - 1).bit_length()
            self._blocks[use] = size, allocate(size)
        return self._blocks[use][1]


class _Call:
    """The first use runs on the stage's shared context. The second gets its own, as a captured graph must have."""

    def __init__(self, runner: TensorRtRunner, graph: str, inputs: list[Placed], outputs: list[Placed]) -> None:
        self._runner, self._graph, self._inputs, self._outputs = runner, graph, inputs, outputs
        self._uses = 0
        self._replay: Callable[[], None] | None = None
        # The host's inputs, then its outputs, lie in one block, so that each way takes one copy.
        self._offsets, self._size = {}, 0
        for side in (inputs, outputs):
            self._first_output = self._size
            for tensor in side:
                if tensor.address is None:
                    self._offsets[tensor.name] = self._size
                    self._size += -(-math.prod(tensor.shape) * tensor.dtype.itemsize // ALIGNMENT) * ALIGNMENT

    def __call__(self, values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        runner, gpu = self._runner, self._runner.gpu
        with runner.lock, gpu.current():
            fresh = self._replay is None
            if fresh:
                self._bind(runner.context(self._graph, True) if self._uses else runner.prefix_length[self._graph])
            for name, field in self._fed:
                field[...] = values[name]
            try:
                (self._replay or self._enqueue)()
            finally:  # even when interrupted, since the next call takes the same memory
                gpu.wait()
            results = [field.copy() for _, field in self._fetched]
            if fresh and self._uses:
                self._capture()  # after a plain run at these shapes, as TensorRT asks
            self._uses += 1
            return results

    def _bind(self, context: tuple[Any, ...]) -> None:
        runner, gpu, require = self._runner, self._runner.gpu, self._runner.library.require
        self._context, self._alive = context[0], context
        self._host = runner.block("host", self._size, gpu.pinned)
        self._device = runner.block("device", self._size, gpu.zeros)
        for name, _, shape, _ in self._inputs:
            require(self._context.set_input_shape(name, shape), f"take {name} of shape {shape} in {self._graph}")
        for name, _, _, address in (*self._inputs, *self._outputs):
            address = self._device.address + self._offsets[name] if address is None else address
            require(self._context.set_tensor_address(name, address), f"place {name} in {self._graph}")
        size = self._context.update_device_memory_size_for_shapes()
        self._activations = runner.block("activations", size, gpu.zeros)
        self._context.set_device_memory(self._activations.address, size)
        self._fed, self._fetched = (
            [
                (name, np.ndarray(shape, dtype, self._host, self._offsets[name]))
                for name, dtype, shape, address in side
                if address is None
            ]
            for side in (self._inputs, self._outputs)
        )

    def _enqueue(self) -> None:
        gpu, host, device, split = self._runner.gpu, self._host.ctypes.data, self._device.address, self._first_output
        gpu.copy(device, host, split)
        self._runner.library.require(self._context.execute_async_v3(gpu.stream), f"run {GRAPH_FILES[self._graph]}")
        gpu.copy(host + split, device + split, self._size - split)

    def _capture(self) -> None:
        gpu = self._runner.gpu
        try:
            if self._runner.library.is_rtx and not self._context.is_stream_capturable(gpu.stream):
                raise BackendError("TensorRT for RTX can't capture this engine")
            self._replay = gpu.capture(self._enqueue)
        except BackendError as error:
            log.warning("%s runs without a CUDA graph: %s", GRAPH_FILES[self._graph], error)
            self._replay = self._enqueue
