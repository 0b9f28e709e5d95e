"""A walk-forward run's unit of work, and the folder that keeps finished ones."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from kronos_rt.engine.core import Engine
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.inputs import sample_paths, usable_history
from kronos_rt.forecast.result import Correction, Forecast, LeftOut
from kronos_rt.forecast.settings import Settings
from kronos_rt.forecast.universe import Selection, plan
from kronos_rt.io.files import atomic, user_path
from kronos_rt.research.market import SymbolBars, format_time
from kronos_rt.research.outcomes import Ahead

FORMAT_VERSION = 1
MANIFEST = "_run.json"  # Parquet readers pass over a name with an underscore, so the folder reads as one table
SHARD_WINDOWS = 256
_SHARD_BARS = 1_000_000  # of history and of paths together: 48 MB

Shard = list[tuple[int, np.ndarray]]  # positions among a market's tracks, each with some of its cutoffs


class ShardForecasts(NamedTuple):
    """A shard's forecasts, and what came of them. The first dimension is the window."""

    forecast: Forecast
    cutoffs: np.ndarray
    actual: Ahead


class Tally(NamedTuple):
    """How a run went."""

    forecasts: int = 0
    skipped: int = 0
    reason: str = ""  # for the first that was skipped

    @classmethod
    def of(cls, table: pa.Table) -> "Tally":
        return cls(*json.loads(table.schema.metadata[b"tally"]))

    def plus(self, other: "Tally") -> "Tally":
        return Tally(self.forecasts + other.forecasts, self.skipped + other.skipped, self.reason or other.reason)


@dataclass(frozen=True)
class ShardTask:
    """What to do at each cutoff. Paths are reduced shard by shard, so memory does not grow with the cutoffs."""

    settings: Settings
    calendar: str | None
    correction: Correction | None
    reduce: Callable[[ShardForecasts], pa.Table]

    def run(
        self,
        engine: Engine,
        tracks: Sequence[SymbolBars],
        cutoffs: Sequence[np.ndarray],
        progress: Callable[[int], object] | None = None,
    ) -> pa.Table:
        """One shard's rows, with its `Tally`."""
        settings, inputs, kept, actual, tally = self.settings, [], [], [], Tally()
        for track, instants in zip(tracks, cutoffs, strict=True):
            for cutoff in instants.tolist():
                past = track.series.until(cutoff)  # nothing later reaches the forecast
                try:
                    history = usable_history(past, settings.lookback, track.clean)
                    (origin,), _ = plan(Selection([(past, history)], []), settings.horizon, None, self.calendar)
                except DataError as error:
                    reason = LeftOut(past.symbol, f"at {format_time(cutoff, past.zone)}, {error}")
                    tally = tally.plus(Tally(0, 1, str(reason)))
                    continue
                inputs.append(origin)
                kept.append(cutoff)
                actual.append(track.outcomes.after(int(history.instants[-1]), cutoff, settings.horizon))
        table = pa.table({})
        if inputs:
            names: list[str | int] = [0 if origin.symbol is None else origin.symbol for origin in inputs]
            paths = sample_paths(engine, inputs, settings, progress, names)
            forecast = Forecast(paths, inputs, engine.label, settings, correction=self.correction)
            ahead = Ahead._make(map(np.array, zip(*actual, strict=True)))
            table = self.reduce(ShardForecasts(forecast, np.array(kept), ahead))
        return table.replace_schema_metadata({"tally": json.dumps(tally._replace(forecasts=len(inputs)))})


def shard_size(settings: Settings) -> int:
    return min(max(_SHARD_BARS // (settings.lookback + settings.samples * settings.horizon), 1), SHARD_WINDOWS)


def cut_shards(cutoffs: Sequence[np.ndarray], size: int) -> Iterator[Shard]:
    """Each track's cutoffs in turn, `size` at a time: batches are full, and a shard needs few symbols' bars."""
    shard: Shard = []
    room = size
    for track, rest in enumerate(cutoffs):
        while len(rest):
            shard.append((track, rest[:room]))
            rest, room = rest[room:], max(room - len(rest), 0)
            if not room:
                yield shard
                shard, room = [], size
    if shard:
        yield shard


class ShardFolder:
    """Finished shards as Parquet files, beside a record of the run that they belong to."""

    def __init__(self, folder: str | os.PathLike[str], run: dict[str, Any]) -> None:
        self.folder = user_path(folder)
        manifest, text = self.folder / MANIFEST, json.dumps({"version": FORMAT_VERSION, **run}, indent=1)
        contents = {path.name for path in self.folder.glob("[!.]*")} - {MANIFEST}  # a dot marks a write cut short
        if contents and manifest.is_file():
            self._check(manifest, json.loads(text))
        elif self.folder.is_file() or contents:
            raise OptionError(f"{self.folder} is neither empty nor an earlier run: give `resume` a new folder")
        else:
            with atomic(manifest) as staged:
                staged.write_text(text + "\n", encoding="utf-8")

    def _check(self, manifest: Path, run: dict[str, Any]) -> None:
        try:
            stored = dict(json.loads(manifest.read_bytes()))
        except (ValueError, TypeError):
            raise OptionError(f"{manifest} is damaged: give `resume` a new folder") from None
        if stored.get("version") != FORMAT_VERSION:
            raise OptionError(
                f"{self.folder} has format version {stored.get('version')}; this release reads {FORMAT_VERSION}"
            )
        if differing := [name for name in run if stored.get(name) != run[name]]:
            raise OptionError(
                f"{self.folder} holds a run that differs in its {', '.join(differing)}: give `resume` a new folder"
            )

    def _file(self, index: int) -> Path:
        return self.folder / f"shard-{index:07}.parquet"

    def read(self, index: int) -> pa.Table | None:
        """A finished shard. One that is missing or damaged is simply made again."""
        try:
            with parquet.ParquetFile(self._file(index), page_checksum_verification=True) as file:
                table = file.read()
            Tally.of(table)
        except (OSError, pa.ArrowException, KeyError, TypeError, ValueError):
            return None
        return table

    def write(self, index: int, table: pa.Table) -> None:
        with atomic(self._file(index)) as staged:
            parquet.write_table(table, staged, use_compliant_nested_type=False, write_page_checksum=True)
