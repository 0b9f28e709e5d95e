"""The operations in plain PyTorch, on any device: the other kernel sets' oracle, and what export traces."""

from kronos_kernels.reference.memory import TorchMemory
from kronos_kernels.reference.operations import ReferenceKernels

__all__ = ["ReferenceKernels", "TorchMemory"]
