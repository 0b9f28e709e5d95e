"""What prices really did, adjusted so that a split is never a return. No forecast sees any of this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kronos_rt.data.cleaning import stretches
from kronos_rt.data.clock import HOUR
from kronos_rt.data.series import CLOSE, HIGH, LOW, OPEN, VOLUME, Series

_NAT = np.iinfo(np.int64).min  # NumPy reads this instant as "not a time".
_USUAL_LIMITS = (0.05, 0.07, 0.10, 0.15, 0.20, 0.30)
_LIMIT_TOLERANCE = 0.002  # A gain this near the limit is at the limit, since limit prices are rounded to a tick.
_PAST_LIMIT = 1.1  # A move of this many limits is more than rounding, even for a price of a hundred ticks.
_WIDER_LIMIT_BARS = 250  # For this many bars, a rise past the limit shows that the symbol has a wider limit.
_OVERNIGHT = 8 * HOUR


class ActualBars(NamedTuple):
    """The bars after a cutoff, adjusted to be comparable with the prices at that cutoff.

    Attributes:
        instants: int64 [horizon], with NaT for a bar that never came.
        values: [horizon, 6], with NaN for a bar that never came.
        splits: the number of gaps among them that were taken for splits.
    """

    instants: np.ndarray
    values: np.ndarray
    splits: int | np.ndarray

    @classmethod
    def stack(cls, windows: Sequence["ActualBars"]) -> "ActualBars":
        """Return the bars of several `windows` together, with the window as each field's first dimension."""
        return cls(
            np.array([window.instants for window in windows]),
            np.array([window.values for window in windows]),
            np.array([window.splits for window in windows]),
        )


@dataclass(eq=False)
class Outcomes:
    """A series' clean bars, and the factors that adjust them for splits and dividends.

    Attributes:
        series: the bars as they were given.
        rows: the rows of `series` that traded. The arrays below have an entry for each.
        instants: the times of those rows.
        factors: a price times its bar's factor can be compared with any other such product.
        splits: whether the bar opens after a gap that was taken for a split.
    """

    series: Series
    rows: np.ndarray
    instants: np.ndarray
    factors: np.ndarray
    splits: np.ndarray

    def values(self, start: int = 0, stop: int | None = None, base_factor: float = 1.0) -> np.ndarray:
        """Return the adjusted bars [n, 6] from `start` to `stop`. A bar whose factor is `base_factor` is unchanged."""
        bars = np.stack([column[self.rows[start:stop]] for column in self.series.columns], axis=1)
        bars[:, HIGH], bars[:, LOW] = bars[:, :4].max(1), bars[:, :4].min(1)
        factors = self.factors[start:stop] / base_factor
        # Where nothing happened, rounding must not change the prices that were given.
        factors[np.abs(factors - 1) < 1e-12] = 1
        bars[:, :4] *= factors[:, None]
        bars[:, VOLUME] /= factors
        return bars

    def after(self, last_seen: int, cutoff: int, horizon: int) -> ActualBars:
        """Return the bars that followed a forecast's history.

        Args:
            last_seen: the instant of the history's last bar.
            cutoff: the instant of the forecast.
            horizon: the number of bars.

        Returns:
            The bars after `cutoff`. All are missing if later bars showed that the history ended in a bad print.
        """
        instants, values = np.full(horizon, _NAT), np.full((horizon, 6), np.nan)
        history_end, start = self.instants.searchsorted([last_seen, cutoff], "right").tolist()
        if not history_end or self.instants[history_end - 1] != last_seen:
            return ActualBars(instants, values, 0)
        stop = min(start + horizon, len(self.rows))
        instants[: stop - start] = self.instants[start:stop]
        values[: stop - start] = self.values(start, stop, self.factors[history_end - 1])
        return ActualBars(instants, values, int(self.splits[history_end:stop].sum()))


def find_outcomes(series: Series, price_limit: float = 0.0, clean: bool = True, adjusted: bool = False) -> Outcomes:
    """Clean a series, and adjust it by its own adj_close or pre_close.

    Where it has neither, a gap too large for a market move is taken for a split, and is closed.

    Args:
        series: the bars.
        price_limit: the market's daily limit, or 0. An open that is further below the last close is a split.
        clean: if false, every bar is taken as it is.
        adjusted: the prices have no splits, so no gap is closed.

    Returns:
        The bars that traded, with their factors.
    """
    parts = stretches(series) if clean else []
    if not parts:
        # Either cleaning is off and every row is kept, or cleaning has left nothing.
        rows = np.arange(0 if clean else len(series.instants))
        return Outcomes(series, rows, series.instants[rows], np.ones(len(rows)), np.zeros(len(rows), bool))
    instants = np.concatenate([part.instants for part in parts])
    bars = np.concatenate([part.values for part in parts])
    rows = series.instants.searchsorted(instants)
    given_closes = series.columns[CLOSE][rows]
    factors = np.divide(bars[:, CLOSE], given_closes, out=np.ones(len(rows)), where=given_closes != 0)

    splits = np.zeros(len(rows), bool)
    if not adjusted:
        previous_closes = np.insert(bars[:-1, CLOSE], 0, bars[0, OPEN])
        positive = (previous_closes > 0) & (bars[:, OPEN] > 0)
        gaps = np.divide(bars[:, OPEN], previous_closes, out=np.ones(len(rows)), where=positive)
        # Cleaning starts a new part at each jump.
        splits[np.cumsum([len(part.instants) for part in parts[:-1]], dtype=int)] = True
        if price_limit:
            below_limit = _opens_below_limit(gaps, bars[:, HIGH], previous_closes, price_limit)
            splits[1:] |= (np.diff(instants) >= _OVERNIGHT) & below_limit[1:]
        splits &= ~_confirmed_moves(series, rows, gaps)
        factors /= np.where(splits, gaps, 1).cumprod()
    return Outcomes(series, rows, instants, factors, splits)


def _opens_below_limit(gaps: np.ndarray, highs: np.ndarray, previous_closes: np.ndarray, limit: float) -> np.ndarray:
    """Mark the bars that open below the lowest price allowed.

    A symbol that has lately risen past the limit is listed on a board with twice that limit.
    """
    largest_move = _PAST_LIMIT * limit
    rises_so_far = np.cumsum(highs > previous_closes * (1 + largest_move))
    recent_rises = rises_so_far - np.pad(rises_so_far, (_WIDER_LIMIT_BARS, 0))[: len(rises_so_far)]
    return gaps < 1 - np.where(recent_rises > 0, 2 * largest_move, largest_move)


def _confirmed_moves(series: Series, rows: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Mark the gaps that remain after the data's own adjustments, and that are therefore real market moves."""
    confirmed = np.zeros(len(rows), bool)
    if series.adj_close is not None:
        has_factor = series.adj_close[rows] > 0
        confirmed[1:] = has_factor[1:] & has_factor[:-1]
    if series.pre_close is not None:
        reference = series.pre_close[rows]
        move_from_reference = np.abs(series.columns[OPEN][rows] - reference)
        confirmed |= (reference > 0) & (move_from_reference > reference * np.abs(gaps - 1) / 2)
    return confirmed


def infer_price_limit(universe: Sequence[Series]) -> float:
    """Return the daily price limit that the daily bars of `universe` show, or 0 if they show none.

    Under a limit, many bars close at their high with exactly that gain, and few gain slightly more.
    """
    gains, closed_at_high = [], []
    for series in universe:
        closes = series.columns[CLOSE]
        large_rises = np.flatnonzero((closes[:-1] > 0) & (closes[1:] > 1.04 * closes[:-1])) + 1
        gains.append(closes[large_rises] / closes[large_rises - 1] - 1)
        closed_at_high.append(closes[large_rises] == series.columns[HIGH][large_rises])
    excess = np.concatenate(gains) - np.array(_USUAL_LIMITS)[:, None]  # [limits, rises]
    at_limit = ((np.abs(excess) <= _LIMIT_TOLERANCE) & np.concatenate(closed_at_high)).sum(1)
    just_beyond = ((excess > _LIMIT_TOLERANCE) & (excess <= 0.02)).sum(1)
    at_limit[(at_limit < 5) | (at_limit < 3 * just_beyond)] = 0
    return _USUAL_LIMITS[at_limit.argmax()] if at_limit.any() else 0.0
