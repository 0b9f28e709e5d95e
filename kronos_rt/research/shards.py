"""A shard is a study's unit of work. This module runs shards, and keeps finished ones in a folder."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from kronos_rt.engine.core import Engine
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.inputs import ForecastInput, LeftOut, forecast_history
from kronos_rt.forecast.result import Correction, Forecast
from kronos_rt.forecast.sampling import sample_paths
from kronos_rt.forecast.settings import Settings
from kronos_rt.forecast.universe import Selection, plan
from kronos_rt.io.files import atomic, folder_entries, user_path
from kronos_rt.io.versioned import StoredFormat
from kronos_rt.research.market import SymbolBars, format_time
from kronos_rt.research.outcomes import ActualBars
from kronos_rt.stream.replay import Replay, replay_paths
from kronos_rt.stream.state import StreamRules

FORMAT = StoredFormat(version=1, error=OptionError)
MANIFEST = "_run.json"  # Parquet readers skip a name that starts with an underscore, so the folder reads as one table.
SHARD_WINDOWS = 256
_SHARD_BARS = 1_000_000  # Of history and of paths together, which is 48 MB.
_COUNTS_KEY = b"tally"  # Where a shard's Parquet metadata holds its `WindowCounts`.


class Shard(NamedTuple):
    """Some of a study's windows.

    Attributes:
        symbol_indexes: positions in `Market.symbols`.
        cutoffs: for each of those symbols, the instants of its cutoffs in this shard.
    """

    symbol_indexes: list[int]
    cutoffs: list[np.ndarray]


class ShardForecasts(NamedTuple):
    """A shard's forecasts, their cutoffs and the bars that followed. The first dimension is the window."""

    forecast: Forecast
    cutoffs: np.ndarray
    actual: ActualBars


class WindowCounts(NamedTuple):
    """How many windows were forecast, how many were skipped, and the reason for the first that was skipped."""

    forecasts: int = 0
    skipped: int = 0
    reason: str = ""

    @classmethod
    def of(cls, table: pa.Table) -> "WindowCounts":
        """Return the counts that `ShardTask.run` stored in the metadata of `table`."""
        return cls(*json.loads(table.schema.metadata[_COUNTS_KEY]))

    def plus(self, other: "WindowCounts") -> "WindowCounts":
        """Return the sum of these counts and the later counts `other`."""
        return WindowCounts(self.forecasts + other.forecasts, self.skipped + other.skipped, self.reason or other.reason)


@dataclass(frozen=True)
class ShardTask:
    """What to do with each shard.

    Attributes:
        settings: the forecast's options.
        calendar: the exchange whose holidays the inferred timestamps skip.
        correction: a calibration's correction of the quantiles.
        make_rows: turns a shard's forecasts into the rows to keep. The paths are then freed, so memory does not grow
            with the number of cutoffs.
        stream_rules: those of the stream whose forecasts to give, or None for those of `Runtime.forecast`.
    """

    settings: Settings
    calendar: str | None
    correction: Correction | None
    make_rows: Callable[[ShardForecasts], pa.Table]
    stream_rules: StreamRules | None = None

    def run(
        self,
        engine: Engine,
        symbols: Sequence[SymbolBars],
        cutoffs: Sequence[np.ndarray],
        progress: Callable[[int], object] | None = None,
    ) -> pa.Table:
        """Forecast one shard. A window with no usable history is skipped and counted.

        Args:
            engine: the model.
            symbols: the shard's symbols.
            cutoffs: the instants of each symbol's cutoffs.
            progress: is called with the number of bars sampled since its last call.

        Returns:
            The rows from `make_rows`, with the shard's `WindowCounts` in their metadata.
        """
        settings, rules = self.settings, self.stream_rules
        inputs, kept_cutoffs, outcomes, reasons = [], [], [], []
        for symbol, instants in zip(symbols, cutoffs, strict=True):
            input_at = partial(self._input_at, symbol) if rules is None else Replay(rules, symbol.series).input_at
            for cutoff in instants.tolist():
                try:
                    forecast_input = input_at(cutoff)
                except DataError as error:
                    reasons.append(str(LeftOut(symbol.name, f"at {format_time(cutoff, symbol.series.zone)}, {error}")))
                    continue
                inputs.append(forecast_input)
                kept_cutoffs.append(cutoff)
                last_seen = int(forecast_input.history.instants[-1])
                outcomes.append(symbol.outcomes.after(last_seen, cutoff, settings.horizon))

        table = pa.table({})
        if inputs:
            if rules is None:
                paths = sample_paths(engine, inputs, settings, progress, seed_names(inputs))
            else:
                paths = replay_paths(engine, inputs, settings, progress)
            forecast = Forecast(paths, inputs, engine.label, settings, correction=self.correction)
            table = self.make_rows(ShardForecasts(forecast, np.array(kept_cutoffs), ActualBars.stack(outcomes)))
        counts = WindowCounts(len(inputs), len(reasons), reasons[0] if reasons else "")
        return table.replace_schema_metadata({_COUNTS_KEY: json.dumps(counts)})

    def _input_at(self, symbol: SymbolBars, cutoff: int) -> ForecastInput:
        # The series is cut first, so that no later bar can reach the forecast.
        past = symbol.series.until(cutoff)
        history = forecast_history(past, self.settings, symbol.clean)
        inputs, _ = plan(Selection([(past, history)], []), self.settings.horizon, None, self.calendar)
        return inputs[0]


def seed_names(inputs: Sequence[ForecastInput]) -> list[str | int]:
    """Return the name that keys each input's random numbers, as if it were forecast alone.

    That is its symbol. A series with no symbol is keyed by its position, which is 0 when it is alone.
    """
    return [0 if one.symbol is None else one.symbol for one in inputs]


def shard_size(settings: Settings) -> int:
    """Return the number of windows in a full shard. It is smaller where `settings` make each window large."""
    bars_per_window = settings.lookback + settings.samples * settings.horizon
    return min(max(_SHARD_BARS // bars_per_window, 1), SHARD_WINDOWS)


def split_into_shards(cutoffs: Sequence[np.ndarray], size: int) -> Iterator[Shard]:
    """Yield shards of `size` windows from each symbol's `cutoffs`. The last may be smaller.

    Shards are filled symbol by symbol, so that batches are full and each shard needs the bars of few symbols.
    """
    shard, free = Shard([], []), size
    for symbol_index, remaining in enumerate(cutoffs):
        while len(remaining):
            taken, remaining = remaining[:free], remaining[free:]
            shard.symbol_indexes.append(symbol_index)
            shard.cutoffs.append(taken)
            free -= len(taken)
            if not free:
                yield shard
                shard, free = Shard([], []), size
    if shard.cutoffs:
        yield shard


class ShardFolder:
    """Finished shards as Parquet files, beside a manifest of the run that they belong to.

    Args:
        folder: a new or empty folder, or the folder of an earlier attempt at the same run.
        identity: everything that the shards' rows depend on.

    Raises:
        OptionError: if the folder holds other files, or another run, or has a damaged manifest or a later version.
    """

    def __init__(self, folder: str | os.PathLike[str], identity: dict[str, Any]) -> None:
        self.folder = user_path(folder)
        manifest = self.folder / MANIFEST
        # A name that starts with a dot is left from a write that was cut short.
        entries = folder_entries(self.folder) if self.folder.is_dir() else []
        contents = {path.name for path in entries if not path.name.startswith(".")} - {MANIFEST}
        if contents and manifest.is_file():
            self._check_same_run(manifest, identity)
        elif self.folder.is_file() or contents:
            raise OptionError(f"{self.folder} is neither empty nor an earlier run: give `resume` a new folder")
        else:
            with atomic(manifest) as staged:
                staged.write_text(json.dumps(FORMAT.stamp(identity), indent=1) + "\n", encoding="utf-8")

    def _check_same_run(self, manifest: Path, identity: dict[str, Any]) -> None:
        try:
            stored = json.loads(manifest.read_bytes())
        except ValueError:
            raise OptionError(f"{manifest} is damaged: give `resume` a new folder") from None
        FORMAT.check(stored, manifest)
        expected = json.loads(json.dumps(identity))  # As it would be read back, with lists in place of tuples.
        differing = [name for name in expected if stored.get(name) != expected[name]]
        if differing:
            raise OptionError(
                f"{self.folder} holds a run that differs in its {', '.join(differing)}: give `resume` a new folder"
            )

    def _path(self, index: int) -> Path:
        return self.folder / f"shard-{index:07}.parquet"

    def read_finished(self, indexes: Iterable[int]) -> dict[int, pa.Table]:
        """Return the shards among `indexes` that the folder holds. A damaged one is left out, and so is run again."""
        finished = {}
        for index in indexes:
            try:
                with parquet.ParquetFile(self._path(index), page_checksum_verification=True) as file:
                    table = file.read()
                WindowCounts.of(table)
            except (OSError, pa.ArrowException, KeyError, TypeError, ValueError):
                continue
            finished[index] = table
        return finished

    def write(self, index: int, table: pa.Table) -> None:
        """Store `table` atomically as the shard with this `index`."""
        with atomic(self._path(index)) as staged:
            parquet.write_table(table, staged, use_compliant_nested_type=False, write_page_checksum=True)
