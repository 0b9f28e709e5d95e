"""Finding the installed TensorRT, and turning its failures into errors."""

import contextlib
import functools
import importlib
import logging
import platform
import re
from typing import Any

from kronos_rt.backends.bundle import cuda
from kronos_rt.errors import BackendError, MissingExtraError, needs_extra

_OLDEST_RTX_CAPABILITY = (8, 0)

log = logging.getLogger("kronos_rt")


class Library:
    """TensorRT if it is installed, and otherwise TensorRT for RTX.

    TensorRT for RTX builds engines without a GPU, and compiles them for one when they are loaded.

    Attributes:
        trt: the imported module.
        is_rtx: whether it is TensorRT for RTX.
        name: the product and its version.
        extra: the extra that installs it.
        logger: the logger that TensorRT's constructors ask for.

    Raises:
        MissingExtraError: if neither can be imported.
    """

    def __init__(self) -> None:
        self.trt = _import_tensorrt()
        self.is_rtx = "rtx" in self.trt.__name__
        product = "TensorRT for RTX" if self.is_rtx else "TensorRT"
        self.name = f"{product} {self.trt.__version__}"
        self.extra = "tensorrt-rtx" if self.is_rtx else "tensorrt"
        self._errors, self.logger = _make_logger(self.trt)

    def require(self, result: Any, action: str) -> Any:
        """Check the result of a call. TensorRT fails by returning None or False, and tells only its logger why.

        Args:
            result: what the call returned.
            action: what the call was to do, in words that follow "could not".

        Returns:
            `result`.

        Raises:
            BackendError: with the logged reasons, if the call failed.
        """
        reasons = "; ".join(self._errors[:2])
        self._errors.clear()
        if result is None or result is False:
            raise BackendError(f"{self.name} could not {action}: {reasons or 'it gave no reason'}")
        return result

    def open_gpu(self, index: int) -> cuda.Gpu:
        """Return the GPU of this `index`, or raise a BackendError if it is missing or this library can't use it."""
        with needs_extra(self.extra, "running TensorRT"):
            gpu = cuda.Gpu(index)
        if self.is_rtx and gpu.capability < _OLDEST_RTX_CAPABILITY:
            raise BackendError(
                f"TensorRT for RTX has no float32 products on {gpu.name}, and the tokenizer's encoder needs them: "
                'use ONNX Runtime, or install ".[tensorrt]"'
            )
        return gpu

    def target(self, gpu: cuda.Gpu | None) -> str:
        """Return the name of the folder of engines that this library can run on `gpu`, on this platform."""
        gpu_name = "" if self.is_rtx or gpu is None else gpu.name
        description = f"{self.name} {platform.system()} {platform.machine()} {gpu_name}"
        return re.sub(r"[^\w.]+", "-", description.strip().lower())


def _import_tensorrt() -> Any:
    try:
        with needs_extra("tensorrt", "a TensorRT engine"):
            return importlib.import_module("tensorrt")
    except ImportError as error:
        for name in ("tensorrt_rtx", "tensorrt_rtx_bindings"):
            with contextlib.suppress(ImportError):
                return importlib.import_module(name)
        raise MissingExtraError(f'{error}. For TensorRT for RTX, install ".[tensorrt-rtx]" instead') from error


@functools.cache
def _make_logger(trt: Any) -> tuple[list[str], Any]:
    """Return a list of errors, and the logger that fills it. It is cached, since TensorRT keeps its first logger."""
    errors: list[str] = []

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.ERROR, trt.ILogger.Severity.INTERNAL_ERROR):
                errors.append(" ".join(message.split()))
            log.debug("TensorRT: %s", message)

    return errors, Logger()
