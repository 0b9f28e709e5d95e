"""Stand-ins for torch.cuda that keep CUDA's rules of order, so that the code for a GPU runs on the CPU.

A stream is lazy: it does nothing until the host waits for it, so a buffer that is reused too soon gives wrong results.
Each stand-in checks its arguments against the signature of what it replaces.
"""

import contextlib
import inspect
import threading
from collections import Counter, deque
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kronos_kernels.reference import ReferenceKernels, cuda
from kronos_kernels.triton import GpuInfo, TritonKernels
from kronos_kernels.triton.launch import Launch

_SIGNATURES = {
    name: inspect.signature(function)
    for name, function in {
        "stream": torch.cuda.Stream.__new__,
        "begin": torch.cuda.CUDAGraph.capture_begin,
        "record": torch.cuda.Event.record,
        "device": torch.cuda.device,
        "current": torch.cuda.current_stream,
    }.items()
}


class Stream:
    def __init__(self, *arguments, **options):
        _SIGNATURES["stream"].bind(None, *arguments, **options)
        self.waiting, self.graph, self.lock = deque(), None, threading.RLock()

    def add(self, work):
        (self.graph.work if self.graph else self.waiting).append(work)

    def drain(self, until=lambda: False):
        assert not self.graph, "waited during a capture"
        with self.lock:
            while self.waiting and not until():
                self.waiting.popleft()()


class Operators(TorchDispatchMode):
    """Captures PyTorch's operators as CUDA would: none runs now, and each is replayed on the same memory."""

    def __init__(self, work):
        super().__init__()
        self.work = work

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_mask = "index" in str(func) and any(getattr(one, "dtype", None) == torch.bool for one in tree_leaves(args))
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        assert not is_mask and (not waits or func is torch.ops.aten.index.Tensor), f"{func} waits for the device"
        assert func is not torch.ops.aten.lift_fresh.default, "a tensor would be copied from the host"
        if func._schema.is_mutable:
            self.work.append(lambda: func(*args, **kwargs))
            return args[0]
        results = func(*args, **kwargs)
        if not func.is_view:
            self.work.append(lambda: list(map(Tensor.copy_, tree_leaves(results), tree_leaves(func(*args, **kwargs)))))
        return results


class FakeCuda:
    """A stand-in for one GPU. run(launch) is called when a launch's turn comes, and `counts` tallies what happened."""

    def __init__(self, run):
        self.counts, self.default, self._local, self._run = Counter(), Stream(), threading.local(), run
        self.loaded, self.pools, self.graphs_alive = set(), set(), 0

    @property
    def current(self):
        return getattr(self._local, "stream", self.default)

    def _add(self, kind, work):
        assert self.current is not self.default, f"a {kind} went to the caller's stream"
        self.counts[kind] += 1
        self.current.add(work)

    @contextlib.contextmanager
    def installed(self):
        fake = self

        class Event:
            done, stream = True, None

            def record(self, *arguments):
                self.done, self.stream = False, _SIGNATURES["record"].bind(self, *arguments).arguments["stream"]
                self.stream.add(lambda: setattr(self, "done", True))

            def synchronize(self):
                if self.stream:
                    fake.counts["event wait"] += 1
                    self.stream.drain(lambda: self.done)

        class Graph:
            def __init__(self):
                fake.graphs_alive += 1

            def capture_begin(self, **options):
                assert _SIGNATURES["begin"].bind(self, **options).arguments["capture_error_mode"] == "thread_local"
                assert fake.current is not fake.default and not fake.current.graph and not fake.current.waiting
                fake.counts["capture"] += 1
                self.work, fake.current.graph = [], self
                self.shared_pool = options["pool"] or object()
                fake.pools.add(self.shared_pool)
                self.operators = Operators(self.work).__enter__()

            def pool(self):
                return self.shared_pool

            def capture_end(self):
                assert fake.current.graph is self
                self.operators.__exit__(None, None, None)
                fake.current.graph = None

            def replay(self):
                work = self.work
                fake._add("replay", lambda: [each() for each in work])

            def __del__(self):
                fake.graphs_alive -= 1
                fake.counts["graph destroyed in a capture"] += bool(fake.current.graph)

        def launch(step):
            assert not fake.current.graph or id(step) in fake.loaded, "a kernel would compile inside a capture"
            fake.loaded.add(id(step))
            fake._add("launch", lambda: fake._run(step))

        def device(*arguments):
            _SIGNATURES["device"].bind(*arguments)
            return contextlib.nullcontext()

        def current_stream(*arguments):
            _SIGNATURES["current"].bind(*arguments)
            return fake.current

        def set_stream(stream):
            fake._local.stream = stream

        replaced = {"device": device, "current_stream": current_stream, "set_stream": set_stream}
        with (
            mock.patch.multiple(torch.cuda, Stream=Stream, Event=Event, CUDAGraph=Graph, **replaced),
            mock.patch.object(Launch, "__call__", launch),
            mock.patch.object(cuda, "_capture_stream", lambda index, stream=Stream(): stream),  # noqa: B008
        ):
            yield self

    def kernels(self, gpu=None):
        """TritonKernels as on a GPU, with its arrays on the CPU."""
        return self._on_gpu(TritonKernels("cpu", gpu=gpu or GpuInfo(0, 1)), pooled=False)

    def torch_kernels(self):
        """The same for backend "torch". Its graphs really compute."""
        return self._on_gpu(ReferenceKernels("cpu"), pooled=True)

    def _on_gpu(self, kernels, pooled):
        fake = self

        class Calls(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                kwargs = dict(kwargs or {})
                kwargs.pop("pin_memory", None)
                if func is Tensor.copy_:
                    is_upload = args[1].untyped_storage().data_ptr() == kernels._queue._staging.data_ptr()
                    assert kwargs == ({"non_blocking": True} if is_upload else {})
                    target, source = args[0].numpy(), args[1].numpy()
                    return fake._add("upload" if is_upload else "copy", lambda: np.copyto(target, source))
                if func is torch.mm:
                    return fake._add("blas", lambda: func(*args, **kwargs))
                if func is Tensor.to:
                    fake.counts["read"] += 1
                # PyTorch's operators run at once here, so all that is before them in the stream must have run.
                if func is Tensor.to or (pooled and not fake.current.graph):
                    with torch._C.DisableTorchFunction():
                        fake.current.drain()
                if func in (torch.zeros, torch.tensor):
                    assert fake.current is not fake.default and not fake.current.graph
                    fake.counts["allocation"] += 1
                return func(*args, **kwargs)

        class Queue(cuda.CudaQueue):
            depth = threading.local()

            @contextlib.contextmanager
            def entered(self):
                outermost = not getattr(self.depth, "inside", False)
                self.depth.inside = True
                try:
                    with super().entered(), Calls() if outermost else contextlib.nullcontext():
                        yield
                finally:
                    self.depth.inside = not outermost

        kernels._queue, kernels.budget = Queue(torch.device("cuda", 0), pooled), kernels.budget._replace(buckets=True)
        return kernels
