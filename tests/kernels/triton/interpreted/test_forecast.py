"""Whole forecasts on backend "triton"."""

from unittest import mock

import numpy as np
import pytest

import kronos_rt
from kronos_kernels.triton import GpuInfo, TritonKernels
from kronos_kernels.triton.launch import Launch
from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.compare import compare
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.job import Sampling
from kronos_rt.errors import BackendError
from tests.engine.test_parity import assert_scores_match
from tests.engine.windows import uniforms, window
from tests.kernels.triton.fake_cuda import FakeCuda
from tests.oracle import reference_greedy, synthetic_bars


@pytest.fixture(autouse=True)
def short_check_at_load():
    with mock.patch.multiple("kronos_rt.backends.gpu", _CHECK_LOOKBACK=20, _CHECK_HORIZON=2):
        yield


@pytest.mark.parametrize("model", ["toy", pytest.param("tiny", marks=pytest.mark.exhaustive)])
def test_a_forecast_equals_the_references(model, request):
    checkpoint = request.getfixturevalue(model)
    rt = kronos_rt.load(checkpoint, backend="triton", device="cpu")
    bars = synthetic_bars(checkpoint.context + 2)
    past, future = bars[:-3], bars["timestamp"][-3:]  # the last step slides the window
    forecast = rt.forecast(past, future=future, lookback=len(past), samples=1, top_k=1, raw=True, clean=False)
    assert rt.backend == "triton"
    np.testing.assert_allclose(forecast.paths[0, 0], reference_greedy(checkpoint, past, future), rtol=1e-4)
    assert_scores_match(rt.engine, checkpoint, window(9, 2), np.random.default_rng(0).integers(0, 16, (2, 2, 2)))


def test_a_padded_uneven_batch_stays_in_bounds(toy):
    kernels = TritonKernels()
    kernels.budget = kernels.budget._replace(buckets=True)
    job = [window(length, 3, length) for length in (23, 5)], uniforms(2, 3, 3), Sampling(0.8, top_k=1)
    ours, theirs = (
        Engine(Forward(toy, kernels), "triton").forecast(*job),
        open_engine(toy, backend="torch", device="cpu").forecast(*job),
    )
    np.testing.assert_array_equal(ours.tokens, theirs.tokens)
    np.testing.assert_allclose(ours.bars, theirs.bars, atol=1e-4)


def test_float16_keeps_the_encoder_exact(toy):
    engine = open_engine(toy, backend="triton", device="cpu", precision="float16")
    oracle, weights = open_engine(toy, backend="torch", device="cpu"), engine.stages.weights
    assert {str(m.weight.dtype) for m in (*weights.encoder[0], weights.bits_out)} == {"torch.float32"}
    assert {str(m.weight.dtype) for m in (*weights.predictor[0], *weights.decoder[0])} == {"torch.float16"}
    found = compare(engine, oracle, window(12, 2), horizon=2)
    assert found.figures.token_agreement == 1 and found.failures, "float16 must not pass for float32"


def test_a_wrong_kernel_is_caught_at_load(toy):
    linear = TritonKernels.linear

    def without_norm(self, x, matrix, norm=False, residual=None):
        return linear(self, x, matrix, norm=norm and matrix.gated, residual=residual)

    with (
        mock.patch.object(TritonKernels, "linear", without_norm),
        pytest.raises(BackendError, match=r'fine kl is .*Use backend="torch"'),
    ):
        open_engine(toy, backend="triton", device="cpu")


def test_the_code_for_a_gpu_gives_the_same_forecast(toy):
    """Through pinned uploads and graphs, on a stream that runs only when the host waits."""
    job = [window(7, 2)], uniforms(1, 2, 2), Sampling(top_k=1)
    theirs = open_engine(toy, backend="torch", device="cpu").forecast(*job)
    with FakeCuda(Launch.__call__).installed() as fake:
        ours = Engine(Forward(toy, fake.kernels(GpuInfo(0, 4, blas_rows=7))), "triton").forecast(*job)
    assert fake.counts["capture"] and fake.counts["blas"]
    np.testing.assert_array_equal(ours.tokens, theirs.tokens)
    np.testing.assert_allclose(ours.bars, theirs.bars, atol=1e-4)
