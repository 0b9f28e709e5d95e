"""A bundle on ONNX Runtime's CUDA provider."""

import pytest

from kronos_export import export, verify
from kronos_rt.backends.bundle import cuda
from kronos_rt.backends.bundle.ort import CUDA, import_onnxruntime
from kronos_rt.backends.opening import open_engine
from kronos_rt.model.checkpoint import random_checkpoint
from tests.export.equality import assert_equal_engines, assert_equal_streams

pytest.importorskip("onnx")
if not cuda.has_gpu() or CUDA not in import_onnxruntime().get_available_providers():
    pytest.skip("needs an NVIDIA GPU and onnxruntime-gpu", allow_module_level=True)


def test_equals_the_engine_in_batches_and_streams(tiny, tmp_path):
    export(tiny, tmp_path / "tiny", max_batch=3)
    engine, oracle = open_engine(tmp_path / "tiny", device="cuda"), open_engine(tiny, backend="cpu")
    assert_equal_engines(engine, oracle, [32, 20, 31, 30, 29, 30], 5)
    assert_equal_streams(engine, oracle)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("size", ["mini", "small", "base"])
def test_published_shapes(size, precision, tmp_path):
    checkpoint = random_checkpoint(size)
    export(checkpoint, tmp_path / size, precision=precision)
    assert not verify(tmp_path / size, against=checkpoint, device="cuda").failures
