"""A bundle's engines on a GPU, with whichever of TensorRT and TensorRT for RTX is installed."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kronos_export import export
from kronos_rt.backends.bundle import cuda
from kronos_rt.backends.bundle.trt_library import Library
from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.job import Sampling
from kronos_rt.errors import BackendError
from kronos_rt.model.checkpoint import random_checkpoint
from tests.engine.windows import uniforms, window
from tests.export.equality import ForecastJob, assert_equal_engines, assert_equal_streams, assert_same_paths

if not cuda.has_gpu():
    pytest.skip("needs an NVIDIA GPU and cuda-bindings", allow_module_level=True)
try:
    Library()
except BackendError as error:
    pytest.skip(str(error), allow_module_level=True)


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines") / "tiny"
    export(tiny, folder, format="tensorrt", max_batch=3)
    return folder


def test_equals_the_engine_in_batches_and_streams(folder, tiny, caplog):
    engine, oracle = open_engine(folder, backend="tensorrt"), open_engine(tiny, backend="cpu")
    assert_equal_engines(engine, oracle, [32, 20, 31, 30, 29, 30], 5)
    assert_equal_streams(engine, oracle)
    assert "without a CUDA graph" not in caplog.text and "building them" not in caplog.text


def test_replays_equal_the_first_run_from_many_threads(folder):
    engine, job = open_engine(folder, backend="tensorrt"), ([window(20, 6)], uniforms(1, 20, 6), Sampling())
    first = engine.forecast(*job).bars
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: engine.forecast(*job), range(24)):
            assert_same_paths(result.bars, first, engine, ForecastJob(*job))


def test_missing_engines_are_rebuilt(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("engines"))
    ours, theirs = (open_engine(each, backend="tensorrt").embed([window(20, 0)]) for each in (copy, folder))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert len(list(copy.rglob("*.engine"))) == 6


@pytest.mark.parametrize(("size", "precision"), [("small", "float32"), ("base", "float16")])
def test_published_shapes(size, precision, tmp_path):
    report = export(random_checkpoint(size), tmp_path / size, format="tensorrt", precision=precision, max_horizon=24)
    assert report.passed and "backend tensorrt" in report.subject and not report.notes
