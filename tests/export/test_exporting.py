"""`export` and `verify`, from Python and as commands."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

import kronos_rt
from kronos_export import export, verify
from kronos_export.onnx import forecast, scaling
from kronos_export.onnx.kernels import OnnxKernels
from kronos_export.onnx.values import arange, op, where
from kronos_export.oracle import ModuleOracle
from kronos_rt.backends.bundle.layout import GRAPH_FILES
from kronos_rt.backends.bundle.manifest import FILES, read_manifest
from kronos_rt.cli.main import main
from kronos_rt.engine.forward import Forward
from kronos_rt.errors import BackendError, ModelError, OptionError
from kronos_rt.model.checkpoint import random_checkpoint, save_checkpoint
from tests.oracle import TINY, synthetic_bars


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_graphs_are_standard_and_share_one_copy_of_the_weights(bundle):
    assert {path.name for path in bundle.iterdir()} == {*FILES, "bundle.json"}
    stored, weights = {}, (bundle / "weights.bin").read_bytes()
    for name in GRAPH_FILES.values():
        onnx.checker.check_model(bundle / name, full_check=True)
        model = onnx.load(bundle / name, load_external_data=False)
        assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 24)]
        for tensor in model.graph.initializer:
            assert len(tensor.raw_data) <= 4 * TINY.predictor.d_model
            if external := {entry.key: entry.value for entry in tensor.external_data}:
                offset, length = int(external["offset"]), int(external["length"])
                stored[offset] = weights[offset : offset + length]
    # Only the rotary tables of the encoder and the decoder, which have the same shape, may be stored twice.
    assert len(stored) - len(set(stored.values())) <= 1 and sum(map(len, stored.values())) > 0.99 * len(weights)


def test_the_manifest(bundle, tiny_folder):
    manifest = json.loads((bundle / "bundle.json").read_text())
    assert manifest["limits"] == {"batch": 3, "paths": 40, "horizon": 32, "lookback": 32}
    assert (bundle / manifest["source"]["model"]).resolve() == tiny_folder.resolve()
    assert manifest["built_with"]["kronos-rt"] == kronos_rt.__version__
    assert manifest["graphs"]["step.onnx"]["inputs"]["own_keys_0"] == "float32[series, 6*paths, capacity, 12]"


def test_the_commands(tiny_folder, tmp_path, capsys):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    out, bars = str(tmp_path / "out"), str(tmp_path / "bars.csv")
    synthetic_bars(50).to_csv(bars, index=False)
    command = ["export", "--model", str(model), "--output", out, "--precision", "float16", "--max-horizon", "6"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("float16", "token agreement", "KL", "forecast.onnx", "passed"))
    assert main(command) == 2 and "replace it with --overwrite" in capsys.readouterr().err
    assert main(["forecast", bars, "--model", out, "--horizon", "6", "--threads", "1"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 7

    assert main(["verify", bars, "--model", out, "--device", "cpu", "--threads", "1"]) == 0
    shutil.rmtree(model)
    assert main(["verify", "--model", out]) == 2 and "name it with --against" in capsys.readouterr().err
    assert main(["verify", "--model", out, "--against", str(tiny_folder), "--device", "cpu", "--threads", "1"]) == 0


def test_float16_halves_the_matrices_but_not_the_encoder(tiny, bundle, tmp_path):
    report = export(tiny, tmp_path / "half", precision="float16")
    assert all(1e-5 < result.figures.logit_error < 0.02 for result in report.comparisons.values())
    for name, halved in (("encode.onnx", False), ("step.onnx", True)):
        types = {t.data_type for t in onnx.load(tmp_path / "half" / name, load_external_data=False).graph.initializer}
        assert (onnx.TensorProto.FLOAT16 in types) == halved


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_verify_passes_a_backend_and_fails_a_wrong_one(tiny_folder, backend, monkeypatch, capsys):
    command = ["verify", "--model", str(tiny_folder), "--backend", backend, "--device", "cpu", "--threads", "1"]
    assert main(command) == 0 and "passed" in capsys.readouterr().out
    rotary = Forward.rotary
    monkeypatch.setattr(Forward, "rotary", lambda self, stack, positions: rotary(self, stack, positions) * 1.01)
    assert main(command) == 1 and "FAILED" in capsys.readouterr().out


def test_verify_refuses_another_checkpoint(bundle, tiny):
    with pytest.raises(ModelError, match="holds other weights"):
        verify(bundle, against=random_checkpoint(TINY, seed=1), device="cpu")
    with pytest.raises(OptionError, match="is for a bundle"):
        verify(tiny, against=tiny)


def test_verify_names_an_unknown_option(tiny):
    with pytest.raises(OptionError, match="unknown option `thread`"):
        verify(tiny, thread=1)


@pytest.mark.parametrize("fault", ["logit error", "forecast.onnx"])
def test_a_wrong_export_leaves_what_was_there(tiny, copied, monkeypatch, fault):
    if fault == "logit error":
        embed = OnnxKernels.embed
        monkeypatch.setattr(OnnxKernels, "embed", lambda *arguments: embed(*arguments) * 1.01)
    else:
        monkeypatch.setattr(forecast, "_settings", lambda sampling: sampling * np.array([1, 0, 1]))
    before = contents(copied.parent)
    with pytest.raises(BackendError, match=f"nothing was written.*{fault}"):
        export(tiny, copied, overwrite=True)
    assert contents(copied.parent) == before and list(copied.parent.iterdir()) == [copied]


@pytest.mark.parametrize(
    ("precision", "path", "factor"), [("float32", 0, 1.0001), ("float32", 4, np.nan), ("float16", 2, 1.01)]
)
def test_a_bundle_with_one_wrong_bar_in_one_path_fails(tiny, tmp_path, monkeypatch, precision, path, factor):
    finish_paths = scaling.finish_paths

    def with_wrong_last_bar(*arguments):
        bars = finish_paths(*arguments)
        paths, steps = arange(bars.size(1)), arange(bars.size(2))
        is_path = ((paths >= path) & (paths <= path)).unsqueeze(1, 2)
        is_last_step = op("Equal", steps, bars.size(2) - 1, dtype=bool).unsqueeze(1)
        return where(is_path & is_last_step, bars * factor, bars)

    monkeypatch.setattr(scaling, "finish_paths", with_wrong_last_bar)
    with pytest.raises(BackendError, match=r"nothing was written.*forecast\.onnx"):
        export(tiny, tmp_path / "out", precision=precision)


def test_a_check_that_can_compare_nothing_fails(bundle, monkeypatch):
    monkeypatch.setattr(ModuleOracle, "latents", lambda *_: np.array([0.0, 1.0]))
    report = verify(bundle, device="cpu", threads=1)
    assert not report.passed and "5 paths of forecast.onnx the later bars were NOT CHECKED" in str(report)


def test_weights_that_overflow_float16_are_caught(tiny, tmp_path):
    name = "transformer.0.ffn.w1.weight"
    large = replace(tiny, predictor={**tiny.predictor, name: tiny.predictor[name] * 1e6})
    with pytest.raises(OptionError, match="too large for float16"):
        export(large, tmp_path / "half", precision="float16")
    assert not list(tmp_path.iterdir())


def test_a_damaged_bundle_is_replaced_on_request(tiny, copied):
    (copied / "bundle.json").write_bytes((copied / "bundle.json").read_bytes()[:100])
    export(tiny, copied, overwrite=True, max_paths=7)
    assert read_manifest(copied).limits.paths == 7


@pytest.mark.parametrize("kept", ["notes.txt", "engines/notes.txt", "engines/mine/notes.txt", ".git/HEAD"])
def test_a_bundle_that_holds_something_else_is_not_replaced(tiny, copied, kept):
    (copied / kept).parent.mkdir(parents=True, exist_ok=True)
    (copied / kept).write_text("mine")
    before = contents(copied)
    with pytest.raises(OptionError, match="no part of a bundle"):
        export(tiny, copied, overwrite=True)
    assert contents(copied) == before


def test_what_is_no_bundle_is_not_replaced(tiny, tmp_path):
    save_checkpoint(tiny, tmp_path / "model")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "bundle.json").write_text("{}")
    before = contents(tmp_path)
    for name in ("model", "site", "site/bundle.json", "."):
        with pytest.raises(OptionError, match="is not a bundle"):
            export(tmp_path / "model", tmp_path / name, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "option",
    [{"format": "tflite"}, {"precision": "int8"}, {"max_batch": 0}, {"max_horizon": 33}, {"max_lookback": 15}],
    ids=str,
)
def test_a_bad_option_is_named(tiny, tmp_path, option):
    with pytest.raises(OptionError, match=next(iter(option))):
        export(tiny, tmp_path / "out", **option)
    assert not list(tmp_path.iterdir())


def test_a_bundle_is_not_exported_again(bundle, tmp_path):
    with pytest.raises(ModelError, match="is a bundle already"):
        export(bundle, tmp_path / "out")
