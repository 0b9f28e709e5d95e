"""Choosing a backend and a device, and opening an engine on them. Each backend's libraries load only when chosen."""

import contextlib
import ctypes
import os
import sys
from dataclasses import replace
from numbers import Integral
from pathlib import Path

from kronos_kernels.api import Kernels
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.errors import BackendError, OptionError
from kronos_rt.model.checkpoint import Checkpoint, check_context, load_checkpoint
from kronos_rt.model.sources import Source, local_folder

BACKENDS = ("auto", "cpu", "torch", "triton", "onnx", "tensorrt")
PRECISIONS = {"cpu": ("float32", "int16", "int8"), "torch": ("float32",)}
BUNDLE_MANIFEST = "bundle.json"
MAX_THREADS = 256
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_DEFAULT_THREADS = 16  # at most: a step is cut into some 60 calls, and all threads meet after each


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Threads that spin past a container's CPU quota get the whole process throttled.
    with contextlib.suppress(OSError, ValueError):  # there is no such file, or its quota is "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, max(quota // period, 1))
    return min(cores, _DEFAULT_THREADS)


def open_engine(
    model: Source | Checkpoint,
    tokenizer: Source | None = None,
    *,
    backend: str = "auto",
    device: str = "auto",
    precision: str = "float32",
    max_context: int | None = None,
    threads: int | None = None,
    revision: str | None = None,
) -> Engine:
    if backend not in BACKENDS:
        raise OptionError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if threads is not None and not (isinstance(threads, Integral) and 1 <= threads <= MAX_THREADS):
        raise OptionError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    check_context(max_context)
    device, threads = str(device), int(threads or default_threads())
    folder = None if isinstance(model, Checkpoint) else local_folder(model)
    if folder and (folder / BUNDLE_MANIFEST).exists():
        if tokenizer is not None or revision is not None:
            raise OptionError(f"{folder} is an exported bundle, which takes no tokenizer or revision")
        from kronos_rt.backends.bundle import open_bundle

        return open_bundle(folder, backend, device, precision, max_context, threads)
    if backend in ("onnx", "tensorrt"):
        raise OptionError(f"backend {backend!r} runs an exported bundle: make one with `kronos-rt export`")
    if isinstance(model, Checkpoint):
        checkpoint = replace(model, context=max_context or model.context)
    else:
        checkpoint = load_checkpoint(model, tokenizer, revision=revision, max_context=max_context)
    if backend == "auto":
        backend = _default_backend(device)
    if backend == "triton":
        from kronos_rt.backends.gpu import open_triton

        return open_triton(checkpoint, device, precision)
    if precision not in PRECISIONS[backend]:
        choices = " or ".join(PRECISIONS[backend])
        raise OptionError(f"precision must be {choices} on backend {backend!r}, not {precision!r}")
    return Engine(Forward(checkpoint, _kernels(backend, device, precision, threads)), backend)


def _default_backend(device: str) -> str:
    if device == "cpu" or (device == "auto" and not _has_nvidia_driver()):
        return "cpu"
    from kronos_rt.backends.gpu import default_backend

    return default_backend(device)


def _has_nvidia_driver() -> bool:
    """Asked before torch is, since importing that takes seconds and 500 MB."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _kernels(backend: str, device: str, precision: str, threads: int) -> Kernels:
    if backend == "cpu":
        if device not in ("auto", "cpu"):
            raise OptionError(f"backend 'cpu' can't run on device {device!r}")
        from kronos_kernels.cpu import CpuKernels

        return CpuKernels(threads, precision)

    import torch

    from kronos_kernels.reference import ReferenceKernels

    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise BackendError(f"PyTorch can't use device {device!r}: {str(error).splitlines()[0]}") from error
    return ReferenceKernels(device)
