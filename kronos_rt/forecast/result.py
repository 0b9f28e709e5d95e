"""A forecast: sampled paths, and what follows from them. Frames are built only when asked for."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kronos_rt.data.clock import format_instant, to_wall
from kronos_rt.data.messages import plural
from kronos_rt.data.scaling import clipped
from kronos_rt.data.series import CLOSE, COLUMNS, Changes
from kronos_rt.errors import OptionError
from kronos_rt.forecast.inputs import ForecastInput
from kronos_rt.forecast.settings import Settings
from kronos_rt.model.label import ModelLabel

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

QUANTILES = (0.1, 0.5, 0.9)
_MOST_REPAIRS = 0.2  # with more of its candles broken, a history's columns don't belong together

# Takes a forecast, levels [n] and its quantiles of close at those levels [series, horizon, n], and returns better ones.
Correction = Callable[["Forecast", np.ndarray, np.ndarray], np.ndarray]


class LeftOut(NamedTuple):
    """A symbol that could not be forecast."""

    symbol: str | None
    reason: str
    last_instant: int | None = None

    def __str__(self) -> str:
        return self.reason if self.symbol is None else f"{self.symbol}: {self.reason}"


def quantile_levels(levels: float | Sequence[float] | np.ndarray) -> np.ndarray:
    """Quantiles as they are asked for, checked."""
    try:
        checked = np.array(levels, np.float64, ndmin=1)
    except (TypeError, ValueError):
        checked = np.array([np.nan])
    if checked.ndim != 1 or not ((checked >= 0) & (checked <= 1)).all():
        raise OptionError(f"quantiles must be numbers from 0 to 1, not {levels!r}")
    return checked


@dataclass(eq=False, repr=False)
class Forecast:
    """The first dimension of every array is the series, in the order of `symbols`."""

    paths: np.ndarray  # float64 [series, samples, horizon, 6]: open, high, low, close, volume, amount
    inputs: Sequence[ForecastInput]
    label: ModelLabel
    settings: Settings
    left_out: Sequence[LeftOut] = ()
    dropped_rows: int = 0  # of the input, for having no prices
    correction: Correction | None = None

    def __repr__(self) -> str:
        series, samples, horizon, _ = self.paths.shape
        head = f"Forecast by {self.model}: {series} series, {samples} paths, {horizon} bars"
        notes = self.notes
        return "\n  ".join([head, *notes[:10], *[f"and {len(notes) - 10} more in `notes`"] * (len(notes) > 10)])

    @property
    def model(self) -> str:
        """The name of the model."""
        return self.label.name

    @property
    def symbols(self) -> list[str | None]:
        return [origin.symbol for origin in self.inputs]

    @property
    def instants(self) -> np.ndarray:
        """int64 [series, horizon]: nanoseconds since 1970, in UTC if the bars have a zone and else on their clock."""
        return np.array([origin.future for origin in self.inputs])

    @property
    def timestamps(self) -> np.ndarray:
        """datetime64 [series, horizon]: the same on the bars' wall clock."""
        return np.array([to_wall(origin.future, origin.zone) for origin in self.inputs]).view("M8[ns]")

    @cached_property
    def last_close(self) -> np.ndarray:
        """[series]"""
        return np.array([origin.last_close for origin in self.inputs])

    @cached_property
    def mean(self) -> np.ndarray:
        """[series, horizon, 6]: the mean bar."""
        first = self.paths[:, :1]
        # About the first path, so that a flat series stays exactly flat; rounding must not break a candle either.
        mean = np.array([path[0] + (paths - path).mean(0) for paths, path in zip(self.paths, first, strict=True)])
        if not self.settings.raw:
            mean[..., 1], mean[..., 2] = mean[..., :4].max(-1), mean[..., :4].min(-1)
            mean[..., 4:] = np.maximum(mean[..., 4:], 0)
        return mean

    def quantiles(self, levels: float | Sequence[float] | np.ndarray = QUANTILES, column: str = "close") -> np.ndarray:
        """[series, horizon, levels]. By Weibull's rule, under which a band covers what it claims with few paths."""
        if column not in COLUMNS:
            raise OptionError(f"column must be one of {', '.join(COLUMNS)}, not {column!r}")
        levels = quantile_levels(levels)
        ordered = np.sort(self.paths[..., COLUMNS.index(column)].swapaxes(1, 2))
        # As np.quantile(method="weibull"), which alone would take as long as a stream's whole update.
        last = ordered.shape[-1] - 1
        ranks = np.minimum(np.maximum(levels * (last + 2) - 1, 0), last)
        below = ranks.astype(np.intp)
        low, high = ordered[..., below], ordered[..., np.minimum(below + 1, last)]
        values = low + (high - low) * (ranks - below)
        return self.correction(self, levels, values) if self.correction and column == "close" else values

    @property
    def prob_up(self) -> np.ndarray:
        """[series, horizon]: the share of paths that close above the last close."""
        return (self.paths[..., CLOSE] > self.last_close[:, None, None]).mean(1)

    @property
    def expected_return(self) -> np.ndarray:
        """[series, horizon]: the mean close's gain on the last close, as a fraction of that one's size."""
        return (self.mean[..., CLOSE] - self.last_close[:, None]) / self._sizes[:, None]

    @property
    def volatility(self) -> np.ndarray:
        """[series]: realised volatility over the horizon, the root of a path's summed squared log returns, averaged.

        Where a price is not positive, returns are changes as fractions of the last close's size.
        """
        start = np.broadcast_to(self.last_close[:, None, None], (*self.paths.shape[:2], 1))
        closes = np.concatenate([start, self.paths[..., CLOSE]], axis=2)
        positive = (closes > 0).all((1, 2))
        closes[positive] = np.log(closes[positive])
        closes[~positive] /= self._sizes[~positive, None, None]
        return np.sqrt(np.square(np.diff(closes)).sum(2)).mean(1)

    @property
    def _sizes(self) -> np.ndarray:
        return np.where(self.last_close == 0, np.nan, np.abs(self.last_close))

    @cached_property
    def _warnings(self) -> list[str]:
        return [_warning(origin) for origin in self.inputs]

    @property
    def reliable(self) -> np.ndarray:
        """bool [series]: False where the model could not see the history properly. `health` says why."""
        return np.array([not warning for warning in self._warnings])

    @property
    def clipped(self) -> np.ndarray:
        """bool [series]: whether a price of the last bar is beyond what the model can see."""
        return np.array([clipped(origin.history.values[-1:], origin.stats)[0, :4].any() for origin in self.inputs])

    @property
    def stats_age(self) -> np.ndarray:
        """int [series]: bars since the normalisation's statistics were taken; above 0 only in a stream."""
        return np.array([origin.stats_age for origin in self.inputs])

    @property
    def notes(self) -> list[str]:
        """What a reader of this forecast should know, a line each."""
        notes = self.label.notes
        if self.dropped_rows:
            notes.append(f"dropped {plural(self.dropped_rows, 'row')} without prices")
        notes += [f"left out {symbol}" for symbol in self.left_out]
        names = ["" if symbol is None else f"{symbol}: " for symbol in self.symbols]
        notes += [
            f"{name}unreliable: {warning}" for name, warning in zip(names, self._warnings, strict=True) if warning
        ]
        return notes + [name + done for name, done in zip(names, map(_cleaning, self.inputs), strict=True) if done]

    @cached_property
    def health(self) -> "pd.DataFrame":
        """A row for each symbol, those left out too: its status, and what was cleaned or clipped."""
        import pandas as pd

        from kronos_rt.io.readers.table import timestamps

        rows = [
            {
                "status": "unreliable" if warning else "ok",
                "bars": len(origin.history.instants),
                **origin.history.changes._asdict(),
                "clipped_bars": int(clipped(origin.history.values, origin.stats)[:, :4].any(1).sum()),
                "stats_age": origin.stats_age,
                "reason": "; ".join(filter(None, [warning, _cleaning(origin)])),
            }
            for origin, warning in zip(self.inputs, self._warnings, strict=True)
        ]
        nothing = {"status": "left out", "bars": 0, **Changes()._asdict(), "clipped_bars": 0, "stats_age": 0}
        frame = pd.DataFrame(rows + [nothing | {"reason": symbol.reason} for symbol in self.left_out])
        never = np.iinfo(np.int64).min
        last = [origin.history.instants[-1] for origin in self.inputs]
        last += [never if symbol.last_instant is None else symbol.last_instant for symbol in self.left_out]
        frame.insert(0, "symbol", self.symbols + [symbol.symbol for symbol in self.left_out])
        frame.insert(3, "last_timestamp", timestamps(np.array(last, np.int64), self.inputs[0].zone))
        return frame.assign(**self.label.fields)

    def to_frame(self, quantiles: float | Sequence[float] = QUANTILES) -> "pd.DataFrame":
        """A row for each symbol and timestamp: the mean bar, quantiles of close, and the odds and size of a rise."""
        columns = dict(zip(COLUMNS, np.moveaxis(self.mean, -1, 0), strict=True)) | self.close_quantiles(quantiles)
        return self._frame(self.instants, columns | {"prob_up": self.prob_up, "expected_return": self.expected_return})

    def summary(self, quantiles: float | Sequence[float] = QUANTILES) -> "pd.DataFrame":
        """A row for each symbol, at the end of the horizon."""
        steps = {"close": self.mean[..., CLOSE], **self.close_quantiles(quantiles)}
        steps |= {"prob_up": self.prob_up, "expected_return": self.expected_return}
        columns = {"last_close": self.last_close, **{name: values[:, -1] for name, values in steps.items()}}
        return self._frame(self.instants[:, -1], columns | {"volatility": self.volatility})

    def paths_frame(self) -> "pd.DataFrame":
        """A row for each symbol, path and timestamp."""
        shape = self.paths.shape[:3]
        columns = {"path": np.broadcast_to(np.arange(shape[1])[:, None], shape)}
        columns |= dict(zip(COLUMNS, np.moveaxis(self.paths, -1, 0), strict=True))
        return self._frame(np.broadcast_to(self.instants[:, None], shape), columns)

    def save(self, path: str | os.PathLike[str], quantiles: float | Sequence[float] = QUANTILES) -> None:
        """Write `to_frame()` as CSV, Parquet or JSON, by the extension."""
        from kronos_rt.io.writers import save_table

        save_table(self.to_frame(quantiles), path)

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        symbol: str | Sequence[str] | None = None,
        history: int | None = None,
        paths: int = 8,
    ) -> "Figure":
        """Draw the last `history` bars, the bands and some paths, and save the picture if a path is given.

        `symbol` chooses one or several; by default, the first four are drawn.
        """
        from kronos_rt.forecast.plot import plot_forecast

        return plot_forecast(self, path, symbol, history, paths)

    def close_quantiles(self, quantiles: float | Sequence[float]) -> dict[str, np.ndarray]:
        names = [f"close_q{100 * level:.10g}" for level in quantile_levels(quantiles)]
        return dict(zip(names, np.moveaxis(self.quantiles(quantiles), -1, 0), strict=True))

    def _frame(self, instants: np.ndarray, columns: dict[str, np.ndarray]) -> "pd.DataFrame":
        import pandas as pd

        from kronos_rt.io.readers.table import labels, timestamps

        series = np.repeat(np.arange(len(instants)), instants[0].size)
        data: dict[str, Any] = {} if self.inputs[0].symbol is None else {"symbol": labels(self.symbols, series)}
        data["timestamp"] = timestamps(instants.ravel(), self.inputs[0].zone)
        data |= {name: values.flatten() for name, values in columns.items()}
        data["status"] = labels(["unreliable" if warning else "ok" for warning in self._warnings], series)
        data |= {name: labels([text] * len(instants), series) for name, text in self.label.fields.items()}
        return pd.DataFrame(data, copy=False)


def _warning(origin: ForecastInput) -> str:
    """Why the forecast can't be trusted, if it can't."""
    if origin.warning:
        return origin.warning
    if origin.is_clipped:
        return "the last close is more than 5 deviations from the history's mean, beyond what the model can see"
    if origin.history.changes.repaired_bars > _MOST_REPAIRS * len(origin.history.instants):
        return "many bars open or close outside their high and low, so the columns may be on different bases"
    return ""


def _cleaning(origin: ForecastInput) -> str:
    """What was done to the history, in words."""
    changes = origin.history.changes
    done = [
        phrase.format(plural(count, noun))
        for count, phrase, noun in (
            (changes.bad_bars, "dropped {} (zero prices or isolated ticks)", "bad bar"),
            (changes.halted_bars, "dropped {} (flat, with no volume)", "halted bar"),
            (changes.repaired_bars, "repaired the high or low of {}", "bar"),
            (changes.filled_volumes, "filled {} with the median", "missing volume"),
            (changes.adjustments, "adjusted earlier prices for {} (splits or dividends)", "corporate action"),
        )
        if count
    ]
    if changes.jump:
        start = format_instant(origin.history.instants[0], origin.zone)
        done.append(f"the history starts at {start}, after an opening jump of {changes.jump:+.0%}")
    return "; ".join(done)
