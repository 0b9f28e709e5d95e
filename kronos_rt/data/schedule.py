"""When the next bars fall, learnt from when the last ones did."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kronos_rt.data.cleaning import is_filler
from kronos_rt.data.clock import DAY, EPOCH_WEEKDAY, HOUR, WEEK, bar_size, from_wall, to_wall
from kronos_rt.data.holidays import Exchange, exchange
from kronos_rt.data.series import VOLUME, Series
from kronos_rt.errors import DataError

_MONDAY = -EPOCH_WEEKDAY * DAY  # weeks are counted from here
_LAST_INSTANT = np.iinfo(np.int64).max - 2 * WEEK
_MOST_BARS = 60_000  # more history than this adds time and tells nothing
_SEASONS = 250 * DAY  # long enough to hold a change of the clocks
_SUMMER_TIMES = ("America/New_York", "Europe/London", "Australia/Sydney")  # one zone for each set of dates


class Schedule(Protocol):
    """A market's timetable."""

    def after(self, instant: int, count: int) -> np.ndarray:
        """The instants of the `count` bars that follow the bar at `instant`."""


def _check_reach(instant: int, span: int) -> None:
    if int(instant) + span > _LAST_INSTANT:
        raise DataError("the forecast would run past the year 2262: lower `horizon`")


@dataclass(frozen=True)
class Regular:
    """A market that never closes."""

    step: int

    def after(self, instant: int, count: int) -> np.ndarray:
        _check_reach(instant, self.step * count)
        return instant + self.step * np.arange(1, count + 1)


@dataclass(frozen=True)
class Weekly:
    """The same times every week on a zone's clock: trading hours, daily bars and weekly bars."""

    slots: np.ndarray  # increasing times since Monday 00:00
    zone: str | None
    days: int = 0  # how many dates, from its own on, a bar stands for; 0 for intraday bars
    exchange: Exchange | None = None
    roll: str | None = None  # the way that a weekly bar moves off a holiday

    def after(self, instant: int, count: int) -> np.ndarray:
        wall = int(to_wall(np.array([instant]), self.zone)[0])
        # An intraday search starts early, because the clock may be about to repeat an hour.
        start = (wall // DAY + self.days) * DAY if self.days else wall + 1 - (HOUR if self.zone else 0)
        week, time = divmod(start - _MONDAY, WEEK)
        first, wanted = int(self.slots.searchsorted(time)), count + (16 if self.zone else 0)
        while True:
            _check_reach(instant, (wanted // len(self.slots) + 1) * WEEK)
            weeks, slots = np.divmod(np.arange(first, first + wanted), len(self.slots))
            walls = _MONDAY + (week + weeks) * WEEK + self.slots[slots]
            instants = self._instants(walls)
            instants = instants[instants > instant]
            if len(instants) >= count + (0 if self.days or not self.zone else self._repeats(walls)):
                if self.exchange:
                    self.exchange.check_covers(int(instants[count - 1]))
                return instants[:count]
            wanted *= 2

    def _repeats(self, walls: np.ndarray) -> int:
        """How many instants at the end may be incomplete, because the search stopped inside a repeated hour."""
        first, last, _ = from_wall(walls[-1:], self.zone)
        return int(np.count_nonzero(walls > walls[-1] - HOUR)) if first[0] != last[0] else 0

    def _instants(self, walls: np.ndarray) -> np.ndarray:
        if self.exchange and self.roll:
            walls = self.exchange.roll(walls, self.roll)
        elif self.exchange and self.days == 1:
            walls = walls[self.exchange.trades_on(walls)]
        elif self.exchange and not self.days:
            walls = walls[self.exchange.is_open(walls, self.slots % DAY)]
        if self.zone is None:
            return walls
        first, last, exists = from_wall(walls, self.zone)
        return first if self.days else np.union1d(first[exists], last[exists])


@dataclass(frozen=True)
class Monthly:
    """A bar every so many months."""

    months: int
    day: int  # of the month; 31 stands for its last
    time: int
    zone: str | None
    roll: str | None = None  # the way that a bar moves off a weekend or a holiday
    exchange: Exchange | None = None

    def after(self, instant: int, count: int) -> np.ndarray:
        _check_reach(instant, (count + 1) * self.months * 31 * DAY)
        month = to_wall(np.array([instant]), self.zone).view("M8[ns]").astype("M8[M]")
        walls = self.walls(month + self.months * np.arange(1, count + 1))
        if self.exchange and self.roll:
            self.exchange.check_covers(int(walls[-1]))
            walls = self.exchange.roll(walls, self.roll)
        return from_wall(walls, self.zone)[0]

    def walls(self, months: np.ndarray) -> np.ndarray:
        """The bar of each month, holidays aside."""
        days = np.minimum(months.astype("M8[D]") + self.day, (months + 1).astype("M8[D]")) - 1
        if self.roll:
            days = np.busday_offset(days, 0, self.roll)  # type: ignore[call-overload]
        return days.view(np.int64) * DAY + self.time


def timetable_instants(series: Series) -> np.ndarray:
    """The instants that show a series' timetable: the recent ones, without the filler of closed hours."""
    instants = series.instants
    start = min(int(instants.searchsorted(instants[-1] - _SEASONS)), max(len(instants) - 100, 0))
    recent = series.cut(max(start, len(instants) - _MOST_BARS), None)
    traded = recent.columns[VOLUME] > 0
    if traded.all() or np.count_nonzero(traded) < 2:
        return recent.instants
    return recent.instants[~is_filler(recent.columns)]


def infer_schedule(instants: np.ndarray, zone: str | None = None, calendar: str | None = None) -> Schedule:
    """The timetable that past bars keep to. `calendar` names an exchange, whose holidays and half days are added."""
    size = bar_size(instants)
    market = exchange(calendar, int(instants[-1])) if calendar else None
    if size < 23 * HOUR:
        return _intraday(instants, size, zone, market)
    instants = instants[-200:]
    if market and zone:  # midnight in Shanghai is the day before in UTC
        zone = max((zone, market.zone), key=lambda clock: market.trades_on(to_wall(instants, clock)).sum())
    walls = to_wall(instants, zone)
    days, times = np.divmod(walls, DAY)
    time = int(times[-1])
    if (times != time).any():
        zone = _steadiest_clock([instants], zone)
        days, times = np.divmod(to_wall(instants, zone), DAY)
        time = _commonest(times[-5:])
    if size >= 27 * DAY:
        return _monthly(days, time, zone, market)
    if size > WEEK + DAY or (1.5 * DAY < size < WEEK - DAY and (np.diff(days) == days[-1] - days[-2]).all()):
        return Regular(_commonest(np.diff(days)) * DAY)
    weekdays = (days + EPOCH_WEEKDAY) % 7
    if abs(size - WEEK) <= DAY:
        weekday = _commonest(weekdays)
        moves = market is not None and market.trades_on(days * DAY).all()
        roll = ("backward" if weekday >= 3 else "forward") if moves else None
        # A bar dated earlier in the week than usual is still that week's.
        return Weekly(np.array([weekday * DAY + time]), zone, 1 + weekday if weekday < 5 else 2, market, roll)
    return Weekly(np.flatnonzero(_trading_days(days)) * DAY + time, zone, 1, market)


def _commonest(values: np.ndarray) -> int:
    unique, counts = np.unique(values, return_counts=True)
    return int(unique[counts.argmax()])


def _monthly(days: np.ndarray, time: int, zone: str | None, market: Exchange | None) -> Monthly:
    months = days.view("M8[D]").astype("M8[M]")
    step = max(_commonest(np.diff(months.view(np.int64))), 1)
    usual = _commonest(days - months.astype("M8[D]").view(np.int64) + 1)
    anchors = [(1, None), (31, None), (1, "forward"), (31, "backward"), (usual, None), (usual, "forward")]
    rules = [Monthly(step, day, time, zone, roll, market) for day, roll in anchors]
    return max(rules, key=lambda rule: np.count_nonzero(rule.walls(months) // DAY == days))


def _steadiest_clock(edges: list[np.ndarray], zone: str | None) -> str | None:
    """The zone in which sessions open and close at the steadiest times: New York's, for its bars stamped in UTC."""

    def steadiness(clock: str | None) -> int:
        return sum(int(np.unique(to_wall(edge, clock) % DAY, return_counts=True)[1].max()) for edge in edges)

    total = sum(map(len, edges))
    if not total or (own := steadiness(zone)) >= total - 1:
        return zone
    score, best = max((steadiness(clock), clock) for clock in _SUMMER_TIMES)
    return best if score > own + 1 and score > 0.4 * total else zone


def _trading_days(days: np.ndarray) -> np.ndarray:
    """Which weekdays trade, given the increasing dates that did."""
    traded = np.bincount((days + EPOCH_WEEKDAY) % 7, minlength=7)
    chances = np.bincount((np.arange(days[0], days[-1] + 1) + EPOCH_WEEKDAY) % 7, minlength=7)
    trades = (traded > 0) & (2 * traded >= chances)
    trades[:5] = (traded[:5] > 0) | (chances[:5] < 3)  # two misses may both be holidays
    if trades[6] and chances[4] and not traded[4]:  # a week from Sunday to Thursday
        trades[4] = False
    return trades


def _intraday(instants: np.ndarray, size: int, zone: str | None, market: Exchange | None) -> Schedule:
    gaps = instants[1:] - instants[:-1]
    start = min(int(instants.searchsorted(instants[-1] - 4 * WEEK)), max(len(instants) - 16, 0))
    longest = int(gaps[start:].max())
    if market and instants[-1] - instants[0] < DAY - size and longest < 4 * HOUR:
        # Under one session of history: only the calendar knows the hours.
        zone = zone and market.zone
        return Weekly(market.slots(to_wall(instants, zone), size), zone, 0, market)
    if longest == size and not market:
        return Regular(size)

    breaks = np.flatnonzero(gaps >= size + HOUR)
    zone = market.zone if market and zone else _steadiest_clock([instants[breaks], instants[breaks + 1]], zone)
    walls = to_wall(instants[start:], zone)
    days, times = np.divmod(walls - _MONDAY, DAY)
    clock = np.unique(times)
    span = walls[-1] - walls[0]
    never_closes = longest < 20 * HOUR and len(clock) >= 0.98 * (DAY // size) and not (market or size > HOUR)
    aimless = span > 2 * DAY and len(clock) > 0.8 * len(walls)  # tick bars, or a size that doesn't divide a day
    if never_closes or aimless or (span < DAY - size and longest < 4 * HOUR):
        return Regular(size)

    # A vote on each time of each weekday, among the days that traded and the part of them that the history covers.
    days -= days[0] // 7 * 7
    present = np.zeros(((days[-1] // 7 + 1) * 7, len(clock)), bool)
    present[days, clock.searchsorted(times)] = True
    traded = present.max(1)
    covered = np.repeat(traded[:, None], len(clock), 1)
    covered[days[0], clock < times[0]] = covered[days[-1], clock > times[-1]] = False
    hits, chances = (table.reshape(-1, 7, len(clock)).sum(0) for table in (present, covered))
    usual = 2 * hits.sum(0) >= chances.sum(0)

    # A weekday differs from the others on good evidence only, except around the weekend, where that is normal.
    all_day = np.count_nonzero(usual) * size >= 20 * HOUR
    enough = chances >= np.array([1, 3, 3, 3, 1, 1, 1] if all_day else [3, 3, 3, 3, 3, 1, 1])[:, None]
    slots = np.where(enough & (4 * hits <= chances), False, usual | (enough & (4 * hits >= 3 * chances)))
    slots &= _trading_days(np.flatnonzero(traded) - EPOCH_WEEKDAY)[:, None]
    weekdays, columns = np.nonzero(slots)
    if not usual.any() or not len(weekdays):
        return Regular(size)
    return Weekly(weekdays * DAY + clock[columns], zone, 0, market)
