"""A stream: a new bar in, a forecast out, at the cost of one position."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from kronos_rt.data.checks import whole_number
from kronos_rt.data.clock import bar_size, format_instant
from kronos_rt.engine.core import Engine
from kronos_rt.engine.job import Rollout, Sampling, Window
from kronos_rt.engine.prefix_cache import PrefixCache
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.calibration import Calibration, open_calibration
from kronos_rt.forecast.inputs import LeftOut
from kronos_rt.forecast.result import Forecast
from kronos_rt.forecast.sampling import sample_paths
from kronos_rt.forecast.settings import Settings
from kronos_rt.forecast.universe import require_some, select
from kronos_rt.io.readers.reading import read_table
from kronos_rt.stream import snapshot
from kronos_rt.stream.bar import Bar, check_bar, fields_of, instant_of
from kronos_rt.stream.window import MAX_AGE, Rules, SymbolWindow

FREE_POSITIONS = 64
MAX_SYMBOLS = 4096
_REFRESH_ROWS = 48  # read between two chances for an update: enough for the products to run at nearly full rate

Symbol = str | None
Tracks = dict[Symbol, SymbolWindow]


class _Caches(NamedTuple):
    """Some symbols' caches, in an engine's place."""

    resident: PrefixCache
    symbols: list[Symbol]

    def forecast(self, windows: Sequence[Window], uniforms: np.ndarray, sampling: Sampling, progress: Any) -> Rollout:
        return self.resident.forecast(self.symbols, windows, uniforms, sampling)


class Stream:
    """Made by `Runtime.stream` or `Runtime.restore`.

    A call that raises leaves the stream as it was. Calls from several threads take turns. `symbol` may be left out
    wherever the stream has only one.
    """

    def __init__(self, engine: Engine, settings: Settings, rules: Rules, calibration: Calibration | None) -> None:
        self.settings = settings
        self.left_out: list[LeftOut] = []  # of the history that the stream was opened with
        self._engine, self._rules, self._calibration = engine, rules, calibration
        self._resident = PrefixCache(engine, rules.capacity, settings.samples, settings.horizon)
        # All that a forecast depends on. A change is one assignment, made last; the caches follow by comparison.
        self._tracks: Tracks = {}
        self._lock = threading.Lock()

    @classmethod
    def open(
        cls, engine: Engine, bars: Any, settings: Settings, clean: bool, calendar: str | None, calibration: Any
    ) -> "Stream":
        most = engine.context - settings.horizon
        whole_number("lookback", settings.lookback, 1, most, " (what the horizon leaves of the context) in a stream")
        rules = Rules(settings.lookback, min(settings.lookback + MAX_AGE, most), clean, calendar)
        stream = cls(engine, settings, rules, None if calibration is None else open_calibration(calibration))
        stream.left_out = stream.add(bars)
        return stream

    @classmethod
    def restore(cls, engine: Engine, path: str | os.PathLike[str]) -> "Stream":
        saved = snapshot.read(path, engine.model)
        stream = cls(engine, saved.settings, saved.rules, saved.calibration)
        stream._join({track.symbol: track for track in saved.tracks})
        return stream

    def __repr__(self) -> str:
        return f"<Stream of {self._engine.label.title}: {len(self._tracks)} series, horizon {self.settings.horizon}>"

    @property
    def symbols(self) -> list[Symbol]:
        return list(self._tracks)

    @property
    def stats_age(self) -> dict[Symbol, int]:
        """For each symbol, the bars that have come since its statistics were taken."""
        return {symbol: track.age for symbol, track in self._tracks.items()}

    def update(
        self,
        timestamp: Any,
        open: float,
        high: float,
        low: float,
        close: float,
        volume: float | None = None,
        amount: float | None = None,
        *,
        symbol: Symbol = None,
    ) -> Forecast:
        """Add a bar, or replace the last one if it has the same instant, and forecast that symbol."""
        return self._apply(SymbolWindow.extended, (timestamp, open, high, low, close, volume, amount), symbol)

    def amend(
        self,
        timestamp: Any,
        open: float,
        high: float,
        low: float,
        close: float,
        volume: float | None = None,
        amount: float | None = None,
        *,
        symbol: Symbol = None,
    ) -> Forecast:
        """Put an earlier bar right, and forecast again. It costs a position for each bar since."""
        return self._apply(SymbolWindow.amended, (timestamp, open, high, low, close, volume, amount), symbol)

    def _apply(
        self, change: Callable[[SymbolWindow, Bar], SymbolWindow], record: tuple[Any, ...], symbol: Symbol
    ) -> Forecast:
        with self._lock:
            track = self._track(symbol)
            return self._advance({track.symbol: change(track, check_bar(fields_of(record), track.zone))})

    def update_many(self, bars: Any) -> Forecast:
        """Add any number of bars of any symbols, and forecast those symbols in one batch.

        `bars` is a frame, or a list of mappings or tuples with the arguments of `update`. A symbol with a bad bar gets
        none of its bars, and is listed in the forecast's `left_out`; if that leaves no symbol, it is an error.
        """
        groups: dict[Symbol, list[Any]] = {}
        faults: dict[Symbol, str] = {}
        with self._lock:
            only = self.symbols[0] if len(self._tracks) == 1 else None
            for record in bars if isinstance(bars, list | tuple | Iterator) else _records(bars, faults):
                try:
                    fields = fields_of(record)
                    symbol = fields.get("symbol")
                    groups.setdefault(only if symbol is None else str(symbol), []).append(fields)
                except DataError as error:
                    faults[only] = str(error)
            if None in faults and only is not None:
                faults[only] = faults.pop(None)
            changed: Tracks = {}
            for symbol in (symbol for symbol in groups if symbol not in faults):
                try:
                    track = self._track(symbol)
                    changed[symbol] = track.extended(*(check_bar(fields, track.zone) for fields in groups[symbol]))
                except DataError as error:
                    faults[symbol] = str(error)
            left_out = [LeftOut(symbol, reason) for symbol, reason in faults.items()]
            require_some(len(changed), left_out or [LeftOut(None, "there are no bars")])
            return self._advance(changed, left_out)

    def forecast(self, symbol: Symbol = None) -> Forecast:
        """Forecast one symbol, or all, from the bars so far."""
        with self._lock:
            return self._advance(self._chosen(symbol))

    def split(self, ratio: float, *, symbol: Symbol = None, effective: Any = None) -> None:
        """Rescale for `ratio` new shares to each old one (2 for a two-for-one split), and refresh.

        It applies to the bars before the timestamp `effective`, or to all that the stream has.
        """
        if isinstance(ratio, bool) or not isinstance(ratio, Real) or ratio < 1e-6 or not ratio <= 1e6:
            raise OptionError(f"ratio must be a number from 1e-6 to 1e6, not {ratio!r}")
        with self._lock:
            track = self._track(symbol)
            track = track.split(float(ratio), None if effective is None else instant_of(effective, track.zone))
            self._resident.read([track.symbol], [track.window()])
            self._tracks = self._tracks | {track.symbol: track}

    def refresh(self, symbol: Symbol = None) -> None:
        """Renew the window and the statistics of one symbol, or all. Another thread's updates go on meanwhile."""
        for _ in self.refresh_in_steps(symbol):
            time.sleep(1e-4)  # locks are not fair: without a pause, an update that is waiting would never get its turn

    def refresh_in_steps(self, symbol: Symbol = None) -> Iterator[None]:
        """`refresh`, pausing after each small piece of work. Between pieces the stream can be used, or this dropped."""
        for name in self._chosen(symbol):
            with self._lock:
                if name not in self._tracks:
                    continue
                old = self._tracks[name]
                new = old.renewed()
                pieces = self._resident.rebuild(name, new.window(), _REFRESH_ROWS)
            while self._refresh_piece(old, new, pieces):
                yield

    def _refresh_piece(self, old: SymbolWindow, new: SymbolWindow, pieces: Iterator[None]) -> bool:
        """Whether there is more to do."""
        with self._lock:
            current = self._tracks.get(old.symbol)
            if current is None or current.stats is not old.stats:  # it has left, or been refreshed since
                return False
            for _ in pieces:
                return True
            new = new.with_bars_of(current)
            self._resident.read([new.symbol], [new.window()])
            self._tracks = self._tracks | {new.symbol: new}
            return False

    def add(self, bars: Any) -> list[LeftOut]:
        """Let symbols join with their history, or start one again. Returns those that can't, with their reasons."""
        usable, left_out = select(read_table(bars), self._rules.lookback, None, self._rules.clean)
        require_some(len(usable), left_out)
        with self._lock:
            self._join({series.symbol: SymbolWindow.open(self._rules, series, history) for series, history in usable})
        return left_out

    def remove(self, symbol: Symbol) -> None:
        """Its memory is kept for the next symbol that joins."""
        with self._lock:
            leaving = self._track(symbol)
            self._tracks = {name: track for name, track in self._tracks.items() if track is not leaving}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the bars, statistics and settings, from which `Runtime.restore` goes on with the same forecasts."""
        saved = snapshot.Snapshot(self.settings, self._rules, list(self._tracks.values()), self._calibration)
        snapshot.write(path, self._engine.model, saved)

    def _track(self, symbol: Symbol) -> SymbolWindow:
        if symbol is None and len(self._tracks) == 1:
            return next(iter(self._tracks.values()))
        if symbol is None:
            raise DataError(f"the stream has {len(self._tracks)} symbols, so a bar needs its symbol")
        if (track := self._tracks.get(str(symbol))) is None:
            raise DataError(f"the stream has no symbol {symbol!r:.40}: add it with its history first")
        return track

    def _chosen(self, symbol: Symbol) -> Tracks:
        tracks = self._tracks.values() if symbol is None and self._tracks else [self._track(symbol)]
        return {track.symbol: track for track in tracks}

    def _join(self, joining: Tracks) -> None:
        tracks = self._tracks | joining
        if None in tracks and len(tracks) > 1:
            raise DataError("bars with no symbol column can't share a stream with others")
        if len(zones := {track.zone for track in tracks.values()}) > 1 and None in zones:
            raise DataError("a stream's symbols must all have a time zone, or all have none")
        if len(tracks) > MAX_SYMBOLS:
            raise OptionError(f"a stream holds at most {MAX_SYMBOLS:,} symbols, not {len(tracks):,}")
        self.settings.check_size(len(tracks))
        if self._calibration:
            sizes = [bar_size(track.history.instants) for track in joining.values()]
            self._calibration.check(self._engine, self.settings, sizes)
        if joining:
            self._resident.keep([*tracks])
            # The last bar apart, then a forecast: the first update finds all that it needs recorded and in memory.
            windows = [track.window() for track in joining.values()]
            self._resident.read([*joining], [Window(bars[:-1], stamps) for bars, stamps in windows])
            self._advance(joining)

    def _advance(self, changed: Tracks, left_out: Sequence[LeftOut] = ()) -> Forecast:
        engine, settings = self._engine, self.settings
        inputs = [track.origin(settings.horizon) for track in changed.values()]
        paths = sample_paths(_Caches(self._resident, [*changed]), inputs, settings)
        forecast = Forecast(paths, inputs, engine.label, settings, left_out)
        forecast.correction = self._calibration.correct if self._calibration else None
        self._tracks = self._tracks | changed
        return forecast


def _records(frame: Any, faults: dict[Symbol, str]) -> Iterable[dict[str, Any]]:
    """A frame's rows as bars. A symbol that the reader finds fault with goes into `faults`."""
    table = read_table(frame)
    for i, series in enumerate(table.series()):
        if i in table.faults:
            faults[series.symbol] = table.explain(table.faults[i])
        for instant, values in zip(series.instants.tolist(), np.transpose(series.columns).tolist(), strict=True):
            known = (None if math.isnan(value) else value for value in values)
            yield dict(fields_of((format_instant(instant, series.zone), *known, series.symbol)))
