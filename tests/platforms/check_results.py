"""The CPU kernels, a forecast and a stream give on this platform what they give on the host."""

import numpy as np
import pytest

from kronos_kernels.cpu import CpuKernels
from tests.kernels.cases import CACHE_TOLERANCE, CASES, INTEGER_TOLERANCES, assert_matches, evaluate
from tests.platforms.expected import demo_paths, host_results


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_equal_the_reference_set_on_any_number_of_threads(name):
    results = evaluate(CpuKernels(3), CASES[name])
    assert_matches(results, host_results()["kernels"][name])
    assert_matches(results, evaluate(CpuKernels(1), CASES[name]), tolerance=0)


@pytest.mark.parametrize("precision", INTEGER_TOLERANCES)
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("linear")])
def test_the_integer_products(name, precision):
    results = evaluate(CpuKernels(2, precision), CASES[name])
    assert_matches(results, host_results()["kernels"][name], INTEGER_TOLERANCES[precision])


@pytest.mark.parametrize("name", ["attention-52", "fine-64"])
def test_the_float16_caches(name):
    assert_matches(evaluate(CpuKernels(2, "int16"), CASES[name]), host_results()["kernels"][name], CACHE_TOLERANCE)


def test_a_forecast_and_a_stream_equal_the_hosts():
    paths = demo_paths()
    for call, expected in host_results()["paths"].items():
        np.testing.assert_allclose(paths[call], expected, rtol=1e-4, err_msg=call, strict=True)
