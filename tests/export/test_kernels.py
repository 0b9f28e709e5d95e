"""The operations as ONNX nodes, run by ONNX Runtime, against the table that tests every kernel set."""

import numpy as np
import pytest

from kronos_export.onnx.kernels import OnnxKernels
from kronos_export.onnx.values import op
from kronos_export.onnx.writer import WeightFile, to_model
from kronos_kernels.reference import ReferenceKernels
from kronos_rt.backends.bundle.layout import WEIGHTS
from kronos_rt.backends.bundle.ort import open_session
from tests.kernels.cases import CASES, assert_matches, attention, evaluate, take_and_put


class WithoutSpares(OnnxKernels):
    """The attention cases ask for a slot and a path that they don't use. A graph is never shown those."""

    def cache(self, slots, paths, *sizes, **options):
        return super().cache(slots - 1, max(paths - 1, 1), *sizes, **options)


# Token buffers stay on the host, so a graph has no operations on them.
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.func is not take_and_put])
def test_equals_the_reference_set(name, tmp_path):
    case = CASES[name]
    results = case(WithoutSpares() if case.func is attention else OnnxKernels(), np.random.default_rng(0))()
    outputs = {f"result_{i}": (op("Identity", value), None) for i, value in enumerate(results)}
    with (tmp_path / WEIGHTS).open("wb") as file:
        (tmp_path / "case.onnx").write_bytes(to_model(name, [], outputs, WeightFile(file)).SerializeToString())
    assert_matches(open_session(tmp_path / "case.onnx", 1).run(None, {}), evaluate(ReferenceKernels(), case))
