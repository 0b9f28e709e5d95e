"""What tells a split from a crash where the data gives no factor: its ratio, the volume, and the other symbols."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from kronos_rt.data.clock import DAY, to_wall
from kronos_rt.data.price_limits import OVERNIGHT
from kronos_rt.data.series import CLOSE, HIGH, LOW, OPEN, VOLUME, Series

SHARED = 0.1  # If this share of the other symbols moved too, a move is no bad tick.
MARKET_WIDE = 1 / 3  # If this share did, it is no split either.

_LARGE_MOVE = 0.05  # No rule takes a smaller move for a split or a bad tick.
_WHOLE_RATIOS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 35, 40, 50, 100)
_USUAL_RATIOS = (Fraction(3, 2), *map(Fraction, _WHOLE_RATIOS), *(Fraction(1, ratio) for ratio in _WHOLE_RATIOS))
# The price also moves overnight, so a gap may be this far from the ratio, in log terms. Few crashes are as deep as a
# large ratio, so more is allowed there.
_TOLERANCE, _TOLERANCE_OF_LARGE_RATIO = 0.04, 0.1
# From this ratio on, an unchanged volume is evidence too. Some sources adjust their volumes and not their prices, and
# no real move of that size leaves the volume as it was.
_LARGE_RATIO = 8
_VOLUME_DAYS = 20
_SURGE = 3  # On the day of a real crash, the volume is more than this many times what a split would explain.


def usual_split(traded: Series, bar: int) -> Fraction | None:
    """Return the new shares for each old one, if the gap before a bar is a split by its ratio and its volume.

    Args:
        traded: the bars that traded, not adjusted.
        bar: a bar that opens with a jump.

    Returns:
        None for a gap inside a session or in a market that never closes, for an unusual ratio, and where the volume is
        unknown or does not change as a split would change it.
    """
    instants, columns = traded.instants, traded.columns
    if instants[bar] - instants[bar - 1] < OVERNIGHT:
        return None
    gap = math.log(columns[CLOSE][bar - 1] / columns[OPEN][bar])
    shares = min(_USUAL_RATIOS, key=lambda ratio: abs(gap - math.log(ratio)))
    is_large = max(shares, 1 / shares) >= _LARGE_RATIO
    if abs(gap - math.log(shares)) > (_TOLERANCE_OF_LARGE_RATIO if is_large else _TOLERANCE):
        return None

    # Whole days are compared, because the volume of intraday bars depends on the time of day.
    span = 2 * _VOLUME_DAYS * DAY
    start, stop = instants.searchsorted([instants[bar - 1] - span, instants[bar] + span])
    start, stop = max(min(start, bar - _VOLUME_DAYS), 0), max(stop, bar + _VOLUME_DAYS)
    dates = to_wall(instants[start:stop], traded.zone) // DAY
    if _never_closes(dates):
        return None
    before = _daily_volumes(dates[: bar - start], columns[VOLUME][start:bar])[-_VOLUME_DAYS:]
    after = _daily_volumes(dates[bar - start :], columns[VOLUME][bar:stop])[:_VOLUME_DAYS]
    usual = np.median(before)
    if not usual > 0 or not np.median(after) > 0 or after[0] > _SURGE * max(float(shares), 1.0) * usual:
        return None
    # This is 0 if the volume stayed as it was, and 1 if it changed by the split's ratio.
    change = math.log(np.median(after) / usual) / math.log(shares)
    return shares if change >= (-0.25 if is_large else 0.5) else None


def _never_closes(dates: np.ndarray) -> bool:
    """Return whether bars on these dates show trading on all seven weekdays."""
    return len(np.unique(dates % 7)) == 7


def _daily_volumes(dates: np.ndarray, volumes: np.ndarray) -> np.ndarray:
    return np.bincount(np.unique(dates, return_inverse=True)[1], np.fmax(volumes, 0))


def shared_moves(universe: Sequence[Series]) -> list[dict[int, float]]:
    """Find the large moves that several symbols made at once.

    Args:
        universe: the bars as given.

    Returns:
        For each series, by the instant of a large move: the share of the other symbols with a bar then that went at
        least half as far, in the same direction. Instants with a share of 0 are left out.
    """
    shares: list[dict[int, float]] = [{} for _ in universe]
    if len(universe) < 2:
        return shares
    found = [_large_moves(series) for series in universe]
    owners = np.repeat(np.arange(len(universe)), [len(instants) for instants, _ in found])
    instants, moves = map(np.concatenate, zip(*found, strict=True))
    times, groups, sizes = np.unique(instants, return_inverse=True, return_counts=True)
    present = sum(
        series.instants.searchsorted(times, "right") - series.instants.searchsorted(times) for series in universe
    )
    members = np.split(groups.argsort(kind="stable"), sizes.cumsum()[:-1])
    for group in np.flatnonzero(sizes > 1):
        time, others = int(times[group]), int(np.take(present, group)) - 1
        ordered = np.sort(moves[members[group]])
        large = members[group][np.abs(moves[members[group]]) >= _LARGE_MOVE]
        halves = moves[large] / 2
        as_far = np.where(
            halves < 0, ordered.searchsorted(halves, "right"), len(ordered) - ordered.searchsorted(halves)
        )
        for owner, count in zip(owners[large].tolist(), as_far.tolist(), strict=True):
            if count > 1:
                shares[owner][time] = (count - 1) / others
    return shares


def _large_moves(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the instants of the bars that go far from the close before them, and how far, as signed log returns."""
    closes, highs, lows = series.columns[CLOSE][:-1], series.columns[HIGH][1:], series.columns[LOW][1:]
    is_large = np.maximum(highs - closes, closes - lows) > _LARGE_MOVE / 2 * closes
    rows = np.flatnonzero(is_large & (closes > 0) & (np.minimum(highs, lows) > 0))
    rises, falls = np.log(highs[rows] / closes[rows]), np.log(lows[rows] / closes[rows])
    return series.instants[rows + 1], np.where(rises > -falls, rises, falls)
