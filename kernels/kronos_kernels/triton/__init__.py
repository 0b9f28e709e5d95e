"""The operations as Triton kernels, replayed as CUDA graphs."""

from kronos_kernels.triton.fusion import TritonKernels
from kronos_kernels.triton.launch import INTERPRETED
from kronos_kernels.triton.tiling import GpuInfo

__all__ = ["INTERPRETED", "GpuInfo", "TritonKernels"]
