"""Daily price limits. No trade can be below the limit, so an open there shows a bonus issue or a split."""

import re
from collections.abc import Sequence

import numpy as np

from kronos_rt.data.clock import DAY, HOUR, bar_size, to_instant
from kronos_rt.data.series import CLOSE, HIGH, LOW, OPEN, PriceLimits, Series
from kronos_rt.data.spacing import SHORTEST_DAY

OVERNIGHT = 8 * HOUR
PAST_LIMIT = 1.1  # A move of this many limits is more than rounding, even for a price of a hundred ticks.
LIMIT_BARS = 250  # A symbol's own limit is read from this many bars.

_USUAL_LIMITS = np.array([0.05, 0.07, 0.10, 0.15, 0.20, 0.30])
_LIMIT_TOLERANCE = 0.002  # A gain this near the limit is at the limit, since limit prices are rounded to a tick.
_JUST_BEYOND = 0.02
_FEWEST_AT_LIMIT = 5
_FREE_DAYS = 5  # A new listing has no limit for this many days.
# One symbol alone shows a limit by stopping at it to the cent. At lower prices or limits, that happens by chance.
_LOWEST_EXACT_PRICE, _LOWEST_OWN_LIMIT = 5.0, 0.10

# The codes of shares in mainland China, as in sh.600000, SZ000001 or 600000.XSHG, and the limits of their boards.
_CODE = re.compile(r"(?P<before>[a-z]*)[.:]?(?P<digits>\d{6})\.?(?P<after>[a-z]*)")
_SHANGHAI, _SHENZHEN, _BEIJING = ("sh", "ss", "sse", "shse", "xshg"), ("sz", "szse", "xshe"), ("bj", "bse")
_BOARDS = (
    (_SHANGHAI, ("60",), {"1996-12-16": 0.10}),
    (_SHANGHAI, ("688", "689"), {"2019-07-22": 0.20}),
    (_SHENZHEN, ("00",), {"1996-12-16": 0.10}),
    (_SHENZHEN, ("30",), {"2009-10-30": 0.10, "2020-08-24": 0.20}),
    (_BEIJING, ("43", "83", "87", "92"), {"2021-11-15": 0.30}),
)


def infer_price_limits(universe: Sequence[Series]) -> PriceLimits | None:
    """Return the limit that the daily bars of `universe` had shown by each date, or None if they never show one.

    Under a limit, many bars close at their high with exactly that gain, and few gain slightly more.
    """
    rises = [_large_rises(series.instants, series.columns) for series in universe if _is_daily(series.instants)]
    if not rises:
        return None
    instants, gains, closed_at_high = map(np.concatenate, zip(*rises, strict=True))
    order = instants.argsort(kind="stable")
    limits = _limits_so_far(gains[order], closed_at_high[order])
    changes = np.flatnonzero(np.diff(limits, prepend=0))
    # A bar is evidence only for the bars after it.
    return PriceLimits(instants[order][changes] + 1, limits[changes]) if len(changes) else None


def with_price_limits(universe: Sequence[Series]) -> list[Series]:
    """Return the series of `universe`, each with the limits that they show together."""
    limits = infer_price_limits(universe)
    return [series._replace(price_limits=limits) for series in universe] if limits else list(universe)


def smallest_fall(series: Series) -> float:
    """Return the smallest overnight fall, as a fraction, that may be beyond the price limit of `series`."""
    if series.price_limits is None:
        return PAST_LIMIT * _LOWEST_OWN_LIMIT
    return PAST_LIMIT * min(_LOWEST_OWN_LIMIT, *filter(None, series.price_limits.limits.tolist()), 1)


def limit_passed_at_open(series: Series, instants: np.ndarray, columns: np.ndarray, bar: int) -> float:
    """Return the price limit that a bar opens below, or 0. Only the bars before it show what the limit is.

    Args:
        series: gives the symbol, its zone and what is known of its market.
        instants: the instants of the bars that traded.
        columns: their prices [6, n], as given.
        bar: a bar that opens after a night.
    """
    if bar < _FREE_DAYS:
        return 0.0
    instant, market = int(instants[bar]), series.price_limits
    start = max(bar - LIMIT_BARS, 0)
    instants, earlier = instants[start:bar], columns[:, start:bar]
    if earlier[LOW].min() <= 0:
        return 0.0
    if market and market.is_stated:
        limit = _widened(market.at(instant), earlier)
    else:
        limit = _limit_of_board(series, instant)
        if not limit and market:
            limit = _widened(market.at(instant), earlier)
        if not limit and _is_daily(instants):
            limit = _own_limit(instants, earlier)
    return limit if 0 < columns[OPEN, bar] < columns[CLOSE, bar - 1] * (1 - PAST_LIMIT * limit) else 0.0


def _is_daily(instants: np.ndarray) -> bool:
    return SHORTEST_DAY <= bar_size(instants) <= DAY


def _large_rises(
    instants: np.ndarray, columns: Sequence[np.ndarray] | np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the instant and the gain of each large rise, and whether it closed at its high."""
    closes = columns[CLOSE]
    rows = np.flatnonzero((closes[:-1] > 0) & (closes[1:] > 1.04 * closes[:-1])) + 1
    return instants[rows], closes[rows] / closes[rows - 1] - 1, closes[rows] == columns[HIGH][rows]


def _limits_so_far(gains: np.ndarray, closed_at_high: np.ndarray) -> np.ndarray:
    """Return the limit that these rises show up to each of them, or 0."""
    excess = gains[:, None] - _USUAL_LIMITS  # [rises, limits]
    at_limit = ((np.abs(excess) <= _LIMIT_TOLERANCE) & closed_at_high[:, None]).cumsum(0)
    just_beyond = ((excess > _LIMIT_TOLERANCE) & (excess <= _JUST_BEYOND)).cumsum(0)
    at_limit[(at_limit < _FEWEST_AT_LIMIT) | (at_limit < 3 * just_beyond)] = 0
    return np.where(at_limit.any(1), _USUAL_LIMITS[at_limit.argmax(1)], 0.0)


def _limit_of_board(series: Series, instant: int) -> float:
    """Return the limit at `instant` of the board that a symbol's code names, or 0."""
    code = _CODE.fullmatch((series.symbol or "").lower())
    if not code:
        return 0.0
    for exchanges, prefixes, limits in _BOARDS:
        if code["before"] + code["after"] in exchanges and code["digits"].startswith(prefixes):
            zone = "Asia/Shanghai" if series.zone else None
            return max((limit for since, limit in limits.items() if to_instant(since, zone) <= instant), default=0.0)
    return 0.0


def _has_traded_past(limit: float, columns: np.ndarray) -> bool:
    """Return whether a bar rose past `limit`, or fell through it. An open below it may be another bonus issue."""
    closes = columns[CLOSE, :-1]
    ceilings, floors = closes * (1 + PAST_LIMIT * limit), closes * (1 - PAST_LIMIT * limit)
    # On the day of a dividend the limit is lower by that much, so a fall must be large from the open as well.
    falls = (columns[LOW, 1:] < floors) & (columns[LOW, 1:] < columns[OPEN, 1:] * (1 - 2 * limit))
    return bool((columns[HIGH, 1:] > ceilings).any() or falls.any())


def _widened(limit: float, columns: np.ndarray) -> float:
    """Return a market's `limit` for a symbol with these bars. It may be on a board with twice that, or with none."""
    return next((wider for wider in (limit, 2 * limit) if not _has_traded_past(wider, columns)), 0.0)


def _own_limit(instants: np.ndarray, columns: np.ndarray) -> float:
    """Return the limit that a symbol's daily bars have stopped at and never passed, or 0."""
    limits = _USUAL_LIMITS[_USUAL_LIMITS >= _LOWEST_OWN_LIMIT].tolist()
    limit = next((limit for limit in limits if not _has_traded_past(limit, columns)), 0.0)
    if not limit or limit in _limits_so_far(*_large_rises(instants, columns)[1:])[-1:]:
        return limit
    before, closes = columns[CLOSE, :-1], columns[CLOSE, 1:]
    for extreme, sign in ((HIGH, 1), (LOW, -1)):
        limit_prices = np.floor(before * (1 + sign * limit) * 100 + 0.500001) / 100  # Half a cent is rounded up.
        is_exact = (np.abs(closes - limit_prices) < 1e-4) & (closes == columns[extreme, 1:])
        if (is_exact & (before >= _LOWEST_EXACT_PRICE)).any():
            return limit
    return 0.0
