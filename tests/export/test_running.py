"""A bundle on ONNX Runtime's CPU provider, against the engine."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import kronos_rt
from kronos_export import export
from kronos_rt.backends.bundle import ort
from kronos_rt.backends.bundle.manifest import FILES, read_manifest
from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.job import Sampling, Window
from kronos_rt.errors import BackendError, ModelError, OptionError
from kronos_rt.model.checkpoint import random_checkpoint
from kronos_rt.model.config import PredictorConfig, TokenizerConfig
from tests.engine.windows import uniforms, window
from tests.export.equality import SAMPLINGS, ForecastJob, assert_equal_engines, assert_equal_streams, assert_same_paths
from tests.oracle import synthetic_bars

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize(
    ("lookbacks", "horizon"),
    [([1], 1), ([19], 13), ([20], 14), ([32], 3), ([32], 32), ([5, 31, 32, 30, 29, 12, 31], 5)],
    ids=str,
)
def test_equals_the_engine(onnx_engine, cpu_engine, lookbacks, horizon):
    assert_equal_engines(onnx_engine, cpu_engine, lookbacks, horizon)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("size", "context"), [("mini", 2048), ("small", 512), ("base", 512)])
def test_equals_the_engine_at_published_shapes(size, context, tmp_path):
    checkpoint = random_checkpoint(size)
    assert export(checkpoint, tmp_path / size).passed
    for window_size, lookbacks, samplings in ((context, [173, 45], SAMPLINGS), (48, [47], SAMPLINGS[:2])):
        engine = open_engine(tmp_path / size, device="cpu", max_context=window_size)
        oracle = open_engine(replace(checkpoint, context=window_size), backend="cpu")
        assert_equal_engines(engine, oracle, lookbacks, 5, samplings=samplings)


@pytest.mark.parametrize("layers", [(2, 1), (1, 2)])
def test_uneven_subtokens_and_a_stack_of_no_blocks(layers, tmp_path):
    tokenizer = TokenizerConfig(6, 12, 2, 9, *layers, s1_bits=3, s2_bits=5)
    checkpoint = random_checkpoint((PredictorConfig(3, 5, 1, 24, 2, 10, learn_te=False), tokenizer, 24))
    export(checkpoint, tmp_path / "odd")
    engines = open_engine(tmp_path / "odd", device="cpu", threads=1), open_engine(checkpoint, backend="cpu", threads=1)
    assert_equal_engines(*engines, [22, 9], 5)


def test_streams(onnx_engine, cpu_engine):
    assert_equal_streams(onnx_engine, cpu_engine)


def test_paths_in_chunks_and_embeddings(bundle, cpu_engine):
    engine = open_engine(bundle, device="cpu", threads=1)
    engine.budget = 1_000_000
    with mock.patch.object(engine.stages, "draw", wraps=engine.stages.draw) as draw:
        assert_equal_engines(engine, cpu_engine, [30, 20], 6, paths=37, samplings=[Sampling()])
    # There are several chunks, and the last has fewer paths than the caches hold.
    paths_at_once = [call.args[0].shape[1] for call in draw.call_args_list]
    assert paths_at_once[-1] < max(paths_at_once) < 37
    windows = [window(lookback, 0, lookback) for lookback in (1, 19, 20, 32)]
    np.testing.assert_allclose(engine.embed(windows), cpu_engine.embed(windows), atol=1e-5)


def test_a_smaller_context(bundle, tiny):
    engine, oracle = (open_engine(model, device="cpu", max_context=20, threads=1) for model in (bundle, tiny))
    assert_equal_engines(engine, oracle, [19], 4)


def test_an_earlier_and_larger_forecast_changes_no_bit(bundle):
    engine, job = open_engine(bundle, device="cpu", threads=1), ([window(20, 5)], uniforms(1, 4, 5), Sampling())
    before = engine.forecast(*job).bars
    engine.forecast([window(32, 25)], uniforms(1, 9, 25), Sampling())
    np.testing.assert_array_equal(engine.forecast(*job).bars, before)


def test_many_threads_at_once(onnx_engine):
    jobs = [([window(10 + 2 * seed, 6, seed)], uniforms(1, 1 + seed % 4, 6, seed), Sampling(0)) for seed in range(12)]
    expected = [onnx_engine.forecast(*job).bars for job in jobs]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda job: onnx_engine.forecast(*job), jobs * 3))
    for result, wanted in zip(results, expected * 3, strict=True):
        np.testing.assert_allclose(result.bars, wanted, rtol=0, atol=1e-5)


HOST = """
import gc, os, signal, sys
import numpy as np
import kronos_rt
from tests.oracle import synthetic_bars
rt, bars = kronos_rt.load(sys.argv[1], device="cpu", threads=2), synthetic_bars(40)
paths = rt.forecast(bars, horizon=2).paths
assert rt.backend == "onnx" and not {"torch", "onnx"} & set(sys.modules)
if hasattr(os, "fork"):
    if not (child := os.fork()):
        signal.alarm(300)
        same = np.array_equal(rt.forecast(bars, horizon=2).paths, paths)
        del rt
        gc.collect()
        sys.exit(not same)
    assert os.waitpid(child, 0)[1] == 0
print(os.environ["ORT_DISABLE_TELEMETRY"])
"""


def test_a_host_needs_no_torch_sends_no_telemetry_and_may_fork(bundle):
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", HOST, bundle], env=variables, timeout=600) == b"1\n"


def test_the_users_choice_of_telemetry_stands(monkeypatch):
    library = ort.import_onnxruntime()
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    monkeypatch.setattr(library, "disable_telemetry_events", pytest.fail)
    ort.import_onnxruntime()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "0"


def test_asking_for_cuda_and_getting_the_cpu_is_an_error(bundle, monkeypatch, caplog, capsys):
    library = ort.import_onnxruntime()
    monkeypatch.setattr(library, "get_available_providers", lambda: [ort.CPU])
    with pytest.raises(BackendError, match="has no CUDA"):
        kronos_rt.load(bundle, device="cuda")
    # The GPU build without a driver only logs, and makes a session on the CPU.
    real = library.InferenceSession
    monkeypatch.setattr(library, "get_available_providers", lambda: [ort.CUDA, ort.CPU])
    monkeypatch.setattr(library, "preload_dlls", lambda: print("Failed to load libcudnn.so.9"))
    monkeypatch.setattr(library, "InferenceSession", lambda *given, **_: real(*given, providers=[ort.CPU]))
    with pytest.raises(BackendError, match="could not start CUDA on GPU 1"):
        kronos_rt.load(bundle, device="cuda:1")
    assert kronos_rt.load(bundle, threads=1).backend == "onnx" and "running on the CPU" in caplog.text
    assert capsys.readouterr().out == ""
    monkeypatch.setattr("kronos_rt.backends.driver.cuda_version", lambda: 12080)
    with pytest.raises(BackendError, match=r"supports CUDA 12\.8.*driver 580 or later"):
        kronos_rt.load(bundle, device="cuda")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cpu"}, "runs on backend 'onnx' or 'tensorrt'"),
        ({"backend": "tensorrt"}, "--format tensorrt"),
        ({"device": "abacus"}, "device 'abacus'"),
        ({"precision": "float16"}, "exported in float32"),
        ({"max_context": 33}, "from 1 to the 32"),
        ({"tokenizer": "demo"}, "takes no tokenizer"),
    ],
    ids=str,
)
def test_options_that_a_bundle_can_not_meet(bundle, options, message):
    with pytest.raises(OptionError, match=message):
        kronos_rt.load(bundle, **options)


def test_requests_beyond_the_limits(tiny, tmp_path):
    export(tiny, tmp_path / "b", max_batch=1, max_paths=1, max_horizon=1, max_lookback=32)
    rt, bars = kronos_rt.load(tmp_path / "b", device="cpu", threads=1), synthetic_bars(60)
    assert rt.forecast(bars, 1, samples=1, lookback=32).paths.shape == (1, 1, 1, 6)
    for ask in (rt.forecast, rt.stream):
        with pytest.raises(OptionError, match=r"horizon is 2, .* at most 1: .*--max-horizon"):
            ask(bars, 2, samples=1, lookback=20)
        with pytest.raises(OptionError, match=r"samples is 2, .* at most 1: .*--max-paths"):
            ask(bars, 1, samples=2, lookback=20)


@pytest.mark.parametrize("name", [*FILES, "bundle.json"])
def test_a_truncated_file(copied, name):
    (copied / name).write_bytes((copied / name).read_bytes()[:-20])
    with pytest.raises(ModelError, match=f"{name} is truncated"):
        kronos_rt.load(copied)


def test_a_damaged_or_missing_file(copied):
    content = bytearray((copied / "step.onnx").read_bytes())
    content[len(content) // 2] ^= 1
    (copied / "step.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=r"step\.onnx is damaged"):
        kronos_rt.load(copied)
    (copied / "weights.bin").unlink()
    with pytest.raises(ModelError, match=r"weights\.bin is missing"):
        kronos_rt.load(copied)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "format version 99; this release reads"),
        ({"version": "1"}, "no valid format version"),
        ({"limits": {}}, "edited or damaged"),
        ({"kind": None}, "not the manifest of a bundle"),
    ],
    ids=str,
)
def test_another_manifest(copied, change, message):
    file = copied / "bundle.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        kronos_rt.load(copied)


def test_a_manifest_saved_again_by_an_editor(copied):
    file = copied / "bundle.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert read_manifest(copied).model.context == 32


def test_a_bundle_of_format_1_still_opens():
    folder, stored = STORED / "format-1", np.load(STORED / "format-1.npz")
    assert read_manifest(folder).content()["graphs"] == json.loads((folder / "bundle.json").read_bytes())["graphs"]
    engine = open_engine(folder, device="cpu", threads=1)
    job = ForecastJob([Window(stored["bars"], stored["stamps"])], stored["uniforms"], Sampling())
    assert_same_paths(stored["forecast"], engine.forecast(*job).bars, engine, job)
