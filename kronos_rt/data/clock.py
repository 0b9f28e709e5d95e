"""Instants, wall clocks and the model's calendar fields. Times are int64 nanoseconds since 1970."""

import re
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from kronos_rt.errors import DataError, OptionError

SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
EPOCH_WEEKDAY = 3  # 1970 began on a Thursday

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ERA = 52 * WEEK  # a zone's offsets are looked up, and cached, this much at a time


@lru_cache(maxsize=1024)
def zone_info(zone: str) -> tzinfo:
    """The zone with an IANA name, or a fixed offset such as "+09:00"."""
    if zone.upper() == "UTC":
        return UTC
    try:
        if fixed := re.fullmatch(r"([+-])(\d\d):?(\d\d)", zone):
            offset = timedelta(hours=int(fixed[2]), minutes=int(fixed[3]))
            return timezone(-offset if fixed[1] == "-" else offset)
        return ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        raise OptionError(f"unknown timezone {zone!r}: give a name such as America/New_York, UTC or +08:00") from None


def offset_name(offset: int) -> str:
    """The zone that is always `offset` nanoseconds ahead of UTC."""
    hours, minutes = divmod(abs(offset) // MINUTE, 60)
    return f"{'-' if offset < 0 else '+'}{hours:02}:{minutes:02}" if offset else "UTC"


def offset_at(instant: int, zone: str) -> int:
    """How far the zone's clock is ahead of UTC at one instant."""
    offset = (_EPOCH + timedelta(seconds=instant // SECOND)).astimezone(zone_info(zone)).utcoffset()
    return int(offset.total_seconds()) * SECOND if offset else 0


@lru_cache(maxsize=4096)
def _era_changes(zone: str, era: int) -> list[tuple[int, int]]:
    """The instant at which each of an era's offsets begins, and the offset."""
    changes = [(era * _ERA, offset_at(era * _ERA, zone))]
    for week in range(era * _ERA, (era + 1) * _ERA, WEEK):
        before, after = week // SECOND, (week + WEEK) // SECOND
        if offset_at(after * SECOND, zone) != changes[-1][1]:
            while after - before > 1:
                middle = (before + after) // 2
                before, after = (
                    (middle, after) if offset_at(middle * SECOND, zone) == changes[-1][1] else (before, middle)
                )
            changes.append((after * SECOND, offset_at(after * SECOND, zone)))
    return changes


@lru_cache(maxsize=256)
def _changes(zone: str, first_era: int, last_era: int) -> tuple[np.ndarray, np.ndarray]:
    starts, offsets = zip(*(c for era in range(first_era, last_era + 1) for c in _era_changes(zone, era)), strict=True)
    return np.array(starts[1:], np.int64), np.array(offsets, np.int64)


def offsets_at(instants: np.ndarray, zone: str) -> np.ndarray:
    """How far the zone's clock is ahead of UTC at each instant."""
    if not instants.size:
        return instants
    starts, offsets = _changes(zone, int(instants.min()) // _ERA, int(instants.max()) // _ERA)
    return offsets[starts.searchsorted(instants, "right")]


def to_wall(instants: np.ndarray, zone: str | None) -> np.ndarray:
    """What the zone's clock shows at each instant."""
    return instants if zone is None or zone == "UTC" else instants + offsets_at(instants, zone)


def from_wall(wall: np.ndarray, zone: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first and the last instant at which the zone's clock shows each time, and whether it ever does.

    The two differ in the hour that clocks repeat. A time that they skip is read on the clock before the change.
    """
    if zone is None or zone == "UTC":
        return wall, wall, np.ones(wall.shape, bool)
    early, late = wall - offsets_at(wall - DAY, zone), wall - offsets_at(wall + DAY, zone)
    early_shows, late_shows = to_wall(early, zone) == wall, to_wall(late, zone) == wall
    first = np.where(late_shows & ~early_shows, late, early)
    return first, np.where(late_shows, late, early), early_shows | late_shows


def calendar_fields(instants: np.ndarray, zone: str | None = None) -> np.ndarray:
    """The wall clock as the model reads it: int32 [..., 5] of minute, hour, weekday (Monday 0), day and month."""
    days, minutes = np.divmod(to_wall(instants, zone) // MINUTE, 24 * 60)
    months = days.view("M8[D]").astype("M8[M]")
    fields = np.empty((*instants.shape, 5), np.int32)
    fields[..., 1], fields[..., 0] = np.divmod(minutes, 60)
    fields[..., 2] = (days + EPOCH_WEEKDAY) % 7
    fields[..., 3] = days - months.astype("M8[D]").view(np.int64) + 1
    fields[..., 4] = months.view(np.int64) % 12 + 1
    return fields


def to_instant(when: str | date | np.datetime64, zone: str | None) -> int:
    """One timestamp (ISO text, a date, a datetime, or NumPy's or pandas') as an instant of a series in `zone`.

    One without an offset is on the series' own clock. A series without a zone takes the wall clock as written.
    """
    try:
        if isinstance(when, np.datetime64):
            when = when.astype("M8[us]").item()
        moment = datetime.fromisoformat(when) if isinstance(when, str) else when
        if not isinstance(moment, datetime):
            moment = datetime(moment.year, moment.month, moment.day)
        if zone is None or moment.tzinfo is None:
            moment = datetime.combine(moment.date(), moment.time(), zone_info(zone or "UTC"))
        instant = (moment - _EPOCH) // timedelta(microseconds=1) * 1000 + getattr(when, "nanosecond", 0)
        return int(np.int64(instant))
    except (ValueError, TypeError, AttributeError, OverflowError):
        raise DataError(f"{when!r} is not a timestamp: write it like 2024-01-31 or 2024-01-31T09:30:00+01:00") from None


def format_instant(instant: int, zone: str | None) -> str:
    """An instant in ISO 8601, on the zone's clock."""
    moment = _EPOCH + timedelta(microseconds=int(instant) // 1000)
    return (moment.astimezone(zone_info(zone)) if zone else moment.replace(tzinfo=None)).isoformat()


def bar_size(instants: np.ndarray) -> int:
    """The usual time from one bar to the next, judged by the latest bars; a day if there is only one."""
    recent = instants[-65:]
    gaps = np.sort(recent[1:] - recent[:-1])
    # Below the median, because nights, weekends and bars with no trade only ever lengthen a gap.
    return int(gaps[len(gaps) // 3]) if len(gaps) else DAY
