"""The TensorRT engines that a bundle stores. They are a cache, with a folder for each TensorRT and kind of GPU."""

import contextlib
import hashlib
import json
import logging
from pathlib import Path

from kronos_rt.backends.bundle.cuda import Gpu
from kronos_rt.backends.bundle.layout import ENGINES, STAGES
from kronos_rt.backends.bundle.manifest import Manifest, checksum
from kronos_rt.backends.bundle.trt_builder import BuiltEngines, build_engines
from kronos_rt.backends.bundle.trt_library import Library
from kronos_rt.io.files import atomic

log = logging.getLogger("kronos_rt")

_INDEX, _TIMINGS = "engines.json", "timing.cache"
_ENGINE_NAMES = {graph: f"{graph}.engine" for graph in STAGES}
ENGINE_FILES = (_INDEX, _TIMINGS, *_ENGINE_NAMES.values())


class EngineCache:
    """One folder of engines, which need not exist yet.

    Args:
        bundle: the bundle's folder.
        target: the name that `Library.target` gives.
    """

    def __init__(self, bundle: Path, target: str) -> None:
        self._folder = bundle / ENGINES / target

    def read(self, manifest: Manifest) -> dict[str, bytes] | None:
        """Return the engines by graph, or None if any is missing, damaged or not built for this `manifest`."""
        with contextlib.suppress(OSError, ValueError):
            engines = {graph: (self._folder / name).read_bytes() for graph, name in _ENGINE_NAMES.items()}
            if json.loads((self._folder / _INDEX).read_bytes()) == _index(manifest, engines):
                return engines
        return None

    def read_timings(self) -> bytes:
        """Return TensorRT's timing cache, which is empty if none is stored."""
        try:
            return (self._folder / _TIMINGS).read_bytes()
        except OSError:
            return b""

    def write(self, manifest: Manifest, built: BuiltEngines) -> None:
        """Replace the folder atomically with what was `built` for this `manifest`, or raise an OSError."""
        with atomic(self._folder) as staged:
            staged.mkdir()
            (staged / _INDEX).write_bytes(json.dumps(_index(manifest, built.engines), indent=2).encode())
            (staged / _TIMINGS).write_bytes(built.timings)
            for graph, name in _ENGINE_NAMES.items():
                (staged / name).write_bytes(built.engines[graph])


def _index(manifest: Manifest, engines: dict[str, bytes]) -> dict[str, str]:
    digests = {graph: hashlib.sha256(engine).hexdigest() for graph, engine in engines.items()}
    return {"bundle": checksum(manifest.content())} | digests


def load_engines(library: Library, folder: Path, manifest: Manifest, gpu: Gpu | None) -> dict[str, bytes]:
    """Return the stored engines by graph. If there are none that fit, build them, and store them if possible.

    Args:
        library: the installed TensorRT.
        folder: the bundle.
        manifest: the bundle's manifest.
        gpu: the GPU that is to run them.

    Raises:
        BackendError: if they must be built, and that fails.
    """
    target = library.target(gpu)
    cache = EngineCache(folder, target)
    if engines := cache.read(manifest):
        return engines
    log.warning("%s holds no whole engines for %s: building them, which can take minutes", folder, target)
    built = build_engines(library, folder, manifest, gpu, cache.read_timings())
    try:
        cache.write(manifest, built)
    except OSError as error:
        log.warning("can't store the engines in %s (%s), so every load will build them", folder, error.strerror)
    return built.engines
