"""Night sessions that carry the date of the trading day that they belong to, as on many futures exchanges.

Friday's 21:00 bar is then dated Monday. Sorting by such labels would put every night after the day that follows it,
so these bars get their calendar dates. The rows' order shows the need, or else the prices do.
"""

from itertools import pairwise

import numpy as np

from kronos_rt.data.clock import DAY, HOUR, format_instant, from_wall, to_wall

_EARLIEST_EVENING = 15 * HOUR
_LATEST_MORNING = 9 * HOUR
_LONGEST_HOLIDAY = 10  # In days. A longer step between dates is a hole in the data.
_JUDGED_ROWS = 20_000  # A symbol's prices are judged by this many of its last rows.
_FEWEST_NIGHTS = 8


def redate_by_order(instants: np.ndarray, zone: str | None, codes: np.ndarray | None) -> np.ndarray | None:
    """Give night bars their calendar dates, if each date's evening comes before its morning in the source.

    Args:
        instants: each row's time as labelled, in the source's order.
        zone: their time zone, if they have one.
        codes: each row's symbol as a number, if there are several.

    Returns:
        The true time of each row, or None if nothing shows that the labels are not the true times.
    """
    if (instants[1:] >= instants[:-1]).all() or (instants[1:] <= instants[:-1]).all():
        return None
    codes = np.zeros(len(instants), np.uint8) if codes is None else codes.astype(np.min_scalar_type(codes.max()))
    order = np.argsort(codes, kind="stable")
    codes = codes[order]
    steps = np.diff(instants[order])[codes[1:] == codes[:-1]]
    forwards, backwards = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    if not 0 < 2 * min(forwards, backwards) <= max(forwards, backwards):
        return None  # Each symbol is in order already, or the rows are in no order at all.
    if backwards > forwards:
        order, codes = order[::-1], codes[::-1]

    trading_days = np.unique(to_wall(instants, zone) // DAY)
    result = instants.copy()
    for rows in np.split(order, np.flatnonzero(codes[1:] != codes[:-1]) + 1):
        labels = instants[rows]
        if (evening := _evening_by_order(to_wall(labels, zone))) is not None:
            true = _redate(labels, zone, evening, trading_days)
            # The reading is believed only if it explains nearly all of the disorder.
            if 5 * np.count_nonzero(np.diff(true) < 0) <= np.count_nonzero(np.diff(labels) < 0):
                result[rows] = true
    return None if np.array_equal(result, instants) else result


def redate_by_prices(
    instants: np.ndarray, zone: str | None, bounds: np.ndarray, opens: np.ndarray, closes: np.ndarray
) -> np.ndarray | None:
    """Give night bars their calendar dates, if each evening opens where the date before it closed.

    Args:
        instants: each row's time as labelled, sorted by symbol and then by this label.
        zone: their time zone, if they have one.
        bounds: symbol i has the rows `bounds[i]:bounds[i + 1]`.
        opens: each row's open.
        closes: each row's close.

    Returns:
        The true time of each row, or None if nothing shows that the labels are not the true times.
    """
    evenings = {}
    for start, stop in pairwise(bounds.tolist()):
        last = slice(max(start, stop - _JUDGED_ROWS), stop)
        if (evening := _evening_by_prices(instants[last], zone, opens[last], closes[last])) is not None:
            evenings[start, stop] = evening
    if not evenings:
        return None
    trading_days = np.unique(to_wall(instants, zone) // DAY)
    result = instants.copy()
    for (start, stop), evening in evenings.items():
        result[start:stop] = _redate(instants[start:stop], zone, evening, trading_days)
    return result


def describe_redating(labels: np.ndarray, true: np.ndarray, zone: str | None) -> str:
    """Return the note for bars that were moved from the instants `labels` to `true`, which are in `zone`."""
    first = int((labels != true).argmax())
    before, after = (format_instant(instants[first], zone) for instants in (labels, true))
    return f"night bars are dated by trading day, so read {before} as {after}"


def _evening_by_order(walls: np.ndarray) -> int | None:
    """Return the time of day at which the night session opens, if dates start with it and go on to their morning."""
    days, clocks = np.divmod(walls, DAY)
    is_late = clocks >= _EARLIEST_EVENING
    wraps = np.flatnonzero((np.diff(days) == 0) & is_late[:-1] & ~is_late[1:])
    firsts = np.flatnonzero(np.diff(days, prepend=days[0] - 1))
    openings = firsts[firsts.searchsorted(wraps, "right") - 1]
    openings = openings[is_late[openings]]
    return int(clocks[openings].min()) if len(openings) else None


def _evening_by_prices(instants: np.ndarray, zone: str | None, opens: np.ndarray, closes: np.ndarray) -> int | None:
    """Return the time of day at which the night session opens, if its prices follow on from the previous date's."""
    gaps = instants[1:] - instants[:-1]
    (after_break,) = ((gaps > HOUR) & (gaps < 9 * HOUR)).nonzero()
    if len(after_break) < _FEWEST_NIGHTS:
        return None
    # Each date's night session opens after its longest break that ends in the evening.
    days, clocks = np.divmod(to_wall(instants[after_break + 1], zone), DAY)
    late = np.flatnonzero((clocks >= _EARLIEST_EVENING) & (gaps[after_break] > gaps.min()))
    late = late[np.lexsort((-gaps[after_break[late]], days[late]))]
    nights = late[np.unique(days[late], return_index=True)[1]]
    if len(nights) < _FEWEST_NIGHTS:
        return None
    day_closes, night_opens = closes[after_break[nights]], opens[after_break[nights] + 1]
    from_same_date = np.abs(night_opens[1:] - day_closes[1:])
    from_date_before = np.abs(night_opens[1:] - day_closes[:-1])
    if np.mean(from_date_before < from_same_date) < 0.75 or 3 * np.median(from_date_before) > np.median(from_same_date):
        return None
    # A thinly traded night starts late, and a break in a thinly traded day ends early. The usual time is between.
    usual = np.median(clocks[nights])
    return int(clocks[nights][clocks[nights] >= usual - HOUR].min())


def _redate(instants: np.ndarray, zone: str | None, evening: int, trading_days: np.ndarray) -> np.ndarray:
    """Return the true times of one symbol's bars, whose night session opens at the time of day `evening`."""
    days, clocks = np.divmod(to_wall(instants, zone), DAY)
    morning = _morning_opening(clocks)
    if morning is None:
        dates = np.where(clocks >= evening, days - 1, days)  # Such a market opens its week on Sunday evening.
    else:
        eves = _previous_trading_days(days, trading_days)
        dates = np.select([clocks >= evening, clocks < morning], [eves, eves + 1], days)
    return np.where(dates == days, instants, from_wall(dates * DAY + clocks, zone)[0])


def _morning_opening(clocks: np.ndarray) -> int | None:
    """Return the time of the first bar after the break that ends the night, or None if trading goes on all night."""
    times = np.unique(clocks)
    gaps = np.diff(times, prepend=times[-1] - DAY)
    # The break is the longest gap that starts before the morning. The first gap starts on the evening before.
    candidates = gaps[: times.searchsorted(_LATEST_MORNING) + 1]
    if candidates.max() <= 1.5 * max(HOUR, np.median(gaps)):
        return None
    return int(times[candidates.argmax()])


def _previous_trading_days(days: np.ndarray, trading_days: np.ndarray) -> np.ndarray:
    """Return the trading day before each of `days`. Where `trading_days` don't show it, it is the weekday before."""
    weekdays = np.busday_offset(trading_days.astype("M8[D]"), -1, roll="forward").astype(np.int64)
    is_shown = np.diff(trading_days, prepend=trading_days[0] - _LONGEST_HOLIDAY - 1) <= _LONGEST_HOLIDAY
    return np.where(is_shown, np.roll(trading_days, 1), weekdays)[trading_days.searchsorted(days)]
