"""The GPUs that the kernels are compiled for, and a way to change PyTorch's settings as a host program might."""

import contextlib
from typing import NamedTuple


class GpuLimits(NamedTuple):
    multiprocessors: int
    shared_memory: int  # bytes for one program


# An A100, an RTX 4090, an H100, a B200, a B300 and an RTX 5090.
GPUS = {
    80: GpuLimits(108, 163 << 10),
    89: GpuLimits(128, 99 << 10),
    90: GpuLimits(132, 227 << 10),
    100: GpuLimits(148, 227 << 10),
    103: GpuLimits(160, 227 << 10),
    120: GpuLimits(170, 99 << 10),
}


@contextlib.contextmanager
def host_setting(matmul, name, value):
    """Change a global precision setting inside the block. PyTorch has an old and a new name, and both are restored."""
    before = getattr(matmul, name), matmul.fp32_precision
    setattr(matmul, name, value)
    try:
        yield
    finally:
        setattr(matmul, name, before[0])
        matmul.fp32_precision = before[1]
