"""Synthetic bars of any length: each short forecast becomes the history of the next, so the cost is linear."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kronos_rt.data.reading import read_table
from kronos_rt.data.scaling import statistics
from kronos_rt.data.series import COLUMNS, History
from kronos_rt.data.table import labels, timestamps
from kronos_rt.engine.core import Engine
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast import DEMO_NOTE
from kronos_rt.options import MAX_BARS, Settings, settle, whole_number
from kronos_rt.origin import Origin, sample_paths
from kronos_rt.progress import progress_bar
from kronos_rt.research.shards import shard_size
from kronos_rt.universe import plan, require_some, select

if TYPE_CHECKING:
    from collections.abc import Callable

    from kronos_rt.runtime import Runtime

log = logging.getLogger("kronos_rt")
_LINK = 32  # bars: a stream's statistics may be as old without harm
_RUNAWAY = 1e100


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
    settings = settle(runtime.engine, horizon=horizon, preset=preset, **sampling)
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
            _chain(runtime.engine, starts[first : first + size], settings, values[first : first + size], advance)

    symbols, owners = [start.symbol for start in starts], np.repeat(np.arange(len(starts)), length)
    columns: dict[str, Any] = {} if symbols[0] is None else {"symbol": labels(symbols, owners)}
    columns["timestamp"] = timestamps(np.concatenate([start.future[:length] for start in starts]), table.zone)
    given = COLUMNS if {"volume", "amount"} & table.numbers.keys() else COLUMNS[:4]
    frame = pd.DataFrame(columns | dict(zip(given, values.reshape(-1, 6).T, strict=False)))
    return frame.assign(note=DEMO_NOTE) if runtime.is_demo else frame


def _chain(
    engine: Engine, starts: list[Origin], settings: Settings, out: np.ndarray, advance: "Callable[[int], None] | None"
) -> None:
    """Fill `out` [series, length, 6]. Sampled bars are not cleaned: a jump that the model drew is meant."""
    origins = starts
    names: list[str | int] = [0 if start.symbol is None else start.symbol for start in starts]
    for done in range(0, out.shape[1], settings.horizon):
        link = slice(done, done + settings.horizon)
        origins = [origin._replace(future=start.future[link]) for origin, start in zip(origins, starts, strict=True)]
        bars = sample_paths(engine, origins, settings, advance, names)[:, 0]
        if not np.abs(bars).max() < _RUNAWAY:
            raise DataError(f"the chain ran away past 1e100 after {done:,} bars: lower `temperature` or `length`")
        out[:, link] = bars[:, : out.shape[1] - done]
        origins = [_extended(origin, new, settings.lookback) for origin, new in zip(origins, bars, strict=True)]


def _extended(origin: Origin, bars: np.ndarray, lookback: int) -> Origin:
    instants = np.concatenate([origin.history.instants, origin.future])[-lookback:]
    values = np.concatenate([origin.history.values, bars])[-lookback:]
    return origin._replace(history=History(instants, values), stats=statistics(values))
