"""A forecast: sampled paths, and what follows from them. Frames are built only when asked for."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from kronos_rt.data.clock import format_instant, to_wall
from kronos_rt.data.messages import plural
from kronos_rt.data.scaling import clipped
from kronos_rt.data.series import CLOSE, COLUMNS, HIGH, LOW
from kronos_rt.errors import OptionError
from kronos_rt.forecast import estimates
from kronos_rt.forecast.health import describe_cleaning, health_frame, status_of, warning_of
from kronos_rt.forecast.inputs import ForecastInput, LeftOut
from kronos_rt.forecast.risk import DEFAULT_LEVEL, Position, expected_shortfall, touch_chances
from kronos_rt.forecast.sampling import first_uniforms
from kronos_rt.forecast.sampling_notes import level_note, log_once, ranking_note
from kronos_rt.forecast.settings import Settings
from kronos_rt.model.label import ModelLabel

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

QUANTILES = (0.1, 0.5, 0.9)
_PLOTTED_LEVELS = np.array([0.1, 0.25, 0.5, 0.75, 0.9])
_NOTES_IN_REPR = 10
_FEWEST_RANKED = 10  # With fewer symbols, the noise in their ranking can't be estimated.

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


def _quantile_columns(prefix: str, levels: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
    """Return quantiles [..., levels] under their column names, such as `close_q10`."""
    return {f"{prefix}_q{100 * level:.10g}": values[..., i] for i, level in enumerate(levels)}


class UnknownSymbolError(OptionError, KeyError):
    """A symbol that is not in a forecast."""

    __str__ = OptionError.__str__  # A KeyError would put its message in quotes.


@dataclass(eq=False, repr=False)
class Forecast:
    """The sampled paths of one series or many, and the figures that follow from them.

    The first dimension of every array is the series, in the order of `symbols`.

    Attributes:
        paths: float64 [series, samples, horizon, 6]: open, high, low, close, volume and amount.
        left_out: the symbols that could not be forecast, each with its reason.
    """

    paths: np.ndarray
    inputs: Sequence[ForecastInput]
    label: ModelLabel
    settings: Settings
    left_out: Sequence[LeftOut] = ()
    reading_notes: Sequence[str] = ()  # what the reader guessed or dropped
    correction: Correction | None = None
    # A note for each figure that was asked for so far, and is NaN because it needs more paths.
    level_notes: list[str] = field(default_factory=list, init=False)

    def __repr__(self) -> str:
        series, samples, horizon, _ = self.paths.shape
        head = f"Forecast by {self.model}: {series} series, {samples} paths, {horizon} bars"
        return "\n  ".join([head, *self._first_notes()])

    def _repr_html_(self) -> str:
        from kronos_rt.forecast.display import as_html

        return as_html(*self.overview(), self._first_notes())

    def _first_notes(self) -> list[str]:
        notes = self.notes
        if len(notes) > _NOTES_IN_REPR:
            notes[_NOTES_IN_REPR:] = [f"and {len(notes) - _NOTES_IN_REPR} more in `notes`"]
        return notes

    def __getitem__(self, symbol: str | None) -> "Forecast":
        """Return one symbol's forecast, whose arrays keep their first dimension.

        Raises:
            UnknownSymbolError: if the symbol is absent or was left out. It is a KeyError and an OptionError.
        """
        if symbol not in self:
            reasons = [f": {one.reason}" for one in self.left_out if one.symbol == symbol]
            raise UnknownSymbolError(f"symbol {symbol!r} is not in this forecast{''.join(reasons)}")
        i = self.symbols.index(symbol)
        return replace(self, paths=self.paths[i : i + 1], inputs=[self.inputs[i]], left_out=())

    def __iter__(self) -> Iterator[str | None]:
        """Iterate over the symbols."""
        return iter(self.symbols)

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
        """Return quantiles of the paths, placed so that a band from few paths covers what it claims.

        Args:
            levels: one level from 0 to 1, or several.
            column: open, high, low, close, volume or amount.

        Returns:
            float64 [series, horizon, levels]. A level that needs more paths is NaN, and gets a note.

        Raises:
            OptionError: if a level is out of range, or the column is unknown.
        """
        if column not in COLUMNS:
            raise OptionError(f"column must be one of {', '.join(COLUMNS)}, not {column!r}")
        levels = quantile_levels(levels)
        if not (self.correction and column == "close"):
            self._note_unsupported(levels)
        return self._quantiles(levels, COLUMNS.index(column))

    def _quantiles(self, levels: np.ndarray, column: int) -> np.ndarray:
        values = self._path_quantiles(self.paths[..., column].swapaxes(1, 2), levels)
        return self.correction(self, levels, values) if self.correction and column == CLOSE else values

    def _path_quantiles(self, values: np.ndarray, levels: np.ndarray, first_step: int = 0) -> np.ndarray:
        """Return `estimates.quantiles`, with NaN at the levels that need more paths."""
        quantiles = estimates.quantiles(values, levels, self.settings.independent, first_step)
        return np.where(self.supports(levels), quantiles, np.nan)

    def supports(self, levels: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return whether there are enough paths for a quantile at each of `levels`. Greedy paths support any."""
        is_greedy, paths = self.settings.sampling.is_greedy, self.paths.shape[1]
        return np.array([is_greedy or estimates.fewest_paths(level) <= paths for level in map(float, levels)], bool)

    def _note_unsupported(self, levels: np.ndarray, subject: str | None = None) -> None:
        """Note and log how many paths the unsupported `levels` need. `subject` names the figure that is NaN."""
        if lacking := levels[~self.supports(levels)].tolist():
            note = level_note(self.paths.shape[1], lacking, subject)
            log_once(note, self.settings)
            if note not in self.level_notes:
                self.level_notes.append(note)

    @property
    def prob_up(self) -> np.ndarray:
        """[series, horizon]: the share of paths that close above the last close."""
        return (self.paths[..., CLOSE] > self.last_close[:, None, None]).mean(1)

    @property
    def expected_return(self) -> np.ndarray:
        """[series, horizon]: the mean close's gain on the last close, as a fraction of that one's size."""
        return (self.mean[..., CLOSE] - self.last_close[:, None]) / self._sizes[:, None]

    @cached_property
    def standard_error(self) -> np.ndarray:
        """[series, horizon]: the sampling error of `expected_return`, which is about its deviation between seeds.

        It is 0 for greedy paths. It is NaN for fewer than 4 paths, or 2 if they are independent.
        """
        closes = self.paths[..., CLOSE].swapaxes(1, 2)
        if self.settings.sampling.is_greedy:
            error = np.zeros(closes.shape[:2])
        elif self.settings.independent:
            error = estimates.independent_error(closes)
        else:
            error = estimates.stratified_error(closes, first_uniforms(self.inputs, self.settings))
        return error / self._sizes[:, None]

    @property
    def rank_stability(self) -> float:
        """The rank correlation to expect between the symbols' last expected returns and those of another seed.

        Only reliable symbols count. It is NaN for fewer than 10 of them, or without a `standard_error`.
        """
        return self._ranking_noise.stability if self._ranking_noise else math.nan

    @cached_property
    def _ranking_noise(self) -> estimates.RankingNoise | None:
        ranked = self.reliable & (self.last_close != 0)
        if ranked.sum() < _FEWEST_RANKED:
            return None
        return estimates.ranking_noise(self.expected_return[ranked, -1], self.standard_error[ranked, -1])

    def crps(self, actual: np.ndarray) -> np.ndarray:
        """Return the CRPS [series, horizon] of the closes against the `actual` ones of that shape. Lower is better.

        The usual estimators assume independent paths. This one allows for stratified paths too.
        """
        return estimates.crps(self.paths[..., CLOSE].swapaxes(1, 2), np.asarray(actual), self.settings.independent)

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
        return self.warning_notes + self.cleaning_notes

    @property
    def warning_notes(self) -> list[str]:
        """The first part of `notes`: all but what was cleaned."""
        notes = self.label.notes
        if self.reading_notes:
            notes.append("; ".join(self.reading_notes))
        if self._ranking_noise and (ranking := ranking_note(self.paths.shape[1], self._ranking_noise)):
            notes.append(ranking)
        notes += self.level_notes
        notes += [f"left out {symbol}" for symbol in self.left_out]
        return notes + self._by_symbol([warning and f"unreliable: {warning}" for warning in self._warnings])

    @property
    def cleaning_notes(self) -> list[str]:
        """The rest of `notes`: a line for each symbol whose history was changed."""
        return self._by_symbol([describe_cleaning(one) for one in self.inputs])

    def _by_symbol(self, texts: list[str]) -> list[str]:
        """Return each series' text that is not empty, after its symbol if it has one."""
        named = zip(self.symbols, texts, strict=True)
        return [text if symbol is None else f"{symbol}: {text}" for symbol, text in named if text]

    @cached_property
    def health(self) -> "pd.DataFrame":
        """A row for each symbol, those left out too: its status, and what was cleaned or clipped."""
        return health_frame(self.inputs, self.left_out).assign(**self.label.fields)

    def to_frame(self, quantiles: float | Sequence[float] = QUANTILES) -> "pd.DataFrame":
        """A row for each symbol and timestamp: the mean bar, quantiles of close, and the odds and size of a rise."""
        columns = dict(zip(COLUMNS, np.moveaxis(self.mean, -1, 0), strict=True)) | self.close_quantiles(quantiles)
        return self._frame(self.instants, columns | self._outlook_columns())

    def _outlook_columns(self) -> dict[str, np.ndarray]:
        return {"prob_up": self.prob_up, "expected_return": self.expected_return, "standard_error": self.standard_error}

    def summary(self, quantiles: float | Sequence[float] = QUANTILES) -> "pd.DataFrame":
        """A row for each symbol, at the end of the horizon."""
        steps = {"close": self.mean[..., CLOSE], **self.close_quantiles(quantiles), **self._outlook_columns()}
        columns = {"last_close": self.last_close, **{name: values[:, -1] for name, values in steps.items()}}
        return self._frame(self.instants[:, -1], columns | {"volatility": self.volatility})

    def risk(
        self,
        stop: float | None = None,
        target: float | None = None,
        level: float = DEFAULT_LEVEL,
        quantiles: float | Sequence[float] = QUANTILES,
    ) -> "pd.DataFrame":
        """Return a row for each symbol with the risk of a position that is opened at the last close.

        The figures come from the paths alone, so a calibration does not change them. The paths of different symbols are
        independent, so the rows don't add up to a portfolio's risk.

        Args:
            stop: a move from the last close, such as -0.05 for a fall of 5%. A positive one makes the position short.
            target: a move to the other side. A negative one makes the position short.
            level: the confidence of the value at risk and the expected shortfall.
            quantiles: the levels for the horizon's highest and lowest price.

        Returns:
            A frame of `side`; `prob_stop`, `prob_target`, `prob_stop_first` and `prob_target_first`, as far as a stop
            and a target are given; `value_at_risk` and `expected_shortfall`, the loss at the end of the horizon with
            no stop, as a fraction of the last close; and columns such as `highest_q90` and `lowest_q10`. A figure
            that needs more paths is NaN, and gets a note.

        Raises:
            OptionError: if an argument is out of range, or `stop` and `target` have the same sign.
        """
        position, levels = Position(stop, target, level), quantile_levels(quantiles)
        tail, last_step = np.array([level]), self.paths.shape[2] - 1
        self._note_unsupported(tail, f"the value at risk at {100 * level:.10g}%")
        self._note_unsupported(levels)

        def at_end(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
            return self._path_quantiles(values[:, None], levels, last_step)[:, 0]

        returns = (self.paths[:, :, -1, CLOSE] - self.last_close[:, None]) / self._sizes[:, None]
        losses = returns if position.is_short else -returns
        value_at_risk = at_end(losses, tail)[:, 0]
        columns = {
            "last_close": self.last_close,
            "side": np.full(len(self.inputs), "short" if position.is_short else "long"),
            **touch_chances(self.paths, self.last_close, position),
            "value_at_risk": value_at_risk,
            # With few paths, the quantile may lie beyond the mean of the paths in its tail.
            "expected_shortfall": np.maximum(expected_shortfall(losses, level), value_at_risk),
            **_quantile_columns("highest", levels, at_end(self.paths[..., HIGH].max(2), levels)),
            **_quantile_columns("lowest", levels, at_end(self.paths[..., LOW].min(2), levels)),
        }
        return self._frame(self.instants[:, -1], columns)

    def overview(
        self, quantiles: float | Sequence[float] = QUANTILES, summary: bool = False
    ) -> tuple[list[str], "pd.DataFrame"]:
        """Return what a terminal or a notebook shows: the lines of a heading, and a frame of the columns that matter.

        Args:
            quantiles: the levels for the close.
            summary: give a row for the symbol even if there is only one, which is otherwise shown step by step.
        """
        first = self.inputs[0]
        series, samples, horizon, _ = self.paths.shape
        heading = [f"{self.label.title}: {plural(samples, 'path')} of {plural(horizon, 'bar')}"]
        if first.zone:
            heading[0] += f", times in {first.zone}"
        hidden = list(self.label.fields)  # The heading already says what these columns do.
        if self.reliable.all():
            hidden.append("status")
        if series > 1 or summary:
            return heading, self.summary(quantiles).drop(columns=hidden)

        last = format_instant(first.history.instants[-1], first.zone)[:19].removesuffix("T00:00:00").replace("T", " ")
        name = f"{first.symbol}: " if first.symbol else ""
        heading.append(
            f"{name}{len(first.history.instants)} bars to {last}, last close {first.last_close:.10g}; "
            f"volatility ahead {self.volatility[0]:.2%}"
        )
        frame = self.to_frame(quantiles)
        hidden += ["symbol", "amount"]
        if not frame["volume"].any():
            hidden.append("volume")
        return heading, frame.drop(columns=hidden, errors="ignore")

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
        bands = self._quantiles(_PLOTTED_LEVELS, CLOSE)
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
        if (error := self.standard_error[series, -1]) > 0:
            outlook += f" (standard error {error:.2%})"
        return outlook

    def close_quantiles(self, quantiles: float | Sequence[float]) -> dict[str, np.ndarray]:
        """Return the quantiles of close [series, horizon] under their column names, such as `close_q10`."""
        return _quantile_columns("close", quantile_levels(quantiles), self.quantiles(quantiles))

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
