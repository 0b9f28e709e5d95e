"""Building TensorRT engines from a bundle's stage graphs.

Running a bundle needs this too, since engines are rebuilt at load for another version of TensorRT or kind of GPU.
"""

import contextlib
import math
from pathlib import Path
from typing import Any, NamedTuple

from kronos_rt.backends.bundle.cuda import Gpu
from kronos_rt.backends.bundle.layout import GRAPH_FILES, STAGES, WEIGHTS, Stage
from kronos_rt.backends.bundle.manifest import Manifest
from kronos_rt.backends.bundle.trt_library import Library
from kronos_rt.errors import BackendError, needs_extra
from kronos_rt.model.config import PredictorConfig

ALIGNMENT = 256  # in bytes, of every address that TensorRT is given
_LONGEST_SORT = 3840  # TensorRT's limit for TopK

# TensorRT chooses its kernels for a forecast of this size.
_USUAL_PATHS, _USUAL_LOOKBACK, _USUAL_HORIZON = 32, 400, 24


class Profile(NamedTuple):
    """An optimisation profile: the least, the usual and the most of each varying length in a stage's signature."""

    least: dict[str, int]
    usual: dict[str, int]
    most: dict[str, int]


class BuiltEngines(NamedTuple):
    """The serialised `engines` by graph, and TensorRT's timing cache after it built them."""

    engines: dict[str, bytes]
    timings: bytes


def require_buildable(config: PredictorConfig) -> None:
    """Raise a BackendError if no TensorRT can build the graphs of a predictor of this `config`."""
    bits = max(config.s1_bits, config.s2_bits)
    if 2**bits > _LONGEST_SORT:
        raise BackendError(
            f"TensorRT sorts at most {_LONGEST_SORT:,} values, and this model samples from {2**bits:,} (a subtoken of "
            f"{bits} bits): export it with --format onnx"
        )


def fixed_capacity(manifest: Manifest, stage: Stage) -> int:
    """Return the length of a `stage`'s caches, under the limits in `manifest`.

    TensorRT updates a cache in place only if its length is fixed. The length is rounded up so that every slot begins
    at an aligned address.
    """
    config = manifest.model.predictor if stage.stack == "predictor" else manifest.model.tokenizer
    position_bytes = 2 * config.d_model  # What is aligned in float16 is aligned in float32 too.
    multiple = ALIGNMENT // math.gcd(ALIGNMENT, position_bytes)
    return math.ceil(manifest.capacity(stage) / multiple) * multiple


def profile(manifest: Manifest, graph: str) -> Profile:
    """Return the optimisation profile of a stage `graph`, from 1 to the limits in `manifest`."""
    stage, limits = STAGES[graph], manifest.limits
    fixed = {
        "capacity": fixed_capacity(manifest, stage),
        "prefix": fixed_capacity(manifest, Stage(stage.stack, is_suffix=False)),
    }
    most = {"series": limits.batch, "paths": limits.paths, "positions": manifest.capacity(stage)}
    if graph == "step":
        positions = 1
    elif stage.is_suffix:
        positions = _USUAL_HORIZON
    else:
        positions = _USUAL_LOOKBACK
    usual = {"series": 1, "paths": min(_USUAL_PATHS, limits.paths), "positions": min(positions, most["positions"])}
    return Profile(dict.fromkeys(most, 1) | fixed, usual | fixed, most | fixed)


def fixed_graph(folder: Path, manifest: Manifest, graph: str) -> bytes:
    """Return a stage's serialised ONNX model, with the lengths of its caches and sorts fixed.

    Args:
        folder: the bundle. The model still refers to the file of weights there.
        manifest: the bundle's manifest.
        graph: a key of STAGES.

    Raises:
        ModuleNotFoundError: if onnx is not installed.
    """
    import onnx

    model = onnx.load(folder / GRAPH_FILES[graph], load_external_data=False)
    sizes = profile(manifest, graph).least
    for tensor in (*model.graph.input, *model.graph.output):
        for axis in tensor.type.tensor_type.shape.dim:
            if axis.dim_param in ("capacity", "prefix"):
                axis.dim_value = sizes[axis.dim_param]
    # Only "draw" sorts: first the coarse logits, then the fine ones. A length that depends on the sampling settings
    # would rule out a CUDA graph, so the whole vocabulary is ranked.
    config = manifest.model.predictor
    sorts = [node for node in model.graph.node if node.op_type == "TopK"]
    for node, bits in zip(sorts, (config.s1_bits, config.s2_bits), strict=False):
        node.input[1] = f"{node.name}_length"
        model.graph.initializer.append(onnx.helper.make_tensor(node.input[1], onnx.TensorProto.INT64, [1], [2**bits]))
    return bytes(model.SerializeToString())


def build_engines(library: Library, folder: Path, manifest: Manifest, gpu: Gpu | None, timings: bytes) -> BuiltEngines:
    """Build an engine for each stage graph.

    Args:
        library: the installed TensorRT.
        folder: the bundle.
        manifest: the bundle's manifest.
        gpu: the GPU to build for. TensorRT for RTX needs none.
        timings: the timing cache of an earlier build, which makes this one faster. It may be empty.

    Raises:
        BackendError: if onnx is missing, or TensorRT can't build a graph.
    """
    require_buildable(manifest.model.predictor)
    engines = {}
    with needs_extra(library.extra, "building TensorRT engines"), gpu.current() if gpu else contextlib.nullcontext():
        for graph in STAGES:
            engines[graph], timings = _build(library, folder, manifest, graph, timings)
    return BuiltEngines(engines, timings)


def _build(library: Library, folder: Path, manifest: Manifest, graph: str, timings: bytes) -> tuple[bytes, bytes]:
    """Return one engine, and the timing cache as it is afterwards."""
    trt, require, file = library.trt, library.require, GRAPH_FILES[graph]
    builder = trt.Builder(library.logger)
    # A strongly typed network keeps the graph's own precision. Releases that have no other kind may lack the flag.
    typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = require(builder.create_network(0 if typed is None else 1 << int(typed)), "make a network")
    parser = trt.OnnxParser(network, library.logger)
    require(parser.parse(fixed_graph(folder, manifest, graph), str(folder / WEIGHTS)), f"parse {file}")

    config, shapes = builder.create_builder_config(), builder.create_optimization_profile()
    least, usual, most = profile(manifest, graph)
    for name, spec in manifest.signature(graph).inputs.items():
        shapes.set_shape(name, spec.resolve(least), spec.resolve(usual), spec.resolve(most))
    config.add_optimization_profile(shapes)
    config.clear_flag(trt.BuilderFlag.TF32)  # It is on by default, and it changes tokens.
    if library.is_rtx:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Without this, a stream can't be captured.
    if resize := getattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10", None):
        # Activations then take the memory that a call needs, and not what the largest call would.
        config.set_preview_feature(resize, True)
    cache = None if library.is_rtx else _timing_cache(library, config, timings)  # TensorRT for RTX times nothing.
    action = f"build {file} (smaller --max-batch, --max-paths and --max-horizon take less memory)"
    engine = bytes(require(builder.build_serialized_network(network, config), action))
    return engine, b"" if cache is None else bytes(cache.serialize() or b"")


def _timing_cache(library: Library, config: Any, timings: bytes) -> Any:
    """Give `config` a cache of the earlier timings, or an empty one if TensorRT refuses them."""
    cache = config.create_timing_cache(timings)
    if cache is None or not config.set_timing_cache(cache, False):
        cache = library.require(config.create_timing_cache(b""), "make a timing cache")
        config.set_timing_cache(cache, False)
    return cache
