"""The bars that a case is timed on: each symbol's history, and the bars that then arrive."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pandas as pd

from kronos_rt.benchmark.case import Case
from kronos_rt.data.clock import MINUTE, format_instant
from kronos_rt.data.screening import MOST_CONTEXT_BARS, context_bars
from kronos_rt.data.series import COLUMNS, Series
from kronos_rt.engine.job import Sampling
from kronos_rt.errors import DataError
from kronos_rt.forecast.settings import Settings
from kronos_rt.forecast.universe import cutoff_instant, require_some, select
from kronos_rt.io.readers.reading import to_series
from kronos_rt.io.readers.table import Table, timestamps
from kronos_rt.stream.renewal import window_geometry

# A stream's first bars warm it up and show its phases, so this many must follow the history for any to be timed.
FEWEST_ARRIVALS = 32
_START, _STEP = np.datetime64("2024-01-01T00:00", "ns").astype(np.int64).item(), 5 * MINUTE


class ArrivingBar(NamedTuple):
    """A bar that follows the history. `position` is its symbol's, among the feed's histories."""

    instant: int
    position: int
    values: tuple[float, ...]
    adj_close: float | None = None
    pre_close: float | None = None


class Feed(NamedTuple):
    """Each symbol's history, and the later bars in groups that share a timestamp."""

    histories: list[Series]
    arrivals: Iterator[list[ArrivingBar]]


class OwnBars(NamedTuple):
    """The user's bars. Those up to the instant `cutoff` are the history."""

    series: list[Series]
    cutoff: int

    def with_symbols(self, count: int) -> "OwnBars":
        """Return the first `count` symbols. If there are too few, they are repeated under other names."""
        if count <= len(self.series):
            return self._replace(series=self.series[:count])
        repeated = zip(range(count), itertools.cycle(self.series))
        return self._replace(series=[series._replace(symbol=f"S{i}") for i, series in repeated])


def random_bars(rows: int, seed: int = 0) -> pd.DataFrame:
    """Return a random walk of `rows` five-minute bars from `seed`."""
    rng = np.random.default_rng(seed)
    ticks = 100 * np.exp(rng.normal(0, 1e-3, 4 * rows).cumsum()).reshape(rows, 4)
    prices = {"open": ticks[:, 0], "high": ticks.max(1), "low": ticks.min(1), "close": ticks[:, 3]}
    volume = rng.lognormal(7, 0.5, rows)
    return pd.DataFrame({"timestamp": timestamps(_START + _STEP * np.arange(rows), None), **prices, "volume": volume})


def as_frame(histories: Sequence[Series]) -> pd.DataFrame:
    """Return `histories` as the frame that a user would pass, with only the columns that they have."""
    frames = []
    for series in histories:
        columns = dict(zip(COLUMNS, series.columns, strict=True))
        others = {"adj_close": series.adj_close, "pre_close": series.pre_close, "symbol": series.symbol}
        frames.append(pd.DataFrame({"timestamp": timestamps(series.instants, series.zone), **columns, **others}))
    return pd.concat(frames, ignore_index=True).dropna(axis="columns", how="all")


def _history_needed(case: Case, instants: np.ndarray) -> int:
    """Return the bars of history that `case` needs on the timetable of `instants`.

    A stream needs all that its windows and its cleaning read. With fewer, its first updates would do less work.
    """
    if case.interface != "stream":
        return case.lookback
    return window_geometry(case.lookback, 2 * case.lookback).history + int(context_bars(instants, len(instants) - 1))


def choose_bars(table: Table, case: Case, as_of: str | None = None) -> OwnBars:
    """Choose the symbols of the user's bars that can run a case, and where their history ends.

    Args:
        table: the user's bars.
        case: what will be timed.
        as_of: the end of the history. By default it is the last bar, or for a stream as early as it can be.

    Returns:
        The symbols that can be forecast and have enough history, in their order.

    Raises:
        DataError: if there is no such symbol.
        OptionError: if `as_of` is no time.
    """
    every = table.series()
    longest = max(every, key=lambda series: len(series.instants))
    needed = _history_needed(case, longest.instants) if len(longest.instants) else case.lookback
    later = FEWEST_ARRIVALS if case.interface == "stream" else 0
    wanted = f"{case} needs {needed:,} bars of history"
    if later:
        wanted += f" and at least {later} after it"
    if len(longest.instants) < needed + later:
        raise DataError(f"{wanted}, and the longest series has {len(longest.instants):,}")
    cutoff = last = int(table.instants.max())
    if as_of:
        cutoff = cutoff_instant(as_of, table.zone)
    elif later:
        ready = [int(series.instants[needed - 1]) for series in every if len(series.instants) >= needed + later]
        # The history waits for symbols that were listed late, as long as that leaves half of the time to replay.
        cutoff = max(instant for instant in ready if instant <= (min(ready) + last) // 2)
        as_of = format_instant(cutoff, table.zone)
    usable, left_out = select(table, Settings(1, 1, case.lookback, Sampling()), as_of)
    require_some(len(usable), left_out)
    enough = {series.symbol for series, _ in usable if len(series.instants) >= needed}
    chosen = [
        series for series in every if series.symbol in enough and np.count_nonzero(series.instants > cutoff) >= later
    ]
    if not chosen:
        raise DataError(f"{wanted}, and no symbol has that at {format_instant(cutoff, table.zone)}: move `as_of`")
    return OwnBars(chosen, cutoff)


def feed_for(case: Case, own: OwnBars | None = None) -> Feed:
    """Return the feed of the user's `own` bars, or else an endless one of random bars for `case`."""
    if own:
        later = [_rows_after(series, own.cutoff, position) for position, series in enumerate(own.series)]
        groups = itertools.groupby(heapq.merge(*later), attrgetter("instant"))
        return Feed([series.until(own.cutoff) for series in own.series], (list(bars) for _, bars in groups))
    rows = _history_needed(case, _STEP * np.arange(MOST_CONTEXT_BARS))
    histories = [to_series(random_bars(rows, seed))[0] for seed in range(case.series)]
    if case.series > 1:
        histories = [series._replace(symbol=f"S{i}") for i, series in enumerate(histories)]
    return Feed(histories, _round_trips(histories))


def _rows_after(series: Series, cutoff: int, position: int) -> Iterator[ArrivingBar]:
    for row in range(len(series.until(cutoff).instants), len(series.instants)):
        values = tuple(float(column[row]) for column in series.columns)
        factors = (None if prices is None else float(prices[row]) for prices in (series.adj_close, series.pre_close))
        yield ArrivingBar(int(series.instants[row]), position, values, *factors)


def _round_trips(histories: Sequence[Series]) -> Iterator[list[ArrivingBar]]:
    """Play each history backwards and forwards in turn, so that it never ends and its prices never jump."""
    values = np.array([series.columns for series in histories])
    rows = range(values.shape[-1])
    instants = itertools.count(int(histories[0].instants[-1]) + _STEP, _STEP)
    for instant, row in zip(instants, itertools.cycle([*reversed(rows), *rows])):
        yield [ArrivingBar(instant, position, tuple(bar)) for position, bar in enumerate(values[..., row].tolist())]
