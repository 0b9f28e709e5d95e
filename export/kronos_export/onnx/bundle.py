"""Writing a bundle's graphs and their weights."""

from pathlib import Path
from typing import cast

from kronos_export.onnx.forecast import forecast_graph
from kronos_export.onnx.kernels import OnnxKernels
from kronos_export.onnx.stages import stage_graph
from kronos_export.onnx.values import placeholder
from kronos_export.onnx.writer import WeightFile, to_model
from kronos_kernels.api import Kernels
from kronos_rt.backends.bundle.layout import FORECAST, GRAPH_FILES, STAGES, WEIGHTS
from kronos_rt.backends.bundle.manifest import Manifest
from kronos_rt.engine.forward import Forward
from kronos_rt.model.checkpoint import Checkpoint


def symbolic_forward(checkpoint: Checkpoint, precision: str) -> Forward:
    # These kernels have the operations, but no memory to record or replay in.
    return Forward(checkpoint, cast(Kernels, OnnxKernels(precision)))


def write_graphs(folder: Path, forward: Forward, manifest: Manifest) -> None:
    histories = (stage for stage in STAGES.values() if not stage.of_paths)
    rotaries = {stage.stack: forward.rotary(stage.stack, manifest.capacity(stage)) for stage in histories}
    limits = {"context": manifest.model.context} | {f"max_{k}": v for k, v in manifest.limits._asdict().items()}
    with (folder / WEIGHTS).open("wb") as file:
        weights = WeightFile(file)
        for graph, file_name in GRAPH_FILES.items():
            signature = manifest.signature(graph)
            inputs = {name: placeholder(name, *tensor) for name, tensor in signature.inputs.items()}
            if graph == FORECAST:
                results = forecast_graph(forward, rotaries, manifest.limits, manifest.precision, inputs)
            else:
                results = stage_graph(forward, rotaries, graph, inputs)
            outputs = {name: (results[name], tensor.shape) for name, tensor in signature.outputs.items()}
            model = to_model(graph, inputs.values(), outputs, weights)
            for key, value in limits.items():  # so that a host needs no JSON parser
                model.metadata_props.add(key=key, value=str(value))
            (folder / file_name).write_bytes(model.SerializeToString())
