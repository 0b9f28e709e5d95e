"""One symbol of a stream: its bars, its window and its statistics.

A track is never changed: each step returns a new one, so a step that fails leaves nothing behind. The window begins at
a fixed bar and grows until a refresh. The last bar may still be forming, so statistics leave it out.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kronos_rt.data.cleaning import recent_history, stretches
from kronos_rt.data.clock import DAY, bar_size, format_instant
from kronos_rt.data.scaling import Statistics, clipped, statistics
from kronos_rt.data.schedule import Schedule, infer_schedule, timetable_instants
from kronos_rt.data.series import MIN_BARS, PRICES, VOLUME, History, Series
from kronos_rt.engine.job import Window
from kronos_rt.errors import DataError
from kronos_rt.forecast.inputs import ForecastInput
from kronos_rt.stream.bar import Bar

MAX_AGE = 32  # bars; forecasts were as good up to this age of the statistics, and worse at 128
_MARGIN = 40  # bars kept before the window, which the cleaning rules look back on
_LONGEST_SILENCE = 400 * DAY  # a later bar is a wrong clock, after which every true bar would be out of order


class Rules(NamedTuple):
    lookback: int
    capacity: int  # the most bars in a window
    clean: bool
    calendar: str | None


@dataclass(frozen=True, eq=False)
class SymbolWindow:
    rules: Rules
    symbol: str | None
    zone: str | None
    instants: np.ndarray  # int64 [n]
    values: np.ndarray  # float64 [n, 6], as given
    begins: int  # the instant at which the window begins
    refreshed: int  # the instant of the last bar when the statistics were taken
    stats: Statistics
    timetable: np.ndarray  # the instants that `schedule` was inferred from
    schedule: Schedule

    @classmethod
    def open(cls, rules: Rules, series: Series, history: History) -> "SymbolWindow":
        """`history` is the series' usable history."""
        if series.adj_close is None and series.pre_close is None:
            recent = series.cut(max(int(series.instants.searchsorted(history.instants[0])) - _MARGIN, 0), None)
            instants, values = recent.instants.copy(), np.array(recent.columns).T
        else:  # new bars come without these columns, so the history is adjusted once and for all
            instants, values, _ = recent_history(series, rules.lookback + _MARGIN, rules.clean)
        timetable = timetable_instants(series).copy()
        schedule = infer_schedule(timetable, series.zone, rules.calendar)
        begins, last, stats = int(history.instants[0]), int(history.instants[-1]), statistics(history.values[:-1])
        return cls(
            rules, series.symbol, series.zone, instants, values, begins, last, stats, timetable, schedule
        )._filled()

    def _recent(self, count: int) -> tuple[History, float]:
        """The last `count` clean bars, and the jump among them that too few bars have followed to start after."""
        series = Series(self.symbol, self.instants, self.values.T, self.zone)
        history = recent_history(series, count, self.rules.clean)
        if len(history.instants) >= MIN_BARS:
            return history, 0.0
        parts = stretches(series) if history.changes.jump else []
        if sum(len(part.instants) for part in parts) < MIN_BARS:
            raise DataError(f"this would leave under {MIN_BARS} usable bars")
        instants, values = (np.concatenate(column)[-count:] for column in list(zip(*parts, strict=True))[:2])
        return History(instants, values, history.changes._replace(jump=0.0)), history.changes.jump

    @cached_property
    def _view(self) -> tuple[History, float]:
        (instants, values, changes), jump = self._recent(
            len(self.instants) - int(self.instants.searchsorted(self.begins))
        )
        first = int(instants.searchsorted(self.begins))
        return History(instants[first:], values[first:], changes), jump

    @property
    def history(self) -> History:
        return self._view[0]

    @property
    def age(self) -> int:
        """Bars that have come since the statistics were taken."""
        instants = self.history.instants
        return len(instants) - int(instants.searchsorted(self.refreshed, "right"))

    def window(self) -> Window:
        """The history as the engine reads it."""
        return ForecastInput(self.symbol, self.zone, self.history, self.stats, self.instants[:0]).window()

    def origin(self, horizon: int) -> ForecastInput:
        history, jump = self._view
        warning = (
            f"a bar opened {jump:+.0%} from the close before it: if that is a split, apply its ratio" if jump else ""
        )
        future = self.schedule.after(int(self.instants[-1]), horizon)
        return ForecastInput(self.symbol, self.zone, history, self.stats, future, self.age, warning)

    def extended(self, *bars: Bar) -> "SymbolWindow":
        """With later bars. One at the instant of the last replaces it."""
        last = int(self.instants[-1])
        self._check_gaps([last, *(bar.instant for bar in bars)])
        new = dict(bars)
        kept = slice(-1 if last in new else None)
        instants, values = (
            np.concatenate([self.instants[kept], [*new]]),
            np.concatenate([self.values[kept], [*new.values()]]),
        )
        return replace(self, instants=instants, values=values)._settled()

    def _check_gaps(self, instants: list[int]) -> None:
        for before, after in pairwise(instants):
            if after < before or (after - before > _LONGEST_SILENCE and after - before > 12 * bar_size(self.instants)):
                problem = "out of order: it is before" if after < before else "more than a year after"
                this, last = (format_instant(instant, self.zone) for instant in (after, before))
                raise DataError(f"the bar at {this} is {problem} the last one, at {last}")

    def amended(self, bar: Bar) -> "SymbolWindow":
        """With an earlier bar put right. One from before the bars that are held changes nothing."""
        row = int(self.instants.searchsorted(bar.instant))
        if bar.instant < self.instants[0]:
            return self
        if row == len(self.instants) or self.instants[row] != bar.instant:
            raise DataError(f"there is no bar at {format_instant(bar.instant, self.zone)} to amend")
        values = self.values.copy()
        values[row] = bar.values
        return replace(self, values=values)._settled()

    def split(self, ratio: float, effective: int | None) -> "SymbolWindow":
        """With the bars before `effective`, or all of them, on the basis of `ratio` new shares for each old one."""
        values = self.values.copy()
        earlier = values[: None if effective is None else self.instants.searchsorted(effective)]
        earlier[:, : len(PRICES)] /= ratio
        earlier[:, VOLUME] *= ratio
        return replace(self, values=values).renewed()

    def renewed(self) -> "SymbolWindow":
        """With the last `lookback` bars as its window, and their statistics."""
        history, _ = self._recent(self.rules.lookback)
        begins, last = int(history.instants[0]), int(history.instants[-1])
        held = slice(max(int(self.instants.searchsorted(begins)) - _MARGIN, 0), None)
        seen = np.append(self.timetable, history.instants[history.instants > self.timetable[-1]])
        timetable = timetable_instants(Series(None, seen, np.broadcast_to(1.0, (6, len(seen)))))
        schedule = infer_schedule(timetable, self.zone, self.rules.calendar)
        basis = begins, last, statistics(history.values[:-1]), timetable, schedule
        return SymbolWindow(
            self.rules, self.symbol, self.zone, self.instants[held], self.values[held], *basis
        )._filled()

    def with_bars_of(self, later: "SymbolWindow") -> "SymbolWindow":
        """This window and these statistics, and whatever has happened to the bars since."""
        held = slice(int(later.instants.searchsorted(self.instants[0])), None)
        return replace(self, instants=later.instants[held], values=later.values[held])._settled()

    def _settled(self) -> "SymbolWindow":
        """Refreshed if it must be."""
        history = self.history
        restarted = history.changes.jump and history.instants[0] > self.begins
        if restarted or self.age >= MAX_AGE or not MIN_BARS <= len(history.instants) <= self.rules.capacity:
            return self.renewed()
        last = history.values[-1:]
        if (hidden := clipped(last, self.stats)[0, : len(PRICES)]).any():
            fresh = statistics(self._recent(self.rules.lookback)[0].values[:-1])
            if (hidden & ~clipped(last, fresh)[0, : len(PRICES)]).any():
                return self.renewed()
        if len(self.instants) > 4 * (self.rules.capacity + _MARGIN):  # a long halt's filler has piled up
            kept = np.isin(self.instants, history.instants) | (self.instants < self.begins)
            kept[-_MARGIN:] = True
            return replace(self, instants=self.instants[kept], values=self.values[kept])
        return self._filled()

    def _filled(self) -> "SymbolWindow":
        """With guessed volumes written down. Guessed anew at each bar they would drift, and spoil the cache."""
        history = self.history
        rows = self.instants.searchsorted(history.instants[0])
        unknown = ~(self.values[rows:, VOLUME:] >= 0)
        if not unknown.any() or not (unknown.any(0) & ~unknown.all(0)).any():
            return self
        rows, values = self.instants.searchsorted(history.instants), self.values.copy()
        unknown, mixed = ~(values[rows, VOLUME:] >= 0), ~unknown.all(0)
        values[rows, VOLUME:] = np.where(unknown & mixed, history.values[:, VOLUME:], values[rows, VOLUME:])
        return replace(self, values=values)
