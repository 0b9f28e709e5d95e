"""What prices really did, adjusted so that a split is never a return, and a loss stays a loss. No forecast sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kronos_rt.data.adjustments import Adjustment, has_factor, price_factors, rescaled
from kronos_rt.data.cleaning import CleanedSeries, clean_series
from kronos_rt.data.series import HIGH, LOW, Series
from kronos_rt.research.splits import MARKET_WIDE, SHARED, usual_split

_NAT = np.iinfo(np.int64).min  # NumPy reads this instant as "not a time".
_LARGEST_DIVIDEND = 0.05  # A smaller change of the data's own factor is applied, and not listed as a gap.


class ActualBars(NamedTuple):
    """The bars after a cutoff, adjusted to be comparable with the prices at that cutoff.

    Attributes:
        instants: int64 [horizon], with NaT for a bar that never came.
        values: [horizon, 6], with NaN for a bar that never came.
        splits: the number of gaps among them that were taken for splits.
    """

    instants: np.ndarray
    values: np.ndarray
    splits: int | np.ndarray

    @classmethod
    def stack(cls, windows: Sequence["ActualBars"]) -> "ActualBars":
        """Return the bars of several `windows` together, with the window as each field's first dimension."""
        return cls(
            np.array([window.instants for window in windows]),
            np.array([window.values for window in windows]),
            np.array([window.splits for window in windows]),
        )


class ClosedGap(NamedTuple):
    """A gap between two bars that was taken for a split, and so is not a return.

    Attributes:
        symbol: the symbol, or None where the bars have no symbol column.
        instant: the time of the bar that opens after the gap.
        size: the return that was taken out, such as -0.5.
        evidence: why it was taken for a split, in words.
    """

    symbol: str | None
    instant: int
    size: float
    evidence: str


@dataclass(eq=False)
class Outcomes:
    """A series' clean bars, and the factors that adjust them for splits and dividends.

    Attributes:
        instants: the times of the bars that traded. The arrays below have an entry for each.
        columns: their values [6, n], not adjusted.
        factors: a price times its bar's factor can be compared with any other such product.
        splits: whether the bar opens after a gap that was closed.
        gaps: those gaps, oldest first.
    """

    instants: np.ndarray
    columns: np.ndarray
    factors: np.ndarray
    splits: np.ndarray
    gaps: list[ClosedGap]

    def values(self, start: int = 0, stop: int | None = None, base_factor: float = 1.0) -> np.ndarray:
        """Return the adjusted bars [n, 6] from `start` to `stop`. A bar whose factor is `base_factor` is unchanged."""
        factors = self.factors[start:stop] / base_factor
        # Where nothing happened, rounding must not change the prices that were given.
        factors[np.abs(factors - 1) < 1e-12] = 1
        return rescaled(self.columns[:, start:stop], factors).T

    def with_gaps_as_returns(self) -> "Outcomes":
        """Return the same bars with every one of `gaps` left open. Dividends are still adjusted for."""
        closed = [
            Adjustment(int(bar), 1 + gap.size) for bar, gap in zip(np.flatnonzero(self.splits), self.gaps, strict=True)
        ]
        factors = self.factors / price_factors(closed, len(self.instants))
        return replace(self, factors=factors, splits=np.zeros_like(self.splits), gaps=[])

    def after(self, last_seen: int, cutoff: int, horizon: int) -> ActualBars:
        """Return the bars that followed a forecast's history.

        Args:
            last_seen: the instant of the history's last bar.
            cutoff: the instant of the forecast.
            horizon: the number of bars.

        Returns:
            The bars after `cutoff`. All are missing if later bars showed that the history ended in a bad print.
        """
        instants, values = np.full(horizon, _NAT), np.full((horizon, 6), np.nan)
        history_end, start = self.instants.searchsorted([last_seen, cutoff], "right").tolist()
        if not history_end or self.instants[history_end - 1] != last_seen:
            return ActualBars(instants, values, 0)
        stop = min(start + horizon, len(self.instants))
        instants[: stop - start] = self.instants[start:stop]
        values[: stop - start] = self.values(start, stop, self.factors[history_end - 1])
        return ActualBars(instants, values, int(self.splits[history_end:stop].sum()))


def find_outcomes(
    series: Series, clean: bool = True, adjusted: bool = False, shared: Mapping[int, float] | None = None
) -> Outcomes:
    """Clean a series, and close the gaps that the evidence shows to be splits. Any other gap is a return.

    The evidence is the data's own adj_close or pre_close, an open beyond the price limit, or a `usual_split`.

    Args:
        series: the bars, with their market's `price_limits` if those are known.
        clean: if false, every bar is taken as it is.
        adjusted: the prices have no splits, so only the data's own factor closes a gap, and a dip is no bad tick.
        shared: by instant, the share of other symbols that made a large move too, from `shared_moves`.

    Returns:
        The bars that traded, with their factors.
    """
    if not clean:
        columns, count = np.array(series.columns, np.float64), len(series.instants)
        columns[HIGH], columns[LOW] = columns[:4].max(0), columns[:4].min(0)
        return Outcomes(series.instants, columns, np.ones(count), np.zeros(count, bool), [])
    shares = shared or {}

    def is_real(traded: Series, bar: int) -> bool:
        is_shared = shares.get(int(traded.instants[bar]), 0) >= SHARED
        return adjusted or is_shared or has_factor(traded, np.asarray(traded.columns), bar)

    cleaned = clean_series(series, is_real)
    instants = cleaned.traded.instants
    evidence = {one: "the data's own factor" for one in cleaned.adjustments if not one.price_limit}
    if not adjusted:
        inferred = _inferred_splits(cleaned).items()
        evidence |= {one: why for one, why in inferred if shares.get(int(instants[one.bar]), 0) < MARKET_WIDE}

    listed = sorted(one for one in evidence if abs(one.ratio - 1) >= _LARGEST_DIVIDEND)
    splits = np.zeros(len(instants), bool)
    splits[[one.bar for one in listed]] = True
    gaps = [ClosedGap(series.symbol, int(instants[one.bar]), one.ratio - 1, evidence[one]) for one in listed]
    factors = price_factors(list(evidence), len(instants))
    return Outcomes(instants, np.asarray(cleaned.traded.columns), factors, splits, gaps)


def _inferred_splits(cleaned: CleanedSeries) -> dict[Adjustment, str]:
    """Return the splits that the data gives no factor for, each with its evidence in words."""
    found = {
        one: f"an open beyond the {one.price_limit:.0%} price limit" for one in cleaned.adjustments if one.price_limit
    }
    traded, columns = cleaned.traded, np.asarray(cleaned.traded.columns)
    for bar, cut in cleaned.breaks.items():
        if cut.jump and not has_factor(traded, columns, bar) and (shares := usual_split(traded, bar)):
            ratio = f"{shares.numerator}-for-{shares.denominator}"
            found[Adjustment(bar, float(1 / shares))] = f"a ratio of {ratio} that the volume bears out"
    return found
