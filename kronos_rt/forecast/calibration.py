"""Split-conformal corrections to a forecast's quantiles of close, for each step ahead. NumPy only.

A forecast's miss is its distance from the paths' median, in units of its spread. Past misses, ranked, say how many
spreads wide a band must be to cover what it claims. Bands stay centred on the median, so that the trend of the
calibration's period is not carried into later forecasts.
"""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from kronos_rt.data.clock import DAY, HOUR, MINUTE, SECOND
from kronos_rt.data.series import CLOSE
from kronos_rt.engine.core import Engine
from kronos_rt.engine.job import Sampling
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.result import Correction, Forecast
from kronos_rt.forecast.settings import Settings
from kronos_rt.io.files import atomic, user_path
from kronos_rt.io.versioned import StoredFormat

FORMAT = "kronos-rt calibration"
# The stored widths hold only for `_spread` as it is, so a change there is a new version.
# Version 2 records whether the paths were independent. Those of version 1 were, which makes the median noisier, so its
# bands are a few percent wider than stratified paths need. It is accepted for both kinds.
_STORED = StoredFormat(2, OptionError)
MIN_WINDOWS = 20
_COVERAGES = np.r_[0:990:5, 990:1000]  # in thousandths: the bands whose widths are stored
_DECAY = 0.94  # RiskMetrics' weight on the variance of the bar before
_SAME_SIZE = 1.15  # months differ by less
_SAME_LOOKBACK = 1.5  # a stream or a shorter horizon has a default lookback of its own


def ewma_volatility(steps: np.ndarray) -> float:
    """The size of the next step, from past ones with exponentially falling weights."""
    weights = _DECAY ** np.arange(min(len(steps), 256))
    return float(np.sqrt(weights @ np.square(steps[::-1][: len(weights)]) / weights.sum()))


def _spread(forecast: Forecast) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The median and the spread [series, horizon], and which series [series] have them in logarithms.

    The spread is the mean of the paths' own and of recent volatility's. The second keeps it above zero where the
    paths agree, and follows a change of regime that the model is slow to see.
    """
    closes = np.sort(forecast.paths[..., CLOSE], axis=1)
    series, samples, horizon = closes.shape
    logged, recent = np.empty(series, bool), np.empty((series, 1))
    for i, one in enumerate(forecast.inputs):
        history = one.history.values[:, CLOSE]
        logged[i] = history.min() > 0 and closes[i, 0].min() > 0
        if logged[i]:
            history, closes[i] = np.log(history), np.log(closes[i])
        recent[i] = ewma_volatility(history[1:] - history[:-1])
    median = (closes[:, (samples - 1) // 2] + closes[:, samples // 2]) / 2
    own = np.abs(closes - median[:, None]).mean(1) * np.sqrt(np.pi / 2)
    return median, (own + recent * np.sqrt(np.arange(1, horizon + 1))) / 2, logged


def misses(forecast: Forecast, actual: np.ndarray) -> np.ndarray:
    """How many spreads each actual close [series, horizon] lies from the median; NaN where either is lacking."""
    median, spread, logged = _spread(forecast)
    actual = actual.copy()
    actual[logged] = np.log(np.maximum(actual[logged], np.finfo(float).tiny))
    return np.abs(actual - median) / np.where(spread > 0, spread, np.nan)


def conformal_widths(scores: np.ndarray, thousandths: np.ndarray) -> np.ndarray:
    """For n misses at each step [n, horizon] and each coverage c, the ceil((n + 1) c)-th smallest: [horizon, c]."""
    ranks = -(-(len(scores) + 1) * thousandths // 1000)
    return np.insert(np.sort(scores, axis=0), 0, 0, axis=0)[ranks].T


def describe_size(size: int) -> str:
    """Return a bar size in nanoseconds as text, such as "5m"."""
    for unit, name in ((DAY, "d"), (HOUR, "h"), (MINUTE, "m")):
        if size >= unit:
            return f"{size / unit:g}{name}"
    return f"{size / SECOND:g}s"


def same_size(one: int, other: int) -> bool:
    """Return whether two bar sizes are the same, allowing for months of different lengths."""
    return max(one, other) <= _SAME_SIZE * min(one, other)


def _conditions(settings: Settings) -> dict[str, Any]:
    """Return the settings that shape the paths. One with no effect, such as top_p beside top_k, is at its default."""
    sampling = settings.sampling
    if sampling.temperature == 0 or sampling.top_k:
        sampling = Sampling(sampling.temperature, sampling.top_k if sampling.temperature else 0)
    return {**vars(sampling), "samples": settings.samples, "raw": settings.raw, "independent": settings.independent}


@dataclass(frozen=True, eq=False)
class Calibration:
    """Made by `kronos-rt evaluate --save-calibration`, for one model, bar size and way of sampling."""

    model: str
    fingerprint: str
    bar_size: int  # nanoseconds
    lookback: int
    sampling: dict[str, Any]
    windows: int
    until: int  # the instant of the last outcome that it learnt from
    coverages: np.ndarray = field(repr=False)  # int [n], increasing from 0, in thousandths
    widths: np.ndarray = field(repr=False)  # [horizon, n]: half of each band, in spreads

    @classmethod
    def fit(cls, scores: np.ndarray, engine: Engine, settings: Settings, bar_size: int, until: int) -> "Calibration":
        """Make a calibration from forecasts of dates that the model was not trained on.

        Args:
            scores: the forecasts' `misses`, [windows, horizon].
            engine: the engine that made the forecasts.
            settings: their settings.
            bar_size: their bar size in nanoseconds.
            until: the instant of the last outcome.

        Raises:
            DataError: if there are too few forecasts.
        """
        scores = scores[np.isfinite(scores).all(1)]
        count = len(scores)
        if count < MIN_WINDOWS:
            raise DataError(f"a calibration needs at least {MIN_WINDOWS} scored forecasts, and there are {count}")
        coverages = _COVERAGES[_COVERAGES * (count + 1) <= 1000 * count]
        identity = engine.name, engine.model.fingerprint, int(bar_size), settings.lookback, _conditions(settings)
        return cls(*identity, count, int(until), coverages, conformal_widths(scores, coverages))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        """Read the calibration at `path`. Raises OptionError if it is unreadable, damaged or too new."""
        try:
            return cls.from_json(user_path(path).read_bytes(), os.fspath(path))
        except OSError as error:
            raise OptionError(f"can't read the calibration {os.fspath(path)}: {error.strerror}") from None

    @classmethod
    def from_json(cls, text: str | bytes, name: str) -> "Calibration":
        """Parse what `to_json` wrote. Raises OptionError, which calls it `name`, if it is damaged or too new."""
        try:
            stored = json.loads(text)
            if stored["format"] == FORMAT:
                _STORED.check(stored, name)
            arrays: dict[str, Any] = {
                "coverages": np.array(stored["coverages"], int),
                "widths": np.array(stored["widths"], float),
            }
            calibration = cls(**{item.name: stored[item.name] for item in fields(cls)} | arrays)
            if stored["format"] == FORMAT and calibration._is_sound():
                return calibration
        except OptionError:
            raise
        except (ValueError, TypeError, KeyError, IndexError, OverflowError, RecursionError):
            pass
        raise OptionError(f"{name} is damaged, or is not a calibration: `kronos-rt evaluate` saves one")

    def _is_sound(self) -> bool:
        counts = self.bar_size, self.lookback, self.windows
        return bool(
            all(isinstance(count, int) and count > 0 for count in counts)
            and isinstance(self.until, int)
            and isinstance(self.sampling, dict)
            and self.widths.shape == (len(self.widths), len(self.coverages))
            and (np.diff(self.coverages, prepend=-1) > 0).all()
            and np.isfinite(self.widths).all()
            and (np.diff(self.widths, prepend=0) >= 0).all()
        )

    def to_json(self) -> str:
        """Return the text of the stored format."""
        stored = {"format": FORMAT, **_STORED.stamp(vars(self))}
        return json.dumps(stored, default=np.ndarray.tolist) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the calibration to `path` atomically."""
        with atomic(path) as staged:
            staged.write_text(self.to_json(), encoding="utf-8")

    def check(self, engine: Engine, settings: Settings, bar_sizes: Iterable[int]) -> None:
        """Raise OptionError unless the model, the settings and the bar sizes are those that were calibrated."""
        if self.fingerprint != engine.model.fingerprint:
            raise OptionError(f"the calibration was made for another model: {self.model}, not these weights")
        for size in bar_sizes:
            if not same_size(size, self.bar_size):
                sizes = describe_size(self.bar_size), describe_size(size)
                raise OptionError("the calibration was made for another bar size: {}, not {}".format(*sizes))
        for name, value in _conditions(settings).items():
            if name == "independent" and name not in self.sampling:  # It was made as version 1.
                continue
            if (made := self.sampling.get(name)) != value:
                raise OptionError(
                    f"the calibration was made for another sampling setting: `{name}` {made}, not {value}"
                )
        if settings.horizon > len(self.widths):
            raise OptionError(f"the calibration reaches `horizon` {len(self.widths)}, not {settings.horizon}")
        if not 1 / _SAME_LOOKBACK <= settings.lookback / self.lookback <= _SAME_LOOKBACK:
            raise OptionError(f"the calibration was made for `lookback` {self.lookback}, not {settings.lookback}")

    def correct(self, forecast: Forecast, levels: np.ndarray, _: np.ndarray) -> np.ndarray:
        """Return a forecast's calibrated quantiles of close at `levels`, [series, horizon, levels].

        A band between two stored ones takes the wider. Raises OptionError for a level beyond the widest.
        """
        bands = self.coverages.searchsorted(1000 * np.abs(2 * levels - 1) - 1e-6)
        if (bands == len(self.coverages)).any():
            tail = (1000 - self.coverages[-1]) / 2000
            raise OptionError(
                f"a calibration on {self.windows:,} forecasts gives `quantiles` from {tail:g} to {1 - tail:g} only"
            )
        median, spread, logged = _spread(forecast)
        reach = np.sign(levels - 0.5) * self.widths[: median.shape[1], bands]
        values = median[..., None] + spread[..., None] * reach
        values[logged] = np.exp(values[logged])
        return values


def open_calibration(source: str | os.PathLike[str] | Calibration) -> Calibration:
    """Return the calibration that `source` is or names. Raises OptionError if it is neither."""
    if not isinstance(source, str | os.PathLike | Calibration):
        raise OptionError(f"calibration must be a file or a Calibration, not {type(source).__name__}")
    return source if isinstance(source, Calibration) else Calibration.load(source)


def checked_correction(
    source: str | os.PathLike[str] | Calibration | None, engine: Engine, settings: Settings, *bar_sizes: int
) -> Correction | None:
    """Return the `Forecast.correction` of `source`, if given. Raises OptionError as `Calibration.check` does."""
    if source is None:
        return None
    calibration = open_calibration(source)
    calibration.check(engine, settings, bar_sizes)
    return calibration.correct
