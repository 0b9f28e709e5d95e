"""The shared table of operations on each kernel set that runs on a CPU."""

import pytest

from kronos_kernels.cpu import CpuKernels
from kronos_kernels.reference import ReferenceKernels
from kronos_rt.backends.opening import default_threads
from tests.kernels.cases import BENCHMARKS, recorded


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("name", BENCHMARKS)
def test_operation(benchmark, name, kernels):
    benchmark.group = name
    benchmark(recorded(CpuKernels(default_threads()) if kernels == "cpu" else ReferenceKernels(), BENCHMARKS[name]))
