"""An exchange's holidays and half days, from `exchange_calendars`, as arrays."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from kronos_rt.data.clock import DAY, format_instant, to_wall
from kronos_rt.errors import OptionError

_DECADE = 3650 * DAY


@dataclass(frozen=True)
class Exchange:
    """Methods take wall-clock times."""

    name: str
    zone: str
    sessions: np.busdaycalendar
    holidays: np.ndarray  # dates, as days since 1970, that would trade in an ordinary week
    days: np.ndarray  # the dates that trade
    hours: np.ndarray  # [days, 4]: open, start and end of the break, close, as times since that date's midnight
    lost: np.ndarray  # [days, 2]: how much later than usual each opens, and how much earlier it closes
    end: int  # nothing is known from this instant on

    def check_covers(self, instant: int) -> None:
        if instant >= self.end:
            raise OptionError(
                f"calendar {self.name} knows holidays up to {format_instant(self.end - DAY, None)[:10]} only: "
                "update exchange_calendars, or give `future`"
            )

    def trades_on(self, walls: np.ndarray) -> np.ndarray:
        return np.is_busday((walls // DAY).view("M8[D]"), busdaycal=self.sessions)

    def roll(self, walls: np.ndarray, direction: str) -> np.ndarray:
        """Each time on the nearest date that trades, "forward" or "backward"; a week with none is left out."""
        days, times = np.divmod(walls, DAY)
        rolled = np.busday_offset(days.view("M8[D]"), 0, direction, busdaycal=self.sessions)  # type: ignore[call-overload]
        return np.unique(rolled.view(np.int64) * DAY + times)

    def is_open(self, walls: np.ndarray, usual_times: np.ndarray) -> np.ndarray:
        """Which of an ordinary week's bars survive holidays and half days.

        A half day is cut by the hours that it loses, which also suits extended hours and either end's label.
        """
        days, times = np.divmod(walls, DAY)
        at = np.minimum(self.days.searchsorted(days), len(self.days) - 1)
        late, early = (self.lost[at] * (self.days[at] == days)[:, None]).T
        return (
            ~np.isin(days, self.holidays) & (times >= usual_times.min() + late) & (times <= usual_times.max() - early)
        )

    def slots(self, walls: np.ndarray, size: int) -> np.ndarray:
        """An ordinary week's bars, as times since Monday 00:00, in step with those seen."""
        at = int(self.days.searchsorted(walls[-1] // DAY))
        opens, pause, resume, closes = np.median(self.hours[max(at - 10, 0) : at + 10], axis=0).astype(np.int64)
        seen = walls % DAY
        times = np.arange(seen[-1] % size, DAY, size)
        by_end = seen[0] == opens + size or seen[-1] == closes  # bars labelled by their end
        starts = times - size * by_end
        inside = ((starts >= opens) & (starts < pause)) | ((starts >= resume) & (starts < closes))
        return (np.flatnonzero(self.sessions.weekmask)[:, None] * DAY + np.union1d(times[inside], seen)).ravel()


def exchange(name: str, instant: int) -> Exchange:
    """The exchange with this code, such as XNYS, for the years around an instant."""
    if not isinstance(name, str):
        raise OptionError(f"calendar must be an exchange's code, such as XNYS, not {name!r}")
    return _load(name, instant // _DECADE)


@lru_cache(maxsize=32)
def _load(name: str, decade: int) -> Exchange:
    import exchange_calendars  # half a second, so only on request
    import pandas as pd

    start, end = pd.Timestamp(decade * _DECADE - 1000 * DAY), pd.Timestamp((decade + 2) * _DECADE)
    try:
        kind = type(exchange_calendars.get_calendar(name.upper()))
    except exchange_calendars.errors.InvalidCalendarName:
        raise OptionError(f"unknown calendar {name!r}: give an exchange's code, such as XNYS, XLON or XSHG") from None
    start, end = max(start, kind.bound_min() or start), min(end, kind.bound_max() or end)
    if start >= end:
        raise OptionError(f"calendar {name} does not cover these years: give `future`")
    calendar = kind(start=start, end=end)

    zone = str(calendar.tz)
    days = calendar.sessions.to_numpy("M8[D]").view(np.int64)
    table = calendar.schedule
    edges = [table["open"], table["break_start"].fillna(table["close"]), table["break_end"].fillna(table["close"])]
    instants = np.stack([edge.to_numpy("M8[ns]").view(np.int64) for edge in (*edges, table["close"])], axis=1)
    hours = to_wall(instants, zone) - days[:, None] * DAY
    usual = pd.DataFrame(hours).rolling(21, center=True, min_periods=1).median().to_numpy(np.int64)
    lost = np.maximum(np.stack([hours[:, 0] - usual[:, 0], usual[:, 3] - hours[:, 3]], axis=1), 0)

    dates = np.arange(days[0], days[-1] + 1)
    holidays = np.setdiff1d(dates[np.is_busday(dates.view("M8[D]"), calendar.weekmask)], days)
    sessions = np.busdaycalendar(calendar.weekmask, holidays.view("M8[D]"))
    return Exchange(name, zone, sessions, holidays, days, hours, lost, end.value + DAY)
