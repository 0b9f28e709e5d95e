"""One symbol's bars as arrays: as they were given, and after cleaning."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

PRICES = ("open", "high", "low", "close")
COLUMNS = (*PRICES, "volume", "amount")
OPEN, HIGH, LOW, CLOSE, VOLUME, AMOUNT = range(6)
LARGEST = 1e100  # squares and products of larger numbers overflow
MIN_BARS = 16  # fewer give statistics too noisy to normalise with


class Series(NamedTuple):
    """Bars as given, oldest first. The columns are views, so a long history costs nothing until it is used."""

    symbol: str | None
    instants: np.ndarray  # int64 [n] nanoseconds, increasing: UTC if there is a zone, else the wall clock
    columns: Sequence[np.ndarray] | np.ndarray  # six float64 [n], or `values.T`; NaN for an unknown volume or amount
    zone: str | None = None  # an IANA name, or a fixed offset such as "+09:00"
    adj_close: np.ndarray | None = None
    pre_close: np.ndarray | None = None

    def cut(self, start: int | None, stop: int | None) -> "Series":
        """Rows `start:stop`, without a copy."""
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
        """The bars at or before an instant."""
        return self.cut(0, int(self.instants.searchsorted(instant, "right")))


class Changes(NamedTuple):
    """What cleaning did, from the first bar that is used to the end."""

    bad_bars: int = 0  # dropped: zero prices and isolated ticks
    halted_bars: int = 0  # dropped: flat, with nothing traded
    repaired_bars: int = 0  # a high or low was put right
    filled_volumes: int = 0
    adjustments: int = 0  # splits and dividends that earlier bars were rescaled for
    jump: float = 0.0  # the opening jump that the history starts after, as a fraction of the close before it


class History(NamedTuple):
    """Clean bars with no jump inside, ready to normalise."""

    instants: np.ndarray  # int64 [n], as in Series
    values: np.ndarray  # float64 [n, 6], finite
    changes: Changes = Changes()
