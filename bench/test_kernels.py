"""The shared table of operations on the CPU's kernels in each precision, and on the reference set."""

import pytest

from kronos_kernels.cpu import CpuKernels
from kronos_kernels.reference import ReferenceKernels
from kronos_rt.backends.opening import default_threads
from tests.kernels.cases import BENCHMARKS, recorded


@pytest.mark.parametrize("kernels", ["float32", "int16", "int8", "reference"])
@pytest.mark.parametrize("name", BENCHMARKS)
def test_operation(benchmark, name, kernels):
    benchmark.group = name
    kernel_set = ReferenceKernels() if kernels == "reference" else CpuKernels(default_threads(), kernels)
    benchmark(recorded(kernel_set, BENCHMARKS[name]))
