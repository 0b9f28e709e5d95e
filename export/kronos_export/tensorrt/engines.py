"""The TensorRT step of an export. The builder itself is in `kronos_rt`, since loading a bundle can need it too."""

from pathlib import Path

from kronos_rt.backends.bundle import cuda
from kronos_rt.backends.bundle.manifest import Manifest
from kronos_rt.backends.bundle.trt_builder import build_engines
from kronos_rt.backends.bundle.trt_cache import EngineCache
from kronos_rt.backends.bundle.trt_library import Library


class EngineExporter:
    """Builds a new bundle's engines, with the installed TensorRT and for the first GPU.

    Attributes:
        library: the installed TensorRT.
        gpu: the first GPU, or None if there is none. Only TensorRT for RTX can build without one.

    Raises:
        BackendError: if TensorRT is not installed, or needs a GPU and finds none.
    """

    def __init__(self) -> None:
        self.library = Library()
        self.gpu = None if self.library.is_rtx and not cuda.has_gpu() else self.library.open_gpu(0)

    @property
    def notes(self) -> list[str]:
        """What the export's report must say about the engines."""
        if self.gpu:
            return []
        return [
            "The TensorRT engines were built but NOT RUN: there is no GPU here.",
            "Run `kronos-rt verify` on the machine that will use them.",
        ]

    def write(self, folder: Path, manifest: Manifest, replaces: Path) -> None:
        """Build the engines, and store them in the bundle.

        Args:
            folder: the new bundle, which holds its graphs already.
            manifest: its manifest.
            replaces: where the bundle will be moved. If a bundle is there, its timing cache speeds up the build.

        Raises:
            BackendError: if TensorRT can't build a graph.
            OSError: if the engines can't be stored.
        """
        target = self.library.target(self.gpu)
        timings = EngineCache(replaces, target).read_timings()
        EngineCache(folder, target).write(manifest, build_engines(self.library, folder, manifest, self.gpu, timings))
