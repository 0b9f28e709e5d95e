"""Choosing a runner and a device for a bundle, and opening an engine on them."""

import logging
import re
from numbers import Integral
from pathlib import Path

from kronos_rt.backends.bundle.engine import BundleEngine
from kronos_rt.backends.bundle.manifest import read_manifest
from kronos_rt.backends.bundle.ort import CUDA, OnnxRunner, import_onnxruntime
from kronos_rt.backends.bundle.stages import BundleStages
from kronos_rt.backends.bundle.trt_runner import TensorRtRunner
from kronos_rt.errors import BackendError, OptionError

log = logging.getLogger("kronos_rt")


def open_bundle(
    folder: Path, backend: str, device: str, precision: str, max_context: int | None, threads: int
) -> BundleEngine:
    """Open an engine on an exported bundle.

    Args:
        folder: the bundle.
        backend: "auto", "onnx" or "tensorrt".
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: the bundle's own, or "float32". That is `load`'s default, so it accepts any bundle.
        max_context: a context length up to the bundle's, or None for the bundle's.
        threads: the number of threads of ONNX Runtime on the CPU.

    Raises:
        OptionError: if the bundle can't meet an option.
        ModelError: if the bundle is damaged, or a later release wrote it.
        BackendError: if the library or the device is missing, or can't load the graphs.
    """
    manifest = read_manifest(folder)
    context = manifest.model.context
    if backend not in ("auto", "onnx", "tensorrt"):
        raise OptionError(
            f"{folder} is an exported bundle, which runs on backend 'onnx' or 'tensorrt', not {backend!r}"
        )
    if backend == "tensorrt" and manifest.format != "tensorrt":
        raise OptionError(f"{folder} was not exported for backend 'tensorrt': export it again with --format tensorrt")
    if precision not in ("float32", manifest.precision):
        raise OptionError(f"{folder} was exported in {manifest.precision}: export it again for precision {precision!r}")
    if max_context is not None and not (isinstance(max_context, Integral) and 1 <= max_context <= context):
        raise OptionError(f"max_context must be from 1 to the {context} that {folder} has, not {max_context!r}")
    parsed = re.fullmatch(r"auto|cpu|cuda(?::(?P<index>\d+))?", device)
    if not parsed or (backend == "tensorrt" and device == "cpu"):
        raise OptionError(f"backend {backend!r} can't run a bundle on device {device!r}")

    gpu_index, context = int(parsed["index"] or 0), int(max_context or context)
    if manifest.format == "tensorrt" and backend != "onnx" and device != "cpu":
        try:
            runner = TensorRtRunner(folder, manifest, gpu_index)
            return BundleEngine(BundleStages(manifest, runner, context), "tensorrt")
        except BackendError as error:
            if backend != "auto" or device != "auto":
                raise
            log.warning("%s runs on ONNX Runtime, since %s", folder, str(error))
    return BundleEngine(BundleStages(manifest, _onnx_runner(folder, device, gpu_index, threads), context), "onnx")


def _onnx_runner(folder: Path, device: str, gpu_index: int, threads: int) -> OnnxRunner:
    if device.startswith("cuda"):
        return OnnxRunner(folder, gpu_index, threads)
    if device == "auto" and CUDA in import_onnxruntime().get_available_providers():
        try:
            return OnnxRunner(folder, gpu_index, threads)
        except BackendError as error:
            log.warning("running on the CPU: %s", error)
    return OnnxRunner(folder, None, threads)
