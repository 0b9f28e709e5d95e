"""A forecast: sampled paths, and what follows from them. Frames are built only when asked for."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from kronos_rt.data.clock import to_wall
from kronos_rt.data.messages import plural
from kronos_rt.data.scaling import clipped
from kronos_rt.data.series import CLOSE, COLUMNS
from kronos_rt.errors import OptionError
from kronos_rt.forecast.health import describe_cleaning, health_frame, status_of, warning_of
from kronos_rt.forecast.inputs import ForecastInput, LeftOut
from kronos_rt.forecast.settings import Settings
from kronos_rt.model.label import ModelLabel

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

QUANTILES = (0.1, 0.5, 0.9)
_NOTES_IN_REPR = 10

# Takes a forecast, levels [n] and its quantiles of close at those levels [series, horizon, n], and returns better ones.
Correction = Callable[["Forecast", np.ndarray, np.ndarray], np.ndarray]


def quantile_levels(levels: float | Sequence[float] | np.ndarray) -> np.ndarray:
    """Return one quantile level or several as an array. Raises OptionError if one is not from 0 to 1."""
    try:
        checked = np.array(levels, np.float64, ndmin=1)
    except (TypeError, ValueError):
        checked = np.array([np.nan])
    if checked.ndim != 1 or not ((checked >= 0) & (checked <= 1)).all():
        raise OptionError(f"quantiles must be numbers from 0 to 1, not {levels!r}")
    return checked


@dataclass(eq=False, repr=False)
class Forecast:
    """The sampled paths of one series or many, and the figures that follow from them.

    The first dimension of every array is the series, in the order of `symbols`.
    """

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
        if len(notes) > _NOTES_IN_REPR:
            notes[_NOTES_IN_REPR:] = [f"and {len(notes) - _NOTES_IN_REPR} more in `notes`"]
        return "\n  ".join([head, *notes])

    @property
    def model(self) -> str:
        """The name of the model."""
        return self.label.name

    @property
    def symbols(self) -> list[str | None]:
        """The symbol of each series; None for bars that have no symbol column."""
        return [one.symbol for one in self.inputs]

    @property
    def instants(self) -> np.ndarray:
        """int64 [series, horizon]: nanoseconds since 1970, in UTC if the bars have a zone and else on their clock."""
        return np.array([one.future for one in self.inputs])

    @property
    def timestamps(self) -> np.ndarray:
        """datetime64 [series, horizon]: the same on the bars' wall clock."""
        return np.array([to_wall(one.future, one.zone) for one in self.inputs]).view("M8[ns]")

    @cached_property
    def last_close(self) -> np.ndarray:
        """[series]: the close that each forecast starts from."""
        return np.array([one.last_close for one in self.inputs])

    @cached_property
    def mean(self) -> np.ndarray:
        """[series, horizon, 6]: the mean bar."""
        first = self.paths[:, :1]
        # Averaging the differences from the first path keeps a flat series exactly flat.
        mean = np.array([path[0] + (paths - path).mean(0) for paths, path in zip(self.paths, first, strict=True)])
        if not self.settings.raw:  # rounding must not break a candle
            mean[..., 1], mean[..., 2] = mean[..., :4].max(-1), mean[..., :4].min(-1)
            mean[..., 4:] = np.maximum(mean[..., 4:], 0)
        return mean

    def quantiles(self, levels: float | Sequence[float] | np.ndarray = QUANTILES, column: str = "close") -> np.ndarray:
        """Return quantiles of the paths by Weibull's rule, under which a band from few paths covers what it claims.

        Args:
            levels: one level from 0 to 1, or several.
            column: open, high, low, close, volume or amount.

        Returns:
            float64 [series, horizon, levels].

        Raises:
            OptionError: if a level is out of range, or the column is unknown.
        """
        if column not in COLUMNS:
            raise OptionError(f"column must be one of {', '.join(COLUMNS)}, not {column!r}")
        levels = quantile_levels(levels)
        ordered = np.sort(self.paths[..., COLUMNS.index(column)].swapaxes(1, 2))
        # This equals np.quantile(method="weibull"), which would take as long as a stream's whole update.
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
        return [warning_of(one) for one in self.inputs]

    @property
    def reliable(self) -> np.ndarray:
        """bool [series]: False where the model could not see the history properly. `health` says why."""
        return np.array([not warning for warning in self._warnings])

    @property
    def clipped(self) -> np.ndarray:
        """bool [series]: whether a price of the last bar is beyond what the model can see."""
        return np.array([clipped(one.history.values[-1:], one.stats)[0, :4].any() for one in self.inputs])

    @property
    def stats_age(self) -> np.ndarray:
        """int [series]: bars since the normalisation's statistics were taken; above 0 only in a stream."""
        return np.array([one.stats_age for one in self.inputs])

    @property
    def missing_bars(self) -> np.ndarray:
        """int [series]: in a stream, the bars that the timetable has among the last 32, and that never came."""
        return np.array([one.missing_bars for one in self.inputs])

    @property
    def notes(self) -> list[str]:
        """What a reader of this forecast should know, a line each."""
        notes = self.label.notes
        if self.dropped_rows:
            notes.append(f"dropped {plural(self.dropped_rows, 'row')} without prices")
        notes += [f"left out {symbol}" for symbol in self.left_out]
        prefixes = ["" if symbol is None else f"{symbol}: " for symbol in self.symbols]
        for prefix, warning in zip(prefixes, self._warnings, strict=True):
            if warning:
                notes.append(f"{prefix}unreliable: {warning}")
        for prefix, one in zip(prefixes, self.inputs, strict=True):
            if cleaning := describe_cleaning(one):
                notes.append(prefix + cleaning)
        return notes

    @cached_property
    def health(self) -> "pd.DataFrame":
        """A row for each symbol, those left out too: its status, and what was cleaned or clipped."""
        return health_frame(self.inputs, self.left_out).assign(**self.label.fields)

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
        """Draw the last bars of history, the bands and some paths.

        Args:
            path: a .png, .svg or .pdf file to save the picture in.
            symbol: the symbol or symbols to draw; by default, the first four.
            history: the number of past bars to draw.
            paths: the number of sampled paths to draw.

        Returns:
            A matplotlib figure.

        Raises:
            OptionError: if a symbol is not in the forecast, or the file can't be written.
        """
        from kronos_rt.forecast.plot import ForecastPanel, choose_series, plot_forecast

        chosen = choose_series(self.symbols, symbol)
        bands = self.quantiles([0.1, 0.25, 0.5, 0.75, 0.9])
        panels = [ForecastPanel(self.inputs[i], self.paths[i], bands[i], self._outlook(i)) for i in chosen]
        caption = f"Model: {self.label.title}, {plural(self.paths.shape[1], 'path')}"
        if symbol is None and len(chosen) < len(self.inputs):
            caption += f"; the first {len(chosen)} of {len(self.inputs)} symbols"
        return plot_forecast(panels, caption, path, history, paths)

    def _outlook(self, series: int) -> str | None:
        """Return a series' figures at the end of the horizon in words, or None if they are unreliable."""
        if not self.reliable[series]:
            return None
        outlook = f"chance of a rise {self.prob_up[series, -1]:.0%}"
        if np.isfinite(gain := self.expected_return[series, -1]):
            outlook += f", expected return {gain:+.2%}"
        return outlook

    def close_quantiles(self, quantiles: float | Sequence[float]) -> dict[str, np.ndarray]:
        """Return the quantiles of close [series, horizon] under their column names, such as `close_q10`."""
        names = [f"close_q{100 * level:.10g}" for level in quantile_levels(quantiles)]
        return dict(zip(names, np.moveaxis(self.quantiles(quantiles), -1, 0), strict=True))

    def _frame(self, instants: np.ndarray, columns: dict[str, np.ndarray]) -> "pd.DataFrame":
        import pandas as pd

        from kronos_rt.io.readers.table import labels, timestamps

        series = np.repeat(np.arange(len(instants)), instants[0].size)
        data: dict[str, Any] = {} if self.inputs[0].symbol is None else {"symbol": labels(self.symbols, series)}
        data["timestamp"] = timestamps(instants.ravel(), self.inputs[0].zone)
        data |= {name: values.flatten() for name, values in columns.items()}
        data["status"] = labels([status_of(warning) for warning in self._warnings], series)
        data |= {name: labels([text] * len(instants), series) for name, text in self.label.fields.items()}
        return pd.DataFrame(data, copy=False)
