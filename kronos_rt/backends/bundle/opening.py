"""Choosing a runner and a device for a bundle, and opening an engine on them."""

import logging
import re
from numbers import Integral
from pathlib import Path

from kronos_rt.backends.bundle import cuda
from kronos_rt.backends.bundle.engine import BundleEngine
from kronos_rt.backends.bundle.manifest import Manifest, read_manifest
from kronos_rt.backends.bundle.ort import CUDA, OnnxRunner, import_onnxruntime
from kronos_rt.backends.bundle.stages import BundleStages, Runner
from kronos_rt.backends.bundle.trt_runner import TensorRtRunner
from kronos_rt.errors import BackendError, OptionError

log = logging.getLogger("kronos_rt")


def open_bundle(
    folder: Path, backend: str, device: str, precision: str, max_context: int | None, threads: int
) -> BundleEngine:
    manifest = read_manifest(folder)
    context = manifest.model.context
    if backend not in ("auto", "onnx", "tensorrt"):
        raise OptionError(
            f"{folder} is an exported bundle, which runs on backend 'onnx' or 'tensorrt', not {backend!r}"
        )
    if backend == "tensorrt" and manifest.format != "tensorrt":
        raise OptionError(f"{folder} was not exported for backend 'tensorrt': export it again with --format tensorrt")
    if precision not in ("float32", manifest.precision):  # float32 is what arrives when nothing is asked
        raise OptionError(f"{folder} was exported in {manifest.precision}: export it again for precision {precision!r}")
    if max_context is not None and not (isinstance(max_context, Integral) and 1 <= max_context <= context):
        raise OptionError(f"max_context must be from 1 to the {context} that {folder} has, not {max_context!r}")
    named = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)
    if not named or (backend, device) == ("tensorrt", "cpu"):
        raise OptionError(f"backend {backend!r} can't run a bundle on device {device!r}")
    backend, runner = _runner(folder, manifest, backend, device, int(named[1] or 0), threads)
    return BundleEngine(BundleStages(manifest, runner, int(max_context or context)), backend)


def _runner(folder: Path, manifest: Manifest, backend: str, device: str, gpu: int, threads: int) -> tuple[str, Runner]:
    if manifest.format == "tensorrt" and backend != "onnx" and device != "cpu":
        if (backend, device) != ("auto", "auto") or cuda.has_gpu():
            return "tensorrt", TensorRtRunner(folder, manifest, gpu)
        log.warning("TensorRT has no GPU here, so %s runs on ONNX Runtime", folder)
    if device.startswith("cuda"):
        return "onnx", OnnxRunner(folder, gpu, threads)
    if device == "auto" and CUDA in import_onnxruntime().get_available_providers():
        try:
            return "onnx", OnnxRunner(folder, gpu, threads)
        except BackendError as error:
            log.warning("running on the CPU: %s", error)
    return "onnx", OnnxRunner(folder, None, threads)
