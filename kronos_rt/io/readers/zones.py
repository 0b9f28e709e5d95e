"""Time zones of whole columns: the zone that written offsets belong to, and the hour that clocks repeat."""

from zoneinfo import available_timezones

import numpy as np

from kronos_rt.data.clock import DAY, MARKET_ZONES, offset_at, offset_name, offsets_at


def find_zone(instants: np.ndarray, offsets: np.ndarray) -> str | None:
    """Return a zone that has `offsets` from UTC at `instants`, or None if there is none.

    The zone's rules then carry daylight saving into the future. An offset that never changes is its own zone.
    """
    changes = np.flatnonzero(offsets[1:] != offsets[:-1])[:4]
    if not len(changes):
        return offset_name(int(offsets[0]))
    # The rows on both sides of the first changes rule out most zones quickly.
    probes = np.concatenate([changes, changes + 1])

    def fits(zone: str) -> bool:
        if any(offset_at(int(instants[row]), zone) != offsets[row] for row in probes):
            return False
        return np.array_equal(offsets_at(instants, zone), offsets)

    return next(filter(fits, MARKET_ZONES), None) or next(filter(fits, sorted(available_timezones())), None)


def second_occurrences(walls: np.ndarray, ambiguous: np.ndarray, symbols: np.ndarray | None) -> list[int]:
    """Return the rows whose wall time is the second of the two that it could be, after clocks went back.

    Such a row's time is no later than that of a row before it. pandas' `ambiguous="infer"` applies the same idea, but
    fails on several symbols, on rows that run newest first, and on a night with only one pass.

    Args:
        walls: every row's wall time, in the source's order.
        ambiguous: the rows whose time the clock shows twice.
        symbols: each row's symbol as a number, if there are symbols.
    """
    newest_first = np.sign(np.diff(walls)).sum() < 0
    latest: dict[tuple[int, int], int] = {}  # This holds the latest time seen, by symbol and date.
    rows = []
    for row in ambiguous[::-1] if newest_first else ambiguous:
        night = (0 if symbols is None else symbols[row], walls[row] // DAY)
        if night in latest and walls[row] <= latest[night]:
            rows.append(row)
        else:
            latest[night] = walls[row]
    return rows
