"""Synthetic bars of any length: each short forecast becomes the history of the next, so the cost is linear."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from kronos_rt.data.checks import whole_number
from kronos_rt.data.scaling import statistics
from kronos_rt.data.series import AMOUNT, CLOSE, COLUMNS, VOLUME, History
from kronos_rt.engine.core import Engine
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.inputs import ForecastInput
from kronos_rt.forecast.sampling import sample_paths
from kronos_rt.forecast.settings import MAX_BARS, Settings, resolve_settings
from kronos_rt.forecast.universe import plan, require_some, select
from kronos_rt.io.progress import progress_bar
from kronos_rt.io.readers.reading import log_notes, read_table
from kronos_rt.io.readers.table import labels, timestamps
from kronos_rt.research.options import ResearchOptions, check_option_names, sampling_options
from kronos_rt.research.shards import seed_names, shard_size
from kronos_rt.runtime import Runtime

log = logging.getLogger("kronos_rt")
_SEGMENT_BARS = 32  # Streams show that the normalising statistics can be this many bars old without harm.
_LARGEST_PRICE = 1e100
_NEGLIGIBLE = 1e-9  # A part of the candles that is this much smaller than the largest part is only rounding error.


def simulate(
    runtime: Runtime,
    bars: Any,
    length: int,
    *,
    horizon: int | None = None,
    as_of: Any = None,
    **options: Unpack[ResearchOptions],
) -> pd.DataFrame:
    """Continue each symbol with synthetic bars. A longer run begins with the bars of a shorter one.

    Args:
        runtime: the model, from `kronos_rt.load`.
        bars: a frame, a table or a file of real bars.
        length: the number of bars to make for each symbol.
        horizon: the number of bars in each forecast of the chain; by default 32, or a quarter of a shorter context.
        as_of: ignore real bars after this date or time.
        **options: see `ResearchOptions`. Here `preset` is "synthetic" by default, which samples one path. With more
            `samples`, each path is a symbol of its own, such as BTC#0.

    Returns:
        The synthetic bars, as `read_bars` would give them.

    Raises:
        OptionError: if an option is unknown or out of range, or the run would make too many bars.
        DataError: if the bars can't be read, no symbol has enough history, or the prices drift out of range.
    """
    check_option_names(simulate, options, ResearchOptions)
    options.setdefault("preset", "synthetic")
    length = whole_number("length", length, 1)
    if horizon is None:
        horizon = max(min(_SEGMENT_BARS, runtime.context // 4), 1)
    settings = resolve_settings(runtime.engine, horizon, **sampling_options(options))
    table = read_table(bars)
    log_notes(table, bars)
    total = (len(table.bounds) - 1) * settings.samples * length
    if total > MAX_BARS:
        raise OptionError(f"symbols x `samples` x `length` is {total:,} bars, and one run holds at most {MAX_BARS:,}")

    # The last segment is sampled whole and then cut, so that the length doesn't change the bars.
    padded_length = math.ceil(length / settings.horizon) * settings.horizon
    selection = select(table, settings, as_of, options.get("clean", True))
    inputs, left_out = plan(selection, padded_length, None, options.get("calendar"))
    require_some(len(inputs), left_out)
    for symbol in left_out:
        log.warning("left out %s", symbol)
    if settings.samples > 1:
        # After its first segment each path has a history of its own, so it runs as a separate series.
        inputs = [one._replace(symbol=f"{one.symbol or ''}#{i}") for one in inputs for i in range(settings.samples)]
        settings = replace(settings, samples=1)

    values = np.empty((len(inputs), length, 6))
    batch_size = shard_size(settings)
    with progress_bar(len(inputs) * padded_length, "Simulating", options.get("progress", True)) as advance:
        for first in range(0, len(inputs), batch_size):
            batch = slice(first, first + batch_size)
            _run_chains(runtime.engine, inputs[batch], settings, values[batch], advance)

    has_volume = "volume" in table.numbers or "amount" in table.numbers
    return _to_frame(inputs, values, table.zone, has_volume).assign(**runtime.label.fields)


def _to_frame(inputs: list[ForecastInput], values: np.ndarray, zone: str | None, has_volume: bool) -> pd.DataFrame:
    series, length, _ = values.shape
    columns: dict[str, Any] = {}
    if inputs[0].symbol is not None:
        columns["symbol"] = labels([one.symbol for one in inputs], np.repeat(np.arange(series), length))
    columns["timestamp"] = timestamps(np.concatenate([one.future[:length] for one in inputs]), zone)
    for index, name in enumerate(COLUMNS if has_volume else COLUMNS[:4]):
        columns[name] = values.reshape(-1, 6)[:, index]
    return pd.DataFrame(columns)


def _run_chains(
    engine: Engine,
    inputs: list[ForecastInput],
    settings: Settings,
    out: np.ndarray,
    advance: Callable[[int], None] | None,
) -> None:
    """Fill `out` [series, length, 6]. Sampled bars are not cleaned, because a jump that the model drew is no error."""
    length = out.shape[1]
    names = seed_names(inputs)
    chains = [_Chain(one, settings.lookback) for one in inputs]
    for start in range(0, length, settings.horizon):
        segment = slice(start, start + settings.horizon)
        paths = sample_paths(engine, [chain.input_for(segment) for chain in chains], settings, advance, names)
        for row, chain in enumerate(chains):
            out[row, segment] = chain.extend(segment, paths[row, 0])[: length - start]


class _Chain:
    """One series as it grows, segment by segment.

    The model sees only normalised shapes, so nothing in it keeps the series' scale. Any bias would compound, and within
    a few thousand bars the prices would freeze or explode. So after each segment we rescale the window to the real
    history's moves, wicks and volumes.

    The window holds prices as moves from the last close. Where prices are positive it holds their logarithms, so that
    they stay positive, and it holds amounts in shares.
    """

    def __init__(self, start: ForecastInput, lookback: int) -> None:
        self.start = start
        self.lookback = lookback
        self.instants = start.history.instants
        self.window = window = start.history.values.copy()
        self.log_prices = window[:, :4].min() > 0
        if self.log_prices:
            window[:, AMOUNT] /= window[:, CLOSE]
            window[:, :4] = np.log(window[:, :4])
        self.last_close = float(window[-1, CLOSE])
        window[:, :4] -= self.last_close
        self.real_stats = statistics(window)
        self.real_sizes = _mean_sizes(_candle_parts(window))

    def input_for(self, segment: slice) -> ForecastInput:
        """Return the input that forecasts this `segment` of the future from the current window."""
        history = History(self.instants, self.window)
        return self.start._replace(history=history, stats=statistics(self.window), future=self.start.future[segment])

    def extend(self, segment: slice, sampled: np.ndarray) -> np.ndarray:
        """Add a segment's `sampled` bars to the window, and return them in the series' own units.

        Raises:
            DataError: if the prices have drifted out of range.
        """
        bars = sampled.copy()
        bars[:, :4] += self.last_close
        self.last_close = float(bars[-1, CLOSE])
        if self.log_prices:
            if np.abs(bars[:, :4]).max() > np.log(_LARGEST_PRICE):
                raise DataError(f"prices drifted past 1e100 or 1e-100 after {segment.start:,} bars: lower `length`")
            bars[:, :4] = np.exp(bars[:, :4])
            bars[:, AMOUNT] *= bars[:, CLOSE]

        self.instants = np.concatenate([self.instants, self.start.future[segment]])[-self.lookback :]
        self.window = np.concatenate([self.window, sampled])[-self.lookback :]
        self._rescale_prices()
        self._rescale_volumes()
        return bars

    def _rescale_prices(self) -> None:
        """Give each part of the window's candles its real mean size, and put the last close at 0."""
        parts = _candle_parts(self.window)
        sizes = _mean_sizes(parts)
        sizes = np.where(sizes > _NEGLIGIBLE * sizes.max(), sizes, np.inf)
        moves, gaps, upper_wicks, lower_wicks = parts * self.real_sizes / sizes
        closes = moves.cumsum()
        closes -= closes[-1]
        opens = closes - moves + gaps
        highs = np.maximum(opens, closes) + upper_wicks
        lows = np.minimum(opens, closes) - lower_wicks
        self.window[:, :4] = np.column_stack([opens, highs, lows, closes])

    def _rescale_volumes(self) -> None:
        """Give the window's volumes and amounts their real mean and deviation."""
        stats = statistics(self.window)
        z_scores = (self.window - stats.mean) / np.where(stats.scale > 0, stats.scale, np.inf)
        self.window[:, VOLUME:] = (self.real_stats.mean + self.real_stats.scale * z_scores)[:, VOLUME:]


def _candle_parts(bars: np.ndarray) -> np.ndarray:
    """Return [4, n]: each bar's close and open less the previous close, its upper wick, and its lower wick."""
    opens, highs, lows, closes = bars[:, :4].T
    previous_closes = np.append(opens[0], closes[:-1])
    upper_wicks = highs - np.maximum(opens, closes)
    lower_wicks = np.minimum(opens, closes) - lows
    return np.array([closes - previous_closes, opens - previous_closes, upper_wicks, lower_wicks])


def _mean_sizes(parts: np.ndarray) -> np.ndarray:
    return np.abs(parts).mean(1, keepdims=True)
