"""Which of a table's symbols can be forecast at a common date, and from where."""

from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kronos_rt.data.clock import DAY, bar_size, format_instant, from_wall, to_instant, to_wall
from kronos_rt.data.price_limits import with_price_limits
from kronos_rt.data.schedule import Schedule, infer_schedule, timetable_instants
from kronos_rt.data.series import History, Series
from kronos_rt.data.spacing import LONGEST_CLOSURE, is_unfinished, missing_bars
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.inputs import ForecastInput, LeftOut, forecast_history, make_input
from kronos_rt.forecast.settings import Settings
from kronos_rt.io.readers.sheet import ReadOptions, to_column
from kronos_rt.io.readers.table import Table
from kronos_rt.io.readers.times import TimeReader, Times


class Selection(NamedTuple):
    """The symbols that have a usable history, and those that have none."""

    usable: list[tuple[Series, History]]
    left_out: list[LeftOut]


def read_future(future: Any, options: ReadOptions | None = None) -> Times:
    """Parse the `future` option with reading `options`. Raises OptionError unless it is increasing timestamps."""
    if isinstance(future, Times):
        return future
    if isinstance(future, str | bytes) or not hasattr(future, "__len__") or np.ndim(future) != 1 or not len(future):
        raise OptionError("future must be a sequence of timestamps, one for each bar to forecast")
    cells = future if isinstance(future, pd.Series | pd.Index) else pd.Series(list(future))
    times = TimeReader("future", "position {}".format, options or ReadOptions()).read(to_column(cells))
    if (wrong := np.diff(times.instants) <= 0).any():
        raise OptionError(f"future must increase, and position {wrong.argmax() + 1} is not after the one before it")
    return times


def cutoff_instant(as_of: Any, zone: str | None) -> int:
    """Return the last instant that `as_of` includes: for a bare date, its end. Raises OptionError if it is no time."""
    try:
        if isinstance(as_of, str) and len(as_of) <= 10:
            as_of = date.fromisoformat(as_of)
        if isinstance(as_of, date) and not isinstance(as_of, datetime):
            return to_instant(as_of + timedelta(days=1), zone) - 1
        return to_instant(as_of, zone)
    except (ValueError, OverflowError):
        raise OptionError(f"as_of must be written like 2024-01-31 or 2024-01-31T16:00, not {as_of!r}") from None


def select(table: Table, settings: Settings, as_of: Any = None, clean: bool = True) -> Selection:
    """Return each symbol's `forecast_history` up to `as_of`, or its reason for having none."""
    cutoff = None if as_of is None else cutoff_instant(as_of, table.zone)
    selection = Selection([], [])
    wholes = list(table.series())
    universe = wholes if cutoff is None else [whole.until(cutoff) for whole in wholes]
    for i, (whole, series) in enumerate(zip(wholes, with_price_limits(universe), strict=True)):
        try:
            if (fault := table.faults.get(i)) and (cutoff is None or fault.instant <= cutoff):
                raise DataError(table.explain(fault))
            if cutoff is not None and len(whole.instants):
                _check_reaches(whole, series, cutoff)
            history = forecast_history(series, settings, clean)
            _check_still_trades(series, history, cutoff)
            if is_unfinished(history.instants, series.zone, cutoff):
                history = history._replace(is_unfinished=True)
            selection.usable.append((series, history))
        except DataError as error:
            selection.left_out.append(_left_out(series, str(error)))
    return selection


def _left_out(series: Series, reason: str) -> LeftOut:
    return LeftOut(series.symbol, reason, int(series.instants[-1]) if len(series.instants) else None)


def is_long_before(instants: np.ndarray, instant: int) -> bool:
    """Return whether the bars at `instants` end longer before `instant` than any market stays closed."""
    silence = instant - int(instants[-1])
    return silence > LONGEST_CLOSURE and silence > 2 * bar_size(instants)


def _check_reaches(whole: Series, series: Series, cutoff: int) -> None:
    if not len(series.instants):
        raise DataError(f"the first bar, at {format_instant(whole.instants[0], whole.zone)}, is after `as_of`")
    if is_long_before(series.instants, cutoff):
        raise DataError(
            f"stale: the last bar, at {format_instant(series.instants[-1], whole.zone)}, is long before `as_of`"
        )


def _check_still_trades(series: Series, history: History, cutoff: int | None) -> None:
    """Raise a DataError if nothing but filler or bad bars has come for longer than any market stays closed."""
    if is_long_before(history.instants, int(series.instants[-1]) if cutoff is None else cutoff):
        raise DataError(f"stale: nothing has traded since {format_instant(history.instants[-1], series.zone)}")


def plan(
    selection: Selection, horizon: int, future: Times | None = None, calendar: str | None = None
) -> tuple[list[ForecastInput], list[LeftOut]]:
    """Give each history its future timestamps, and leave out those that don't end when the others do.

    Args:
        selection: the histories.
        horizon: the number of bars to forecast.
        future: the timestamps to forecast; by default they are inferred from each history.
        calendar: the code of an exchange whose holidays the inferred timestamps skip.

    Returns:
        The inputs of the forecast, and all symbols that were left out.

    Raises:
        OptionError: if `future` does not start after the last bar.
    """
    inputs, left_out = [], list(selection.left_out)
    common = _common_date([history.instants for _, history in selection.usable])
    shared: dict[int, tuple[np.ndarray, Schedule]] = {}  # most of a universe trades at the very same times

    def schedule(series: Series) -> Schedule:
        instants = timetable_instants(series)
        known = shared.get(len(instants))
        if known is None or not np.array_equal(known[0], instants):
            known = shared[len(instants)] = instants, infer_schedule(instants, series.zone, calendar)
        return known[1]

    for series, history in selection.usable:
        last = int(history.instants[-1])
        if last > common or (last < common and _is_stale(history.instants, schedule(series), common)):
            ends, others = (format_instant(instant, series.zone) for instant in (last, common))
            if last > common:
                reason = f"the last bar, at {ends}, follows a hole, and others end at {others}: check its date"
            else:
                reason = (
                    f"stale: the last traded bar is at {ends}, and others run to {others}; `as_of` sets an earlier date"
                )
            left_out.append(_left_out(series, reason))
            continue
        end = history.next_bar_follows(series)
        instants = schedule(series).after(end, horizon) if future is None else _on_clock(future, series.zone)
        if instants[0] <= end:
            starts, ends = (format_instant(instant, series.zone) for instant in (instants[0], end))
            raise OptionError(f"future starts at {starts}, which is not after the last bar, at {ends}")
        inputs.append(make_input(series, history, instants))
    return inputs, left_out


def _common_date(histories: list[np.ndarray]) -> int:
    """Return the latest last bar among the instants of these `histories`, but not one whose date looks mistyped.

    Such a bar is alone after a hole, and at least half of the histories don't end like that.
    """
    ends = [int(instants[-1]) for instants in histories]
    if len(set(ends)) < 2:
        return max(ends, default=0)
    steady = [int(instants[-1]) for instants in histories if not missing_bars(instants, len(instants) - 1)]
    return max(steady if 2 * len(steady) >= len(ends) else ends)


def _is_stale(instants: np.ndarray, schedule: Schedule, common: int) -> bool:
    """Whether a bar that was due by the common date is missing. A thinly traded symbol may skip as many as usual."""
    last, size = int(instants[-1]), bar_size(instants)
    if schedule.after(last, 1)[0] > common:
        return False
    gaps = np.diff(instants[-100:])
    gaps = gaps[gaps <= 12 * size]
    return size >= 0.9 * DAY or common - last >= np.quantile(gaps, 0.9, method="higher")


def _on_clock(future: Times, zone: str | None) -> np.ndarray:
    """As with `as_of`, times with no zone are on the series' clock, and a series with none takes them as written."""
    if zone is None:
        return to_wall(future.instants, future.zone)
    return future.instants if future.zone else from_wall(future.instants, zone)[0]


def require_some(usable: int, left_out: list[LeftOut]) -> None:
    """Raise a DataError with the reasons of those `left_out`, if the number of `usable` symbols is zero."""
    if usable:
        return
    reasons = "; ".join(map(str, left_out[:3])) + ("; ..." if len(left_out) > 3 else "")
    raise DataError(
        reasons if len(left_out) == 1 else f"none of the {len(left_out)} symbols can be forecast: {reasons}"
    )
