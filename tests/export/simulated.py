"""A stand-in for a GPU, so that the TensorRT runner's logic can be run without one.

Device memory is the host's, a stream is a list of work that runs only when it is waited for, and an engine is the very
graph that TensorRT would build, on ONNX Runtime. It asserts the rules of NVIDIA's documentation. CUDA's real bindings
see every call first, which checks its arguments; `test_tensorrt.py` compares the rest with TensorRT's.
"""

import ctypes
import threading
from types import SimpleNamespace

import numpy as np

from kronos_rt.backends.bundle.layout import SUFFIX, UPDATED
from kronos_rt.backends.bundle.ort import import_onnxruntime
from kronos_rt.backends.bundle.trt_builder import profile


class Cuda:
    def __init__(self, real):
        self.real, self.blocks, self.launches = real, {}, 0
        self.capability, self.contexts, self._thread = (8, 9), set(), threading.local()
        self.queue, self.captured, self.graphs = [], None, {}

    def __getattr__(self, name):
        real = getattr(self.real, name)
        if not hasattr(Cuda, f"_{name}"):
            assert isinstance(real, type | int), f"{name} is not simulated"
            return real

        def call(*arguments):
            if name != "cudaGetDeviceCount" and not self.stack:
                self.contexts.add(0)  # With no current context, the runtime creates one on the first GPU.
            results = len(real(*arguments))  # With no driver, the real function only parses its arguments.
            return (self.real.cudaError_t.cudaSuccess, getattr(self, f"_{name}")(*arguments))[:results]

        return call

    @property
    def stack(self):
        """This thread's current contexts. A context is the number of its GPU."""
        return vars(self._thread).setdefault("stack", [])

    def driver(self, real):
        """A stand-in for the driver's bindings, whose real functions can't be called without a driver."""
        ok = real.CUresult.CUDA_SUCCESS
        functions = {
            "cuDeviceGet": lambda index: (ok, index),
            "cuDevicePrimaryCtxRetain": lambda device: (ok, self.contexts.add(device) or device),
            "cuCtxPushCurrent": lambda context: (self.stack.append(context) or ok,),
            "cuCtxPopCurrent": lambda: (ok, self.stack.pop()),
        }
        assert all(hasattr(real, name) for name in functions)
        return SimpleNamespace(CUresult=real.CUresult, **functions)

    def enqueue(self, work):
        (self.queue if self.captured is None else self.captured).append(work)

    def check(self, address, size):
        assert address % 256 == 0
        assert any(start <= address and address + size <= start + len(block) for start, block in self.blocks.items())

    def _cudaGetDeviceCount(self):
        return 2

    def _cudaGetDeviceProperties(self, index):
        return SimpleNamespace(name=b"Simulated\0\0", major=self.capability[0], minor=self.capability[1])

    def _cudaStreamCreateWithFlags(self, flags):
        return 1

    def _cudaMalloc(self, size):
        assert self.captured is None
        block = np.full(size + 256, 255, np.uint8)  # These bytes read as NaN until they are written.
        block = block[-block.ctypes.data % 256 :][:size]
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def _cudaFree(self, address):
        self._cudaStreamSynchronize(1)
        del self.blocks[address]

    _cudaMallocHost, _cudaFreeHost = _cudaMalloc, _cudaFree

    def _cudaMemsetAsync(self, address, value, size, stream):
        self.enqueue(lambda: ctypes.memset(address, value, size))

    def _cudaMemcpyAsync(self, target, source, size, kind, stream):
        self.enqueue(lambda: (self.check(target, size), self.check(source, size), ctypes.memmove(target, source, size)))

    def _cudaStreamSynchronize(self, stream):
        while self.queue:
            self.queue.pop(0)()

    def _cudaStreamBeginCapture(self, stream, mode):
        self.captured = []

    def _cudaStreamEndCapture(self, stream):
        work, self.captured = self.captured, None
        self.graphs[id(work)] = work
        return id(work)

    def _cudaGraphInstantiate(self, graph, flags):
        return graph

    def _cudaGraphLaunch(self, graph, stream):
        self.queue += self.graphs[graph]
        self.launches += 1

    def _cudaGraphExecDestroy(self, graph):
        del self.graphs[graph]

    def _cudaGraphDestroy(self, handle):
        pass

    _cudaStreamDestroy = _cudaGraphDestroy


class Runtime:
    def __init__(self, cuda, folder, manifest):
        self._cuda, self._folder, self._manifest = cuda, folder, manifest

    def deserialize_cuda_engine(self, serialized_engine):
        ort = import_onnxruntime()
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self._folder))
        return ICudaEngine(self._cuda, ort.InferenceSession(serialized_engine, options), self._manifest)


class ICudaEngine:
    def __init__(self, cuda, session, manifest):
        self._parts = cuda, session, manifest, session.get_modelmeta().graph_name

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config):
        assert runtime_config._strategy.name == "USER_MANAGED"
        return IExecutionContext(*self._parts)


class IRuntimeConfig:
    __slots__ = ("_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return object()

    def set_runtime_cache(self, cache):
        return True


class IExecutionContext:
    def __init__(self, cuda, session, manifest, graph):
        self._cuda, self._session = cuda, session
        self._signature, self._profile = manifest.signature(graph), profile(manifest, graph)
        self._shapes, self._addresses, self._memory, self._has_run, self._captured = {}, {}, None, False, False

    def _change(self):
        assert not self._captured, "a captured context must stay as it is"
        self._has_run = False

    def set_input_shape(self, name, shape):
        self._change()
        self._shapes[name] = shape
        least, _, most = map(self._signature.inputs[name].resolve, self._profile)
        return all(low <= length <= high for low, length, high in zip(least, shape, most, strict=True))

    def set_tensor_address(self, name, memory):
        self._change()
        self._addresses[name] = memory
        return name in self._signature.inputs | self._signature.outputs

    def update_device_memory_size_for_shapes(self):
        return sum(int(np.prod(self._shapes[name])) for name in self._signature.inputs)

    def set_device_memory(self, memory, size):
        self._change()
        self._memory = memory, size

    def is_stream_capturable(self, stream):
        return True

    def execute_async_v3(self, stream_handle):
        cuda, shapes, addresses, memory = self._cuda, dict(self._shapes), dict(self._addresses), self._memory
        assert memory[1] >= self.update_device_memory_size_for_shapes()
        assert self._has_run or cuda.captured is None, "new shapes must be run once before they are captured"
        self._has_run, self._captured = True, cuda.captured is not None

        def array(name, dtype, shape):
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            cuda.check(addresses[name], size)
            return np.frombuffer((ctypes.c_uint8 * size).from_address(addresses[name]), dtype).reshape(shape)

        def work():
            cuda.check(*memory)
            inputs = {name: array(name, tensor.dtype, shapes[name]) for name, tensor in self._signature.inputs.items()}
            names = list(self._signature.outputs)
            for name, result in zip(names, self._session.run(names, inputs), strict=True):
                assert addresses[name] == addresses[name.replace(UPDATED, SUFFIX)]
                array(name, result.dtype, result.shape)[...] = result

        cuda.enqueue(work)
        return True
