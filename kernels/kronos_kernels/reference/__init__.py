"""The operations in plain PyTorch, on any device. The other kernel sets are checked against these."""

from kronos_kernels.reference.memory import TorchMemory
from kronos_kernels.reference.operations import ReferenceKernels

__all__ = ["ReferenceKernels", "TorchMemory"]
