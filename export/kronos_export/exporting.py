"""From a checkpoint to a checked bundle."""

from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from kronos_export.provenance import bundle_folder, checkpoint_of, locate
from kronos_export.verification import Report, check_bundle
from kronos_rt.backends.bundle import cuda
from kronos_rt.backends.bundle.layout import BUNDLE_MANIFEST, ENGINES, PRECISIONS
from kronos_rt.backends.bundle.manifest import FILES, KIND, Limits, Manifest, describe, write_manifest
from kronos_rt.backends.bundle.opening import open_bundle
from kronos_rt.backends.bundle.ort import import_onnxruntime
from kronos_rt.backends.bundle.trt_builder import ENGINE_FILES, Library, build_engines
from kronos_rt.backends.opening import default_threads
from kronos_rt.data.checks import whole_number
from kronos_rt.errors import BackendError, ModelError, OptionError
from kronos_rt.forecast.settings import MAX_SAMPLES
from kronos_rt.io.files import atomic, check_writable, user_path
from kronos_rt.model.checkpoint import MAX_CONTEXT, Checkpoint
from kronos_rt.model.sources import Source

# TensorRT fixes its caches' lengths and plans its memory by these. On ONNX Runtime a limit costs nothing.
DEFAULT_LIMITS = {
    "onnx": Limits(batch=256, paths=MAX_SAMPLES, horizon=MAX_CONTEXT, lookback=4096),
    "tensorrt": Limits(batch=8, paths=64, horizon=96, lookback=1024),
}
_MOST_LOOKBACK = 8192  # the encoder's scores for all pairs of bars then take 1 GB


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
    """Write a bundle that `kronos_rt.load` and other hosts run, and return its check against the PyTorch modules.

    The folder appears only once that check has passed.

    Args:
        format: "onnx", or "tensorrt" for the same files and engines built from them.
        precision: "float32" or "float16". The tokenizer's encoder is float32 in both.
        max_batch: series in one call of a stage graph; more take several calls.
        max_paths, max_horizon, max_lookback: the most that a forecast may ask for.
        overwrite: replace a bundle at `output`. Nothing else is ever replaced.
    """
    for name, value, choices in (("format", format, tuple(DEFAULT_LIMITS)), ("precision", precision, PRECISIONS)):
        if value not in choices:
            raise OptionError(f"{name} must be {' or '.join(choices)}, not {value!r}")
    output = user_path(output)
    check_writable(output)
    _check_output(output, overwrite)
    built_with = {"kronos-rt": version("kronos-rt"), "onnxruntime": import_onnxruntime().__version__}
    if not find_spec("onnx"):
        raise BackendError("exporting needs onnx: pip install 'kronos-rt[onnx]'")
    built_with |= {name: version(name) for name in ("onnx", "numpy", "torch")}
    library = Library() if format == "tensorrt" else None
    # Only TensorRT for RTX builds without a GPU.
    gpu = cuda.Gpu(0) if library and (cuda.has_gpu() or not library.is_rtx) else None

    if folder := bundle_folder(model):
        raise ModelError(f"{folder} is a bundle already. Export the checkpoint that it came from.")
    checkpoint = checkpoint_of(model, tokenizer, revision, max_context)
    limits = _limits(DEFAULT_LIMITS[format], checkpoint.context, max_batch, max_paths, max_horizon, max_lookback)
    source = {"model": locate(model, output), "tokenizer": locate(tokenizer, output), "revision": revision}
    built_with |= {"tensorrt": library.name} if library else {}

    from kronos_export.onnx.bundle import symbolic_forward, write_graphs  # imports onnx

    with atomic(output) as staged:
        staged.mkdir()
        forward = symbolic_forward(checkpoint, precision)
        manifest = Manifest(forward.model, format, precision, limits, source, built_with, {})
        write_graphs(staged, forward, manifest)
        del forward
        manifest = replace(manifest, files={name: describe(staged / name) for name in FILES})
        write_manifest(staged, manifest)
        if library:
            build_engines(library, staged, manifest, gpu, earlier=output)
        report = _check(staged, checkpoint, ("tensorrt", "cuda") if gpu else ("onnx", "cpu"))
        if library and not gpu:
            report.notes.append("The TensorRT engines were built but NOT RUN: there is no GPU here.")
            report.notes.append("Run `kronos-rt verify` on the machine that will use them.")
        _check_output(output, overwrite)  # again, since all this took a while
    return report


def _check(folder: Path, checkpoint: Checkpoint, where: tuple[str, str]) -> Report:
    report = check_bundle(folder, open_bundle(folder, *where, "float32", None, default_threads()), checkpoint)
    if not report.passed:
        raise BackendError(
            f"nothing was written, because {report.subject} differs from the PyTorch modules: "
            + "; ".join(report.failures)
        )
    return report


def _limits(
    usual: Limits, context: int, batch: int | None, paths: int | None, horizon: int | None, lookback: int | None
) -> Limits:
    def chosen(name: str, value: int | None, default: int, least: int, most: int, why: str = "") -> int:
        return min(max(default, least), most) if value is None else whole_number(f"`{name}`", value, least, most, why)

    return Limits(
        chosen("max_batch", batch, usual.batch, 1, 65_536),
        chosen("max_paths", paths, usual.paths, 1, MAX_SAMPLES),
        chosen("max_horizon", horizon, usual.horizon, 1, context, " (the model's context)"),
        chosen("max_lookback", lookback, usual.lookback, context, max(context, _MOST_LOOKBACK)),
    )


def _check_output(folder: Path, overwrite: bool) -> None:
    """Only a bundle is ever replaced, and only one that holds nothing of the user's."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    manifest = folder / BUNDLE_MANIFEST
    if not (manifest.is_file() and KIND.encode() in manifest.read_bytes()):
        raise OptionError(f"{folder} exists and is not a bundle, so it is never replaced. Name a new folder.")
    for path in folder.rglob("*"):
        match path.relative_to(folder).parts:
            case [name] if path.is_file() and name in (BUNDLE_MANIFEST, *FILES):
                pass
            case [first] | [first, _] if first == ENGINES and path.is_dir():
                pass
            case [first, _, name] if first == ENGINES and name in ENGINE_FILES:
                pass
            case _:
                raise OptionError(f"{path} is no part of a bundle, and replacing {folder} would delete it.")
    if not overwrite:
        raise OptionError(f"{folder} holds a bundle already: name a new folder, or replace it with `overwrite`")
