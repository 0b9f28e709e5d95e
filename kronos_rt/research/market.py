"""The bars of a study: one or many files on one clock, and the cutoffs that all their symbols share."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from kronos_rt.data.cleaning import is_filler
from kronos_rt.data.clock import DAY, format_instant, to_instant
from kronos_rt.data.series import MIN_BARS, VOLUME, Series
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.calibration import describe_size, same_size
from kronos_rt.forecast.universe import cutoff_instant
from kronos_rt.io.readers.reading import to_series
from kronos_rt.io.readers.sheet import ReadOptions
from kronos_rt.research.outcomes import Outcomes, find_outcomes, infer_price_limit


def read_universe(bars: Any, options: ReadOptions | None = None) -> list[Series]:
    """A source's series, or those of a list of sources. Among several, one with no symbols is named for its file."""
    sources = bars if isinstance(bars, list | tuple) else [bars]
    found: dict[str | None, list[Series]] = {}
    for i, source in enumerate(sources):
        for series in [source] if isinstance(source, Series) else to_series(source, options):
            if series.symbol is None and len(sources) > 1:
                named = isinstance(source, str | os.PathLike)
                series = series._replace(symbol=_stem(source) if named else str(i))
            found.setdefault(series.symbol, []).append(series)
    if not found:
        raise DataError("there are no bars")
    if len(zones := {str(part.zone or "none") for parts in found.values() for part in parts}) > 1:
        raise DataError(f"the files are in different time zones ({', '.join(sorted(zones))}): set `timezone`")
    return [_joined(parts) for parts in found.values()]


def _stem(path: str | os.PathLike[str]) -> str:
    path = Path(path)
    return Path(path.stem).stem if path.suffix.lower() in (".gz", ".bz2", ".xz", ".zst", ".lz4") else path.stem


def _joined(parts: list[Series]) -> Series:
    """One symbol from several files, such as one for each year. Where they overlap, their bars must agree."""
    if len(parts) == 1:
        return parts[0]
    first, written = parts[0], np.concatenate([part.instants for part in parts])
    instants, kept, twins = np.unique(written, return_index=True, return_inverse=True)

    def join(columns: Sequence[Any]) -> np.ndarray | None:
        if len(lacking := {column is None for column in columns}) > 1:
            raise DataError(f"only some files of {first.symbol} have adj_close or pre_close: give it in all or none")
        if True in lacking:
            return None
        values = np.concatenate(columns)
        if not (same := np.isclose(values, values[kept[twins]], rtol=0, atol=0, equal_nan=True)).all():
            when = format_instant(written[~same].min(), first.zone)
            raise DataError(f"two files hold different bars of {first.symbol} at {when}: keep the right one")
        return values[kept]

    columns = np.array([join(pieces) for pieces in zip(*(part.columns for part in parts), strict=True)])
    extras = join([part.adj_close for part in parts]), join([part.pre_close for part in parts])
    return Series(first.symbol, instants, columns, first.zone, *extras)


def format_time(instant: int, zone: str | None) -> str:
    """An instant for people: a date, and a time unless it is midnight."""
    return format_instant(instant, zone)[:19].removesuffix("T00:00:00").removesuffix(":00").replace("T", " ")


def parse_time(name: str, when: Any, zone: str | None, opening: bool = False) -> int:
    """An option that holds a time. A bare date stands for its last instant or, if `opening`, its first."""
    try:
        return to_instant(when, zone) if opening else cutoff_instant(when, zone)
    except (OptionError, DataError):
        raise OptionError(f"`{name}` must be written like 2024-01-31 or 2024-01-31T16:00, not {when!r}") from None


@dataclass(eq=False)
class SymbolBars:
    """One symbol of a study. It is all that a worker needs, besides the model, to forecast and score that symbol."""

    series: Series
    price_limit: float
    clean: bool
    adjusted: bool

    @cached_property
    def traded(self) -> np.ndarray:
        """The instants of its bars, without the filler of halts and closed hours."""
        columns = self.series.columns
        filler = is_filler(columns) & bool(self.clean and (columns[VOLUME] > 0).any())
        return self.series.instants[~filler] if filler.any() else self.series.instants

    @cached_property
    def bar_size(self) -> int:
        return self.gap(1 / 3)  # as a forecast judges it, but over all the bars

    def gap(self, quantile: float) -> int:
        return int(np.quantile(np.diff(self.traded), quantile, method="lower")) if len(self.traded) > 1 else DAY

    @cached_property
    def outcomes(self) -> Outcomes:
        return find_outcomes(self.series, self.price_limit, self.clean, self.adjusted)


class Market:
    """Symbols on one timeline, which holds every instant at which one of them has a bar."""

    def __init__(
        self, bars: Any, end: Any = None, price_limit: float | None = None, clean: bool = True, adjusted: bool = False
    ) -> None:
        if price_limit is not None and not (isinstance(price_limit, Real) and 0 <= float(price_limit) < 0.45):
            raise OptionError(f"`price_limit` must be a fraction under 0.45, or 0 for none, not {price_limit!r}")
        universe = read_universe(bars)
        self.zone = universe[0].zone
        if end is not None:
            last = parse_time("end", end, self.zone)
            if not (universe := [cut for series in universe if len((cut := series.until(last)).instants)]):
                raise DataError(f"there are no bars up to `end`, {end}")
        self.clean, self.adjusted = bool(clean), bool(adjusted)
        self.tracks = [SymbolBars(series, 0.0, self.clean, self.adjusted) for series in universe]
        self.timeline = np.unique(np.concatenate([track.traded for track in self.tracks]))
        self._sized = [track for track in self.tracks if len(track.traded) >= MIN_BARS] or self.tracks
        self.bar_size = int(np.quantile([track.bar_size for track in self._sized], 0.5, method="lower"))
        if price_limit is None:
            price_limit = infer_price_limit(universe) if same_size(self.bar_size, DAY) else 0.0
        self.price_limit = float(price_limit)
        for track in self.tracks:
            track.price_limit = self.price_limit

    def check_one_size(self) -> None:
        """Scores, calibrations and portfolios mean nothing across bar sizes."""
        usual = next(track for track in self._sized if track.bar_size == self.bar_size)
        for track in self._sized:
            # A thinly traded symbol skips most bars, but not all.
            if not any(same_size(size, self.bar_size) for size in (track.bar_size, track.gap(0.02))):
                one, other = (f"{t.series.symbol} has bars of {describe_size(t.bar_size)}" for t in (usual, track))
                raise DataError(f"{one} and {other}: run each bar size on its own")

    def last_cutoff(self, ahead: int) -> int:
        """The last place on the timeline after which a symbol still has `ahead` bars; -1 if there is none."""
        ends = [track.traded[-1 - ahead] for track in self.tracks if len(track.traded) > ahead]
        return int(self.timeline.searchsorted(max(ends))) if ends else -1

    def cutoffs_of(self, track: SymbolBars, places: range) -> np.ndarray:
        """The cutoffs, among places on the timeline, at which a symbol has a history that has just grown."""
        at = np.arange(places.start, places.stop, places.step)
        cutoffs, earlier = self.timeline[at], self.timeline[np.maximum(at - places.step, 0)]
        counts = track.traded.searchsorted(cutoffs, "right")
        cutoffs, earlier, counts = (array[counts >= MIN_BARS] for array in (cutoffs, earlier, counts))
        return cutoffs[track.traded[counts - 1] > np.maximum(earlier, cutoffs - track.bar_size)]

    def digest(self) -> str:
        digest = hashlib.sha256(repr(self.zone).encode())
        for track in self.tracks:
            series = track.series
            digest.update(repr((series.symbol, len(series.instants), series.adj_close is None)).encode())
            for array in (series.instants, *series.columns, series.adj_close, series.pre_close):
                if array is not None:
                    digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()
