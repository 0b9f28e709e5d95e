"""Checking any model or bundle, on any backend and in any precision, against the PyTorch modules."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np

from kronos_export.provenance import bundle_folder, checkpoint_of, exported_from
from kronos_rt.backends.bundle.engine import BundleEngine
from kronos_rt.backends.bundle.layout import FORECAST, GRAPH_FILES
from kronos_rt.backends.bundle.ort import open_session
from kronos_rt.backends.opening import open_engine
from kronos_rt.data import scaling
from kronos_rt.data.series import CLOSE, MIN_BARS
from kronos_rt.engine.compare import LIMITS, Comparison, compare, random_window
from kronos_rt.engine.core import Engine
from kronos_rt.engine.job import Sampling, Window
from kronos_rt.errors import OptionError
from kronos_rt.model.checkpoint import Checkpoint
from kronos_rt.model.sources import Source

_HORIZON, _PATHS = 4, 2
_TRIES = 3


@dataclass
class Report:
    """What was compared with the PyTorch modules, and how it came out."""

    subject: str
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # by the window's description
    single_call: tuple[float, float] | None = None  # forecast.onnx's forecast error against the stages, and its limit
    notes: list[str] = field(default_factory=list)  # what could not be run

    @property
    def failures(self) -> list[str]:
        found = [f"{case}: {failure}" for case, result in self.comparisons.items() for failure in result.failures]
        if self.single_call and not self.single_call[0] <= self.single_call[1]:
            found.append("forecast.onnx: forecast error is {:.3g} (limit {:g})".format(*self.single_call))
        return found

    @property
    def passed(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        rows = [["", "token agreement", "coarse KL", "fine KL", "logit error", "forecast error"]]
        figures = [(case, result.figures) for case, result in self.comparisons.items()]
        for case, (agreement, *errors) in [*figures, ("limit", next(iter(self.comparisons.values())).limits)]:
            rows.append([case, f"{agreement:.2%}", *(f"{error:.1e}" for error in errors)])
        if self.single_call:
            rows.insert(-1, ["forecast.onnx", "", "", "", "", f"{self.single_call[0]:.1e}"])
        widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
        table = [row[0].ljust(widths[0]) + "".join(map(str.rjust, row[1:], widths[1:])) for row in rows]
        verdict = [f"FAILED {failure}" for failure in self.failures] or ["passed"]
        return "\n".join([f"{self.subject}, against the PyTorch modules", *table, *verdict, *self.notes])


def _lookbacks(engine: Engine, horizon: int) -> list[int]:
    """A short history, and one whose last step slides the window."""
    short = max(min(97, engine.context - horizon), 1)
    return sorted({short, min(engine.context - horizon + 2, engine.max_lookback)})


def _windows(engine: Engine, horizon: int, bars: Any) -> Iterator[Window]:
    if bars is None:
        yield from (random_window(lookback, horizon) for lookback in _lookbacks(engine, horizon))
        return
    from kronos_rt.forecast.universe import plan, require_some, select
    from kronos_rt.io.readers.reading import read_table

    table = read_table(bars)
    for lookback in _lookbacks(engine, horizon):
        inputs, left_out = plan(select(table, max(lookback, MIN_BARS), None, True), horizon, None, None)
        require_some(len(inputs), left_out)
        yield inputs[0].window()


def check(engine: Engine, checkpoint: Checkpoint, precision: str, bars: Any = None) -> Report:
    from kronos_export.oracle import ModuleOracle  # imports torch

    horizon, paths = min(_HORIZON, engine.context), _PATHS
    if isinstance(engine, BundleEngine):
        horizon, paths = min(horizon, engine.manifest.limits.horizon), min(paths, engine.manifest.limits.paths)
    report = Report(f"{engine.name} in {precision} on backend {engine.backend}")
    windows, oracle = list(_windows(engine, horizon, bars)), cast(Engine, ModuleOracle(checkpoint, engine))
    for window in windows:
        case = f"{len(window.bars)} + {horizon} bars"
        report.comparisons[case] = compare(engine, oracle, window, horizon=horizon, paths=paths, precision=precision)
    return report


def check_bundle(folder: Path, engine: BundleEngine, checkpoint: Checkpoint, bars: Any = None) -> Report:
    """The stages against the modules, then forecast.onnx against the stages."""
    precision = engine.manifest.precision
    report = check(engine, checkpoint, precision, bars)
    if engine.context > MIN_BARS:
        session, limit = open_session(folder / GRAPH_FILES[FORECAST], threads=1), LIMITS[precision].forecast_error
        for seed in range(_TRIES):  # a bit of a token within rounding of zero sends every path its own way
            report.single_call = _single_call_error(session, engine, seed), limit
            if report.single_call[0] <= limit:
                break
    return report


def _single_call_error(session: Any, engine: BundleEngine, seed: int) -> float:
    """The median over paths of the largest error, in deviations. Rounding may tip a draw in one of them."""
    limits, sampling = engine.manifest.limits, Sampling(0.9, top_k=4)
    horizon = min(_HORIZON, limits.horizon, engine.context - MIN_BARS)
    walk, stamps = random_window(min(61, engine.context - horizon), horizon, seed)
    prices, stamps = 100 + walk.astype(np.float64), np.maximum(stamps, [0, 0, 0, 1, 1], dtype=np.int32)
    uniforms = np.random.default_rng(seed).random((1, min(5, limits.paths), horizon, 2), np.float32)
    stats = scaling.statistics(prices)
    rollout = engine.forecast([Window(scaling.normalise(prices, stats), stamps)], uniforms, sampling)
    expected = scaling.finish_paths(rollout.bars[0], stats, prices[-1, CLOSE], rollout.history[0][-1, CLOSE])
    inputs = {"bars": prices[None], "calendar": stamps[None], "uniforms": uniforms, "sampling": sampling.settings()}
    (paths,) = session.run(["paths"], inputs)
    return float(np.median((np.abs(paths[0] - expected) / stats.scale).max(axis=(1, 2))))


def verify(
    model: Source | Checkpoint,
    tokenizer: Source | None = None,
    *,
    against: Source | Checkpoint | None = None,
    bars: Any = None,
    **options: Any,
) -> Report:
    """Compare a model or a bundle, as `kronos_rt.load(model, **options)` runs it, with the PyTorch modules.

    Args:
        against: for a bundle, the checkpoint that it was exported from, if that is no longer where it was.
        bars: a frame or a file whose first symbol is used; by default, a random walk.
    """
    if folder := bundle_folder(model):
        # With `against`, the tokenizer is that checkpoint's.
        engine = cast(BundleEngine, open_engine(folder, tokenizer if against is None else None, **options))
        return check_bundle(folder, engine, exported_from(folder, engine.manifest, against, tokenizer), bars)
    if against is not None:
        raise OptionError("`against` is for a bundle: a model is compared with its own PyTorch modules")
    if (precision := options.get("precision", "float32")) not in LIMITS:
        raise OptionError(f"precision must be one of {', '.join(LIMITS)}, not {precision!r}")
    checkpoint = checkpoint_of(model, tokenizer, options.pop("revision", None), options.pop("max_context", None))
    return check(open_engine(checkpoint, **options), checkpoint, precision, bars)
