"""The operations in Numba, with explicit SIMD vectors.

Every sum is taken in one fixed order, so results depend on neither the batch nor the number of threads. Importing this
package raises ImportError if the installed Numba or llvmlite is not a supported version.
"""

from kronos_kernels.cpu.operations import CpuKernels

__all__ = ["CpuKernels"]
