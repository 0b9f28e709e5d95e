"""One symbol's bars as arrays: as they were given, and after cleaning."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

PRICES = ("open", "high", "low", "close")
COLUMNS = (*PRICES, "volume", "amount")
OPEN, HIGH, LOW, CLOSE, VOLUME, AMOUNT = range(6)
LARGEST = 1e100  # Squares and products of larger numbers can overflow.
MIN_BARS = 16  # Fewer bars give statistics that are too noisy to normalise with.


class Series(NamedTuple):
    """One symbol's bars as given, oldest first.

    The columns are views, so a long history costs nothing until it is used.

    Attributes:
        symbol: the symbol, or None if the data names none.
        instants: increasing int64 [n] nanoseconds since 1970. They are UTC if there is a zone, or else the wall clock.
        columns: six float64 [n] arrays, or one [6, n], in the order of `COLUMNS`. An unknown volume or amount is NaN.
        zone: an IANA name, or a fixed offset such as "+09:00".
        adj_close: each close adjusted for splits and dividends, if the data has it.
        pre_close: the exchange's previous close for each bar, which is adjusted on the day of a split.
    """

    symbol: str | None
    instants: np.ndarray
    columns: Sequence[np.ndarray] | np.ndarray
    zone: str | None = None
    adj_close: np.ndarray | None = None
    pre_close: np.ndarray | None = None

    def cut(self, start: int | None, stop: int | None) -> "Series":
        """Return the rows `start:stop`, without a copy."""
        rows = slice(start, stop)
        return Series(
            self.symbol,
            self.instants[rows],
            [column[rows] for column in self.columns],
            self.zone,
            None if self.adj_close is None else self.adj_close[rows],
            None if self.pre_close is None else self.pre_close[rows],
        )

    def until(self, instant: int) -> "Series":
        """Return the bars at or before `instant`, without a copy."""
        return self.cut(0, int(self.instants.searchsorted(instant, "right")))


class Changes(NamedTuple):
    """What cleaning did to a history.

    Attributes:
        bad_bars: the number of bars dropped for a zero price or a bad tick.
        halted_bars: the number of bars dropped because they were flat, with nothing traded.
        repaired_bars: the number of bars whose high or low was corrected.
        filled_volumes: the number of unknown volumes that were filled in.
        adjustments: the number of splits and dividends that earlier bars were rescaled for.
        jump: the opening jump that the history starts after, as a fraction of the close before it; 0 for none.
    """

    bad_bars: int = 0
    halted_bars: int = 0
    repaired_bars: int = 0
    filled_volumes: int = 0
    adjustments: int = 0
    jump: float = 0.0


class History(NamedTuple):
    """Clean bars with no opening jump among them, ready to normalise.

    Attributes:
        instants: int64 [n], as in `Series`.
        values: finite float64 [n, 6].
        changes: what cleaning did.
        warning: why a forecast from these bars can't be trusted, if it can't.
        is_shortened: whether earlier bars were left out so that the model sees the recent prices better.
    """

    instants: np.ndarray
    values: np.ndarray
    changes: Changes = Changes()
    warning: str = ""
    is_shortened: bool = False

    def since(self, first: int) -> "History":
        """Return the bars from row `first` on. The counts of `changes` still include the rows before it."""
        if not first:
            return self
        changes = self.changes._replace(jump=0.0) if self.changes.jump else self.changes
        return History(self.instants[first:], self.values[first:], changes, self.warning, self.is_shortened)
