"""From a series to where its forecast starts, and from there to finished paths. NumPy only."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from kronos_rt.data.cleaning import recent_history
from kronos_rt.data.clock import calendar_fields, format_instant
from kronos_rt.data.scaling import Statistics, clipped, denormalise, finish_paths, normalise, statistics
from kronos_rt.data.series import CLOSE, LARGEST, MIN_BARS, History, Series
from kronos_rt.engine.job import Rollout, Sampling, Window, draw_uniforms
from kronos_rt.errors import DataError
from kronos_rt.forecast.settings import Settings


class Forecaster(Protocol):
    """An engine, or a stream's caches."""

    def forecast(
        self,
        windows: Sequence[Window],
        uniforms: np.ndarray,
        sampling: Sampling,
        progress: Callable[[int], object] | None,
    ) -> Rollout: ...


class ForecastInput(NamedTuple):
    """One series at the moment of a forecast."""

    symbol: str | None
    zone: str | None
    history: History
    stats: Statistics  # what the history is normalised with
    future: np.ndarray  # int64 [horizon]: the instants to forecast
    stats_age: int = 0  # bars since the statistics were taken; above 0 only in a stream
    warning: str = ""  # a stream's reason not to trust the history

    @property
    def last_close(self) -> float:
        return float(self.history.values[-1, CLOSE])

    @property
    def is_clipped(self) -> bool:
        """Whether the last close is beyond what the model can see."""
        return bool(clipped(self.history.values[-1:], self.stats)[0, CLOSE])

    def window(self) -> Window:
        stamps = calendar_fields(np.concatenate([self.history.instants, self.future]), self.zone)
        return Window(normalise(self.history.values, self.stats), stamps)


def usable_history(series: Series, lookback: int, clean: bool = True) -> History:
    """The clean bars that a forecast from the series' end uses. Too few are an error that says why."""
    history = recent_history(series, lookback, clean)
    count, changes = len(history.instants), history.changes
    if count >= MIN_BARS:
        if np.abs(history.values).max() > LARGEST:
            row = np.abs(history.values).max(1).argmax()
            raise DataError(
                f"the bar at {format_instant(history.instants[row], series.zone)} holds a number above 1e100"
            )
        return history
    have = f"only {count} bar{'s' * (count != 1)}"
    if changes.jump:
        when = format_instant(history.instants[0], series.zone)
        raise DataError(
            f"{have} since the opening jump of {changes.jump:+.0%} at {when}, and {MIN_BARS} are needed: "
            "if it is a split, give adjusted prices; if not, turn `clean` off"
        )
    dropped = changes.bad_bars + changes.halted_bars
    raise DataError(f"{have}{f' once {dropped} bad or halted are dropped' * bool(dropped)}, and {MIN_BARS} are needed")


def make_input(series: Series, history: History, future: np.ndarray) -> ForecastInput:
    return ForecastInput(series.symbol, series.zone, history, statistics(history.values), future)


def sample_paths(
    engine: Forecaster,
    inputs: Sequence[ForecastInput],
    settings: Settings,
    progress: Callable[[int], object] | None = None,
    names: Sequence[str | int] | None = None,
) -> np.ndarray:
    """Sampled futures in the series' own units: float64 [series, samples, horizon, 6].

    `names` key the random numbers. By default they are the symbols, or the positions of series that have none.
    """
    if names is None:
        names = [i if origin.symbol is None else origin.symbol for i, origin in enumerate(inputs)]
    uniforms = np.empty((len(inputs), settings.samples, settings.horizon, 2), np.float32)
    for numbers, origin, name in zip(uniforms, inputs, names, strict=True):
        numbers[:] = draw_uniforms(settings.seed, name, origin.history.instants[-1], settings.samples, settings.horizon)
    rollout = engine.forecast([origin.window() for origin in inputs], uniforms, settings.sampling, progress)
    stats = Statistics(*map(np.array, zip(*(origin.stats for origin in inputs), strict=True)))
    if settings.raw:
        return denormalise(rollout.bars, stats)
    last_close = np.array([origin.last_close for origin in inputs])
    return finish_paths(rollout.bars, stats, last_close, np.array([bars[-1, CLOSE] for bars in rollout.history]))
