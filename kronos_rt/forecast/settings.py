"""A forecast's options: their names, defaults and ranges, and the limits on its size."""

import logging
import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple, TypedDict, Unpack

from kronos_rt.data.checks import reject_unknown, whole_number
from kronos_rt.data.compiled import jitable
from kronos_rt.data.series import MIN_BARS
from kronos_rt.engine.core import Engine
from kronos_rt.engine.job import Sampling
from kronos_rt.errors import OptionError

log = logging.getLogger("kronos_rt")

DEFAULT_HORIZON = 24
DEFAULT_STREAM_HORIZON = 1
_STREAM_MARGIN = 64
MAX_SAMPLES = 100_000
MAX_BARS = 20_000_000  # series x samples x horizon, which `Forecast.paths` holds in 960 MB


class SamplingOptions(TypedDict, total=False):
    """The options that forecasts, streams and studies all take. None stands for the default.

    Attributes:
        samples: the number of paths for each symbol; 32 by default.
        lookback: the number of bars of history. By default it is what the horizon leaves of the model's context, and
            less for a series whose recent prices the model would see badly in so long a window.
        temperature: 1 by default; 0 is greedy.
        top_p: keep the likeliest tokens up to this probability; 1 by default.
        top_k: keep this many tokens; 0 by default, which keeps all. Any other value overrides `top_p`.
        preset: the paper's temperature, top-p and paths for "price", "volatility" or "synthetic". An option that is
            given beside it wins.
        seed: the same seed and bars give the same paths; 0 by default.
        raw: leave the sampled bars as the model gives them, unshifted and perhaps not valid candles.
        independent: sample each path by itself. By default the paths are stratified, so that their errors cancel.
    """

    samples: int | None
    lookback: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    preset: str | None
    seed: int
    raw: bool
    independent: bool


class _Preset(NamedTuple):
    temperature: float
    top_p: float
    samples: int


# The paper's presets narrow the bands, so by default the model is sampled as it is.
PRESETS = {
    None: _Preset(1.0, 1.0, 32),
    "price": _Preset(0.6, 0.9, 10),
    "volatility": _Preset(0.9, 0.9, 1),
    "synthetic": _Preset(1.0, 0.95, 1),
}


@dataclass(frozen=True)
class Settings:
    """Checked options, with every default filled in."""

    horizon: int
    samples: int
    lookback: int
    sampling: Sampling
    seed: int = 0
    raw: bool = False
    auto_lookback: bool = False  # whether `lookback` is only the most, and each series gets the one that suits it
    independent: bool = False

    @property
    def computed_samples(self) -> int:
        """The number of paths that the engine computes. Greedy paths are all the same, so one is enough."""
        return 1 if self.sampling.is_greedy else self.samples

    def check_size(self, series: int) -> None:
        """Raise OptionError if the paths of this many series would pass `MAX_BARS`."""
        if (bars := series * self.samples * self.horizon) > MAX_BARS:
            raise OptionError(
                f"{series:,} series x {self.samples:,} samples x horizon {self.horizon:,} is {bars:,} bars, and one "
                f"forecast holds at most {MAX_BARS:,}: lower `samples` or `horizon`, or forecast fewer symbols at once"
            )


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


@jitable
def is_valid_temperature(temperature: float) -> bool:
    """Return whether the sampler can work at this temperature."""
    return temperature == 0 or 1e-6 <= temperature <= 1e6


@jitable
def default_stream_lookback(most_rows: int) -> int:
    """Return a stream's default lookback, where the horizon leaves `most_rows` of the context."""
    return max(most_rows - _STREAM_MARGIN, MIN_BARS)


def checked_sampling(temperature: float, top_k: int | None, top_p: float) -> Sampling:
    """Return the three options as a `Sampling`. Raises OptionError if one is out of range."""
    if not (_is_finite(temperature) and is_valid_temperature(temperature)):
        raise OptionError(f"temperature must be 0 (greedy) or a number from 1e-6 to 1e6, not {temperature!r}")
    if not (_is_finite(top_p) and 0 < top_p <= 1):
        raise OptionError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    # The kernels read top-k as a float32. Any value past the vocabulary keeps every token.
    top_k = min(whole_number("top_k", 0 if top_k is None else top_k, 0), 2**24)
    return Sampling(float(temperature), top_k, float(top_p))


def checked_lookback(engine: Engine, lookback: Any) -> int:
    """Return a lookback, cut to the model's context. Raises OptionError if it is too short, or too long for a bundle.

    The tokenizer was never trained on more bars than the context, and it rebuilds the prices badly from more.
    """
    if engine.context < MIN_BARS:
        raise OptionError(f"a forecast needs {MIN_BARS} bars of history, and the model's context is {engine.context}")
    if whole_number("lookback", lookback, MIN_BARS) > engine.context:
        log.warning("lookback %d is cut to the model's context of %d bars", lookback, engine.context)
        lookback = engine.context
    return whole_number("lookback", lookback, MIN_BARS, engine.max_lookback)


def resolve_settings(engine: Engine, horizon: int | None = None, **options: Unpack[SamplingOptions]) -> Settings:
    """Check a forecast's options, and fill in the defaults.

    Args:
        engine: the engine that will run the forecast, whose context limits the horizon and the lookback.
        horizon: the number of bars to forecast.
        **options: see `SamplingOptions`.

    Returns:
        The settings.

    Raises:
        OptionError: if an option is unknown or out of range.
    """
    reject_unknown(options, SamplingOptions.__annotations__)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    name = given.get("preset")
    if not isinstance(name, str | None) or name not in PRESETS:
        raise OptionError(f"preset must be one of {', '.join(filter(None, PRESETS))}, not {name!r}")
    given = PRESETS[name]._asdict() | given
    sampling = checked_sampling(given["temperature"], given.get("top_k"), given["top_p"])

    horizon = DEFAULT_HORIZON if horizon is None else horizon
    horizon = whole_number("horizon", horizon, 1, engine.context, " (the model's context)")
    lookback = given.get("lookback", min(engine.context - horizon, engine.max_lookback))
    if "lookback" not in given and lookback < MIN_BARS:
        raise OptionError(
            f"horizon {horizon} leaves {lookback} bars of the model's context of {engine.context} for history, and "
            f"{MIN_BARS} are needed: lower `horizon`, or set `lookback` to slide the window"
        )
    return Settings(
        horizon=horizon,
        samples=whole_number("samples", given["samples"], 1, MAX_SAMPLES),
        lookback=checked_lookback(engine, lookback),
        sampling=sampling,
        seed=whole_number("seed", given.get("seed", 0), 0),
        raw=bool(given.get("raw")),
        auto_lookback="lookback" not in given,
        independent=bool(given.get("independent")),
    )


def resolve_stream_settings(engine: Engine, horizon: int, **options: Unpack[SamplingOptions]) -> Settings:
    """Do as `resolve_settings` for a stream, whose default lookback leaves room for its window to grow."""
    horizon = whole_number("horizon", horizon, 1, engine.context - MIN_BARS, " (the context, less some history)")
    settings = resolve_settings(engine, horizon, **options)
    if not settings.auto_lookback:
        return settings
    return replace(settings, lookback=default_stream_lookback(settings.lookback))
