"""The CPU's integer precisions."""

import numpy as np
import pytest

from kronos_kernels.cpu import CpuKernels
from kronos_kernels.reference import ReferenceKernels
from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.compare import compare
from kronos_rt.engine.job import Sampling
from tests.engine.windows import uniforms, window
from tests.kernels.cases import CASES, assert_matches, evaluate

# Rounding to a step of s errs by s / sqrt(12). For sums of order 3 to 30, these are some five deviations of that.
TOLERANCES = {"int16": 2e-3, "int8": 8e-2}


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("linear", "binarise", "unbinarise"))])
def test_products(name, precision):
    results = evaluate(CpuKernels(2, precision), CASES[name])
    assert_matches(results, evaluate(ReferenceKernels(), CASES[name]), TOLERANCES[precision])


@pytest.mark.parametrize("precision", TOLERANCES)
def test_no_sum_overflows_and_zeros_stay_zeros(precision):
    def case(k, rng):
        rows = np.stack([np.ones(3071), -np.ones(3071), np.zeros(3071), np.eye(3071)[-1]]).astype(np.float32)
        x, weights = k.constant(1e6 * rows[None, :, None]), k.matrix(rows * 1e-6)
        return lambda: [k.linear(x, weights)]

    assert_matches(evaluate(CpuKernels(1, precision), case), evaluate(ReferenceKernels(), case), 2e-3)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_the_trained_model_keeps_its_distribution_and_its_tokens(precision):
    engine, exact = (open_engine("demo", backend="cpu", precision=one) for one in (precision, "float32"))
    result = compare(engine, exact, window(300, 8), horizon=8, precision=precision)
    assert not result.failures and result.figures.token_agreement == 1 and result.figures.logit_error > 0
    windows, numbers = [window(40, 3), window(37, 3, 1)], uniforms(2, 7, 3)
    together = engine.forecast(windows, numbers, Sampling())
    alone = engine.forecast(windows[1:], numbers[1:], Sampling())
    np.testing.assert_array_equal(together.bars[1], alone.bars[0])
