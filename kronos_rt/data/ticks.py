"""Prices that were never traded, and opening jumps that are too large for a market move.

The functions take the `columns` [6, n] of the bars that traded. They are slow, and are meant for the few suspects.
"""

from collections.abc import Callable

import numpy as np

from kronos_rt.data.clock import HOUR, MINUTE, bar_size
from kronos_rt.data.series import CLOSE, HIGH, LOW, OPEN

# Each pair is a bar size, and the largest opening jump that counts as a real move for bars up to that size.
_JUMP_LIMITS = ((MINUTE, 0.10), (20 * MINUTE, 0.15), (HOUR, 0.20), (12 * HOUR, 0.25))
DAILY_JUMP_LIMIT = 0.30
SMALLEST_JUMP_LIMIT = _JUMP_LIMITS[0][1]
LONGEST_INTRADAY = _JUMP_LIMITS[-1][0]
SIZE_GAPS = 64  # `bar_size` reads this many gaps.
_NEIGHBOURS = 20  # This many bars set the size of a usual move.
LONGEST_TICK = 3  # A bad tick can spoil this many bars, since it can close one bar and open the next.
# A jump must also be this many usual moves. Otherwise a price of only a few ticks would jump all day.
_JUMP_MOVES = 3
# A wick that comes back is real up to _WICK_MOVES usual moves or, as in a flash crash, up to _WICK_JUMPS jump limits.
# It is never real beyond the price multiplied or divided by WICK_FACTOR.
_WICK_MOVES = 25
_WICK_JUMPS = 3
WICK_FACTOR = 5
# A price this many times above or below all its neighbours is wrong, even where a usual move is as large as the price.
_STRAY_FACTOR = 10
_NEGATIVE_BARS = 48  # A price of zero is real within this many bars of a negative one.


def jump_limit(instants: np.ndarray, bar: int) -> float:
    """Return the largest relative change from a close to the next open that is real, for the bar size at `bar`."""
    size = bar_size(instants[: max(bar, SIZE_GAPS) + 1])
    return next((limit for largest, limit in _JUMP_LIMITS if size <= largest), DAILY_JUMP_LIMIT)


def has_zero_price(lows: np.ndarray) -> np.ndarray:
    """Return a mask of the bars whose low is zero. Near negative prices, as in a spread, zero is a real price."""
    zero = lows == 0
    if zero.any():
        rows, negative = np.flatnonzero(zero), np.flatnonzero(lows < 0)
        zero[rows] = negative.searchsorted(rows - _NEGATIVE_BARS) == negative.searchsorted(rows + _NEGATIVE_BARS)
    return zero


class _Neighbours:
    """The bars before one bar, which show what is usual there. Near the start of a series, those after it do."""

    def __init__(self, columns: np.ndarray, bar: int) -> None:
        if bar >= _NEIGHBOURS // 4:
            near = others = columns[:, max(bar - _NEIGHBOURS, 0) : bar]
        else:
            near = columns[:, : _NEIGHBOURS + 1]
            others = np.delete(near, bar, axis=1)
        moves = np.sort(np.maximum(near[HIGH, 1:] - near[LOW, 1:], np.abs(near[CLOSE, 1:] - near[CLOSE, :-1])))
        moves = moves[moves > 0]
        self.usual_move = float(moves[(len(moves) - 1) // 2]) if len(moves) else 0.0
        self.are_positive = bool(near[LOW].min() > 0)
        self._lowest, self._highest = float(others[LOW].min()), float(others[HIGH].max())

    def is_stray(self, price: float) -> bool:
        """Return whether a positive `price` is of another order of magnitude than all these bars."""
        is_near = self._lowest / _STRAY_FACTOR < price < self._highest * _STRAY_FACTOR
        return self.are_positive and price > 0 and not is_near

    def is_jump(self, before: float, after: float, limit: float) -> bool:
        """Return whether an open of `after` is too far from a close of `before` to be a market move."""
        if min(before, after) <= 0 or abs(after - before) <= limit * before or not self.are_positive:
            return False
        return abs(after - before) > _JUMP_MOVES * self.usual_move or self.is_stray(after)

    def is_outlier(self, price: float, reference: float, limit: float) -> bool:
        """Return whether `price` is too far from `reference` to have been traded, even for a moment."""
        if abs(price - reference) <= limit * abs(reference):
            return False
        if abs(price - reference) <= _JUMP_MOVES * self.usual_move:
            return self.is_stray(price)
        if self.are_positive and price > 0 and reference > 0:
            allowed = max(_WICK_MOVES * self.usual_move / reference, _WICK_JUMPS * limit)
            return abs(np.log(price / reference)) > min(allowed, np.log(WICK_FACTOR))
        return price == 0 or abs(price - reference) > _WICK_MOVES * self.usual_move


def opens_with_jump(columns: np.ndarray, bar: int, limit: float) -> bool:
    """Return whether `bar` opens further from the close before it than both `limit` and a few usual moves."""
    before, after = columns[CLOSE, bar - 1], columns[OPEN, bar]
    if bar == 0 or abs(after - before) <= limit * before:
        return False
    return _Neighbours(columns, bar).is_jump(before, after, limit)


def isolated_ticks(columns: np.ndarray, suspects: dict[int, float], is_real: Callable[[int], bool]) -> list[int]:
    """Find the bars spoilt by a bad tick: they leave the price, which then goes on from where it was.

    Args:
        columns: the bars.
        suspects: the bars that go far from the close before them, in order, each with its `jump_limit`.
        is_real: tells whether other evidence shows that the move of a suspect was real. That saves its bars unless
            they go beyond the price multiplied or divided by WICK_FACTOR.

    Returns:
        The bars to drop, in order.
    """
    ticks: list[int] = []
    for start in suspects:
        if ticks and start <= ticks[-1]:
            continue
        last_good = start - 1  # This is -1 if no good bar comes before.
        while last_good in ticks[-_NEIGHBOURS:]:
            last_good -= 1
        stop = _end_of_tick(columns, start, last_good, suspects)
        if stop == start:
            continue
        price, prices = columns[OPEN, stop], columns[:4, start:stop]
        is_possible = ((prices > price / WICK_FACTOR) & (prices < price * WICK_FACTOR)).all()
        if not (is_possible and is_real(start)):
            ticks.extend(range(start, stop))
    return ticks


def _end_of_tick(columns: np.ndarray, start: int, last_good: int, suspects: dict[int, float]) -> int:
    """Return the first good bar after a bad tick that begins at `start`, or `start` itself if there is no tick."""
    limit, near = suspects[start], _Neighbours(columns, start)
    noise = _JUMP_MOVES * near.usual_move
    extremes = columns[HIGH : LOW + 1, start]
    # In a spread that trades near zero, even a usual move is large in relative terms.
    is_usual = last_good >= 0 and np.abs(extremes - columns[CLOSE, last_good]).max() <= noise
    if is_usual and not any(map(near.is_stray, extremes)):
        return start

    # Look for the first bar that opens back at the old price.
    for stop in range(start + 1, min(start + LONGEST_TICK + 1, columns.shape[1])):
        after = columns[OPEN, stop]
        before = columns[CLOSE, last_good] if last_good >= 0 else after
        if abs(after - before) > max(limit * abs(before), noise) or (last_good >= 0 and near.is_stray(after)):
            continue
        # The first bar has no close before it, so it is a tick only if the bars after it agree with each other.
        if last_good < 0 and (stop > 1 or 2 in suspects or abs(columns[CLOSE, 1] - after) > limit * abs(after)):
            return start
        top, bottom = max(before, after), min(before, after)
        all_outliers = all(
            (high > top and near.is_outlier(high, top, limit)) or (low < bottom and near.is_outlier(low, bottom, limit))
            for high, low in columns[HIGH : LOW + 1, start:stop].T
        )
        jumps_away_and_back = (
            last_good == start - 1 and opens_with_jump(columns, start, limit) and opens_with_jump(columns, stop, limit)
        )
        return stop if all_outliers or jumps_away_and_back else start
    return start


def trim_last_wicks(columns: np.ndarray, limit: float) -> bool:
    """Cut outlying wicks off the last bar in place, and return whether there were any. `limit` is its `jump_limit`.

    Dropping that bar would lose the close that the forecast starts from.
    """
    near = _Neighbours(columns, columns.shape[1] - 1)
    body = columns[[OPEN, CLOSE], -1]
    trimmed = False
    for wick, body_end in ((HIGH, body.max()), (LOW, body.min())):
        if near.is_outlier(columns[wick, -1], body_end, limit):
            columns[wick, -1] = body_end
            trimmed = True
    return trimmed
