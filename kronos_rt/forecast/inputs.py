"""What a forecast of one series starts from: its clean history, its statistics and the instants to forecast."""

from typing import NamedTuple

import numpy as np

from kronos_rt.data.cleaning import recent_history
from kronos_rt.data.clock import calendar_fields, format_instant
from kronos_rt.data.messages import plural
from kronos_rt.data.scaling import Statistics, clipped, normalise, statistics
from kronos_rt.data.series import CLOSE, LARGEST, MIN_BARS, History, Series
from kronos_rt.engine.job import Window
from kronos_rt.errors import DataError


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
        """The close of the history's last bar."""
        return float(self.history.values[-1, CLOSE])

    @property
    def is_clipped(self) -> bool:
        """Whether the last close is beyond what the model can see."""
        return bool(clipped(self.history.values[-1:], self.stats)[0, CLOSE])

    def window(self) -> Window:
        """Return the normalised bars and the calendar fields that the engine reads."""
        stamps = calendar_fields(np.concatenate([self.history.instants, self.future]), self.zone)
        return Window(normalise(self.history.values, self.stats), stamps)


class LeftOut(NamedTuple):
    """A symbol that could not be forecast, and why."""

    symbol: str | None
    reason: str
    last_instant: int | None = None

    def __str__(self) -> str:
        return self.reason if self.symbol is None else f"{self.symbol}: {self.reason}"


def usable_history(series: Series, lookback: int, clean: bool = True) -> History:
    """Return the bars that a forecast from the end of a series uses.

    Args:
        series: the bars as they were given.
        lookback: the most bars to return.
        clean: whether to apply the cleaning rules.

    Raises:
        DataError: if too few bars are left, with the reason, or if a number is too large to compute with.
    """
    history = recent_history(series, lookback, clean)
    if len(history.instants) < MIN_BARS:
        raise DataError(_why_too_short(history, series.zone))
    sizes = np.abs(history.values)
    if sizes.max() > LARGEST:
        when = format_instant(history.instants[sizes.max(1).argmax()], series.zone)
        raise DataError(f"the bar at {when} holds a number above 1e100")
    return history


def _why_too_short(history: History, zone: str | None) -> str:
    found, changes = f"only {plural(len(history.instants), 'bar')}", history.changes
    if changes.jump:
        when = format_instant(history.instants[0], zone)
        return (
            f"{found} since the opening jump of {changes.jump:+.0%} at {when}, and {MIN_BARS} are needed: "
            "if it is a split, give adjusted prices; if not, turn `clean` off"
        )
    if dropped := changes.bad_bars + changes.halted_bars:
        found += f" once {dropped} bad or halted are dropped"
    return f"{found}, and {MIN_BARS} are needed"


def make_input(series: Series, history: History, future: np.ndarray) -> ForecastInput:
    """Return the input that forecasts the instants `future` from a history, normalised by its own statistics."""
    return ForecastInput(series.symbol, series.zone, history, statistics(history.values), future)
