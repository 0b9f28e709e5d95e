"""A forecast's options: their defaults, their ranges and the limits on its size."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from kronos_rt.data.series import MIN_BARS
from kronos_rt.engine.job import Sampling
from kronos_rt.errors import OptionError

if TYPE_CHECKING:
    from kronos_rt.engine.core import Engine

DEFAULT_HORIZON = 24
MAX_SAMPLES = 100_000
MAX_BARS = 20_000_000  # series x samples x horizon, which `Forecast.paths` holds in 960 MB

# Temperature, top-p and paths. The paper's narrow the bands, so by default the model is sampled as it is.
PRESETS = {None: (1.0, 1.0, 32), "price": (0.6, 0.9, 10), "volatility": (0.9, 0.9, 1), "synthetic": (1.0, 0.95, 1)}


@dataclass(frozen=True)
class Settings:
    """Checked options, with every default filled in."""

    horizon: int
    samples: int
    lookback: int
    sampling: Sampling
    seed: int = 0
    raw: bool = False

    def check_size(self, series: int) -> None:
        if (bars := series * self.samples * self.horizon) > MAX_BARS:
            raise OptionError(
                f"{series:,} series x {self.samples:,} samples x horizon {self.horizon:,} is {bars:,} bars, and one "
                f"forecast holds at most {MAX_BARS:,}: lower `samples` or `horizon`, or forecast fewer symbols at once"
            )


def whole_number(name: str, value: Any, least: int, most: int | None = None, why: str = "") -> int:
    """An option that must be a whole number in a range."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= (most or math.inf):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise OptionError(f"{name} must be a whole number {bounds}{why}, not {value!r}")
    return int(value)


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def checked_sampling(temperature: float, top_k: int | None, top_p: float) -> Sampling:
    if not (_is_finite(temperature) and (temperature == 0 or 1e-6 <= temperature <= 1e6)):
        raise OptionError(f"temperature must be 0 (greedy) or a number from 1e-6 to 1e6, not {temperature!r}")
    if not (_is_finite(top_p) and 0 < top_p <= 1):
        raise OptionError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    top_k = min(whole_number("top_k", 0 if top_k is None else top_k, 0), 2**24)  # past the vocabulary, all are kept
    return Sampling(float(temperature), top_k, float(top_p))


def settle(
    engine: "Engine",
    *,
    horizon: int | None = None,
    samples: int | None = None,
    lookback: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    preset: str | None = None,
    seed: int = 0,
    raw: bool = False,
) -> Settings:
    """Check a forecast's options against an engine. One that is given overrides the preset's."""
    if not isinstance(preset, str | None) or preset not in PRESETS:
        raise OptionError(f"preset must be one of {', '.join(filter(None, PRESETS))}, not {preset!r}")
    usual_temperature, usual_top_p, usual_samples = PRESETS[preset]
    temperature = usual_temperature if temperature is None else temperature
    top_p = usual_top_p if top_p is None else top_p
    sampling = checked_sampling(temperature, top_k, top_p)

    horizon = DEFAULT_HORIZON if horizon is None else horizon
    horizon = whole_number("horizon", horizon, 1, engine.context, " (the model's context)")
    if lookback is None and (lookback := engine.context - horizon) < MIN_BARS:
        raise OptionError(
            f"horizon {horizon} leaves {lookback} bars of the model's context of {engine.context} for history, and "
            f"{MIN_BARS} are needed: lower `horizon`, or set `lookback` to slide the window"
        )
    return Settings(
        horizon=horizon,
        samples=whole_number("samples", usual_samples if samples is None else samples, 1, MAX_SAMPLES),
        lookback=whole_number("lookback", lookback, MIN_BARS, engine.max_lookback),
        sampling=sampling,
        seed=whole_number("seed", seed, 0),
        raw=bool(raw),
    )
