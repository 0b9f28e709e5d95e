"""Forecasts from many cutoffs of many symbols, each from the bars that were known at its cutoff."""

import copy
import hashlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import reduce
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

import kronos_rt
from kronos_rt.data.checks import whole_number
from kronos_rt.data.messages import plural
from kronos_rt.data.series import MIN_BARS
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.calibration import checked_correction, open_calibration
from kronos_rt.forecast.settings import DEFAULT_STREAM_HORIZON, Settings, resolve_settings, resolve_stream_settings
from kronos_rt.io.files import user_path
from kronos_rt.io.progress import progress_bar
from kronos_rt.research.bootstrap import dates_needed
from kronos_rt.research.cluster import run_remotely
from kronos_rt.research.market import Market, format_time, parse_time
from kronos_rt.research.options import MARKET_OPTIONS, StudyOptions, sampling_options
from kronos_rt.research.shards import (
    Shard,
    ShardFolder,
    ShardForecasts,
    ShardTask,
    WindowCounts,
    shard_size,
    split_into_shards,
)
from kronos_rt.research.training_dates import TrainingOverlap
from kronos_rt.runtime import Runtime
from kronos_rt.stream.state import StreamRules

log = logging.getLogger("kronos_rt")
MAX_ROWS = 200_000_000  # Forecasts x horizon. A result holds about 100 bytes for each row.
_MOST_NAMED_SYMBOLS = 5
_OTHER_MODEL_FOLDER = "_against"  # Within a `resume` folder. Parquet readers skip it, for its underscore.


def open_market(bars: Any, options: StudyOptions) -> Market:
    """Return `bars` as a market, under those of `options` that it takes. Raises what `Market` raises."""
    given: dict[str, Any] = {name: value for name, value in options.items() if name in MARKET_OPTIONS}
    return Market(bars, **given)


def start_instant(options: StudyOptions, market: Market) -> int | None:
    """Return the `start` of `options` on the clock of `market`, or None. Raises OptionError if it is no time."""
    start = options.get("start")
    return None if start is None else parse_time("start", start, market.zone, start_of_day=True)


class Study:
    """The checked model, bars and options of a walk-forward run, an evaluation or a backtest.

    `cutoff_positions` chooses the cutoffs, and `run` forecasts from them.

    Args:
        runtime: the model.
        bars: as for `read_universe`.
        horizon: the number of bars to forecast.
        **options: see `StudyOptions`.

    Attributes:
        notes: what the user should know about the result. `run` adds to them.
        in_sample: whether `run` has forecast bars from the model's training dates.

    Raises:
        OptionError: if an option is out of range.
        DataError: if the bars can't be read.
    """

    def __init__(
        self, runtime: Runtime, bars: Any, horizon: int | None = None, **options: Unpack[StudyOptions]
    ) -> None:
        self.runtime = runtime
        self.live = bool(options.get("live"))
        self.calendar = options.get("calendar")
        self._options = options
        self.settings, self._stream_rules = self._settings_for(runtime, horizon)
        self.market = open_market(bars, options)
        self.start = start_instant(options, self.market)
        calibration = options.get("calibration")
        self.calibration = None if calibration is None else open_calibration(calibration)
        if self.calibration:
            self.market.check_one_size()
        self.correction = checked_correction(self.calibration, runtime.engine, self.settings, self.market.bar_size)
        self.scheduler = options.get("scheduler")
        self.resume = options.get("resume")
        self.progress = options.get("progress", True)
        self.notes = runtime.label.notes
        self.training = TrainingOverlap.of(runtime, self.market)
        self.in_sample = False

    def _settings_for(self, runtime: Runtime, horizon: int | None) -> tuple[Settings, StreamRules | None]:
        sampling, rules = sampling_options(self._options), None
        if self.live:
            horizon = DEFAULT_STREAM_HORIZON if horizon is None else horizon
            settings = resolve_stream_settings(runtime.engine, horizon, **sampling)
            rules = StreamRules.of(settings, runtime.context, self._options.get("clean", True), self.calendar)
        else:
            settings = resolve_settings(runtime.engine, horizon, **sampling)
        settings.check_size(1)
        return settings, rules

    def for_model(self, runtime: Runtime) -> "Study":
        """Return the study of another model, with the same bars and options but no calibration.

        Raises:
            OptionError: if an option is out of that model's range.
        """
        other = copy.copy(self)
        other.runtime, other.notes = runtime, runtime.label.notes
        other.settings, other._stream_rules = self._settings_for(runtime, self.settings.horizon)
        other.calibration = other.correction = None
        other.training = TrainingOverlap.of(runtime, self.market)
        other.resume = None if self.resume is None else user_path(self.resume) / _OTHER_MODEL_FOLDER
        return other

    @property
    def warnings(self) -> list[str]:
        """The lines that go at the top of a report."""
        return [self.training.warning] if self.in_sample else []

    def describe_settings(self) -> dict[str, Any]:
        """Return the forecasts' settings for a report."""
        return asdict(self.settings) | {"live": self.live}

    def cutoff_positions(
        self,
        windows: int | None = None,
        step: int | None = None,
        ahead: int | None = None,
        other: "Study | None" = None,
    ) -> range:
        """Choose the cutoffs, counting back from the last one that has `ahead` bars after it.

        Args:
            windows: the number of cutoffs; by default, all that the bars hold.
            step: the number of bars between cutoffs; by default, the horizon.
            ahead: the number of bars that must follow the last cutoff; by default, the horizon.
            other: the study of a second model, whose training dates are to be avoided too.

        Returns:
            The cutoffs as positions in `market.timeline`.

        Raises:
            OptionError: if `windows` or `step` is out of range, or the bars hold fewer windows.
            DataError: if the bars hold no window at all.
        """
        timeline, horizon = self.market.timeline, self.settings.horizon
        step = horizon if step is None else whole_number("step", step, 1)
        ahead = horizon if ahead is None else ahead
        first, last = MIN_BARS - 1, self.market.last_cutoff(ahead)
        period = ""
        if self.start is not None:
            first = max(first, int(timeline.searchsorted(self.start)))
            period = " from `start` on"
        elif windows is None:
            # We begin with a full history, unless that would use up most of the bars.
            first = max(first, min(self.settings.lookback - 1, last // 2))
            first_unlearnt = max(self.training.bars, other.training.bars if other else 0)
            # The later bars are enough if their windows give an interval. Each window needs a bar after it.
            later_windows = len(range(first_unlearnt, self.market.last_cutoff(max(ahead, 1)) + 1, step))
            if later_windows >= dates_needed(max(math.ceil(ahead / step), 1)):
                first = max(first, first_unlearnt)
        if self.calibration:
            first_unseen = int(timeline.searchsorted(self.calibration.until))
            if first_unseen > first:
                first = first_unseen
                when = format_time(self.calibration.until, self.market.zone)
                period = f" from {when} on, up to which the calibration has seen the outcomes"

        available = max((last - first) // step + 1, 0)
        count = available if windows is None else whole_number("windows", windows, 1)
        found = f"the bars hold {plural(available, 'window')} at a `step` of {step}{period}"
        if not available:
            raise DataError(f"{found}: one needs {MIN_BARS} bars of history and {ahead} ahead")
        if count > available:
            raise OptionError(f"{found}, not {count:,}")
        return range(last - (count - 1) * step, last + 1, step)

    def run(
        self, positions: range, task_name: str, make_rows: Callable[[ShardForecasts], pa.Table]
    ) -> tuple[pa.Table, WindowCounts]:
        """Forecast every symbol from its cutoffs, shard by shard.

        Args:
            positions: the cutoffs, from `cutoff_positions`.
            task_name: names what `make_rows` does, so that `resume` can refuse the folder of another task.
            make_rows: turns a shard's forecasts into the rows to keep. It may run on a Dask worker.

        Returns:
            All the rows, by symbol and then cutoff, and how many windows were forecast and skipped.

        Raises:
            OptionError: if the run would pass `MAX_ROWS`, or `resume` or `scheduler` can't be used.
            DataError: if no window can be forecast.
            BackendError: if the Dask cluster fails.
        """
        market, settings = self.market, self.settings
        cutoffs = [market.cutoffs_of(symbol, positions) for symbol in market.symbols]
        total = sum(map(len, cutoffs))
        if total * settings.horizon > MAX_ROWS:
            raise OptionError(
                f"{total:,} forecasts x horizon {settings.horizon} is more than the {MAX_ROWS:,} rows of one run: "
                "raise `step`, or run it in parts with `start` and `end`"
            )
        shards = dict(enumerate(split_into_shards(cutoffs, shard_size(settings))))
        folder = None if self.resume is None else ShardFolder(self.resume, self._identity(positions, task_name))
        finished = folder.read_finished(shards) if folder else {}
        if finished:
            log.info("%s holds %d of the %d shards", self.resume, len(finished), len(shards))
        pending = {index: shard for index, shard in shards.items() if index not in finished}
        task = ShardTask(settings, self.calendar, self.correction, make_rows, self._stream_rules)
        for index, table in self._run_shards(task, pending):
            if folder:
                folder.write(index, table)
            finished[index] = table

        tables = [finished[index] for index in shards]
        counts = reduce(WindowCounts.plus, map(WindowCounts.of, tables), WindowCounts())
        if not counts.forecasts:
            reason = counts.reason or f"none has {MIN_BARS} bars of history"
            raise DataError(f"no window can be forecast: {reason}")
        self._note_training(positions)
        self._note_omissions(cutoffs, counts)
        tables = [table.replace_schema_metadata() for table in tables if table.num_columns]
        return pa.concat_tables(tables or [pa.table({})]), counts

    def _run_shards(self, task: ShardTask, shards: dict[int, Shard]) -> Iterator[tuple[int, pa.Table]]:
        """Yield each shard's index and rows as it finishes, here or on the cluster."""
        symbols = self.market.symbols
        bars_per_window = task.settings.samples * task.settings.horizon
        sizes = {index: bars_per_window * sum(map(len, shard.cutoffs)) for index, shard in shards.items()}
        with progress_bar(sum(sizes.values()), "Walking forward", self.progress) as advance:
            if self.scheduler is None:
                for index, shard in shards.items():
                    shard_symbols = [symbols[i] for i in shard.symbol_indexes]
                    yield index, task.run(self.runtime.engine, shard_symbols, shard.cutoffs, advance)
            elif shards:
                for index, table in run_remotely(self.scheduler, self.runtime, task, symbols, shards):
                    yield index, table
                    if advance:
                        advance(sizes[index])

    def _note_training(self, positions: range) -> None:
        self.in_sample = self.training.is_scored_by(positions)
        self.notes += self.warnings
        if self.start is None and 0 <= positions.start - self.training.bars < positions.step and self.training.bars:
            self.notes.append(self.training.note)

    def _note_omissions(self, cutoffs: Sequence[np.ndarray], counts: WindowCounts) -> None:
        pairs = zip(self.market.symbols, cutoffs, strict=True)
        absent = [str(symbol.name) for symbol, instants in pairs if not len(instants)]
        if absent:
            names = ", ".join(absent[:_MOST_NAMED_SYMBOLS])
            if len(absent) > _MOST_NAMED_SYMBOLS:
                names += ", ..."
            self.notes.append(f"left out {plural(len(absent), 'symbol')} with no history at any cutoff: {names}")
        if counts.skipped:
            self.notes.append(f"skipped {plural(counts.skipped, 'window')}, such as {counts.reason}")

    def _identity(self, positions: range, task_name: str) -> dict[str, Any]:
        """Return everything that a shard's rows depend on. A `resume` folder stores this."""
        market, runtime = self.market, self.runtime
        calibration = hashlib.sha256(self.calibration.to_json().encode()).hexdigest() if self.calibration else None
        return {
            "task": task_name,
            "bars": market.digest(),
            "cutoffs": [positions.start, positions.stop, positions.step],
            "model": [runtime.engine.model.fingerprint, runtime.context, runtime.label.is_demo],
            "backend": [runtime.backend, runtime.loaded_with.get("precision")],
            "settings": asdict(self.settings),
            "live": self.live,
            "calendar": self.calendar,
            "cleaning": [market.clean, market.adjusted, market.price_limit],
            "calibration": calibration,
            "release": [kronos_rt.__version__, shard_size(self.settings)],
        }
