"""The operations in Numba with explicit vectors. Each sum has one fixed order, so results never depend on the batch."""

from kronos_kernels.cpu.operations import CpuKernels

__all__ = ["CpuKernels"]
