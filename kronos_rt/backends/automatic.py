"""What backend "auto" does on a machine with an NVIDIA driver: "triton", or else "torch", or else "cpu"."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kronos_rt.backends import gpu
from kronos_rt.engine.compare import random_window
from kronos_rt.engine.core import Engine
from kronos_rt.engine.job import Sampling
from kronos_rt.errors import BackendError
from kronos_rt.model.checkpoint import Checkpoint

# The forecast that is timed has the default number of paths. It is short, so that a slow CPU adds little to a load.
_TIMED_LOOKBACK, _TIMED_HORIZON, _TIMED_PATHS, _TIMED_RUNS = 128, 8, 32, 2


class BackendChoice(NamedTuple):
    """An `engine`, and the `causes` for which each better backend was passed over."""

    engine: Engine
    causes: list[str]


def open_best(checkpoint: Checkpoint, device: str, precision: str, open_cpu: Callable[[str], Engine]) -> BackendChoice:
    """Open the first backend that works.

    Args:
        checkpoint: the weights.
        device: "auto" or a device of PyTorch. Only "auto" may end on the CPU.
        precision: that of the first choice. The backends that stand in for it use float32.
        open_cpu: it opens backend "cpu" in a given precision.

    Raises:
        OptionError: for an unknown device, or a precision that the first choice lacks.
        BackendError: if no backend works on a device that was named.
    """
    chosen = gpu.torch_device(device)
    if chosen.type != "cuda":
        return BackendChoice(gpu.open_torch(checkpoint, device, precision), [])
    if device == "auto":
        if precision not in gpu.TRITON_PRECISIONS:
            return BackendChoice(open_cpu(precision), [])
        if obstacle := gpu.cuda_obstacle(chosen):
            if obstacle == gpu.NO_GPU:  # A driver with no GPU behind it is usual in containers, and is no fault.
                return BackendChoice(open_cpu(precision), [])
            return BackendChoice(open_cpu("float32"), [obstacle])

    # Only the text of each error is kept, since its traceback would keep the failed engine's memory on the GPU.
    try:
        return BackendChoice(gpu.open_triton(checkpoint, device, precision), [])
    except BackendError as error:
        causes = [str(error)]
    try:
        on_gpu = gpu.open_torch(checkpoint, device, "float32")
        if device != "auto":
            return BackendChoice(on_gpu, causes)
        gpu_seconds = forecast_seconds(on_gpu)
    except BackendError as error:
        if device != "auto":
            raise
        return BackendChoice(open_cpu("float32"), [*causes, str(error)])

    on_cpu = open_cpu("float32")
    cpu_seconds = forecast_seconds(on_cpu)
    if gpu_seconds <= cpu_seconds:
        return BackendChoice(on_gpu, causes)
    slower = f"backend 'torch' took {gpu_seconds * 1e3:.1f} ms for a forecast, and the CPU {cpu_seconds * 1e3:.1f} ms"
    return BackendChoice(on_cpu, [*causes, slower])


def forecast_seconds(engine: Engine) -> float:
    """Return the shortest time that `engine` takes for a short forecast. The first run records it, and is not timed."""
    horizon = min(_TIMED_HORIZON, max(engine.context // 2, 1))
    window = random_window(min(_TIMED_LOOKBACK, max(engine.context - horizon, 1)), horizon)
    uniforms = np.full((1, _TIMED_PATHS, horizon, 2), 0.5, np.float32)
    times = []
    for _ in range(1 + _TIMED_RUNS):
        started = time.perf_counter()
        engine.forecast([window], uniforms, Sampling())
        times.append(time.perf_counter() - started)
    engine.pool.clear()
    return min(times[1:])
