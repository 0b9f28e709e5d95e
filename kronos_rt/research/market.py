"""The bars of a study: one or many files on one clock, and the cutoffs that all their symbols share."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from kronos_rt.data.clock import DAY, format_instant, to_instant
from kronos_rt.data.filler import is_filler
from kronos_rt.data.price_limits import infer_price_limits
from kronos_rt.data.series import MIN_BARS, PriceLimits, Series
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.calibration import describe_size, same_size
from kronos_rt.forecast.universe import cutoff_instant
from kronos_rt.io.readers.reading import to_series
from kronos_rt.io.readers.sheet import ReadOptions
from kronos_rt.research.outcomes import Outcomes, find_outcomes
from kronos_rt.research.splits import shared_moves

_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".lz4")


def read_universe(bars: Any, options: ReadOptions | None = None) -> list[Series]:
    """Read the bars of a study.

    Args:
        bars: a frame, a table, a file or a Series, or a list of them. In a list of several, a source with no symbol
            column is named after its file, or else after its position. One symbol may span several sources.
        options: how to read the files.

    Returns:
        One series for each symbol, in order of first appearance.

    Raises:
        DataError: if there are no bars, a row can't be read, the time zones differ, or two sources disagree on a bar.
    """
    sources = bars if isinstance(bars, list | tuple) else [bars]
    parts_by_symbol: dict[str | None, list[Series]] = {}
    zones = set()
    for position, source in enumerate(sources):
        parts = [source] if isinstance(source, Series) else to_series(source, options)
        for part in parts:
            if part.symbol is None and len(sources) > 1:
                part = part._replace(symbol=_default_symbol(source, position))
            parts_by_symbol.setdefault(part.symbol, []).append(part)
            zones.add(str(part.zone or "none"))
    if not parts_by_symbol:
        raise DataError("there are no bars")
    if len(zones) > 1:
        raise DataError(f"the files are in different time zones ({', '.join(sorted(zones))}): set `timezone`")
    return [_merge(parts) for parts in parts_by_symbol.values()]


def _default_symbol(source: Any, position: int) -> str:
    if not isinstance(source, str | os.PathLike):
        return str(position)
    path = Path(source)
    return Path(path.stem).stem if path.suffix.lower() in _COMPRESSION_SUFFIXES else path.stem


def _merge(parts: list[Series]) -> Series:
    """Join one symbol's bars from several files, such as one for each year. Where they overlap, they must agree."""
    if len(parts) == 1:
        return parts[0]
    symbol, zone = parts[0].symbol, parts[0].zone
    all_instants = np.concatenate([part.instants for part in parts])
    instants, first_rows, inverse = np.unique(all_instants, return_index=True, return_inverse=True)

    def merge_column(pieces: Sequence[Any]) -> np.ndarray | None:
        missing = [piece is None for piece in pieces]
        if all(missing):
            return None
        if any(missing):
            raise DataError(f"only some files of {symbol} have adj_close or pre_close: give it in all or none")
        values = np.concatenate(pieces)
        merged = values[first_rows]
        agrees = np.isclose(values, merged[inverse], rtol=0, atol=0, equal_nan=True)
        if not agrees.all():
            when = format_instant(all_instants[~agrees].min(), zone)
            raise DataError(f"two files hold different bars of {symbol} at {when}: keep the right one")
        return merged

    pieces_by_column = zip(*(part.columns for part in parts), strict=True)
    columns = np.array([merge_column(pieces) for pieces in pieces_by_column])
    adj_close = merge_column([part.adj_close for part in parts])
    pre_close = merge_column([part.pre_close for part in parts])
    return Series(symbol, instants, columns, zone, adj_close, pre_close)


def format_time(instant: int, zone: str | None) -> str:
    """Return an instant on the clock of `zone` as people write it: a date, and a time unless it is midnight."""
    return format_instant(instant, zone)[:19].removesuffix("T00:00:00").removesuffix(":00").replace("T", " ")


def parse_time(name: str, when: Any, zone: str | None, start_of_day: bool = False) -> int:
    """Return an option that holds a date or a time as an instant.

    Args:
        name: the option's name, for the message.
        when: what the user gave.
        zone: the bars' time zone.
        start_of_day: take a bare date for its first instant, instead of its last.

    Raises:
        OptionError: if it is neither a date nor a time.
    """
    try:
        return to_instant(when, zone) if start_of_day else cutoff_instant(when, zone)
    except (OptionError, DataError):
        raise OptionError(f"`{name}` must be written like 2024-01-31 or 2024-01-31T16:00, not {when!r}") from None


@dataclass(eq=False)
class SymbolBars:
    """One symbol of a study. It is all that a worker needs, besides the model, to forecast and score that symbol.

    `price_limit`, `clean` and `adjusted` are as in `StudyOptions`. `shared` has the large moves that other symbols
    made too, from `shared_moves`. The series' own `price_limits` hold only what was known at each date.
    """

    series: Series
    price_limit: float
    clean: bool
    adjusted: bool
    shared: dict[int, float] = field(default_factory=dict)

    @property
    def name(self) -> str | None:
        """The symbol, or None where the bars have no symbol column."""
        return self.series.symbol

    @cached_property
    def traded(self) -> np.ndarray:
        """The instants of its bars, without the filler bars of halts and closed hours."""
        if self.clean and (filler := is_filler(self.series.columns)).any():
            return self.series.instants[~filler]
        return self.series.instants

    @cached_property
    def bar_size(self) -> int:
        """The length of a bar in nanoseconds, by the same rule as in a forecast, but over all the bars."""
        return self.spacing(1 / 3)

    def spacing(self, quantile: float) -> int:
        """Return this `quantile` of the nanoseconds between successive bars, or a day if there is only one bar."""
        if len(self.traded) < 2:
            return DAY
        return int(np.quantile(np.diff(self.traded), quantile, method="lower"))

    @cached_property
    def outcomes(self) -> Outcomes:
        """Its actual bars, adjusted for splits."""
        series = self.series
        if series.price_limits and not series.price_limits.is_stated:
            # No forecast sees the outcomes, so they may use a limit that only later bars showed.
            series = series._replace(price_limits=PriceLimits.always(self.price_limit, is_stated=False))
        return find_outcomes(series, self.clean, self.adjusted, self.shared)


class Market:
    """The symbols of a study, on one timeline.

    `bars` are as for `read_universe`. `peers` is another market whose moves count as evidence too, as a study's
    symbols do for its index. The other arguments are as in `StudyOptions`.

    Attributes:
        symbols: each symbol's bars.
        timeline: every instant at which one of the symbols traded, in order.
        bar_size: the median of the symbols' bar sizes, in nanoseconds.
        price_limit: the daily limit, as given or inferred; 0 if there is none.

    Raises:
        OptionError: if `end` or `price_limit` is not valid.
        DataError: if the bars can't be read, or there are none up to `end`.
    """

    def __init__(
        self,
        bars: Any,
        end: Any = None,
        price_limit: float | None = None,
        clean: bool = True,
        adjusted: bool = False,
        peers: "Market | None" = None,
    ) -> None:
        if price_limit is not None and not (isinstance(price_limit, Real) and 0 <= float(price_limit) < 0.45):
            raise OptionError(f"`price_limit` must be a fraction under 0.45, or 0 for none, not {price_limit!r}")
        universe = read_universe(bars)
        self.zone = universe[0].zone
        if end is not None:
            last = parse_time("end", end, self.zone)
            universe = [series.until(last) for series in universe]
            universe = [series for series in universe if len(series.instants)]
            if not universe:
                raise DataError(f"there are no bars up to `end`, {end}")
        self.clean, self.adjusted = bool(clean), bool(adjusted)
        limits = (
            infer_price_limits(universe) if price_limit is None else PriceLimits.always(price_limit, is_stated=True)
        )
        self.price_limit = float(limits.limits[-1]) if limits else 0.0
        others = [symbol.series for symbol in peers.symbols] if peers else []
        self.symbols: list[SymbolBars] = [
            SymbolBars(series._replace(price_limits=limits), self.price_limit, self.clean, self.adjusted, shared)
            for series, shared in zip(universe, shared_moves([*universe, *others]), strict=False)
        ]
        self.timeline = np.unique(np.concatenate([symbol.traded for symbol in self.symbols]))
        # A symbol with only a few bars says little about the bar size.
        self._long_symbols = [symbol for symbol in self.symbols if len(symbol.traded) >= MIN_BARS] or self.symbols
        self.bar_size = int(np.quantile([symbol.bar_size for symbol in self._long_symbols], 0.5, method="lower"))

    def check_one_size(self) -> None:
        """Raise DataError if the symbols differ in bar size, which makes scores and portfolios meaningless."""
        typical = next(symbol for symbol in self._long_symbols if symbol.bar_size == self.bar_size)
        for symbol in self._long_symbols:
            # A thinly traded symbol skips most bars, but its closest bars still show the true size.
            if same_size(symbol.bar_size, self.bar_size) or same_size(symbol.spacing(0.02), self.bar_size):
                continue
            raise DataError(
                f"{typical.name} has bars of {describe_size(typical.bar_size)} and "
                f"{symbol.name} has bars of {describe_size(symbol.bar_size)}: run each bar size on its own"
            )

    def last_cutoff(self, ahead: int) -> int:
        """Return the last position in the timeline after which a symbol still has `ahead` bars, or -1 if none has."""
        ends = [symbol.traded[-1 - ahead] for symbol in self.symbols if len(symbol.traded) > ahead]
        return int(self.timeline.searchsorted(max(ends))) if ends else -1

    def cutoffs_of(self, symbol: SymbolBars, positions: range) -> np.ndarray:
        """Return the instants, among these `positions` in the timeline, at which `symbol` is forecast.

        It must have enough history there, and its last bar must be both after the cutoff before and less than one
        bar old. So a suspended or delisted symbol is not forecast again from the same bars.
        """
        indexes = np.arange(positions.start, positions.stop, positions.step)
        indexes = indexes[symbol.traded.searchsorted(self.timeline[indexes], "right") >= MIN_BARS]
        cutoffs = self.timeline[indexes]
        previous_cutoffs = self.timeline[np.maximum(indexes - positions.step, 0)]
        last_bars = symbol.traded[symbol.traded.searchsorted(cutoffs, "right") - 1]
        return cutoffs[last_bars > np.maximum(previous_cutoffs, cutoffs - symbol.bar_size)]

    def digest(self) -> str:
        """Return a SHA-256 hash of all the bars. A `resume` folder stores it, so its definition must not change."""
        digest = hashlib.sha256(repr(self.zone).encode())
        for symbol in self.symbols:
            series = symbol.series
            digest.update(repr((series.symbol, len(series.instants), series.adj_close is None)).encode())
            for array in (series.instants, *series.columns, series.adj_close, series.pre_close):
                if array is not None:
                    digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()
