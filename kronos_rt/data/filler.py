"""Filler: the bars that a source writes for a halt or for closed hours, when nothing traded."""

from collections.abc import Sequence

import numpy as np

from kronos_rt.data.series import CLOSE, HIGH, LOW, OPEN, VOLUME

# After this many bars with no volume, a series is taken to report none, as for an index.
BARS_WITHOUT_VOLUME = 20


def is_filler(columns: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Return a mask of the bars in `columns` [6, n] that are flat at the previous close, with a volume of zero.

    A flat bar at a new price is a real move, such as a day locked at the price limit. An unknown volume is not zero.
    In a series that reports no volume, no bar is filler.
    """
    closes, volumes = columns[CLOSE], columns[VOLUME]
    idle = volumes == 0
    if not idle.any():
        return idle
    for price in (OPEN, HIGH, LOW):
        idle &= columns[price] == closes
    # A close of zero is a bad price, so the close before it stands in.
    last_priced = np.maximum.accumulate(np.where(closes != 0, np.arange(len(closes)), 0))
    idle[1:] &= closes[1:] == closes[last_priced[:-1]]

    traded = volumes > 0
    active_so_far = np.cumsum(~idle)
    active_at_last_trade = np.maximum.accumulate(np.where(traded, active_so_far, 0))
    return idle & traded.any() & (active_so_far - active_at_last_trade < BARS_WITHOUT_VOLUME)
