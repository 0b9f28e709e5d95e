"""The one set of rules for bars that are finite and still wrong. Forecasts, streams and training share it.

A rule sees only the series that it is given: cut the series at a cutoff, and no later bar is used.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kronos_rt.data.clock import HOUR, MINUTE, bar_size
from kronos_rt.data.series import AMOUNT, CLOSE, HIGH, LOW, OPEN, VOLUME, Changes, History, Series

# The largest opening jump that is taken for a market's move, by bar size; 30% from daily bars up.
_JUMP_LIMITS = ((MINUTE, 0.10), (20 * MINUTE, 0.15), (HOUR, 0.20), (12 * HOUR, 0.25))
_NEIGHBOURS = 20  # bars that set the size of a usual move
_LONGEST_TICK = 3  # bars: a bad print can close one bar and open the next
_JUMP_MOVES = 3  # a jump is also this many usual moves, or a price of a few ticks would jump all day
_WICK_MOVES = 25  # a wick that comes back is real up to this many usual moves...
_WICK_JUMPS = 3  # ...or this many jump limits, as in a flash crash...
_WICK_FACTOR = 5  # ...but never past this multiple, or fraction, of the price
_ADJUSTMENT = 0.002  # a smaller change of basis is applied, but is too like rounding to report


def jump_limit(size: int) -> float:
    """The largest relative change from a close to the next open that is a market's move, for bars of this size."""
    return next((limit for largest, limit in _JUMP_LIMITS if size <= largest), 0.30)


def is_filler(columns: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Which bars are flat with nothing traded. In a series that has volume, those fill a halt or closed hours."""
    return (columns[HIGH] == columns[LOW]) & ~(columns[VOLUME] > 0)


def recent_history(series: Series, lookback: int, clean: bool = True) -> History:
    """The last `lookback` clean bars, or fewer if the series or its last jump leaves fewer.

    The cost follows the lookback, not the series' length. Without `clean`, only unknown volumes are filled.
    """
    total = len(series.instants)
    if not clean or not total:
        recent = series.cut(max(total - lookback, 0), None)
        columns = np.array(recent.columns, np.float64)
        return History(recent.instants, columns.T, Changes(filled_volumes=_fill_volumes(columns)))
    traded = _has_volume(series)
    span = lookback + 2 * _NEIGHBOURS
    while True:
        review = _review(series.cut(max(total - span, 0), None), traded)
        kept = len(review.rows)
        start = max(kept - lookback, review.jumps[-1] if review.jumps else 0)
        if start >= _NEIGHBOURS or span >= total:
            return review.history(start, kept)
        span *= 2


def stretches(series: Series) -> list[History]:
    """The whole series cleaned, and split at its jumps."""
    if not len(series.instants):
        return []
    review = _review(series, _has_volume(series))
    return [review.history(a, b) for a, b in pairwise([0, *review.jumps, len(review.rows)]) if b > a]


class _Review(NamedTuple):
    """The rules' verdict on a series."""

    series: Series
    rows: np.ndarray  # the rows that stay
    columns: np.ndarray  # [6, rows], repaired and adjusted
    bad: np.ndarray  # rows dropped as bad; the others that are missing were filler
    repaired: np.ndarray  # the last three are positions among the rows that stay
    adjusted: np.ndarray
    jumps: list[int]

    def history(self, start: int, stop: int) -> History:
        first = int(self.rows[start]) if start else 0
        end = int(self.rows[stop]) if stop < len(self.rows) else len(self.series.instants)
        columns = self.columns[:, start:stop].copy()
        bad = _count_between(self.bad, first, end)
        changes = Changes(
            bad_bars=bad,
            halted_bars=end - first - (stop - start) - bad,
            repaired_bars=_count_between(self.repaired, start, stop),
            filled_volumes=_fill_volumes(columns),
            adjustments=_count_between(self.adjusted, start + 1, stop),
            jump=float(columns[OPEN, 0] / self.columns[CLOSE, start - 1] - 1) if start in self.jumps else 0.0,
        )
        return History(self.series.instants[self.rows[start:stop]], columns.T, changes)


def _count_between(positions: np.ndarray, start: int, stop: int) -> int:
    return int(np.count_nonzero((positions >= start) & (positions < stop))) if len(positions) else 0


def _has_volume(series: Series) -> bool:
    volume = series.columns[VOLUME]
    return bool(volume[-1] > 0 or (volume[-_NEIGHBOURS:] > 0).any() or (volume > 0).any())


def _review(series: Series, traded: bool) -> _Review:
    columns = np.array(series.columns, np.float64)
    highs, lows = columns[:4].max(0), columns[:4].min(0)
    repaired = (highs != columns[HIGH]) | (lows != columns[LOW])
    columns[HIGH], columns[LOW] = highs, lows

    # Zero is a price only for something that also trades below it.
    bad = lows == 0 if lows.min() == 0 else np.zeros(len(lows), bool)
    rows = np.flatnonzero(~(bad | is_filler(columns)) if traded else ~bad)
    if len(rows) < len(lows):
        columns = columns[:, rows]

    limit = jump_limit(bar_size(series.instants))
    adjusted, jumps = rows[:0], []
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
        adjusted = np.flatnonzero(np.abs(factors[1:] / factors[:-1] - 1) > _ADJUSTMENT) + 1
    if suspects or factors is not None:
        jumps = [bar for bar in _suspects(columns, limit) if _opens_with_jump(columns, bar, limit)]
    return _Review(series, rows, columns, np.flatnonzero(bad), np.flatnonzero(repaired[rows]), adjusted, jumps)


def _suspects(columns: np.ndarray, limit: float) -> list[int]:
    """Bars that reach far from the close before them. Few do, so the careful rules can take them one at a time."""
    if columns.shape[1] < 2:
        return []
    before = np.concatenate([columns[OPEN, 1:2], columns[CLOSE, :-1]])  # the first bar has only the one after it
    reach = np.maximum(columns[HIGH] - before, before - columns[LOW])
    return np.flatnonzero(reach > limit * np.abs(before)).tolist()


def _usual_move(columns: np.ndarray, bar: int) -> tuple[float, bool]:
    """The usual size of a bar's move just before this one (after it, at the start), and whether those were positive."""
    near = columns[:, max(bar - _NEIGHBOURS, 0) : bar] if bar >= _NEIGHBOURS // 4 else columns[:, : _NEIGHBOURS + 1]
    moves = np.sort(np.maximum(near[HIGH, 1:] - near[LOW, 1:], np.abs(near[CLOSE, 1:] - near[CLOSE, :-1])))
    moves = moves[moves > 0]
    return float(moves[(len(moves) - 1) // 2]) if len(moves) else 0.0, bool(near[LOW].min() > 0)


def _opens_with_jump(columns: np.ndarray, bar: int, limit: float) -> bool:
    before, after = columns[CLOSE, bar - 1], columns[OPEN, bar]
    if bar == 0 or min(before, after) <= 0 or abs(after - before) <= limit * before:
        return False
    move, positive = _usual_move(columns, bar)
    return positive and abs(after - before) > _JUMP_MOVES * move


def _is_wild(price: float, anchor: float, move: float, positive: bool, limit: float) -> bool:
    """Whether a price is too far from the market's to have been traded, even for a moment."""
    if abs(price - anchor) <= max(limit * abs(anchor), _JUMP_MOVES * move):
        return False
    if positive and price > 0 and anchor > 0:
        reach = max(_WICK_MOVES * move / anchor, _WICK_JUMPS * limit)
        return abs(np.log(price / anchor)) > min(reach, np.log(_WICK_FACTOR))
    return price == 0 or abs(price - anchor) > _WICK_MOVES * move


def _isolated_ticks(columns: np.ndarray, suspects: list[int], limit: float) -> list[int]:
    """Bars that leave the market's price for a moment, after which it goes on from where it was."""
    count = columns.shape[1]
    ticks: list[int] = []
    for start in suspects:
        if ticks and start <= ticks[-1]:
            continue
        good = start - 1
        while good in ticks[-_NEIGHBOURS:]:
            good -= 1
        move, positive = _usual_move(columns, start)
        if good >= 0 and np.abs(columns[HIGH : LOW + 1, start] - columns[CLOSE, good]).max() <= _JUMP_MOVES * move:
            continue  # near zero, every bar of a spread is a suspect
        for stop in range(start + 1, min(start + _LONGEST_TICK + 1, count)):
            after = columns[OPEN, stop]
            before = columns[CLOSE, good] if good >= 0 else after
            if abs(after - before) > max(limit * abs(before), _JUMP_MOVES * move):
                continue
            # The first bar has no close before it, so it is a tick only if the bars after it agree with each other.
            if good < 0 and (stop > 1 or 2 in suspects[:3] or abs(columns[CLOSE, 1] - after) > limit * abs(after)):
                break
            top, bottom = max(before, after), min(before, after)
            wild = all(
                (high > top and _is_wild(high, top, move, positive, limit))
                or (low < bottom and _is_wild(low, bottom, move, positive, limit))
                for high, low in columns[HIGH : LOW + 1, start:stop].T
            )
            if wild or (good == start - 1 and all(_opens_with_jump(columns, bar, limit) for bar in (start, stop))):
                ticks.extend(range(start, stop))
            break
    return ticks


def _trim_last_wicks(columns: np.ndarray, limit: float) -> bool:
    """Cut a wild wick off the last bar. Dropping that bar would lose the close that the forecast starts from."""
    move, positive = _usual_move(columns, columns.shape[1] - 1)
    body = columns[[OPEN, CLOSE], -1]
    ends = {HIGH: body.max(), LOW: body.min()}
    wild = [wick for wick, end in ends.items() if _is_wild(columns[wick, -1], end, move, positive, limit)]
    for wick in wild:
        columns[wick, -1] = ends[wick]
    return bool(wild)


def _split_factors(series: Series, rows: np.ndarray, bad: np.ndarray) -> np.ndarray | None:
    """What puts each kept row's prices on the last one's basis, where the data says."""
    closes = series.columns[CLOSE]
    if series.adj_close is not None:
        known = rows[(series.adj_close[rows] > 0) & (closes[rows] > 0)]
        if len(known):
            nearest = known[np.minimum(known.searchsorted(rows), len(known) - 1)]
            factors = series.adj_close[nearest] / closes[nearest]
            return factors / factors[-1]
    if series.pre_close is not None and len(rows):
        known = (series.pre_close[1:] > 0) & (closes[:-1] > 0) & ~bad[:-1]
        ratios = np.divide(series.pre_close[1:], closes[:-1], out=np.ones(len(known)), where=known)
        unchanged = np.abs(ratios - 1) < 1e-6
        # Intraday files repeat yesterday's close on every bar, which says nothing of the bar before.
        repeated = series.pre_close[1:] == series.pre_close[:-1]
        if unchanged.mean() > 0.5 and not (repeated & ~unchanged).mean() > 0.05:
            ratios[unchanged] = 1
            factors = np.append(np.cumprod(ratios[::-1])[::-1], 1.0)[rows]
            return factors / factors[-1]
    return None


def _fill_volumes(columns: np.ndarray) -> int:
    """Fill unknown volumes and amounts in place, and count the volumes. With none at all, the model takes zeros."""
    volume, amount = columns[VOLUME], columns[AMOUNT]
    unknown = ~(columns[VOLUME:] >= 0)
    missing, missing_amounts = (int(np.count_nonzero(row)) for row in unknown)
    if missing:
        volume[unknown[0]] = np.median(volume[~unknown[0]]) if missing < len(volume) else 0
    if missing_amounts:
        turnover = volume * np.abs(columns[:4].sum(0)) / 4
        if missing_amounts < len(amount) and (known := ~unknown[1] & (turnover > 0)).any():
            turnover *= np.median(amount[known] / turnover[known])  # volume may be in lots
        np.copyto(amount, turnover, where=unknown[1])
    return missing if missing < len(volume) else 0
