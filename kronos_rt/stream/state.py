"""One symbol of a stream: the bars that it holds, and the forecast input that follows from them.

A state is never changed. Each edit returns a new one, so an edit that fails leaves nothing behind. Everything but the
bars is derived from the bars, which is why a forecast does not depend on the calls that brought them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kronos_rt.data.checks import whole_number
from kronos_rt.data.cleaning import first_row_needed
from kronos_rt.data.clock import format_instant
from kronos_rt.data.filler import is_filler
from kronos_rt.data.hashing import series_key
from kronos_rt.data.scaling import Statistics
from kronos_rt.data.schedule import Schedule, infer_schedule, recent_timetable, timetable_instants
from kronos_rt.data.screening import CONTEXT_BARS, context_bars
from kronos_rt.data.series import CLOSE, COLUMNS, PRICES, VOLUME, History, Series
from kronos_rt.data.stamps import calendar_fields
from kronos_rt.engine.job import Window
from kronos_rt.errors import DataError
from kronos_rt.forecast.inputs import ForecastInput, usable_history
from kronos_rt.forecast.settings import Settings
from kronos_rt.forecast.universe import is_long_before
from kronos_rt.stream.bar import Bar
from kronos_rt.stream.renewal import (
    KEPT_MARGIN,
    Geometry,
    WindowPlan,
    compiled_plan_windows,
    compiled_write_window,
    is_far_ahead,
    window_geometry,
)

_KEPT_SCHEDULES = 4
_MOST_FILLER = 512
_NO_INSTANTS = np.empty(0, np.int64)


class StreamRules(NamedTuple):
    """The settings that turn a symbol's bars into a forecast's input."""

    settings: Settings
    geometry: Geometry
    clean: bool
    calendar: str | None

    @classmethod
    def of(cls, settings: Settings, context: int, clean: bool, calendar: str | None) -> "StreamRules":
        """Return the rules for a model with this `context`. Raises OptionError if the lookback does not fit it."""
        most_rows = context - settings.horizon
        whole_number(
            "lookback", settings.lookback, 1, most_rows, " (what the horizon leaves of the context) in a stream"
        )
        return cls(settings, window_geometry(settings.lookback, most_rows), bool(clean), calendar)


class _Normalised(NamedTuple):
    history: History
    stats: Statistics
    window: Window


@dataclass(frozen=True, eq=False)
class SymbolState:
    """A symbol's recent bars as they were given."""

    rules: StreamRules
    series: Series
    # The instants of the bars before `series`, from which the timetable is still learnt.
    earlier: np.ndarray = field(default_factory=lambda: _NO_INSTANTS)
    # Timetables by the instant of the last bar that they were learnt from. States with the same past share them.
    schedules: dict[int, Schedule] = field(default_factory=dict)

    @property
    def symbol(self) -> str | None:
        """The symbol; None for bars that have no symbol column."""
        return self.series.symbol

    @cached_property
    def history(self) -> History:
        """The clean bars that the windows are chosen from, with unknown volumes left unknown."""
        rules = self.rules
        return usable_history(self.series, rules.geometry.history, rules.clean, fill=False, span_breaks=True)

    @cached_property
    def plan(self) -> WindowPlan:
        """The current window and the next one."""
        settings, history = self.rules.settings, self.history
        return WindowPlan._make(
            compiled_plan_windows(
                history.instants,
                history.values[:, CLOSE],
                settings.lookback,
                self.rules.geometry.capacity,
                settings.horizon,
                settings.auto_lookback,
                series_key(0 if self.symbol is None else self.symbol),
            )
        )

    @property
    def age(self) -> int:
        """The number of bars that have come since the statistics were taken."""
        return len(self.history.instants) - self.plan.anchor

    @cached_property
    def input(self) -> ForecastInput:
        """What a forecast from the last bar starts from."""
        history, stats, _ = self._current
        last = int(self.series.instants[-1])
        if last != history.instants[-1] and is_long_before(history.instants, last):
            traded = format_instant(history.instants[-1], self.series.zone)
            history = history._replace(warning=f"stale: nothing has traded since {traded}")
        timetable = self._schedule(self.plan.anchor), self.series.instants
        return ForecastInput(self.symbol, self.series.zone, history, stats, self._future, self.age, timetable=timetable)

    @property
    def window(self) -> Window:
        """The current window as the engine reads it."""
        return self._current.window

    @cached_property
    def next_window(self) -> Window | None:
        """All that is known of the next window, or None if the history is too short to tell."""
        plan = self.plan
        return self._normalised(plan.next_first, plan.next_anchor).window if plan.next_anchor else None

    def learn_next_timetable(self) -> None:
        """Infer now the timetable that the next window will use."""
        if self.plan.next_anchor:
            self._schedule(self.plan.next_anchor)

    @cached_property
    def _current(self) -> _Normalised:
        return self._normalised(self.plan.first, self.plan.anchor)

    @cached_property
    def _future(self) -> np.ndarray:
        last = self.history.next_bar_follows(self.series)
        return self._schedule(self.plan.anchor).after(last, self.rules.settings.horizon)

    @cached_property
    def _stamps(self) -> np.ndarray:
        return calendar_fields(np.concatenate([self.history.instants, self._future]), self.series.zone)

    def _normalised(self, first: int, anchor: int) -> _Normalised:
        history = self.history.since(first)
        values, bars = history.values.copy(), np.empty(history.values.shape, np.float32)
        mean, scale = np.empty(len(COLUMNS)), np.empty(len(COLUMNS))
        lowest, filled = compiled_write_window(values, anchor - first, mean, scale, bars, np.empty(anchor - first))
        changes = history.changes._replace(filled_volumes=filled) if filled else history.changes
        history = history._replace(
            values=values, changes=changes, is_shortened=first > max(anchor - self.rules.geometry.stats_rows, 0)
        )
        return _Normalised(history, Statistics(mean, scale, lowest), Window(bars, self._stamps[first:]))

    def _schedule(self, anchor: int) -> Schedule:
        """Return the timetable of the bars before an anchor. Inferring one is too slow to do at every bar."""
        last = int(self.history.instants[anchor - 1])
        if last not in self.schedules:
            if len(self.schedules) >= _KEPT_SCHEDULES:
                del self.schedules[min(self.schedules)]
            self.schedules[last] = infer_schedule(self._timetable(last), self.series.zone, self.rules.calendar)
        return self.schedules[last]

    def _timetable(self, last: int) -> np.ndarray:
        instants = np.concatenate([self.earlier, timetable_instants(self.series.until(last))])
        return recent_timetable(instants)

    def extended(self, *bars: Bar) -> "SymbolState":
        """Return the state with later bars. One at the instant of the bar before it replaces that bar.

        Raises:
            DataError: if a bar is out of order, or more than a year ahead.
        """
        series = self._on_clock_of(bars)
        count, last = len(series.instants), int(series.instants[-1])
        for before, after in pairwise([last, *(bar.instant for bar in bars)]):
            self._check_follows(before, after)
        latest = list({bar.instant: bar for bar in bars}.values())
        start = count - 1 if latest[0].instant == last else count
        schedules = self.schedules if series is self.series else {}
        return SymbolState(self.rules, _spliced(series, start, count, latest), self.earlier, schedules).trimmed()

    def amended(self, bar: Bar) -> "SymbolState":
        """Return the state with a bar put right, or inserted if it was missed.

        A bar from before those that are held changes nothing.
        """
        instants = self.series.instants
        if bar.instant >= instants[-1]:
            return self.extended(bar)
        if bar.instant < instants[0]:
            return self
        row = int(instants.searchsorted(bar.instant))
        return self._with(_spliced(self._on_clock_of([bar]), row, row + int(instants[row] == bar.instant), [bar]))

    def retracted(self, instant: int) -> "SymbolState":
        """Return the state without the bar at `instant`. Raises DataError if it holds no such bar."""
        instants = self.series.instants
        row = int(instants.searchsorted(instant))
        if row == len(instants) or instants[row] != instant:
            raise DataError(f"there is no bar at {format_instant(instant, self.series.zone)} to retract")
        return self._with(_spliced(self.series, row, row + 1, []))

    def split(self, ratio: float, effective: int | None) -> "SymbolState":
        """Return the state with the bars before `effective`, or all, rescaled for `ratio` new shares to an old one."""
        series = self.series
        factors = np.full(len(series.instants), ratio)
        if effective is not None:
            factors[series.instants.searchsorted(effective) :] = 1
        columns = np.array(series.columns)
        columns[: len(PRICES)] /= factors
        columns[VOLUME] *= factors
        adj_close, pre_close = (None if prices is None else prices / factors for prices in _factor_columns(series))
        return self._with(series._replace(columns=columns, adj_close=adj_close, pre_close=pre_close))

    def trimmed(self) -> "SymbolState":
        """Return the state without the bars that no later forecast needs, so that its memory stays flat."""
        series, count = self.series, len(self.series.instants)
        # A break may have made the history short, but `retract` or `split` can bring the bars before it back.
        first_wanted = max(count - self.rules.geometry.history, 0)
        if first_wanted < CONTEXT_BARS + 2 * KEPT_MARGIN:  # This is the usual case, and the quickest to tell.
            return self
        spare = first_wanted - context_bars(series.instants, first_wanted)
        if spare < 2 * KEPT_MARGIN:
            return self
        start = max(min(first_row_needed(series, self.history), spare) - KEPT_MARGIN, 0)
        kept = np.arange(count) >= start
        # The filler of a long halt would pile up without end. The last rows stay, because they show the bar size.
        filler = is_filler(series.columns)[:-KEPT_MARGIN]
        if np.count_nonzero(filler[start:]) > _MOST_FILLER:
            kept[:-KEPT_MARGIN] &= ~filler
        elif start < KEPT_MARGIN:
            return self
        earlier = self._timetable(int(series.instants[start - 1])) if start else self.earlier
        return replace(self, series=series.take(kept), earlier=earlier)

    def detached(self) -> "SymbolState":
        """Return a trimmed copy that shares no memory with the caller's table, and knows nothing of other symbols."""
        state = self.trimmed()
        series = state.series.take(np.arange(len(state.series.instants)))
        return replace(state, series=series._replace(price_limits=None))

    def _with(self, series: Series) -> "SymbolState":
        """Return the state with other past bars, from which the timetables have to be learnt again."""
        return SymbolState(self.rules, series, self.earlier)

    def _on_clock_of(self, bars: Sequence[Bar]) -> Series:
        """Return the series in the zone that a change of the clocks among `bars` has shown, if there was one."""
        zone = next((bar.zone for bar in bars if bar.zone != self.series.zone), None)
        return self.series if zone is None else self.series._replace(zone=zone)

    def _check_follows(self, before: int, after: int) -> None:
        if after < before:
            problem, remedy = "out of order: it is before", "`amend` inserts a missed bar, and `retract` takes one back"
        elif is_far_ahead(after, before, int(self.series.instants[-1]) - int(self.series.instants[-2])):
            problem, remedy = "more than a year after", "if that is right, `add` the symbol with its new history"
        else:
            return
        this, last = (format_instant(instant, self.series.zone) for instant in (after, before))
        raise DataError(f"the bar at {this} is {problem} the last one, at {last}: {remedy}")


def _factor_columns(series: Series) -> tuple[np.ndarray | None, np.ndarray | None]:
    return series.adj_close, series.pre_close


def _spliced(series: Series, start: int, stop: int, bars: Sequence[Bar]) -> Series:
    """Return the series with `bars` in place of its rows start:stop."""

    def splice(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.concatenate([old[..., :start], new, old[..., stop:]], axis=-1)

    def splice_factor(old: np.ndarray | None, given: list[float | None]) -> np.ndarray | None:
        if old is None and not any(given):
            return None
        return splice(np.full(len(series.instants), np.nan) if old is None else old, np.array(given, np.float64))

    values = np.array([bar.values for bar in bars], np.float64).reshape(-1, len(COLUMNS))
    return Series(
        series.symbol,
        splice(series.instants, np.array([bar.instant for bar in bars], np.int64)),
        splice(np.asarray(series.columns), values.T),
        series.zone,
        splice_factor(series.adj_close, [bar.adj_close for bar in bars]),
        splice_factor(series.pre_close, [bar.pre_close for bar in bars]),
    )
