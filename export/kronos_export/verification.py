"""Checking any model or bundle, on any backend and in any precision, against the PyTorch modules.

The modules that need torch are imported inside functions, so that importing this package needs none.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kronos_export.provenance import bundle_folder, checkpoint_of, exported_from
from kronos_export.report import NativeReport, Report, SingleCallResult
from kronos_rt.backends.bundle.engine import BundleEngine
from kronos_rt.backends.native.folder import native_folder, read_manifest
from kronos_rt.backends.opening import open_engine
from kronos_rt.data.checks import reject_unknown
from kronos_rt.data.messages import plural
from kronos_rt.data.series import MIN_BARS
from kronos_rt.engine.compare import LIMITS, Comparable, compare, random_window
from kronos_rt.engine.core import Engine
from kronos_rt.engine.job import Sampling, Window
from kronos_rt.errors import OptionError
from kronos_rt.model.checkpoint import Checkpoint
from kronos_rt.model.sources import Source

_SHORT_LOOKBACK, _HORIZON, _PATHS = 97, 4, 2
_LOAD_OPTIONS = ("backend", "device", "precision", "max_context", "threads", "revision")
# Two graphs can each be as far from the modules as was measured, and another window can be twice as bad.
_LOGIT_ERROR_FACTOR = 4


def verify(
    model: Source | Checkpoint,
    tokenizer: Source | None = None,
    *,
    against: Source | Checkpoint | None = None,
    bars: Any = None,
    **options: Any,
) -> Report | NativeReport:
    """Compare a model or a bundle, as `kronos_rt.load(model, **options)` runs it, with the PyTorch modules.

    A native export is compared with the Python runtime instead, which needs no PyTorch.

    Args:
        model: a model or a bundle, as for `kronos_rt.load`, or a native export.
        tokenizer: the tokenizer of `model` or of `against`, if it is not the model's own.
        against: for a bundle, the checkpoint that it was exported from, if that is no longer where it was.
        bars: a frame or a file whose first symbol is used. The default is a random walk.
        **options: `backend`, `device`, `precision`, `max_context`, `threads` and `revision`, as for `kronos_rt.load`.

    Returns:
        The report. A model that differs from the modules raises nothing: see `Report.passed`.

    Raises:
        OptionError: if an option is unknown or out of range.
        ModelError: if the model can't be read, or the bundle's checkpoint is missing or has other weights.
        DataError: if `bars` can't be used.
        BackendError: if PyTorch, the backend or the device is missing.
    """
    reject_unknown(options, _LOAD_OPTIONS)
    if folder := native_folder(model):
        if options:
            raise OptionError(f"{folder} is a native export, which has its own settings and takes no `{min(options)}`")
        from kronos_export.native.checking import check_library

        return check_library(folder, exported_from(folder, read_manifest(folder), against, tokenizer), bars)
    if folder := bundle_folder(model):
        # With `against`, the tokenizer is that checkpoint's.
        engine = open_engine(folder, tokenizer if against is None else None, **options)
        assert isinstance(engine, BundleEngine)
        return check_bundle(folder, engine, exported_from(folder, engine.manifest, against, tokenizer), bars)
    if against is not None:
        raise OptionError("`against` is for a bundle: a model is compared with its own PyTorch modules")
    precision = options.get("precision", "float32")
    if precision not in LIMITS:
        raise OptionError(f"precision must be one of {', '.join(LIMITS)}, not {precision!r}")
    from kronos_export.oracle import ModuleOracle

    checkpoint = checkpoint_of(model, tokenizer, options.pop("revision", None), options.pop("max_context", None))
    engine = open_engine(checkpoint, **options)
    return _check_engine(engine, ModuleOracle(checkpoint, engine), precision, bars, _HORIZON, _PATHS)


def check_bundle(folder: Path, engine: BundleEngine, checkpoint: Checkpoint, bars: Any = None) -> Report:
    """Compare a bundle's stages with the PyTorch modules, and then its `forecast.onnx` with the stages.

    Args:
        folder: the bundle.
        engine: runs its stages.
        checkpoint: what it was exported from.
        bars: as for `verify`.

    Raises:
        DataError: if `bars` can't be used.
        BackendError: if PyTorch or ONNX Runtime is missing, or a graph can't be run.
    """
    from kronos_export.onnx.single_call import measure_single_call
    from kronos_export.oracle import ModuleOracle

    precision, limits = engine.manifest.precision, engine.manifest.limits
    oracle = ModuleOracle(checkpoint, engine)
    report = _check_engine(engine, oracle, precision, bars, min(_HORIZON, limits.horizon), min(_PATHS, limits.paths))
    # With a shorter context, forecast.onnx accepts no input. Stages that are wrong are no reference for it.
    if engine.context > MIN_BARS and report.passed:
        logit_error = max(result.figures.logit_error for result in report.comparisons.values())
        errors = measure_single_call(folder, engine, oracle, _LOGIT_ERROR_FACTOR * logit_error)
        report.single_call = SingleCallResult(errors.largest, LIMITS[precision].forecast_error)
        if errors.incomplete_paths:
            report.notes.append(
                f"In {plural(errors.incomplete_paths, 'path')} of forecast.onnx the later bars were NOT CHECKED: "
                "in every window, rounding could have changed a draw."
            )
    return report


def _check_engine(engine: Engine, oracle: Comparable, precision: str, bars: Any, horizon: int, paths: int) -> Report:
    horizon = min(horizon, engine.context)
    report = Report(f"{engine.name} in {precision} on backend {engine.backend}")
    for window in _windows(engine, horizon, bars):
        case = f"{len(window.bars)} + {horizon} bars"
        report.comparisons[case] = compare(engine, oracle, window, horizon=horizon, paths=paths, precision=precision)
    return report


def _lookbacks(engine: Engine, horizon: int) -> list[int]:
    """Return the length of a short history, and of one whose last step slides the window."""
    short = max(min(_SHORT_LOOKBACK, engine.context - horizon), 1)
    sliding = min(engine.context - horizon + 2, engine.max_lookback)
    return sorted({short, sliding})


def _windows(engine: Engine, horizon: int, bars: Any) -> Iterator[Window]:
    if bars is None:
        yield from (random_window(lookback, horizon) for lookback in _lookbacks(engine, horizon))
        return
    from kronos_rt.forecast.settings import Settings
    from kronos_rt.forecast.universe import plan, require_some, select
    from kronos_rt.io.readers.reading import log_notes, read_table

    table = read_table(bars)
    log_notes(table, bars)
    for lookback in _lookbacks(engine, horizon):
        inputs, left_out = plan(
            select(table, Settings(horizon, 1, max(lookback, MIN_BARS), Sampling())), horizon, None, None
        )
        require_some(len(inputs), left_out)
        yield inputs[0].window()
