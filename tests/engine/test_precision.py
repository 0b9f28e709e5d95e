"""The CPU's integer precisions."""

import numpy as np
import pytest

from kronos_kernels.cpu import CpuKernels
from kronos_kernels.reference import ReferenceKernels
from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.compare import compare
from kronos_rt.engine.job import Sampling
from kronos_rt.errors import OptionError
from kronos_rt.model.checkpoint import load_checkpoint
from tests.engine import outliers
from tests.engine.windows import uniforms, window
from tests.kernels.cases import CACHE_TOLERANCE, CASES, INTEGER_TOLERANCES, assert_matches, evaluate, normal


@pytest.mark.parametrize("precision", INTEGER_TOLERANCES)
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("linear", "binarise", "unbinarise"))])
def test_products(name, precision):
    results = evaluate(CpuKernels(2, precision), CASES[name])
    assert_matches(results, evaluate(ReferenceKernels(), CASES[name]), INTEGER_TOLERANCES[precision])


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("attention", "fine"))])
def test_attention_over_float16_caches(name):
    results = evaluate(CpuKernels(2, "int16"), CASES[name])
    assert_matches(results, evaluate(ReferenceKernels(), CASES[name]), CACHE_TOLERANCE)
    assert_matches(results, evaluate(CpuKernels(1, "int16"), CASES[name]), tolerance=0)


@pytest.mark.parametrize("precision", INTEGER_TOLERANCES)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("position", [0, 70, 129])
def test_rounding_does_not_hide_an_input_that_is_not_finite(precision, value, position):
    def case(k, rng):
        rows = normal(rng, 1, 2, 1, 130)
        rows[0, 0, 0, position] = value
        x, weights = k.constant(rows), k.matrix(normal(rng, 5, 130))
        return lambda: [k.linear(x, weights)]

    ((spoilt, clean),) = np.isfinite(evaluate(CpuKernels(1, precision), case)[0])
    assert clean.all() and not spoilt.any()


@pytest.mark.parametrize("precision", INTEGER_TOLERANCES)
def test_no_sum_overflows_and_zeros_stay_zeros(precision):
    def case(k, rng):
        rows = np.stack([np.ones(3071), -np.ones(3071), np.zeros(3071), np.eye(3071)[-1]]).astype(np.float32)
        x, weights = k.constant(1e6 * rows[None, :, None]), k.matrix(rows * 1e-6)
        return lambda: [k.linear(x, weights)]

    assert_matches(evaluate(CpuKernels(1, precision), case), evaluate(ReferenceKernels(), case), 2e-3)


@pytest.mark.parametrize("precision", INTEGER_TOLERANCES)
def test_the_trained_model_keeps_its_distribution_and_its_tokens(precision):
    engine, exact = (open_engine("demo", backend="cpu", precision=one) for one in (precision, "float32"))
    result = compare(engine, exact, window(300, 8), horizon=8, precision=precision)
    assert not result.failures and result.figures.token_agreement == 1 and result.figures.logit_error > 0
    windows, numbers = [window(40, 3), window(37, 3, 1)], uniforms(2, 7, 3)
    together = engine.forecast(windows, numbers, Sampling())
    alone = engine.forecast(windows[1:], numbers[1:], Sampling())
    np.testing.assert_array_equal(together.bars[1], alone.bars[0])


@pytest.mark.parametrize("factor", [100, 1000])
@pytest.mark.parametrize("add_outliers", [outliers.inside_blocks, outliers.in_residual_stream])
def test_outlier_channels_do_no_damage(add_outliers, factor):
    checkpoint = add_outliers(load_checkpoint("demo"), factor)
    exact = open_engine(checkpoint, backend="cpu", threads=1)
    for precision in INTEGER_TOLERANCES:
        engine = open_engine(checkpoint, backend="cpu", precision=precision, threads=1)
        result = compare(engine, exact, window(300, 8), horizon=8, precision=precision)
        assert not result.failures and max(result.figures.coarse_kl, result.figures.fine_kl) <= 2e-4


def test_outliers_inside_blocks_keep_the_float32_results():
    checkpoints = outliers.inside_blocks(load_checkpoint("demo"), 1000), "demo"
    engines = [open_engine(checkpoint, backend="cpu", threads=1) for checkpoint in checkpoints]
    assert not compare(*engines, window(100, 4), horizon=4).failures


def test_a_model_that_rounding_would_damage_is_refused():
    checkpoint = outliers.in_residual_stream(load_checkpoint("demo"), 1000, steady=False)
    with pytest.raises(OptionError, match=r"'int8' would damage the forecasts of demo.* kl is .*Use int16 or float32"):
        open_engine(checkpoint, backend="cpu", precision="int8", threads=1)


@pytest.mark.parametrize("context", [1, 2, 16])
def test_the_check_fits_a_short_context(tiny, context):
    assert open_engine(tiny, backend="cpu", precision="int8", max_context=context, threads=1).context == context
