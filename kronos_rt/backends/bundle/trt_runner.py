"""A bundle's graphs on TensorRT. Caches stay on the GPU, and a call that recurs is replayed as one CUDA graph."""

import logging
import math
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kronos_kernels.api import Budget
from kronos_rt.backends.bundle.layout import GRAPH_FILES, Stage
from kronos_rt.backends.bundle.manifest import Manifest
from kronos_rt.backends.bundle.runner import Binding, Call, DeviceBuffer
from kronos_rt.backends.bundle.trt_builder import ALIGNMENT, fixed_capacity
from kronos_rt.backends.bundle.trt_cache import load_engines
from kronos_rt.backends.bundle.trt_library import Library
from kronos_rt.errors import BackendError

log = logging.getLogger("kronos_rt")


class _Context(NamedTuple):
    """An execution context, and the TensorRT objects that must outlive it."""

    execution: Any
    keep_alive: tuple[Any, ...]


class TensorRtRunner:
    """A `GraphRunner` on TensorRT.

    All work goes to one stream, one call at a time, so all calls can share their temporary memory.

    Args:
        folder: the bundle.
        manifest: the bundle's manifest.
        gpu_index: the number of the GPU.

    Raises:
        BackendError: if TensorRT or the GPU is missing, or an engine can't be built or loaded.
    """

    # The budget is modest, because caches always have the length of the bundle's limits, whatever a job needs.
    budget = Budget(bytes=512 << 20, rows=8192)

    def __init__(self, folder: Path, manifest: Manifest, gpu_index: int) -> None:
        self.library = Library()
        self.gpu = self.library.open_gpu(gpu_index)
        self.device = f"cuda:{gpu_index}"
        self.lock = threading.Lock()
        self._manifest = manifest
        self._runtime_caches: dict[str, Any] = {}  # the kernels that TensorRT for RTX has compiled, by graph
        self._temporaries: dict[str, tuple[int, Any]] = {}  # the size and the memory, by purpose
        engines, require = load_engines(self.library, folder, manifest, self.gpu), self.library.require
        with self.gpu.current():
            self._runtime = self.library.trt.Runtime(self.library.logger)
            self._engines = {
                graph: require(self._runtime.deserialize_cuda_engine(engine), f"load {graph} on {self.gpu.name}")
                for graph, engine in engines.items()
            }
            self.shared_contexts = {graph: self.new_context(graph, for_capture=False) for graph in engines}

    def capacity(self, stage: Stage, positions: int) -> int:
        """See `GraphRunner.capacity`. It is the length that the engine was built for, whatever `positions` is."""
        return fixed_capacity(self._manifest, stage)

    def zeros(self, size: int) -> DeviceBuffer:
        """See `GraphRunner.zeros`."""
        with self.lock, self.gpu.current():
            return self.gpu.zeros(size)

    def prepare(self, graph: str, inputs: list[Binding], outputs: list[Binding]) -> Call:
        """See `GraphRunner.prepare`."""
        return _TensorRtCall(self, graph, inputs, outputs)

    def new_context(self, graph: str, *, for_capture: bool) -> _Context:
        """Return an execution context that has no memory of its own.

        Args:
            graph: a key of STAGES.
            for_capture: whether its work will be captured as a CUDA graph.

        Raises:
            BackendError: if TensorRT can't make one.
        """
        trt, engine = self.library.trt, self._engines[graph]
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if self.library.is_rtx:
            if graph not in self._runtime_caches:
                self._runtime_caches[graph] = config.create_runtime_cache()
            config.set_runtime_cache(self._runtime_caches[graph])
            if for_capture:
                # By default, general kernels run while specialised ones compile, and the capture would keep those.
                config.dynamic_shapes_kernel_specialization_strategy = (
                    trt.DynamicShapesKernelSpecializationStrategy.EAGER
                )
        execution = self.library.require(engine.create_execution_context(config), f"make a context for {graph}")
        return _Context(execution, (config, self._runtime_caches.get(graph), engine, self._runtime))

    def temporary(self, purpose: str, size: int, allocate: Callable[[int], Any]) -> Any:
        """Return the memory that all calls share for one purpose, after growing it if need be.

        Memory that has been outgrown lasts as long as a captured call holds it.

        Args:
            purpose: any name.
            size: the least number of bytes.
            allocate: makes new memory of a given size.
        """
        if purpose not in self._temporaries or self._temporaries[purpose][0] < size:
            power_of_two = 1 << (max(size, ALIGNMENT) - 1).bit_length()
            self._temporaries[purpose] = power_of_two, allocate(power_of_two)
        return self._temporaries[purpose][1]


class _TensorRtCall:
    """A prepared call. Its first use runs on the stage's shared context.

    Its second use gets a context of its own, which a captured CUDA graph must have. Later uses replay that graph.
    """

    def __init__(self, runner: TensorRtRunner, graph: str, inputs: list[Binding], outputs: list[Binding]) -> None:
        self._runner, self._graph, self._inputs, self._outputs = runner, graph, inputs, outputs
        self._has_run = False
        self._replay: Callable[[], None] | None = None
        # The inputs from the host lie in one block, followed by the outputs, so that each direction takes one copy.
        self._offsets: dict[str, int] = {}
        self._outputs_offset = self._assign_offsets(inputs, 0)
        self._size = self._assign_offsets(outputs, self._outputs_offset)

    def _assign_offsets(self, bindings: list[Binding], offset: int) -> int:
        """Lay out all but the caches from `offset` on, and return the offset after them."""
        for binding in bindings:
            if binding.address is None:
                self._offsets[binding.name] = offset
                offset += math.ceil(math.prod(binding.shape) * binding.dtype.itemsize / ALIGNMENT) * ALIGNMENT
        return offset

    def __call__(self, values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        runner, gpu = self._runner, self._runner.gpu
        with runner.lock, gpu.current():
            will_capture = self._has_run and self._replay is None
            if will_capture:
                self._bind(runner.new_context(self._graph, for_capture=True))
            elif not self._has_run:
                self._bind(runner.shared_contexts[self._graph])
            for name, array in self._host_inputs.items():
                array[...] = values[name]
            try:
                (self._replay or self._enqueue)()
            finally:
                gpu.wait()  # We wait even when interrupted, since the next call uses the same memory.
            results = [array.copy() for array in self._host_outputs.values()]
            if will_capture:
                self._capture()  # TensorRT asks for a plain run at these shapes before a capture.
            self._has_run = True
            return results

    def _bind(self, context: _Context) -> None:
        runner, gpu, require = self._runner, self._runner.gpu, self._runner.library.require
        self._context, execution = context, context.execution
        self._host = runner.temporary("host", self._size, gpu.pinned)
        self._device = runner.temporary("device", self._size, gpu.zeros)
        for name, _, shape, _ in self._inputs:
            require(execution.set_input_shape(name, shape), f"take {name} of shape {shape} in {self._graph}")
        for name, _, _, address in (*self._inputs, *self._outputs):
            if address is None:
                address = self._device.address + self._offsets[name]
            require(execution.set_tensor_address(name, address), f"bind {name} in {self._graph}")
        size = execution.update_device_memory_size_for_shapes()
        self._activations = runner.temporary("activations", size, gpu.zeros)
        execution.set_device_memory(self._activations.address, size)
        self._host_inputs, self._host_outputs = self._host_views(self._inputs), self._host_views(self._outputs)

    def _host_views(self, bindings: list[Binding]) -> dict[str, np.ndarray]:
        return {
            name: np.ndarray(shape, dtype, self._host, self._offsets[name])
            for name, dtype, shape, address in bindings
            if address is None
        }

    def _enqueue(self) -> None:
        gpu, require = self._runner.gpu, self._runner.library.require
        host, device, offset = self._host.ctypes.data, self._device.address, self._outputs_offset
        gpu.copy(device, host, offset)
        require(self._context.execution.execute_async_v3(gpu.stream), f"run {GRAPH_FILES[self._graph]}")
        gpu.copy(host + offset, device + offset, self._size - offset)

    def _capture(self) -> None:
        gpu = self._runner.gpu
        try:
            if self._runner.library.is_rtx and not self._context.execution.is_stream_capturable(gpu.stream):
                raise BackendError("TensorRT for RTX can't capture this engine")
            self._replay = gpu.capture(self._enqueue)
        except BackendError as error:
            log.warning("%s runs without a CUDA graph: %s", GRAPH_FILES[self._graph], error)
            self._replay = self._enqueue
