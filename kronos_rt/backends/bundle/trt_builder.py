"""TensorRT engines, as a cache of a bundle's stage graphs: one folder for each version of TensorRT and kind of GPU."""

import contextlib
import functools
import hashlib
import importlib
import json
import logging
import math
import platform
import re
from pathlib import Path
from typing import Any

from kronos_rt.backends.bundle.cuda import Gpu
from kronos_rt.backends.bundle.layout import ENGINES, GRAPH_FILES, STAGES, WEIGHTS, Stage
from kronos_rt.backends.bundle.manifest import Manifest, checksum
from kronos_rt.errors import BackendError
from kronos_rt.io.files import atomic

log = logging.getLogger("kronos_rt")

ALIGNMENT = 256  # of every address that TensorRT is given
_INDEX, _TIMINGS = "engines.json", "timing.cache"
ENGINE_FILES = (_INDEX, _TIMINGS, *(f"{graph}.engine" for graph in STAGES))
_USUAL = {"paths": 32, "lookback": 400, "horizon": 24}  # what kernels are chosen for


class Library:
    """TensorRT, or else TensorRT for RTX, which builds without a GPU and compiles for one when an engine is loaded."""

    def __init__(self) -> None:
        for name in ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings"):
            with contextlib.suppress(ImportError):
                self.trt: Any = importlib.import_module(name)
                break
        else:
            raise BackendError(
                "TensorRT is not installed: pip install 'kronos-rt[tensorrt]', or 'kronos-rt[tensorrt-rtx]'"
            )
        self.is_rtx = "rtx" in name
        self.name = f"TensorRT{' for RTX' * self.is_rtx} {self.trt.__version__}"
        self.errors, self.logger = _logger(self.trt)

    def require(self, result: Any, what: str) -> Any:
        """TensorRT fails by returning None or False, and tells its logger why."""
        reasons = "; ".join(self.errors[:2])
        self.errors.clear()
        if result is None or result is False:
            raise BackendError(f"{self.name} could not {what}: {reasons or 'it gave no reason'}")
        return result

    def target(self, gpu: Gpu | None) -> str:
        """The name of the folder of engines that it can run."""
        card = "" if self.is_rtx or gpu is None else gpu.name
        return re.sub(r"[^\w.]+", "-", f"{self.name} {platform.system()} {platform.machine()} {card}".strip().lower())


@functools.cache
def _logger(trt: Any) -> tuple[list[str], Any]:
    """One for the process, since TensorRT keeps the first that it is given."""
    errors: list[str] = []

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.ERROR, trt.ILogger.Severity.INTERNAL_ERROR):
                errors.append(" ".join(message.split()))
            log.debug("TensorRT: %s", message)

    return errors, Logger()


def fixed_capacity(manifest: Manifest, stage: Stage) -> int:
    """TensorRT updates a cache in place only if its length is fixed. At this one, every slot is aligned too."""
    width = (manifest.model.predictor if stage.stack == "predictor" else manifest.model.tokenizer).d_model
    positions = manifest.capacity(stage)
    return positions + -positions % (ALIGNMENT // math.gcd(ALIGNMENT, 2 * width))


def profile(manifest: Manifest, graph: str) -> list[dict[str, int]]:
    """The least, the usual and the most of each length in a stage's signature."""
    stage, limits = STAGES[graph], manifest.limits
    fixed = {"capacity": fixed_capacity(manifest, stage), "prefix": fixed_capacity(manifest, Stage(stage.stack, False))}
    most = {"series": limits.batch, "paths": limits.paths, "positions": manifest.capacity(stage)}
    positions = 1 if graph == "step" else _USUAL["horizon" if stage.of_paths else "lookback"]
    usual = {"series": 1, "paths": min(_USUAL["paths"], limits.paths), "positions": min(positions, most["positions"])}
    return [dict.fromkeys(most, 1) | fixed, usual | fixed, most | fixed]


def fixed_graph(folder: Path, manifest: Manifest, graph: str) -> bytes:
    """The stage's model with the lengths of its caches and sorts fixed. The weights stay in their file."""
    try:
        import onnx
    except ImportError as error:
        raise BackendError("building TensorRT engines needs onnx: pip install 'kronos-rt[tensorrt]'") from error
    model, sizes = onnx.load(folder / GRAPH_FILES[graph], load_external_data=False), profile(manifest, graph)[0]
    for tensor in (*model.graph.input, *model.graph.output):
        for axis in tensor.type.tensor_type.shape.dim:
            if axis.dim_param in ("capacity", "prefix"):
                axis.dim_value = sizes[axis.dim_param]
    config, sorts = manifest.model.predictor, (node for node in model.graph.node if node.op_type == "TopK")
    for node, bits in zip(sorts, (config.s1_bits, config.s2_bits), strict=False):
        # A length that depends on the sampling settings would rule out a CUDA graph, so every token is ranked.
        node.input[1] = f"{node.name}_length"
        model.graph.initializer.append(onnx.helper.make_tensor(node.input[1], onnx.TensorProto.INT64, [1], [2**bits]))
    return bytes(model.SerializeToString())


def _build(library: Library, folder: Path, manifest: Manifest, graph: str, timings: bytes) -> tuple[bytes, bytes]:
    """An engine, and the timing cache as it is afterwards."""
    trt, require, file = library.trt, library.require, GRAPH_FILES[graph]
    builder = trt.Builder(library.logger)
    # Precision is the graph's own. Releases that know no other kind of network may drop the flag.
    typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = require(builder.create_network(0 if typed is None else 1 << int(typed)), "make a network")
    parser = trt.OnnxParser(network, library.logger)
    require(parser.parse(fixed_graph(folder, manifest, graph), str(folder / WEIGHTS)), f"parse {file}")

    config, shapes = builder.create_builder_config(), builder.create_optimization_profile()
    for name, tensor in manifest.signature(graph).inputs.items():
        shapes.set_shape(name, *map(tensor.at, profile(manifest, graph)))
    config.add_optimization_profile(shapes)
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and it changes tokens
    if library.is_rtx:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # without it a stream can't be captured
    if resize := getattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10", None):
        config.set_preview_feature(resize, True)  # activations take what the call needs, not what the limits would
    cache = None if library.is_rtx else _timing_cache(library, config, timings)  # for RTX nothing is timed
    what = f"build {file} (smaller --max-batch, --max-paths and --max-horizon take less memory)"
    engine = bytes(require(builder.build_serialized_network(network, config), what))
    return engine, b"" if cache is None else bytes(cache.serialize() or b"")


def _timing_cache(library: Library, config: Any, timings: bytes) -> Any:
    """The earlier timings, unless TensorRT refuses them."""
    cache = config.create_timing_cache(timings)
    if cache is None or not config.set_timing_cache(cache, False):
        cache = library.require(config.create_timing_cache(b""), "make a timing cache")
        config.set_timing_cache(cache, False)
    return cache


def _index(manifest: Manifest, engines: dict[str, bytes]) -> dict[str, str]:
    return {"bundle": checksum(manifest.content())} | {
        graph: hashlib.sha256(engine).hexdigest() for graph, engine in engines.items()
    }


def build_engines(
    library: Library, folder: Path, manifest: Manifest, gpu: Gpu | None, earlier: Path | None = None
) -> dict[str, bytes]:
    """Build each stage's engine, with the timings of the `earlier` bundle, and store them if the folder allows."""
    engines, timings, place = {}, b"", Path(ENGINES, library.target(gpu))
    with contextlib.suppress(OSError):
        timings = ((earlier or folder) / place / _TIMINGS).read_bytes()
    with gpu.current() if gpu else contextlib.nullcontext():
        for graph in STAGES:
            engines[graph], timings = _build(library, folder, manifest, graph, timings)
    try:
        with atomic(folder / place) as staged:
            staged.mkdir()
            contents = json.dumps(_index(manifest, engines), indent=2).encode(), timings, *engines.values()
            for name, content in zip(ENGINE_FILES, contents, strict=True):
                (staged / name).write_bytes(content)
    except OSError as error:
        if earlier:  # an export, which must not leave them out
            raise
        log.warning("can't store the engines in %s (%s), so every load will build them", folder, error.strerror)
    return engines


def load_engines(library: Library, folder: Path, manifest: Manifest, gpu: Gpu | None) -> dict[str, bytes]:
    """Each stage's engine: the stored one if it is whole and of this bundle, library and GPU, or else a new one."""
    place = folder / ENGINES / library.target(gpu)
    with contextlib.suppress(OSError, ValueError):
        engines = {graph: (place / f"{graph}.engine").read_bytes() for graph in STAGES}
        if json.loads((place / _INDEX).read_bytes()) == _index(manifest, engines):
            return engines
    log.warning("%s holds no whole engines for %s: building them, which can take minutes", folder, place.name)
    return build_engines(library, folder, manifest, gpu)
