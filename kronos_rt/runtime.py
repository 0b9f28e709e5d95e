"""A loaded model, and what it can be asked."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Never, Unpack

import numpy as np

from kronos_rt.backends.opening import open_engine
from kronos_rt.data.checks import reject_unknown, whole_number
from kronos_rt.data.clock import DAY, bar_size
from kronos_rt.data.series import COLUMNS, MIN_BARS, Series
from kronos_rt.engine.core import Engine
from kronos_rt.engine.job import Sampling
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.calibration import checked_correction, open_calibration
from kronos_rt.forecast.inputs import forecast_history, make_input
from kronos_rt.forecast.result import Forecast
from kronos_rt.forecast.sampling import sample_paths
from kronos_rt.forecast.settings import (
    DEFAULT_STREAM_HORIZON,
    SamplingOptions,
    Settings,
    checked_lookback,
    resolve_settings,
    resolve_stream_settings,
)
from kronos_rt.forecast.universe import plan, read_future, require_some, select
from kronos_rt.io.progress import progress_bar
from kronos_rt.io.readers.reading import read_table
from kronos_rt.model.checkpoint import Checkpoint
from kronos_rt.model.sources import Source
from kronos_rt.stream.state import StreamRules
from kronos_rt.stream.stream import Stream

if TYPE_CHECKING:
    import pandas as pd

    from kronos_rt.research.walk import WalkForwardOptions

log = logging.getLogger("kronos_rt")


def load(
    model: Source | Checkpoint,
    tokenizer: Source | None = None,
    *,
    backend: str = "auto",
    device: str = "auto",
    precision: str = "float32",
    max_context: int | None = None,
    threads: int | None = None,
    revision: str | None = None,
    **unknown: Never,
) -> "Runtime":
    """Load a model, with the tokenizer and the context length that belong to it.

    Args:
        model: kronos-mini, kronos-small, kronos-base, demo, a hub id, a folder or an exported bundle.
        tokenizer: a hub id or a folder, for a model that doesn't record its own.
        backend: auto, cpu, triton or torch; for a bundle, onnx or tensorrt.
        device: auto, cpu, cuda, or a GPU's number such as cuda:1.
        precision: float32; int16 or int8 on `cpu`; float16 on `triton`.
        max_context: the most bars that the model sees at once; by default, the model's own.
        threads: the number of CPU threads; by default, one for each core.
        revision: a branch, tag or commit of a model on the hub.
        **unknown: any other option is an error that names it.

    Returns:
        The runtime.

    Raises:
        ModelError: if the model can't be found or read, or the tokenizer does not match it.
        BackendError: if the backend or the device can't be used.
        OptionError: if an option is unknown or out of range.
    """
    reject_unknown(unknown, ())
    options: dict[str, Any] = {
        "tokenizer": tokenizer,
        "backend": backend,
        "device": device,
        "precision": precision,
        "max_context": max_context,
        "threads": threads,
        "revision": revision,
    }
    source = None if isinstance(model, Checkpoint) else model  # keeping a Checkpoint would hold the weights twice
    return Runtime(open_engine(model, **options), options | {"model": source})


class Runtime:
    """A loaded model, made by `load`. One runtime can be called from many threads."""

    def __init__(self, engine: Engine, loaded_with: dict[str, Any] | None = None) -> None:
        self.engine = engine
        self.loaded_with = loaded_with or {}  # so that a cluster's workers can load the same
        self.name, self.label, self.context, self.backend = engine.name, engine.label, engine.context, engine.backend

    def __repr__(self) -> str:
        return f"<Runtime of {self.label.title}: context {self.context}, backend {self.backend}>"

    def forecast(
        self,
        bars: Any,
        horizon: int | None = None,
        *,
        future: Any = None,
        calendar: str | None = None,
        as_of: Any = None,
        calibration: Any = None,
        clean: bool = True,
        progress: bool = True,
        **options: Unpack[SamplingOptions],
    ) -> Forecast:
        """Sample the next bars of one symbol or many.

        Args:
            bars: a pandas or Polars frame, an Arrow table or a file; `read_bars` has options for unusual ones.
            horizon: bars to forecast; 24, or as many as `future` has.
            future: the timestamps to forecast; by default they are inferred from the history.
            calendar: an exchange's code, such as "XNYS", whose holidays the inferred timestamps skip.
            as_of: ignore bars after this date or time.
            calibration: a file saved by `kronos-rt evaluate`, or a Calibration, to correct the quantiles of close.
            clean: drop bad ticks and halts, and adjust for splits or start after them.
            progress: show a bar on a terminal once the work has taken a second.
            **options: `samples`, `lookback`, `seed` and the other `SamplingOptions`.

        Returns:
            The forecast. A symbol that can't be forecast is listed in its `left_out`.

        Raises:
            DataError: if the bars can't be read, or no symbol can be forecast.
            OptionError: if an option is unknown or out of range.
        """
        times = None if future is None else read_future(future)
        settings = resolve_settings(
            self.engine, len(times.instants) if times and horizon is None else horizon, **options
        )
        if times and len(times.instants) != settings.horizon:
            raise OptionError(f"future has {len(times.instants)} timestamps, but horizon is {settings.horizon}")
        table = read_table(bars)
        settings.check_size(len(table.bounds) - 1)
        inputs, left_out = plan(select(table, settings, as_of, clean), settings.horizon, times, calendar)
        require_some(len(inputs), left_out)
        sizes = () if calibration is None else {bar_size(one.history.instants) for one in inputs}
        correction = checked_correction(calibration, self.engine, settings, *sizes)
        with progress_bar(len(inputs) * settings.samples * settings.horizon, "Forecasting", progress) as advance:
            paths = sample_paths(self.engine, inputs, settings, advance)
        if left_out:
            log.warning("left out %d of %d symbols", len(left_out), len(left_out) + len(inputs))
        return Forecast(paths, inputs, self.label, settings, left_out, table.notes, correction)

    def walk_forward(
        self,
        bars: Any,
        horizon: int | None = None,
        *,
        windows: int | None = None,
        step: int | None = None,
        **options: Unpack["WalkForwardOptions"],
    ) -> "pd.DataFrame":
        """Forecast from many past cutoffs, each time from the bars known then, as `forecast` would have.

        Args:
            bars: as for `forecast`, or a list of such.
            horizon: bars to forecast from each cutoff; 24.
            windows: how many cutoffs; by default, all that the bars hold. The last window ends at the last bar.
            step: bars from one cutoff to the next; the horizon.
            **options: the `WalkForwardOptions`: those of `forecast` but `future` and `as_of`, and others such as
                `start`, `end`, `live`, `quantiles`, `scheduler` and `resume`.

        Returns:
            `Forecast.to_frame()`'s columns with `cutoff` and the `actual_*` bars, by symbol, cutoff and step.

        Raises:
            DataError: if the bars can't be read, or hold no window.
            OptionError: if an option is unknown or out of range.
        """
        from kronos_rt.research.walk import walk_forward

        return walk_forward(self, bars, horizon=horizon, windows=windows, step=step, **options)

    def embed(self, bars: Any, *, lookback: int | None = None, as_of: Any = None, clean: bool = True) -> np.ndarray:
        """Compute the predictor's last hidden state for each series.

        Args:
            bars: as for `forecast`.
            lookback: bars of history; by default, the model's context.
            as_of: ignore bars after this date or time.
            clean: as for `forecast`.

        Returns:
            float32 [series, width], with the symbols in order of first appearance.

        Raises:
            DataError: if any symbol can't be read, since its row would be missing.
        """
        lookback = checked_lookback(self.engine, self.context if lookback is None else lookback)
        usable, left_out = select(read_table(bars), Settings(1, 1, lookback, Sampling()), as_of, clean)
        if left_out:
            raise DataError(str(left_out[0]))
        nothing = np.empty(0, np.int64)
        return self.engine.embed([make_input(series, history, nothing).window() for series, history in usable])

    def stream(
        self,
        bars: Any,
        horizon: int = DEFAULT_STREAM_HORIZON,
        *,
        calendar: str | None = None,
        calibration: Any = None,
        clean: bool = True,
        **options: Unpack[SamplingOptions],
    ) -> Stream:
        """Follow one symbol or many bar by bar, from this history on.

        Args:
            bars: the history, as for `forecast`.
            horizon: bars to forecast after each new bar.
            calendar: as for `forecast`.
            calibration: as for `forecast`.
            clean: as for `forecast`.
            **options: the `SamplingOptions`. The default lookback leaves 64 bars of the context free.

        Returns:
            The stream. A symbol that can't be followed is listed in its `left_out`.

        Raises:
            DataError: if the bars can't be read, or no symbol can be followed.
            OptionError: if an option is unknown or out of range.
        """
        settings = resolve_stream_settings(self.engine, horizon, **options)
        rules = StreamRules.of(settings, self.context, clean, calendar)
        stream = Stream(self.engine, rules, None if calibration is None else open_calibration(calibration))
        stream.left_out = stream.add(bars)
        return stream

    def restore(self, path: Source) -> Stream:
        """Return the stream that `Stream.save` wrote to `path`.

        Raises:
            DataError: if the file is missing, damaged or from a later release.
            ModelError: if it was saved with other weights.
        """
        return Stream.restore(self.engine, path)

    def warmup(
        self, *, series: int = 1, lookback: int | None = None, horizon: int | None = None, samples: int | None = None
    ) -> None:
        """Compile and allocate for forecasts of this size now, so that the first real one is as fast as the rest.

        `series` is the number of symbols, and the other arguments are those of `forecast`. Raises OptionError if one
        is out of range.
        """
        settings = resolve_settings(self.engine, horizon=horizon, samples=samples, lookback=lookback)
        series = whole_number("series", series, 1)
        settings.check_size(series)
        self.engine.warmup(series=series, lookback=settings.lookback, horizon=settings.horizon, paths=settings.samples)
        # The arithmetic around the model is compiled at its first use, so a few made-up bars are taken through it.
        made_up = Series("", DAY * np.arange(MIN_BARS), np.ones((len(COLUMNS), MIN_BARS)))
        history = forecast_history(made_up, replace(settings, auto_lookback=True))
        inputs = [make_input(made_up, history, DAY * (MIN_BARS + np.arange(settings.horizon)))]
        Forecast(sample_paths(self.engine, inputs, settings), inputs, self.label, settings).reliable  # noqa: B018
