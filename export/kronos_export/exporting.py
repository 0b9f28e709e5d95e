"""From a checkpoint to a checked bundle."""

from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from kronos_export.provenance import bundle_folder, checkpoint_of, locate
from kronos_export.report import Report
from kronos_export.tensorrt.engines import EngineExporter
from kronos_export.verification import check_bundle
from kronos_rt.backends.bundle.layout import BUNDLE_MANIFEST, ENGINES, PRECISIONS
from kronos_rt.backends.bundle.manifest import FILES, KIND, Limits, Manifest, describe, write_manifest
from kronos_rt.backends.bundle.opening import open_bundle
from kronos_rt.backends.bundle.ort import import_onnxruntime
from kronos_rt.backends.bundle.trt_cache import ENGINE_FILES
from kronos_rt.backends.opening import default_threads
from kronos_rt.data.checks import whole_number
from kronos_rt.errors import BackendError, ModelError, OptionError, needs_extra
from kronos_rt.forecast.settings import MAX_SAMPLES
from kronos_rt.io.files import atomic, check_writable, user_path
from kronos_rt.model.checkpoint import MAX_CONTEXT, Checkpoint
from kronos_rt.model.sources import Source

# TensorRT fixes its caches' lengths and plans its memory by these. On ONNX Runtime a limit costs nothing.
DEFAULT_LIMITS = {
    "onnx": Limits(batch=256, paths=MAX_SAMPLES, horizon=MAX_CONTEXT, lookback=4096),
    "tensorrt": Limits(batch=8, paths=64, horizon=96, lookback=1024),
}
_MAX_BATCH = 65_536
_MAX_LOOKBACK = 8192  # At this length, the encoder's attention scores take 1 GB.


def export(
    model: Source | Checkpoint,
    output: Source,
    *,
    tokenizer: Source | None = None,
    format: str = "onnx",
    precision: str = "float32",
    max_batch: int | None = None,
    max_paths: int | None = None,
    max_horizon: int | None = None,
    max_lookback: int | None = None,
    max_context: int | None = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> Report:
    """Write a bundle that `kronos_rt.load` and other hosts run, and check it against the PyTorch modules.

    The folder appears only once that check has passed. The limits' defaults depend on the format: see DEFAULT_LIMITS.

    Args:
        model: a model, as for `kronos_rt.load`.
        output: the folder to write.
        tokenizer: the tokenizer, if it is not the model's own.
        format: "onnx", or "tensorrt" for the same files and engines built from them.
        precision: "float32" or "float16". The tokenizer's encoder is float32 in both.
        max_batch: series in one call of a stage graph. More take several calls.
        max_paths: the most samples that a forecast may ask for.
        max_horizon: the longest horizon that it may ask for.
        max_lookback: the longest lookback that it may ask for.
        max_context: the context length, if it is not the model's own.
        revision: the revision of a model on the hub.
        overwrite: replace a bundle at `output`. Nothing else is ever replaced.

    Returns:
        The report of the check.

    Raises:
        OptionError: if an option is out of range, or `output` can't be written or replaced.
        ModelError: if the model can't be read, or is a bundle already.
        BackendError: if a library is missing, an engine can't be built, or the check fails.
    """
    for name, value, choices in (("format", format, tuple(DEFAULT_LIMITS)), ("precision", precision, PRECISIONS)):
        if value not in choices:
            raise OptionError(f"{name} must be {' or '.join(choices)}, not {value!r}")
    output = user_path(output)
    check_writable(output)
    _check_output(output, overwrite)
    built_with = _library_versions()
    tensorrt = EngineExporter() if format == "tensorrt" else None
    if tensorrt:
        built_with["tensorrt"] = tensorrt.library.name

    if folder := bundle_folder(model):
        raise ModelError(f"{folder} is a bundle already. Export the checkpoint that it came from.")
    checkpoint = checkpoint_of(model, tokenizer, revision, max_context)
    limits = _limits(DEFAULT_LIMITS[format], checkpoint.context, max_batch, max_paths, max_horizon, max_lookback)
    source = {"model": locate(model, output), "tokenizer": locate(tokenizer, output), "revision": revision}

    from kronos_export.onnx.bundle import symbolic_forward, write_graphs  # This imports onnx.

    with atomic(output) as staged:
        staged.mkdir()
        forward = symbolic_forward(checkpoint, precision)
        manifest = Manifest(forward.model, format, precision, limits, source, built_with, forward.token_order, files={})
        write_graphs(staged, forward, manifest)
        del forward  # It holds a copy of the weights, and the check makes two more.
        manifest = replace(manifest, files={name: describe(staged / name) for name in FILES})
        write_manifest(staged, manifest)
        if tensorrt:
            tensorrt.write(staged, manifest, replaces=output)
        report = _require_correct(staged, checkpoint, on_tensorrt=bool(tensorrt and tensorrt.gpu))
        if tensorrt:
            report.notes += tensorrt.notes
        _check_output(output, overwrite)  # Something may have been put there while the export ran.
    return report


def _library_versions() -> dict[str, str]:
    """Return the versions for the manifest. This also reports a missing library before any work is done."""
    versions = {"kronos-rt": version("kronos-rt"), "onnxruntime": import_onnxruntime().__version__}
    with needs_extra("onnx", "exporting"):
        import_module("onnx")
    with needs_extra("torch", "exporting"):
        import_module("torch")
    return versions | {name: version(name) for name in ("onnx", "numpy", "torch")}


def _require_correct(folder: Path, checkpoint: Checkpoint, *, on_tensorrt: bool) -> Report:
    backend, device = ("tensorrt", "cuda") if on_tensorrt else ("onnx", "cpu")
    engine = open_bundle(folder, backend, device, precision="float32", max_context=None, threads=default_threads())
    report = check_bundle(folder, engine, checkpoint)
    if not report.passed:
        raise BackendError(
            f"nothing was written, because {report.subject} differs from the PyTorch modules: "
            + "; ".join(report.failures)
        )
    return report


def _limits(
    defaults: Limits, context: int, batch: int | None, paths: int | None, horizon: int | None, lookback: int | None
) -> Limits:
    """Return the limits that were asked for. A default is clamped to its range, and a given value must lie in it."""

    def choose(name: str, value: int | None, default: int, least: int, most: int, why: str = "") -> int:
        if value is None:
            return min(max(default, least), most)
        return whole_number(f"`{name}`", value, least, most, why)

    return Limits(
        batch=choose("max_batch", batch, defaults.batch, 1, _MAX_BATCH),
        paths=choose("max_paths", paths, defaults.paths, 1, MAX_SAMPLES),
        horizon=choose("max_horizon", horizon, defaults.horizon, 1, context, " (the model's context)"),
        lookback=choose("max_lookback", lookback, defaults.lookback, context, max(context, _MAX_LOOKBACK)),
    )


def _check_output(folder: Path, overwrite: bool) -> None:
    """Refuse to replace anything but a bundle that holds no files of the user's, and that only with `overwrite`."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    # The manifest is searched and not parsed, so that a damaged bundle can be replaced too.
    manifest = folder / BUNDLE_MANIFEST
    if not (manifest.is_file() and KIND.encode() in manifest.read_bytes()):
        raise OptionError(f"{folder} exists and is not a bundle, so it is never replaced. Name a new folder.")
    for path in folder.rglob("*"):
        if not _belongs_to_bundle(path, folder):
            raise OptionError(f"{path} is no part of a bundle, and replacing {folder} would delete it.")
    if not overwrite:
        raise OptionError(f"{folder} holds a bundle already: name a new folder, or replace it with `overwrite`")


def _belongs_to_bundle(path: Path, folder: Path) -> bool:
    parts = path.relative_to(folder).parts
    if parts[0] != ENGINES:
        return len(parts) == 1 and path.is_file() and path.name in (BUNDLE_MANIFEST, *FILES)
    # Engines are stored as engines/TARGET/FILE.
    if len(parts) < 3:
        return path.is_dir()
    return len(parts) == 3 and path.name in ENGINE_FILES
