"""What prices really did, on one basis, so that a split is never a return. Forecasts never see any of this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kronos_rt.data.cleaning import stretches
from kronos_rt.data.clock import HOUR
from kronos_rt.data.series import CLOSE, HIGH, LOW, OPEN, VOLUME, Series

NEVER = np.iinfo(np.int64).min  # NaT
_USUAL_LIMITS = (0.05, 0.07, 0.10, 0.15, 0.20, 0.30)
_AT_LIMIT = 0.002  # limit prices are rounded to a tick
_PAST_LIMIT = 1.1  # this many limits is more than rounding, even for a price of a hundred ticks
_BOARD_MEMORY = 250  # bars for which a rise past the limit shows that a symbol's own limit is wider
_NIGHT = 8 * HOUR


class Ahead(NamedTuple):
    """The bars after a cutoff, on the basis of its own prices. NaN and NaT stand for those that never came."""

    instants: np.ndarray  # int64 [horizon]
    values: np.ndarray  # [horizon, 6]
    splits: int  # gaps among them that were taken for splits


@dataclass(eq=False)
class Outcomes:
    """A series' clean bars as a holder lives through them."""

    series: Series
    rows: np.ndarray  # those that traded
    instants: np.ndarray
    basis: np.ndarray  # a price times its bar's basis can be compared with any other
    splits: np.ndarray  # bool: the bar opens after a gap that was taken for a split

    def values(self, start: int = 0, stop: int | None = None, unit: float = 1.0) -> np.ndarray:
        """Bars [n, 6] on the basis `unit`."""
        bars = np.stack([column[self.rows[start:stop]] for column in self.series.columns], axis=1)
        bars[:, HIGH], bars[:, LOW] = bars[:, :4].max(1), bars[:, :4].min(1)
        factors = self.basis[start:stop] / unit
        factors[np.abs(factors - 1) < 1e-12] = 1  # so that where nothing happened, prices are as they were given
        bars[:, :4] *= factors[:, None]
        bars[:, VOLUME] /= factors
        return bars

    def after(self, last: int, cutoff: int, horizon: int) -> Ahead:
        """The next bars of a history that ends at `last`. There are none if that bar proved to be a bad print."""
        instants, values = np.full(horizon, NEVER), np.full((horizon, 6), np.nan)
        origin, start = self.instants.searchsorted([last, cutoff], "right").tolist()
        if not origin or self.instants[origin - 1] != last:
            return Ahead(instants, values, 0)
        stop = min(start + horizon, len(self.rows))
        instants[: stop - start] = self.instants[start:stop]
        values[: stop - start] = self.values(start, stop, self.basis[origin - 1])
        return Ahead(instants, values, int(self.splits[origin:stop].sum()))


def find_outcomes(series: Series, price_limit: float = 0.0, clean: bool = True, adjusted: bool = False) -> Outcomes:
    """Adjust by the data's own factors. Where it has none, a gap that no market makes is a split, and is closed."""
    parts = stretches(series) if clean else []
    if not parts:
        rows = np.arange(0 if clean else len(series.instants))
        return Outcomes(series, rows, series.instants[rows], np.ones(len(rows)), np.zeros(len(rows), bool))
    instants = np.concatenate([part.instants for part in parts])
    bars = np.concatenate([part.values for part in parts])
    rows = series.instants.searchsorted(instants)
    given = series.columns[CLOSE][rows]
    basis = np.divide(bars[:, CLOSE], given, out=np.ones(len(rows)), where=given != 0)

    splits = np.zeros(len(rows), bool)
    if not adjusted:
        before = np.insert(bars[:-1, CLOSE], 0, bars[0, OPEN])
        gaps = np.divide(bars[:, OPEN], before, out=np.ones(len(rows)), where=(before > 0) & (bars[:, OPEN] > 0))
        splits[np.cumsum([len(part.instants) for part in parts[:-1]], dtype=int)] = True
        if price_limit:
            splits[1:] |= (np.diff(instants) >= _NIGHT) & _below_limit(gaps, bars[:, HIGH], before, price_limit)[1:]
        splits &= ~_confirmed(series, rows, gaps)
        basis /= np.where(splits, gaps, 1).cumprod()
    return Outcomes(series, rows, instants, basis, splits)


def _below_limit(gaps: np.ndarray, highs: np.ndarray, before: np.ndarray, limit: float) -> np.ndarray:
    """Opens below the lowest price allowed. A symbol that has risen past the limit is on a board with twice that."""
    reach = _PAST_LIMIT * limit
    risen = np.cumsum(highs > before * (1 + reach))
    lately = risen - np.pad(risen, (_BOARD_MEMORY, 0))[: len(risen)]
    return gaps < 1 - np.where(lately > 0, 2 * reach, reach)


def _confirmed(series: Series, rows: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Gaps that the data's own adjustments leave standing, and that are therefore the market's."""
    real = np.zeros(len(rows), bool)
    if series.adj_close is not None:
        known = series.adj_close[rows] > 0
        real[1:] = known[1:] & known[:-1]
    if series.pre_close is not None:
        reference = series.pre_close[rows]
        real |= (reference > 0) & (np.abs(series.columns[OPEN][rows] - reference) > reference * np.abs(gaps - 1) / 2)
    return real


def infer_price_limit(universe: Sequence[Series]) -> float:
    """The daily limit that the market's bars show, or 0: closes at the high pile up there, with few just beyond."""
    gains, at_high = [], []
    for series in universe:
        closes = series.columns[CLOSE]
        rising = np.flatnonzero((closes[:-1] > 0) & (closes[1:] > 1.04 * closes[:-1])) + 1
        gains.append(closes[rising] / closes[rising - 1] - 1)
        at_high.append(closes[rising] == series.columns[HIGH][rising])
    past = np.concatenate(gains) - np.array(_USUAL_LIMITS)[:, None]
    piles = ((np.abs(past) <= _AT_LIMIT) & np.concatenate(at_high)).sum(1)
    beyond = ((past > _AT_LIMIT) & (past <= 0.02)).sum(1)
    piles[(piles < 5) | (piles < 3 * beyond)] = 0
    return _USUAL_LIMITS[piles.argmax()] if piles.any() else 0.0
