"""Synthetic bars of any length: each short forecast becomes the history of the next, so the cost is linear."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kronos_rt.data.checks import whole_number
from kronos_rt.data.scaling import statistics
from kronos_rt.data.series import AMOUNT, CLOSE, COLUMNS, VOLUME, History
from kronos_rt.engine.core import Engine
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.inputs import ForecastInput, sample_paths
from kronos_rt.forecast.settings import MAX_BARS, Settings, resolve_settings
from kronos_rt.forecast.universe import plan, require_some, select
from kronos_rt.io.progress import progress_bar
from kronos_rt.io.readers.reading import read_table
from kronos_rt.io.readers.table import labels, timestamps
from kronos_rt.research.shards import shard_size

if TYPE_CHECKING:
    from kronos_rt.runtime import Runtime

log = logging.getLogger("kronos_rt")
_LINK = 32  # bars: a stream's statistics may be as old without harm
_RUNAWAY = 1e100
_ROUNDING = 1e-9  # a part of the candles that is so much smaller than the rest is not there


def simulate(
    runtime: "Runtime",
    bars: Any,
    length: int,
    *,
    horizon: int | None = None,
    preset: str | None = "synthetic",
    calendar: str | None = None,
    as_of: Any = None,
    clean: bool = True,
    progress: bool = True,
    **sampling: Any,
) -> pd.DataFrame:
    """Continue each symbol for `length` bars, and return them as `read_bars` would.

    The options are those of `Runtime.forecast`. `horizon` is the length of one link of the chain. With several
    `samples`, each is a symbol of its own, such as BTC#0. A longer run begins with the bars of a shorter one.
    """
    length = whole_number("length", length, 1)
    horizon = max(min(_LINK, runtime.context // 4), 1) if horizon is None else horizon
    settings = resolve_settings(runtime.engine, horizon=horizon, preset=preset, **sampling)
    table = read_table(bars)
    if (total := (len(table.bounds) - 1) * settings.samples * length) > MAX_BARS:
        raise OptionError(f"symbols x `samples` x `length` is {total:,} bars, and one run holds at most {MAX_BARS:,}")
    reach = length + -length % settings.horizon
    starts, left_out = plan(select(table, settings.lookback, as_of, clean), reach, None, calendar)
    require_some(len(starts), left_out)
    for symbol in left_out:
        log.warning("left out %s", symbol)
    if settings.samples > 1:
        starts = [o._replace(symbol=f"{o.symbol or ''}#{i}") for o in starts for i in range(settings.samples)]

    settings = replace(settings, samples=1)
    values, size = np.empty((len(starts), length, 6)), shard_size(settings)
    with progress_bar(len(starts) * reach, "Simulating", progress) as advance:
        for first in range(0, len(starts), size):
            _fill(runtime.engine, starts[first : first + size], settings, values[first : first + size], advance)

    symbols, owners = [start.symbol for start in starts], np.repeat(np.arange(len(starts)), length)
    columns: dict[str, Any] = {} if symbols[0] is None else {"symbol": labels(symbols, owners)}
    columns["timestamp"] = timestamps(np.concatenate([start.future[:length] for start in starts]), table.zone)
    given = COLUMNS if {"volume", "amount"} & table.numbers.keys() else COLUMNS[:4]
    frame = pd.DataFrame(columns | dict(zip(given, values.reshape(-1, 6).T, strict=False)))
    return frame.assign(**runtime.label.fields)


def _fill(
    engine: Engine,
    starts: list[ForecastInput],
    settings: Settings,
    out: np.ndarray,
    advance: Callable[[int], None] | None,
) -> None:
    """Fill `out` [series, length, 6]. Sampled bars are not cleaned: a jump that the model drew is meant."""
    names: list[str | int] = [0 if start.symbol is None else start.symbol for start in starts]
    chains = [_Chain(start, settings.lookback) for start in starts]
    for done in range(0, out.shape[1], settings.horizon):
        link = slice(done, done + settings.horizon)
        paths = sample_paths(engine, [chain.origin(link) for chain in chains], settings, advance, names)
        for chain, (bars,), own in zip(chains, paths, out, strict=True):
            own[link] = chain.extend(link, bars)[: len(own) - done]


class _Chain:
    """One series as it grows. Its window holds prices as moves from the last close, and amounts in shares.

    The model sees only shapes, so nothing in it holds a chain's scale: any bias would compound from link to link, and
    in some thousand bars prices would freeze or explode. The window is therefore stretched, before each link, to the
    real history's moves, wicks and volumes. Moves are logarithmic where prices are positive, so that they stay so.
    """

    def __init__(self, start: ForecastInput, lookback: int) -> None:
        self.start, self.lookback, self.instants = start, lookback, start.history.instants
        self.bars = bars = start.history.values.copy()
        self.positive = bars[:, :4].min() > 0
        if self.positive:
            bars[:, AMOUNT] /= bars[:, CLOSE]
            bars[:, :4] = np.log(bars[:, :4])
        self.level = float(bars[-1, CLOSE])
        bars[:, :4] -= self.level
        self.real, self.sizes = statistics(bars), np.abs(_parts(bars)).mean(1, keepdims=True)

    def origin(self, link: slice) -> ForecastInput:
        history = History(self.instants, self.bars)
        return self.start._replace(history=history, stats=statistics(self.bars), future=self.start.future[link])

    def extend(self, link: slice, sampled: np.ndarray) -> np.ndarray:
        """Take a link's sampled bars into the window, and return them in the series' own units."""
        made = sampled.copy()
        made[:, :4] += self.level
        self.level = float(made[-1, CLOSE])
        if self.positive:
            if np.abs(made[:, :4]).max() > np.log(_RUNAWAY):
                raise DataError(f"prices drifted past 1e100 or 1e-100 after {link.start:,} bars: lower `length`")
            made[:, :4] = np.exp(made[:, :4])
            made[:, AMOUNT] *= made[:, CLOSE]

        self.instants = np.concatenate([self.instants, self.start.future[link]])[-self.lookback :]
        self.bars = bars = np.concatenate([self.bars, sampled])[-self.lookback :]
        sizes = np.abs(parts := _parts(bars)).mean(1, keepdims=True)
        steps, gaps, above, below = parts * self.sizes / np.where(sizes > _ROUNDING * sizes.max(), sizes, np.inf)
        closes = steps.cumsum()
        closes -= closes[-1]
        opens = closes - steps + gaps
        bars[:, :4] = np.c_[opens, np.maximum(opens, closes) + above, np.minimum(opens, closes) - below, closes]
        own = statistics(bars)
        scores = (bars - own.mean) / np.where(own.scale > 0, own.scale, np.inf)
        bars[:, VOLUME:] = (self.real.mean + self.real.scale * scores)[:, VOLUME:]
        return made


def _parts(bars: np.ndarray) -> np.ndarray:
    """[4, n]: each bar's close and open from the close before it, and its upper and lower wick."""
    opens, highs, lows, closes = bars[:, :4].T
    before = np.append(opens[0], closes[:-1])
    body = np.maximum(opens, closes), np.minimum(opens, closes)
    return np.array([closes - before, opens - before, highs - body[0], body[1] - lows])
