"""Forecasts from many cutoffs of many symbols, each from the bars that were known at its cutoff."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from kronos_rt.data.checks import whole_number
from kronos_rt.data.messages import plural
from kronos_rt.data.series import COLUMNS, MIN_BARS
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.calibration import Calibration, checked_correction, open_calibration
from kronos_rt.forecast.result import QUANTILES, quantile_levels
from kronos_rt.forecast.settings import resolve_settings
from kronos_rt.io.progress import progress_bar
from kronos_rt.io.readers.table import timestamps
from kronos_rt.research.cluster import run_remotely
from kronos_rt.research.market import Market, format_time, parse_time
from kronos_rt.research.shards import Shard, ShardFolder, ShardForecasts, ShardTask, Tally, cut_shards, shard_size

if TYPE_CHECKING:
    from kronos_rt.runtime import Runtime

log = logging.getLogger("kronos_rt")
MAX_ROWS = 200_000_000  # forecasts x horizon; a result holds some 100 bytes for each


class Walk:
    """A study's bars, model and options, checked. `places` chooses its cutoffs, and `run` forecasts from them."""

    def __init__(
        self,
        runtime: "Runtime",
        bars: Any,
        *,
        start: Any = None,
        end: Any = None,
        calendar: str | None = None,
        calibration: str | os.PathLike[str] | Calibration | None = None,
        clean: bool = True,
        adjusted: bool = False,
        price_limit: float | None = None,
        scheduler: Any = None,
        resume: str | os.PathLike[str] | None = None,
        progress: bool = True,
        **sampling: Any,
    ) -> None:
        self.runtime, self.settings = runtime, resolve_settings(runtime.engine, **sampling)
        self.settings.check_size(1)
        self.market = market = Market(bars, end, price_limit, clean, adjusted)
        self.start = None if start is None else parse_time("start", start, market.zone, opening=True)
        self.calibration = None if calibration is None else open_calibration(calibration)
        if self.calibration:
            market.check_one_size()
        self.correction = checked_correction(self.calibration, runtime.engine, self.settings, market.bar_size)
        self.calendar, self.scheduler, self.resume, self.progress = calendar, scheduler, resume, progress
        self.notes = runtime.label.notes

    def places(self, windows: int | None = None, step: int | None = None, ahead: int | None = None) -> range:
        """Where on the timeline the cutoffs are: every `step` bars, back from the last that has `ahead` after it."""
        timeline, horizon = self.market.timeline, self.settings.horizon
        step = horizon if step is None else whole_number("step", step, 1)
        ahead = horizon if ahead is None else ahead
        first, last, since = MIN_BARS - 1, self.market.last_cutoff(ahead), ""
        if self.start is not None:
            first, since = max(first, int(timeline.searchsorted(self.start))), " from `start` on"
        elif windows is None:  # begin with a full history, unless that would take most of the bars
            first = max(first, min(self.settings.lookback - 1, last // 2))
        if self.calibration and (learnt := int(timeline.searchsorted(self.calibration.until))) > first:
            when = format_time(self.calibration.until, self.market.zone)
            first, since = learnt, f" from {when} on, up to which the calibration has seen the outcomes"
        available = max((last - first) // step + 1, 0)
        count = max(available, 1) if windows is None else whole_number("windows", windows, 1)
        if count > available:
            raise (OptionError if available else DataError)(
                f"the bars hold {plural(available, 'window')} at a `step` of {step}{since}"
                + (f", not {count:,}" if available else f": one needs {MIN_BARS} bars of history and {ahead} ahead")
            )
        return range(last - (count - 1) * step, last + 1, step)

    def run(
        self, places: range, task: str, reduce_batch: Callable[[ShardForecasts], pa.Table]
    ) -> tuple[pa.Table, Tally]:
        """What `reduce_batch` makes of every forecast, by symbol and then cutoff. `task` names it for `resume`."""
        market, settings = self.market, self.settings
        cutoffs = [market.cutoffs_of(track, places) for track in market.tracks]
        total = sum(map(len, cutoffs))
        if total * settings.horizon > MAX_ROWS:
            raise OptionError(
                f"{total:,} forecasts x horizon {settings.horizon} is more than the {MAX_ROWS:,} rows of one run: "
                "raise `step`, or run it in parts with `start` and `end`"
            )
        shards = dict(enumerate(cut_shards(cutoffs, shard_size(settings))))
        folder = None if self.resume is None else ShardFolder(self.resume, self._identity(places, task))
        done = {i: table for i in shards if folder and (table := folder.read(i)) is not None}
        waiting = {i: shard for i, shard in shards.items() if i not in done}
        if done:
            log.info("%s holds %d of the %d shards", self.resume, len(done), len(shards))
        job = ShardTask(settings, self.calendar, self.correction, reduce_batch)
        for index, table in self._results(job, waiting):
            if folder:
                folder.write(index, table)
            done[index] = table

        tables = [done[index] for index in shards]
        tally = reduce(Tally.plus, map(Tally.of, tables), Tally())
        if not tally.forecasts:
            raise DataError(f"no window can be forecast: {tally.reason or f'none has {MIN_BARS} bars of history'}")
        if absent := [
            str(track.series.symbol) for track, own in zip(market.tracks, cutoffs, strict=True) if not len(own)
        ]:
            names = ", ".join(absent[:5]) + ", ..." * (len(absent) > 5)
            self.notes.append(f"left out {plural(len(absent), 'symbol')} with no history at any cutoff: {names}")
        if tally.skipped:
            self.notes.append(f"skipped {plural(tally.skipped, 'window')}, such as {tally.reason}")
        tables = [table.replace_schema_metadata() for table in tables if table.num_columns]
        return pa.concat_tables(tables or [pa.table({})]), tally

    def _results(self, job: ShardTask, shards: dict[int, Shard]) -> Iterator[tuple[int, pa.Table]]:
        tracks, tokens = self.market.tracks, job.settings.samples * job.settings.horizon
        sizes = {index: tokens * sum(len(cutoffs) for _, cutoffs in shard) for index, shard in shards.items()}
        with progress_bar(sum(sizes.values()), "Walking forward", self.progress) as advance:
            if self.scheduler is None:
                for index, shard in shards.items():
                    own, cutoffs = zip(*shard, strict=True)
                    yield index, job.run(self.runtime.engine, [tracks[i] for i in own], cutoffs, advance)
            elif shards:
                for index, table in run_remotely(self.scheduler, self.runtime, job, tracks, shards):
                    yield index, table
                    if advance:
                        advance(sizes[index])

    def _identity(self, places: range, task: str) -> dict[str, Any]:
        """All that a shard's rows depend on."""
        import kronos_rt

        market, runtime = self.market, self.runtime
        calibration = self.calibration and hashlib.sha256(self.calibration.to_json().encode()).hexdigest()
        return {
            "task": task,
            "bars": market.digest(),
            "cutoffs": [places.start, places.stop, places.step],
            "model": [runtime.engine.model.fingerprint, runtime.context, runtime.label.is_demo],
            "backend": [runtime.backend, runtime.loaded_with.get("precision")],
            "settings": asdict(self.settings),
            "calendar": self.calendar,
            "cleaning": [market.clean, market.adjusted, market.price_limit],
            "calibration": calibration,
            "release": [kronos_rt.__version__, shard_size(self.settings)],
        }


def walk_forward(
    runtime: "Runtime",
    bars: Any,
    *,
    windows: int | None = None,
    step: int | None = None,
    quantiles: float | Sequence[float] = QUANTILES,
    **options: Any,
) -> pd.DataFrame:
    """See `Runtime.walk_forward`."""
    levels = quantile_levels(quantiles).tolist()
    walk = Walk(runtime, bars, **options)
    table, _ = walk.run(walk.places(windows, step), f"rows with quantiles {levels}", partial(_rows, levels))
    for note in walk.notes[len(runtime.label.notes) :]:
        log.warning("%s", note)
    return table.to_pandas(self_destruct=True, split_blocks=False)


def _rows(levels: list[float], batch: ShardForecasts) -> pa.Table:
    forecast, actual = batch.forecast, batch.actual
    frame, zone = forecast.to_frame(levels), forecast.inputs[0].zone
    cutoffs = timestamps(np.repeat(batch.cutoffs, forecast.settings.horizon), zone)
    frame.insert(int("symbol" in frame), "cutoff", cutoffs)
    outcomes = {f"actual_{name}": column for name, column in zip(COLUMNS, actual.values.reshape(-1, 6).T, strict=True)}
    frame = frame.assign(actual_timestamp=timestamps(actual.instants.ravel(), zone), **outcomes)
    return pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
