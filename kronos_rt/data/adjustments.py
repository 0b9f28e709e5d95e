"""Splits and dividends: from the data's own factor where it has one, and else from the market's price limit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kronos_rt.data.compiled import Float64Vector, jitable
from kronos_rt.data.price_limits import limit_passed_at_open
from kronos_rt.data.series import CLOSE, OPEN, VOLUME, Series

ROUNDING = 0.002  # A smaller change of the factor may be only the rounding of the prices, and is taken as none.
_MOST_ROUNDING = 0.05  # Adjusted closes of a few cents are rounded by more, but a change this large is always real.
_LONGEST_UNKNOWN = 128  # A factor is compared with one at most this many bars before it.
_NEIGHBOURS = 20
_LARGE_CHANGE = 0.2  # in log terms


class Adjustment(NamedTuple):
    """A split or a dividend.

    Attributes:
        bar: the first bar after it.
        ratio: what the earlier prices are multiplied by.
        price_limit: the limit whose breach showed it, or 0 if the data's own factor did.
    """

    bar: int
    ratio: float
    price_limit: float = 0.0


@jitable
def _rounding_error(price: float) -> float:
    """Return how far off a price may be in relative terms, if it is in whole cents."""
    cents = 100 * price
    return 0.5 / cents if abs(cents - np.rint(cents)) < 1e-6 else 0.0


@jitable
def factor_change(closes: Float64Vector, adj_close: Float64Vector, before: int, after: int) -> float:
    """Return the ratio of the factors of two rows that have one, or exactly 1 if they differ only by rounding."""
    ratio = (adj_close[before] * closes[after]) / (adj_close[after] * closes[before])
    if abs(ratio - 1) <= ROUNDING:
        return 1.0
    rounding = min(_rounding_error(adj_close[before]) + _rounding_error(adj_close[after]), _MOST_ROUNDING)
    return 1.0 if abs(ratio - 1) <= rounding else ratio


def find_adjustments(
    series: Series, columns: np.ndarray, suspects: Sequence[int], falls: Sequence[int], follows_bad: np.ndarray
) -> list[Adjustment]:
    """Find the splits and dividends among some bars. A row with no adj_close or pre_close shows no change.

    Args:
        series: the bars that traded.
        columns: their prices [6, n].
        suspects: the bars at which adj_close or pre_close may show a change.
        falls: the bars that open well below the close of the day before.
        follows_bad: whether the row before each bar was dropped as bad, which makes its pre_close meaningless.

    Returns:
        The adjustments, oldest first.
    """
    found: list[Adjustment] = []
    for bar in sorted({*suspects, *falls}):
        ratio = _by_adj_close(series, columns, bar, found)
        if ratio is None and not follows_bad[bar]:
            ratio = _by_pre_close(series, columns, bar)
        if ratio is not None:
            if abs(ratio - 1) > ROUNDING and not _is_applied_already(ratio, columns, bar):
                found.append(Adjustment(bar, ratio))
        elif bar in falls and (limit := limit_passed_at_open(series, series.instants, columns, bar)):
            found.append(Adjustment(bar, float(columns[OPEN, bar] / columns[CLOSE, bar - 1]), limit))
    return found


def has_factor(series: Series, columns: np.ndarray, bar: int) -> bool:
    """Return whether the data's adj_close or pre_close tells if there was a split before `bar` of these `columns`."""
    if series.adj_close is not None and bar > 0 and (series.adj_close[bar - 1 : bar + 1] > 0).all():
        return True
    return _by_pre_close(series, columns, bar) is not None


def price_factors(adjustments: Sequence[Adjustment], count: int) -> np.ndarray:
    """Return what puts the prices of each of `count` bars on the basis of the last one, given their `adjustments`."""
    ratios = np.ones(count)
    for bar, ratio, _ in adjustments:
        ratios[bar - 1] *= ratio
    # The product runs from the end, so that a bar's factor does not depend on where the bars begin.
    return np.cumprod(ratios[::-1])[::-1]


def rescaled(columns: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return a copy of `columns` [6, n] with the prices multiplied by `factors`, and the volumes divided by them."""
    columns = columns.copy()
    columns[:4] *= factors
    columns[VOLUME] /= factors
    return columns


def _by_adj_close(series: Series, columns: np.ndarray, bar: int, found: list[Adjustment]) -> float | None:
    if series.adj_close is None:
        return None
    start = max(bar - _LONGEST_UNKNOWN, 0)
    known = start + np.flatnonzero((series.adj_close[start : bar + 1] > 0) & (columns[CLOSE, start : bar + 1] > 0))
    if len(known) < 2 or known[-1] != bar:
        return None
    before = int(known[-2])
    # What was found since the last known factor is part of this change, and must not count twice.
    since = [one for one in found[-_LONGEST_UNKNOWN:] if one.bar > before]
    if any(one.price_limit for one in since):
        return 1.0
    return float(factor_change(columns[CLOSE], series.adj_close, before, bar)) / math.prod(one.ratio for one in since)


def _by_pre_close(series: Series, columns: np.ndarray, bar: int) -> float | None:
    pre_close, closes = series.pre_close, columns[CLOSE]
    if pre_close is None or bar == 0 or not (pre_close[bar] > 0 and closes[bar - 1] > 0):
        return None
    ratio = float(pre_close[bar] / closes[bar - 1])
    if abs(ratio - 1) <= ROUNDING:
        return 1.0
    # Intraday files repeat yesterday's close on every bar, which says nothing of the bar before.
    if pre_close[bar] == pre_close[bar - 1]:
        return None
    # The column is believed if it usually is the close before, or if the open agrees with it.
    near = np.arange(max(bar - _NEIGHBOURS, 1), min(max(bar, _NEIGHBOURS), len(closes)))
    near = near[(pre_close[near] > 0) & (near != bar)]
    agrees = np.abs(pre_close[near] - closes[near - 1]) <= ROUNDING * closes[near - 1]
    gap = columns[OPEN, bar] / closes[bar - 1]
    explains_gap = abs(ratio - 1) > _MOST_ROUNDING and abs(gap - ratio) < abs(gap - 1)
    return ratio if 2 * agrees.sum() >= len(near) or explains_gap else None


def _is_applied_already(ratio: float, columns: np.ndarray, bar: int) -> bool:
    """Return whether the prices show no trace of a large change, so that applying it would open a gap."""
    before, after = columns[CLOSE, bar - 1], columns[OPEN, bar]
    change = abs(math.log(ratio))
    return change > _LARGE_CHANGE and min(before, after) > 0 and abs(math.log(after / before)) < change / 4
