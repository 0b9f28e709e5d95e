"""Writing a bundle's graphs and their weights."""

from pathlib import Path

from kronos_export.onnx.forecast import forecast_graph
from kronos_export.onnx.kernels import OnnxKernels
from kronos_export.onnx.stages import Rotaries, SymbolicForward, stage_graph
from kronos_export.onnx.values import Value, placeholder
from kronos_export.onnx.writer import WeightFile, to_model
from kronos_rt.backends.bundle.layout import FORECAST, GRAPH_FILES, STAGES, WEIGHTS
from kronos_rt.backends.bundle.manifest import Manifest
from kronos_rt.engine.forward import Forward
from kronos_rt.model.checkpoint import Checkpoint


def symbolic_forward(checkpoint: Checkpoint, precision: str) -> SymbolicForward:
    """Return the forward pass of `checkpoint` over ONNX nodes. A weight too large for `precision` is an OptionError."""
    return Forward(checkpoint, OnnxKernels(precision))


def _rotaries(forward: SymbolicForward, manifest: Manifest) -> Rotaries:
    """Return each stack's rotary table. Equal tables are one value, so that the file of weights holds them once."""
    rotaries, distinct = {}, dict[tuple[tuple[int, ...], bytes], Value]()
    for stage in STAGES.values():
        if not stage.is_suffix:
            table = forward.rotary(stage.stack, manifest.capacity(stage))
            array = table.node.attributes["array"]
            rotaries[stage.stack] = distinct.setdefault((array.shape, array.tobytes()), table)
    return rotaries


def write_graphs(folder: Path, forward: SymbolicForward, manifest: Manifest) -> None:
    """Write every graph of a bundle, and the file of weights that they share.

    Args:
        folder: an existing folder.
        forward: what `symbolic_forward` returned.
        manifest: gives the graphs' signatures and limits.
    """
    rotaries = _rotaries(forward, manifest)
    # Each graph carries the limits, so that a host needs no JSON parser.
    metadata = {"context": manifest.model.context}
    metadata |= {f"max_{name}": limit for name, limit in manifest.limits._asdict().items()}
    with (folder / WEIGHTS).open("wb") as file:
        weights = WeightFile(file)
        for graph, file_name in GRAPH_FILES.items():
            signature = manifest.signature(graph)
            inputs = {name: placeholder(name, spec.dtype, spec.shape) for name, spec in signature.inputs.items()}
            if graph == FORECAST:
                results = forecast_graph(forward, rotaries, manifest.limits, inputs)
            else:
                results = stage_graph(forward, rotaries, graph, inputs)
            outputs = {name: (results[name], spec.shape) for name, spec in signature.outputs.items()}
            model = to_model(graph, inputs.values(), outputs, weights)
            for key, value in metadata.items():
                model.metadata_props.add(key=key, value=str(value))
            (folder / file_name).write_bytes(model.SerializeToString())
