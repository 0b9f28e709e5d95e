"""Checking a native export's library against the Python runtime, bit by bit."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kronos_export.native import targets
from kronos_export.native.building import call_for_target
from kronos_export.report import NativeReport
from kronos_kernels.cpu.numba_internals import TARGET_FEATURES
from kronos_rt.backends.native.library import NativeModel, NativeStream, UnsuitableCpuError, native_bars
from kronos_rt.benchmark.calls import random_bars
from kronos_rt.data.clock import bar_size
from kronos_rt.data.series import COLUMNS, MIN_BARS, PRICES
from kronos_rt.errors import DataError
from kronos_rt.io.readers.reading import to_series
from kronos_rt.model.checkpoint import Checkpoint
from kronos_rt.runtime import Runtime, load

_HORIZON, _PATHS = 4, 5
_UPDATES = 20  # These pass a renewal of the window.
_JUMP = 1.2


def check_library(folder: Path, checkpoint: Checkpoint, bars: Any = None) -> NativeReport:
    """Compare a native export with the Python runtime, on kernels for the same CPU.

    Args:
        folder: the export.
        checkpoint: what it was exported from.
        bars: a frame or a file whose first symbol is used. The default is a random walk with a jump.

    Returns:
        The report. If this CPU can't run the library, it compares nothing and says so.

    Raises:
        ModelError: if the folder is damaged.
        DataError: if `bars` can't be used.
    """
    report = NativeReport(f"the library of {checkpoint.name}")
    try:
        model = NativeModel(folder)
    except UnsuitableCpuError as error:
        report.notes.append(f"NOT CHECKED: {error}. Run `kronos-rt verify` on the machine that it is for.")
        return report
    manifest = model.manifest
    array = _made_up_bars(manifest.model.context) if bars is None else native_bars(to_series(bars)[0])
    if len(array) < MIN_BARS + _UPDATES:
        raise DataError(f"checking a library needs {MIN_BARS + _UPDATES} bars, and there are {len(array)}")
    if set(manifest.cpu_features) == set(targets.required_features(TARGET_FEATURES)):
        report.differing = _compare(folder, checkpoint, array)
    else:
        target = targets.environment_for(manifest.cpu, manifest.cpu_features)
        report.differing = call_for_target(target, _compare, folder, checkpoint, array)
    report.subject += f" in {manifest.precision} for {manifest.cpu}"
    return report


def _made_up_bars(context: int) -> np.ndarray:
    frame = random_bars(context + _UPDATES)
    frame.loc[context + _UPDATES // 2 :, list(PRICES)] *= _JUMP
    return native_bars(to_series(frame)[0])


def _frame(bars: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"timestamp": bars["time"].view("M8[ns]"), **{name: bars[name] for name in COLUMNS}})


def _compare(folder: Path, checkpoint: Checkpoint, bars: np.ndarray) -> dict[str, tuple[int, int]]:
    """Return, for each case, the number of paths that differ and the number that were compared."""
    model = NativeModel(folder)
    manifest = model.manifest
    runtime = load(checkpoint, backend="cpu", precision=manifest.precision, max_context=manifest.model.context)
    counts: dict[str, tuple[int, int]] = {}
    for case, ours, theirs in _paths(model, runtime, bars):
        differing, compared = counts.get(case, (0, 0))
        counts[case] = differing + int((ours != theirs).any((1, 2)).sum()), compared + len(ours)
    return counts


def _paths(model: NativeModel, runtime: Runtime, bars: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield the name of a case, the library's paths, and the runtime's."""
    horizon, samples = min(_HORIZON, model.manifest.max_horizon), min(_PATHS, model.manifest.max_paths)
    future = bars["time"][-1] + bar_size(bars["time"]) * np.arange(1, horizon + 1)
    cases: dict[str, dict[str, Any]] = {"forecast": {}, "short forecast": {"lookback": MIN_BARS, "top_p": 0.9}}
    for case, options in cases.items():
        expected = runtime.forecast(_frame(bars), future=future.view("M8[ns]"), samples=samples, clean=False, **options)
        yield case, model.forecast(bars, future, samples=samples, **options)[0], expected.paths[0]

    history, coming = bars[:-_UPDATES], bars[-_UPDATES:]
    ours = NativeStream(model, history, horizon=horizon, samples=samples)
    theirs = runtime.stream(_frame(history), horizon, samples=samples, clean=False)
    for bar in coming:
        time, *values = bar.item()
        expected = theirs.update(np.datetime64(time, "ns"), *values)
        yield "stream", ours.update(bar, expected.instants[0]), expected.paths[0]
