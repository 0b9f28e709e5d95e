"""A loaded model, and what it can be asked."""

import logging
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from kronos_rt.backends.opening import open_engine
from kronos_rt.data.checks import whole_number
from kronos_rt.data.clock import bar_size
from kronos_rt.data.series import MIN_BARS
from kronos_rt.engine.core import Engine
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.calibration import checked_correction
from kronos_rt.forecast.inputs import make_input, sample_paths
from kronos_rt.forecast.result import Forecast
from kronos_rt.forecast.settings import SamplingOptions, resolve_settings
from kronos_rt.forecast.universe import plan, read_future, require_some, select
from kronos_rt.io.progress import progress_bar
from kronos_rt.io.readers.reading import read_table
from kronos_rt.model.checkpoint import Checkpoint
from kronos_rt.model.sources import Source
from kronos_rt.stream.stream import FREE_POSITIONS, Stream

if TYPE_CHECKING:
    import pandas as pd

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
) -> "Runtime":
    """Load a model: kronos-mini, kronos-small, kronos-base, demo, a hub id, a folder or an exported bundle.

    The tokenizer and the context length that belong to it are found, unless they are given.
    """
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
    """Made by `load`. One runtime can be called from many threads."""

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
            samples: paths for each symbol; 32.
            lookback: bars of history; by default, what the horizon leaves of the model's context.
            temperature: 1; 0 is greedy.
            top_p: 1.
            top_k: 0, which keeps every token. Any other value overrides `top_p`.
            preset: the paper's sampling for "price", "volatility" or "synthetic".
            seed: the same seed and bars give the same paths.
            future: the timestamps to forecast; by default they are inferred from the history.
            calendar: an exchange's code, such as "XNYS", whose holidays the inferred timestamps skip.
            as_of: ignore bars after this date or time.
            calibration: a file saved by `kronos-rt evaluate`, or a Calibration, to correct the quantiles of close.
            clean: drop bad ticks and halts, and adjust for splits or start after them.
            raw: leave sampled bars as the model gives them, unshifted and perhaps not valid candles.
            progress: show a bar on a terminal once the work has taken a second.
        """
        times = None if future is None else read_future(future)
        settings = resolve_settings(
            self.engine, len(times.instants) if times and horizon is None else horizon, **options
        )
        if times and len(times.instants) != settings.horizon:
            raise OptionError(f"future has {len(times.instants)} timestamps, but horizon is {settings.horizon}")
        table = read_table(bars)
        settings.check_size(len(table.bounds) - 1)
        inputs, left_out = plan(select(table, settings.lookback, as_of, clean), settings.horizon, times, calendar)
        require_some(len(inputs), left_out)
        sizes = () if calibration is None else {bar_size(origin.history.instants) for origin in inputs}
        correction = checked_correction(calibration, self.engine, settings, *sizes)
        with progress_bar(len(inputs) * settings.samples * settings.horizon, "Forecasting", progress) as advance:
            paths = sample_paths(self.engine, inputs, settings, advance)
        if left_out:
            log.warning("left out %d of %d symbols", len(left_out), len(left_out) + len(inputs))
        return Forecast(paths, inputs, self.label, settings, left_out, table.dropped, correction)

    def walk_forward(
        self,
        bars: Any,
        horizon: int | None = None,
        *,
        windows: int | None = None,
        step: int | None = None,
        **options: Any,
    ) -> "pd.DataFrame":
        """Forecast from many past cutoffs, each time from the bars known then, as `forecast` would have.

        Returns `Forecast.to_frame()`'s columns with `cutoff` and the `actual_*` bars, by symbol, cutoff and step.

        Args:
            bars: as for `forecast`, or a list of such.
            windows: how many cutoffs; by default, all that the bars hold. The last window ends at the last bar.
            step: bars from one cutoff to the next; the horizon.
            options: those of `forecast` but `future` and `as_of`, and these:
                quantiles: of close; 0.1, 0.5 and 0.9.
                start, end: the earliest cutoff, and the last bar to use.
                adjusted: the prices have no splits, so every gap in the actual bars is the market's.
                price_limit: the market's daily limit, a fall past which is a split; inferred, and 0 for none.
                scheduler: a Dask scheduler's address, or a `distributed.Client`, to run on.
                resume: a folder that keeps finished shards, so that a run that was killed goes on from them.
        """
        from kronos_rt.research.walk import walk_forward

        return walk_forward(self, bars, horizon=horizon, windows=windows, step=step, **options)

    def embed(self, bars: Any, *, lookback: int | None = None, as_of: Any = None, clean: bool = True) -> np.ndarray:
        """The predictor's last hidden state for each series, in order of first appearance: float32 [series, width].

        A row must stand for each symbol, so one that can't be read is an error here.
        """
        lookback = max(self.context, MIN_BARS) if lookback is None else lookback
        lookback = whole_number("lookback", lookback, MIN_BARS, self.engine.max_lookback)
        usable, left_out = select(read_table(bars), lookback, as_of, clean)
        if left_out:
            raise DataError(str(left_out[0]))
        nothing = np.empty(0, np.int64)
        return self.engine.embed([make_input(series, history, nothing).window() for series, history in usable])

    def stream(
        self,
        bars: Any,
        horizon: int = 1,
        *,
        calendar: str | None = None,
        calibration: Any = None,
        clean: bool = True,
        **options: Unpack[SamplingOptions],
    ) -> Stream:
        """Follow one symbol or many bar by bar, from this history on. The options are those of `forecast`.

        By default the lookback leaves 64 bars of the context free, for the window to grow into.
        """
        horizon = whole_number("horizon", horizon, 1, self.context - MIN_BARS, " (the context, less some history)")
        if options.get("lookback") is None:
            options["lookback"] = max(self.context - horizon - FREE_POSITIONS, MIN_BARS)
        settings = resolve_settings(self.engine, horizon, **options)
        return Stream.open(self.engine, bars, settings, bool(clean), calendar, calibration)

    def restore(self, path: Source) -> Stream:
        """Go on with the stream that `Stream.save` wrote."""
        return Stream.restore(self.engine, path)

    def warmup(
        self, *, series: int = 1, lookback: int | None = None, horizon: int | None = None, samples: int | None = None
    ) -> None:
        """Compile and allocate for forecasts of this size now, so that the first real one is as fast as the rest."""
        settings = resolve_settings(self.engine, horizon=horizon, samples=samples, lookback=lookback)
        series = whole_number("series", series, 1)
        settings.check_size(series)
        self.engine.warmup(series=series, lookback=settings.lookback, horizon=settings.horizon, paths=settings.samples)
