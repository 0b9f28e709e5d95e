"""A backtest's signals: made by a model, or recorded elsewhere and read back."""

import json
import os
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from kronos_rt.data.clock import from_wall, to_instant, to_wall
from kronos_rt.data.messages import plural
from kronos_rt.errors import DataError, OptionError
from kronos_rt.io.files import user_path
from kronos_rt.io.readers.parsing import symbol_text
from kronos_rt.io.readers.table import timestamps
from kronos_rt.research.market import Market, format_time
from kronos_rt.research.portfolio import MAX_CELLS
from kronos_rt.research.shards import ShardForecasts
from kronos_rt.research.study import Study

# A mainland Chinese stock is written like sh.600000 or like 600000.SH.
_EXCHANGE_FIRST = re.compile(r"(?P<exchange>sh|sz|bj)\.?(?P<code>\d{6})", re.IGNORECASE)
_EXCHANGE_LAST = re.compile(r"(?P<code>\d{6})\.(?P<exchange>sh|ss|sz|bj|xshg|xshe)", re.IGNORECASE)
_QLIB_EXCHANGES = {"SS": "SH", "XSHG": "SH", "XSHE": "SZ"}

# The names that each column of recorded signals may have. `cutoff` comes first, since a walk-forward table also has a
# `timestamp`, which is that of the bar forecast.
_TIME_NAMES = ("cutoff", "datetime", "timestamp", "date")
_SYMBOL_NAMES = ("instrument", "symbol")
_SCORE_NAMES = ("score", "signal")


@dataclass(frozen=True, eq=False)
class Signals:
    """A score for each symbol at each bar's close, from the first bar that has one to the market's last.

    Attributes:
        market: the bars.
        timeline: the instants of those bars.
        scores: [bars, symbols], with NaN where there is none. Higher is better.
        errors: their standard errors from sampling, or None where these are not known.
        notes: what was left out or assumed.
    """

    market: Market
    timeline: np.ndarray
    scores: np.ndarray
    errors: np.ndarray | None
    notes: list[str]

    def to_frame(self) -> pd.DataFrame:
        """Return the signals for Qlib: `score`, indexed by the `datetime` of the last bar seen and by `instrument`."""
        rows, columns = np.nonzero(np.isfinite(self.scores))
        names = np.array(_instrument_names(self.market), object)
        times = timestamps(to_wall(self.timeline, self.market.zone)[rows], None)
        index = pd.MultiIndex.from_arrays([times, names[columns]], names=["datetime", "instrument"])
        return pd.DataFrame({"score": self.scores[rows, columns]}, index).sort_index(kind="stable")


def qlib_name(symbol: str) -> str:
    """Return a mainland Chinese `symbol` as Qlib writes it, such as SH600000. Any other is returned unchanged."""
    match = _EXCHANGE_FIRST.fullmatch(symbol) or _EXCHANGE_LAST.fullmatch(symbol)
    if not match:
        return symbol
    exchange = match["exchange"].upper()
    return _QLIB_EXCHANGES.get(exchange, exchange) + match["code"]


def _instrument_names(market: Market) -> list[str]:
    return [qlib_name(symbol.name or "") for symbol in market.symbols]


def check_timeline(market: Market, timeline: np.ndarray) -> None:
    """Raise DataError if `timeline` has no bar to trade on, or OptionError if it has too many for `market`."""
    if len(timeline) < 2:
        raise DataError("there is no bar to trade on after the first signal: set an earlier `start`")
    if len(timeline) * len(market.symbols) > MAX_CELLS:
        raise OptionError(f"a backtest holds at most {MAX_CELLS:,} bars x symbols: set `start` and `end`")


def _arranged(
    market: Market,
    instants: np.ndarray,
    columns: np.ndarray,
    scores: np.ndarray,
    errors: np.ndarray | None,
    notes: list[str],
) -> Signals:
    """Return finite scores, each with its instant and its symbol's column, as `Signals`."""
    timeline = market.timeline[market.timeline.searchsorted(instants.min()) :]
    check_timeline(market, timeline)
    rows = timeline.searchsorted(instants)

    def spread(values: np.ndarray) -> np.ndarray:
        grid = np.full((len(timeline), len(market.symbols)), np.nan)
        grid[rows, columns] = values
        return grid

    if rows.max() < len(timeline) - 2:
        last = format_time(instants.max(), market.zone)
        notes = [*notes, f"the signals stop at {last}, and the portfolio is held from then to the last bar, or `end`"]
    return Signals(market, timeline, spread(scores), None if errors is None else spread(errors), notes)


def forecast_signals(study: Study, positions: range) -> Signals:
    """Forecast from these `positions` in the timeline of `study`, and return the signals.

    Raises:
        DataError: if no forecast gives a signal. `Study.run` lists the other errors.
    """
    table, _ = study.run(positions, "signals", _signal_rows)
    rows, notes = table.to_pandas(), study.notes
    usable = rows[np.isfinite(rows["score"])]
    if no_signal := len(rows) - len(usable):
        notes.append(f"{plural(no_signal, 'forecast')} gave no signal, being unreliable or of a price not above zero")
        if usable.empty:
            raise DataError(f"there is nothing to trade on: {notes[-1]}")
    columns = pd.Index([symbol.name or "" for symbol in study.market.symbols]).get_indexer(usable["symbol"])
    # Too few paths give no standard error.
    errors = usable["error"].to_numpy() if np.isfinite(usable["error"]).all() else None
    return _arranged(study.market, usable["cutoff"].to_numpy(), columns, usable["score"].to_numpy(), errors, notes)


def _signal_rows(shard: ShardForecasts) -> pa.Table:
    """Return each window's signal: the mean forecast close over the horizon, as a gain on the last close."""
    forecast = shard.forecast
    scores = np.where(forecast.reliable & (forecast.last_close > 0), forecast.expected_return.mean(1), np.nan)
    # The steps' errors are correlated, so the signal's error is taken from each path's own mean.
    errors = replace(forecast, paths=forecast.paths.mean(2, keepdims=True)).standard_error[:, 0]
    symbols = [name or "" for name in forecast.symbols]
    return pa.table({"symbol": symbols, "cutoff": shard.cutoffs, "score": scores, "error": errors})


def recorded_signals(source: Any, market: Market, start: int | None) -> Signals:
    """Read signals that were recorded elsewhere.

    Args:
        source: a frame, a table or a file with the time of the last bar seen, the symbol and the score of each signal.
        market: the bars to trade.
        start: the instant before which signals are ignored, if any.

    Returns:
        The signals that fall within the bars.

    Raises:
        DataError: if they can't be read, are given twice, or name a time or a symbol that the bars lack.
    """
    frame = _read_frame(source)
    times, scores = _column(frame, _TIME_NAMES), _numbers(_column(frame, _SCORE_NAMES))
    is_alone = len(market.symbols) == 1 and not set(_SYMBOL_NAMES) & set(frame)
    columns = np.zeros(len(frame), int) if is_alone else _symbol_columns(_column(frame, _SYMBOL_NAMES), market)
    instants = _instants(times, columns, market)

    first = market.timeline[0] if start is None else max(start, market.timeline[0])
    used = np.isfinite(scores) & (instants >= first) & (instants <= market.timeline[-1])
    if not used.any():
        span = " to ".join(format_time(instant, market.zone) for instant in (first, market.timeline[-1]))
        raise DataError(f"there is no signal among the bars, from {span}")
    instants, columns, scores = instants[used], columns[used], scores[used]
    # A signal that is moved to another bar might trade on prices from before it was known.
    known = np.isin(instants, np.concatenate([symbol.series.instants for symbol in market.symbols]))
    if not known.all():
        when = format_time(instants[~known].min(), market.zone)
        raise DataError(f"no bar is at {when}, the time of a signal: stamp each signal like the last bar that it saw")
    twice = pd.MultiIndex.from_arrays([instants, columns]).duplicated()
    if twice.any():
        name, when = market.symbols[columns[twice][0]].name, format_time(instants[twice][0], market.zone)
        raise DataError(f"{name or 'the symbol'} has two signals at {when}: keep the one that was traded")

    traded = np.isin(instants, market.timeline)
    if not traded.any():
        raise DataError("every signal is at a bar on which nothing traded")
    notes = []
    if ignored := len(frame) - int(traded.sum()):
        notes.append(f"ignored {plural(ignored, 'signal')} with no score, or outside the bars that are traded")
    return _arranged(market, instants[traded], columns[traded], scores[traded], None, notes)


def _read_frame(source: Any) -> pd.DataFrame:
    """Return recorded signals as a pandas frame, with any named index among its columns, in lower case."""
    if isinstance(source, str | os.PathLike):
        frame = _read_file(source)
    elif isinstance(source, pd.Series):
        frame = source.to_frame("score")
    elif isinstance(source, pd.DataFrame):
        frame = source
    elif hasattr(source, "__arrow_c_stream__"):
        frame = pa.table(source).to_pandas()
    else:
        raise OptionError(f"a backtest takes a runtime from `load`, or a frame or file of signals, not {source!r:.60}")
    in_index = [name for name in frame.index.names if name is not None and name not in frame]
    return (frame.reset_index(in_index) if in_index else frame).rename(columns=lambda name: str(name).strip().lower())


def _read_file(name: str | os.PathLike[str]) -> pd.DataFrame:
    path = user_path(name)
    form = path.suffix.lower()
    try:
        if form == ".parquet":
            return pd.read_parquet(path)
        # Cells stay as they are written, since a symbol may look like 000001 or NA.
        if form in (".csv", ".tsv"):
            return pd.read_csv(path, sep="," if form == ".csv" else "\t", dtype=str, keep_default_na=False)
        if form == ".json":
            return pd.DataFrame(json.loads(path.read_bytes()))
        if form == ".jsonl":
            return pd.DataFrame([json.loads(line) for line in path.read_bytes().splitlines() if line.strip()])
    except (OSError, ValueError) as error:
        raise DataError(f"can't read the signals in {name}: {getattr(error, 'strerror', None) or error}") from None
    raise DataError(f"can't read {name} as signals: its name must end in .csv, .tsv, .json, .jsonl or .parquet")


def _column(frame: pd.DataFrame, names: tuple[str, ...]) -> pd.Series:
    for name in names:
        if list(frame).count(name) == 1:
            return frame[name]
    raise DataError(f"the signals need one column named {' or '.join(names)}, and have {', '.join(frame) or 'none'}")


def _numbers(scores: pd.Series) -> np.ndarray:
    try:
        return scores.mask(scores.isin([""])).to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"a signal's score is not a number: {error}") from None


def _symbol_columns(names: pd.Series, market: Market) -> np.ndarray:
    """Return the position in `market.symbols` of each name, which may be written as in Qlib."""
    column_of = {name: column for column, name in enumerate(_instrument_names(market))}
    codes, distinct = pd.factorize(names.fillna("").astype(str))
    columns = []
    for name in distinct:
        column = column_of.get(qlib_name(symbol_text(name)))
        if column is None:
            raise DataError(f"there are signals for {name!r}, but no bars: add its bars, or take its signals out")
        columns.append(column)
    return np.array(columns, int)[codes]


def _instants(times: pd.Series, columns: np.ndarray, market: Market) -> np.ndarray:
    """Return the instant of each signal. A time with no offset is on the bars' clock."""
    codes, distinct = pd.factorize(times, use_na_sentinel=False)
    zone = market.zone
    instants = np.array([to_instant(time, zone) for time in distinct], np.int64)[codes]
    has_offset = np.array([pd.Timestamp(time).tzinfo is not None for time in distinct], bool)[codes]
    if zone is None and has_offset.any():
        raise DataError("the signals' times have a zone, and the bars' have none: read the bars with their `timezone`")
    # When the clocks go back, an hour is shown twice. A signal in it is taken for the later bar, which it can't have
    # followed, unless its symbol has another signal at that time further on.
    _, later, _ = from_wall(to_wall(instants, zone), zone)
    is_repeated = pd.MultiIndex.from_arrays([instants, columns]).duplicated(keep="last")
    return np.where(has_offset | is_repeated | ~np.isin(later, market.timeline), instants, later)
