"""The one set of rules for bars that are finite and still wrong. Forecasts, streams and training share it.

A rule sees only the series that it is given. If the caller cuts the series at a cutoff, no later bar is used.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kronos_rt.data.clock import HOUR, MINUTE, bar_size
from kronos_rt.data.series import CLOSE, HIGH, LOW, MIN_BARS, OPEN, VOLUME, Changes, History, Series
from kronos_rt.data.volumes import fill_volumes

# Each pair is a bar size, and the largest opening jump that counts as a real move for bars up to that size.
_JUMP_LIMITS = ((MINUTE, 0.10), (20 * MINUTE, 0.15), (HOUR, 0.20), (12 * HOUR, 0.25))
_DAILY_JUMP_LIMIT = 0.30
_NEIGHBOURS = 20  # This many bars set the size of a usual move.
_LONGEST_TICK = 3  # A bad tick can spoil this many bars, since it can close one bar and open the next.
# A jump must also be this many usual moves. Otherwise a price of only a few ticks would jump all day.
_JUMP_MOVES = 3
# A wick that comes back is real up to _WICK_MOVES usual moves or, as in a flash crash, up to _WICK_JUMPS jump limits.
# It is never real beyond the price multiplied or divided by _WICK_FACTOR.
_WICK_MOVES = 25
_WICK_JUMPS = 3
_WICK_FACTOR = 5
_REPORTED_ADJUSTMENT = 0.002  # A smaller adjustment is applied but not reported, because it may only be rounding.


def jump_limit(size: int) -> float:
    """Return the largest relative change from a close to the next open that is real, for bars of `size` ns."""
    return next((limit for largest, limit in _JUMP_LIMITS if size <= largest), _DAILY_JUMP_LIMIT)


def is_filler(columns: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Return a mask of the bars in `columns` [6, n] that are flat, with nothing traded.

    In a series that has volume, such bars only fill a trading halt or closed hours.
    """
    return (columns[HIGH] == columns[LOW]) & ~(columns[VOLUME] > 0)


def recent_history(
    series: Series, lookback: int, clean: bool = True, *, fill: bool = True, span_breaks: bool = False
) -> History:
    """Clean the end of a series. The cost grows with the lookback, not with the length of the series.

    Args:
        series: the bars as given.
        lookback: the number of bars wanted.
        clean: whether to apply the rules. If not, only unknown volumes and amounts are filled in.
        fill: whether to fill in unknown volumes and amounts. A stream does that itself, for each window.
        span_breaks: where too few bars follow the last jump, go on past it with a warning, as a stream must.

    Returns:
        The last `lookback` clean bars, or fewer if the series starts or last jumps later than that.
    """
    total = len(series.instants)
    if not clean or not total:
        recent = series.cut(max(total - lookback, 0), None)
        columns = np.array(recent.columns, np.float64)
        return History(recent.instants, columns.T, Changes(filled_volumes=fill_volumes(columns.T) if fill else 0))
    has_volume = _has_volume(series)
    # The rules judge a bar by those before it, so more bars are cleaned until enough precede the first one used.
    span = lookback + 2 * _NEIGHBOURS
    while True:
        cleaned = _clean(series.cut(max(total - span, 0), None), has_volume)
        kept = len(cleaned.rows)
        spanned = [bar for bar in cleaned.jumps if span_breaks and kept - bar < MIN_BARS]
        breaks = [bar for bar in cleaned.jumps if bar not in spanned]
        start = max(kept - lookback, *breaks[-1:], 0)
        if start >= _NEIGHBOURS or span >= total:
            history = cleaned.history(start, kept, fill)
            return history._replace(warning=cleaned.jump_warning(spanned[-1])) if spanned else history
        span *= 2


def stretches(series: Series) -> list[History]:
    """Clean the whole of `series`, and return the histories between its opening jumps, oldest first."""
    if not len(series.instants):
        return []
    cleaned = _clean(series, _has_volume(series))
    bounds = [0, *cleaned.jumps, len(cleaned.rows)]
    return [cleaned.history(start, stop) for start, stop in pairwise(bounds) if stop > start]


class _CleanedSeries(NamedTuple):
    """A series after the rules. `repaired`, `adjusted` and `jumps` are positions among the rows that are kept.

    Attributes:
        series: the series as given.
        rows: its rows that are kept.
        columns: [6, rows], repaired and adjusted.
        bad: its rows that were dropped as bad. The other missing rows were filler.
        repaired: the bars whose high or low was corrected.
        adjusted: the first bar after each split or dividend.
        jumps: the bars that open with a jump.
    """

    series: Series
    rows: np.ndarray
    columns: np.ndarray
    bad: np.ndarray
    repaired: np.ndarray
    adjusted: np.ndarray
    jumps: list[int]

    def jump_at(self, bar: int) -> float:
        """Return the opening jump of a kept `bar`, as a fraction of the close before it."""
        return float(self.columns[OPEN, bar] / self.columns[CLOSE, bar - 1] - 1)

    def jump_warning(self, bar: int) -> str:
        """Return the warning for a history that includes the opening jump of a kept `bar`."""
        return f"a bar opened {self.jump_at(bar):+.0%} from the close before it: if that is a split, apply its ratio"

    def history(self, start: int, stop: int, fill: bool = True) -> History:
        """Return the kept bars `start:stop`, with what was changed among them. `fill` fills unknown volumes."""
        first_row = int(self.rows[start]) if start else 0
        end_row = int(self.rows[stop]) if stop < len(self.rows) else len(self.series.instants)
        dropped = (end_row - first_row) - (stop - start)
        bad = _count_between(self.bad, first_row, end_row)
        columns = self.columns[:, start:stop].copy()
        changes = Changes(
            bad_bars=bad,
            halted_bars=dropped - bad,
            repaired_bars=_count_between(self.repaired, start, stop),
            filled_volumes=fill_volumes(columns.T) if fill else 0,
            adjustments=_count_between(self.adjusted, start + 1, stop),
            jump=self.jump_at(start) if start in self.jumps else 0.0,
        )
        return History(self.series.instants[self.rows[start:stop]], columns.T, changes)


def _count_between(positions: np.ndarray, start: int, stop: int) -> int:
    return int(np.count_nonzero((positions >= start) & (positions < stop))) if len(positions) else 0


def _has_volume(series: Series) -> bool:
    volume = series.columns[VOLUME]
    # The latest bars nearly always answer, which saves a pass over a long series.
    return bool(volume[-1] > 0 or (volume[-_NEIGHBOURS:] > 0).any() or (volume > 0).any())


def _clean(series: Series, has_volume: bool) -> _CleanedSeries:
    """Apply every rule. `has_volume` is of the whole series, of which this may be only the end."""
    columns = np.array(series.columns, np.float64)
    highs, lows = columns[:4].max(0), columns[:4].min(0)
    repaired = (highs != columns[HIGH]) | (lows != columns[LOW])
    columns[HIGH], columns[LOW] = highs, lows

    # Zero is a real price only in a series that also has negative prices.
    bad = lows == 0 if lows.min() == 0 else np.zeros(len(lows), bool)
    rows = np.flatnonzero(~(bad | is_filler(columns)) if has_volume else ~bad)
    if len(rows) < len(lows):
        columns = columns[:, rows]

    limit = jump_limit(bar_size(series.instants))
    adjusted = rows[:0]
    jumps = []
    suspects = _suspects(columns, limit)
    if suspects:
        repaired[rows[-1]] |= _trim_last_wicks(columns, limit)
        ticks = _isolated_ticks(columns, suspects, limit)
        bad[rows[ticks]] = True
        rows, columns = np.delete(rows, ticks), np.delete(columns, ticks, axis=1)

    factors = _split_factors(series, rows, bad)
    if factors is not None:
        columns[:4] *= factors
        columns[VOLUME] /= factors
        adjusted = np.flatnonzero(np.abs(factors[1:] / factors[:-1] - 1) > _REPORTED_ADJUSTMENT) + 1
    if suspects or factors is not None:
        jumps = [bar for bar in _suspects(columns, limit) if _opens_with_jump(columns, bar, limit)]
    return _CleanedSeries(series, rows, columns, np.flatnonzero(bad), np.flatnonzero(repaired[rows]), adjusted, jumps)


def _suspects(columns: np.ndarray, limit: float) -> list[int]:
    """Return the bars that go far from the previous close. There are few, so the slow rules can loop over them."""
    if columns.shape[1] < 2:
        return []
    # The first bar has no previous close, so it is compared with the next open.
    reference = np.concatenate([columns[OPEN, 1:2], columns[CLOSE, :-1]])
    distance = np.maximum(columns[HIGH] - reference, reference - columns[LOW])
    return np.flatnonzero(distance > limit * np.abs(reference)).tolist()


def _usual_move(columns: np.ndarray, bar: int) -> tuple[float, bool]:
    """Return the median move of the bars before `bar`, and whether all their prices are positive.

    Near the start of the series, its first bars are used instead.
    """
    near = columns[:, max(bar - _NEIGHBOURS, 0) : bar] if bar >= _NEIGHBOURS // 4 else columns[:, : _NEIGHBOURS + 1]
    moves = np.sort(np.maximum(near[HIGH, 1:] - near[LOW, 1:], np.abs(near[CLOSE, 1:] - near[CLOSE, :-1])))
    moves = moves[moves > 0]
    median = float(moves[(len(moves) - 1) // 2]) if len(moves) else 0.0
    return median, bool(near[LOW].min() > 0)


def _opens_with_jump(columns: np.ndarray, bar: int, limit: float) -> bool:
    before, after = columns[CLOSE, bar - 1], columns[OPEN, bar]
    if bar == 0 or min(before, after) <= 0 or abs(after - before) <= limit * before:
        return False
    move, positive = _usual_move(columns, bar)
    return positive and abs(after - before) > _JUMP_MOVES * move


def _is_outlier(price: float, reference: float, move: float, positive: bool, limit: float) -> bool:
    """Return whether `price` is too far from `reference` to have been traded, even for a moment."""
    if abs(price - reference) <= max(limit * abs(reference), _JUMP_MOVES * move):
        return False
    if positive and price > 0 and reference > 0:
        allowed = max(_WICK_MOVES * move / reference, _WICK_JUMPS * limit)
        return abs(np.log(price / reference)) > min(allowed, np.log(_WICK_FACTOR))
    return price == 0 or abs(price - reference) > _WICK_MOVES * move


def _isolated_ticks(columns: np.ndarray, suspects: list[int], limit: float) -> list[int]:
    """Return the bars spoilt by a bad tick: they leave the price, which then goes on from where it was."""
    count = columns.shape[1]
    ticks: list[int] = []
    for start in suspects:
        if ticks and start <= ticks[-1]:
            continue
        last_good = start - 1  # This is -1 if no good bar comes before.
        while last_good in ticks[-_NEIGHBOURS:]:
            last_good -= 1
        move, positive = _usual_move(columns, start)
        if last_good >= 0:
            distance = np.abs(columns[HIGH : LOW + 1, start] - columns[CLOSE, last_good]).max()
            if distance <= _JUMP_MOVES * move:
                continue  # In a spread that trades near zero, even a usual move is large in relative terms.

        # Look for the first bar that opens back at the old price.
        for stop in range(start + 1, min(start + _LONGEST_TICK + 1, count)):
            after = columns[OPEN, stop]
            before = columns[CLOSE, last_good] if last_good >= 0 else after
            if abs(after - before) > max(limit * abs(before), _JUMP_MOVES * move):
                continue
            # The first bar has no close before it, so it is a tick only if the bars after it agree with each other.
            if last_good < 0 and (stop > 1 or 2 in suspects[:3] or abs(columns[CLOSE, 1] - after) > limit * abs(after)):
                break
            top, bottom = max(before, after), min(before, after)
            all_outliers = all(
                (high > top and _is_outlier(high, top, move, positive, limit))
                or (low < bottom and _is_outlier(low, bottom, move, positive, limit))
                for high, low in columns[HIGH : LOW + 1, start:stop].T
            )
            jumps_away_and_back = (
                last_good == start - 1
                and _opens_with_jump(columns, start, limit)
                and _opens_with_jump(columns, stop, limit)
            )
            if all_outliers or jumps_away_and_back:
                ticks.extend(range(start, stop))
            break
    return ticks


def _trim_last_wicks(columns: np.ndarray, limit: float) -> bool:
    """Cut outlying wicks off the last bar in place, and return whether there were any.

    Dropping that bar would lose the close that the forecast starts from.
    """
    move, positive = _usual_move(columns, columns.shape[1] - 1)
    body = columns[[OPEN, CLOSE], -1]
    trimmed = False
    for wick, body_end in ((HIGH, body.max()), (LOW, body.min())):
        if _is_outlier(columns[wick, -1], body_end, move, positive, limit):
            columns[wick, -1] = body_end
            trimmed = True
    return trimmed


def _split_factors(series: Series, rows: np.ndarray, bad: np.ndarray) -> np.ndarray | None:
    """Return the factors that put the prices of `rows` on the last row's basis, or None if the data gives none."""
    closes = series.columns[CLOSE]
    if series.adj_close is not None:
        known = rows[(series.adj_close[rows] > 0) & (closes[rows] > 0)]
        if len(known):
            # A row with no adjusted close takes the factor of the next row that has one.
            nearest = known[np.minimum(known.searchsorted(rows), len(known) - 1)]
            factors = series.adj_close[nearest] / closes[nearest]
            return factors / factors[-1]
    if series.pre_close is not None and len(rows):
        known = (series.pre_close[1:] > 0) & (closes[:-1] > 0) & ~bad[:-1]
        ratios = np.divide(series.pre_close[1:], closes[:-1], out=np.ones(len(known)), where=known)
        unchanged = np.abs(ratios - 1) < 1e-6
        # Intraday files repeat yesterday's close on every bar, which says nothing of the bar before.
        repeated = series.pre_close[1:] == series.pre_close[:-1]
        if unchanged.mean() > 0.5 and (repeated & ~unchanged).mean() <= 0.05:
            ratios[unchanged] = 1
            # A bar's factor is the product of the ratios of all later bars.
            factors = np.append(np.cumprod(ratios[::-1])[::-1], 1.0)[rows]
            return factors / factors[-1]
    return None
