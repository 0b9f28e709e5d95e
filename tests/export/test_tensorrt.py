"""Engines are really built, by TensorRT for RTX. They can't be run without a GPU, so the runner gets a stand-in."""

import gc
import inspect
import logging
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import kronos_rt
from kronos_export import export
from kronos_rt.backends.bundle import cuda, trt_builder
from kronos_rt.backends.bundle.layout import STAGES
from kronos_rt.backends.bundle.manifest import read_manifest
from kronos_rt.backends.bundle.trt_cache import load_engines
from kronos_rt.backends.bundle.trt_library import Library
from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.job import Sampling
from kronos_rt.errors import BackendError, MissingExtraError
from kronos_rt.model.checkpoint import random_checkpoint
from kronos_rt.model.config import PredictorConfig
from tests.engine.windows import uniforms, window
from tests.export import simulated
from tests.export.equality import assert_equal_engines, assert_equal_streams

trt = pytest.importorskip("tensorrt_rtx_bindings")
bindings = pytest.importorskip("cuda.bindings.runtime")
if cuda.has_gpu() or not Library().is_rtx:
    pytest.skip("tests/gpu runs the real thing here", allow_module_level=True)


def assert_built(folder, report):
    (engines,) = (folder / "engines").iterdir()
    assert trt.__version__ in engines.name and "NOT RUN" in str(report) and report.passed
    assert all((engines / f"{graph}.engine").stat().st_size > 10_000 for graph in STAGES)


@pytest.fixture(scope="module")
def built(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines") / "tiny"
    assert_built(folder, export(tiny, folder, format="tensorrt", max_batch=3, max_horizon=14, max_lookback=50))
    return folder


@pytest.fixture
def unbuilt(built, tmp_path, monkeypatch):
    """A copy without engines, where building one gives the graph that TensorRT would be given."""
    folder = shutil.copytree(built, tmp_path / "copy", ignore=shutil.ignore_patterns("engines"))

    def build(library, folder, manifest, graph, timings):
        return trt_builder.fixed_graph(folder, manifest, graph), timings + b"+"

    monkeypatch.setattr(trt_builder, "_build", mock.Mock(side_effect=build))
    return folder


@pytest.fixture
def gpu(unbuilt, monkeypatch):
    device = simulated.Cuda(bindings)
    monkeypatch.setattr(cuda, "runtime", lambda: device)
    driver = device.driver(cuda.driver())
    monkeypatch.setattr(cuda, "driver", lambda: driver)
    monkeypatch.setattr(trt, "Runtime", lambda logger: simulated.Runtime(device, unbuilt, read_manifest(unbuilt)))
    return device


@pytest.mark.exhaustive
@pytest.mark.parametrize(("size", "precision"), [("mini", "float32"), ("small", "float32"), ("base", "float16")])
def test_engines_of_published_shapes_build(size, precision, tmp_path):
    assert_built(
        tmp_path / size, export(random_checkpoint(size), tmp_path / size, format="tensorrt", precision=precision)
    )


def test_without_a_gpu(built, caplog):
    for options in ({"backend": "tensorrt"}, {"device": "cuda"}):
        with pytest.raises(BackendError, match="needs an NVIDIA GPU"):
            kronos_rt.load(built, **options)
    assert kronos_rt.load(built, threads=1).backend == "onnx" and "runs on ONNX Runtime" in caplog.text


def test_an_old_driver_is_named(built, monkeypatch, caplog):
    monkeypatch.setattr("kronos_rt.backends.driver.cuda_version", lambda: 12040)
    with pytest.raises(BackendError, match=r"supports CUDA 12\.4.*driver 580 or later"):
        kronos_rt.load(built, backend="tensorrt")
    assert kronos_rt.load(built, threads=1).backend == "onnx" and "driver 580" in caplog.text


def test_tensorrt_for_rtx_refuses_turing_before_it_builds(gpu, unbuilt, caplog):
    gpu.capability = (7, 5)
    with pytest.raises(BackendError, match="no float32 products on Simulated sm75"):
        open_engine(unbuilt, backend="tensorrt")
    assert open_engine(unbuilt, threads=1).backend == "onnx" and "sm75" in caplog.text
    assert not trt_builder._build.called


def test_a_vocabulary_that_tensorrt_can_not_sort_is_refused():
    trt_builder.require_buildable(PredictorConfig(11, 11, 1, 24, 2, 10))
    with pytest.raises(BackendError, match=r"4,096 \(a subtoken of 12 bits\).*--format onnx"):
        trt_builder.require_buildable(PredictorConfig(4, 12, 1, 24, 2, 10))


def test_a_failed_build_says_why(built, monkeypatch):
    monkeypatch.setattr(trt_builder, "fixed_graph", lambda folder, *_: (folder / "encode.onnx").read_bytes())
    with pytest.raises(BackendError, match=r"could not parse encode\.onnx.*static sequence length"):
        trt_builder.build_engines(Library(), built, read_manifest(built), None, b"")


@pytest.mark.filterwarnings("ignore:.*Timing cache:DeprecationWarning")
def test_the_calls_that_only_tensorrt_makes_are_accepted(built):
    library = Library()
    library.is_rtx = False
    engine, timings = trt_builder._build(library, built, read_manifest(built), "decode_history", b"")
    assert len(engine) > 10_000 and isinstance(timings, bytes)


def test_engines_are_a_cache(built, unbuilt, monkeypatch, caplog):
    def builds(folder):
        trt_builder._build.reset_mock()
        assert list(load_engines(Library(), folder, read_manifest(folder), None)) == list(STAGES)
        return trt_builder._build.call_count

    assert (builds(built), builds(unbuilt), builds(unbuilt)) == (0, 6, 0)
    (engine,) = unbuilt.rglob("draw.engine")
    engine.write_bytes(engine.read_bytes()[:-1])
    assert builds(unbuilt) == 6 and engine.with_name("timing.cache").read_bytes() == b"+" * 12
    monkeypatch.setattr(trt, "__version__", "99.0")
    assert (builds(unbuilt), builds(unbuilt), len(list((unbuilt / "engines").iterdir()))) == (6, 0, 2)
    shutil.rmtree(unbuilt / "engines")
    (unbuilt / "engines").touch()  # as good as read-only
    assert builds(unbuilt) == 6 and "every load will build them" in caplog.text


def test_an_export_reuses_the_timings_of_the_bundle_that_it_replaces(tiny, unbuilt):
    for builds in (6, 12):
        export(tiny, unbuilt, format="tensorrt", overwrite=True)
        (timings,) = unbuilt.rglob("timing.cache")
        assert timings.read_bytes() == b"+" * builds


def test_a_missing_package_names_the_extra_of_the_installed_tensorrt(unbuilt, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(MissingExtraError, match=r"needs onnx, .*\[tensorrt-rtx\]"):
        load_engines(Library(), unbuilt, read_manifest(unbuilt), None)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(MissingExtraError, match=r"needs cuda.bindings, .*\[tensorrt-rtx\]"):
        kronos_rt.load(unbuilt, backend="tensorrt")


def test_tensorrt_keeps_engines_for_each_gpu():
    library, gpus = Library(), [mock.Mock(), mock.Mock()]
    gpus[0].name, gpus[1].name = "NVIDIA H100 80GB HBM3 sm90", "NVIDIA L4 sm89"
    assert len({library.target(gpu) for gpu in gpus}) == 1
    library.is_rtx = False
    assert len({library.target(gpu) for gpu in gpus}) == 2


def test_the_runner_equals_the_engine(gpu, unbuilt, cpu_engine, caplog):
    engine = open_engine(unbuilt, device="cuda:1")
    assert engine.backend == "tensorrt"
    assert_equal_engines(engine, cpu_engine, [32, 20, 31, 30, 29, 30], 5)
    assert_equal_engines(engine, cpu_engine, [16], 14)
    assert_equal_streams(engine, cpu_engine)
    assert not gpu.stack and "without a CUDA graph" not in caplog.text

    job = [window(20, 6)], uniforms(1, 4, 6), Sampling()
    first, _, launches = engine.forecast(*job), engine.forecast(*job), gpu.launches
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(pool.submit(engine.forecast, *job).result().bars, first.bars)
    assert gpu.launches - launches == 4 + 5 + 6  # every call of every stage

    del engine
    gc.collect()
    assert not gpu.blocks and not gpu.graphs and gpu.contexts == {1}


def test_an_engine_that_can_not_be_captured_still_runs(gpu, unbuilt, cpu_engine, monkeypatch, caplog):
    monkeypatch.setattr(simulated.IExecutionContext, "is_stream_capturable", lambda *_: False)
    with caplog.at_level(logging.WARNING):
        assert_equal_engines(open_engine(unbuilt), cpu_engine, [20], 4)
    assert gpu.launches == 0 and "without a CUDA graph" in caplog.text


def test_a_missing_device_and_an_engine_that_is_refused(gpu, unbuilt, monkeypatch):
    with pytest.raises(BackendError, match="no device cuda:2"):
        open_engine(unbuilt, device="cuda:2")
    monkeypatch.setattr(simulated.Runtime, "deserialize_cuda_engine", lambda *_: None)
    with pytest.raises(BackendError, match="could not load encode on Simulated sm89"):
        open_engine(unbuilt, backend="tensorrt")


@pytest.mark.parametrize("name", ["Runtime", "ICudaEngine", "IRuntimeConfig", "IExecutionContext"])
def test_the_stand_in_has_the_signatures_of_the_real_bindings(name):
    members = {key: member for key, member in vars(getattr(simulated, name)).items() if not key.startswith("_")}
    assert members
    for key, member in members.items():
        real = getattr(getattr(trt, name), key)
        if inspect.isfunction(member):
            overloads = [
                re.findall(r"(?:^|, )(\w+): ", line) for line in re.findall(rf"{key}\((self.*)\) ->", real.__doc__)
            ]
            assert list(inspect.signature(member).parameters) in overloads, key
