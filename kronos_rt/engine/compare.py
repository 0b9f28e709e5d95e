"""How far one engine's numbers are from another's.

Rounding tips a draw now and then, and that path goes its own way, so both engines are made to follow the same tokens.
"""

from typing import NamedTuple

import numpy as np

from kronos_kernels.api import CALENDAR_SIZES
from kronos_rt.engine.core import Engine
from kronos_rt.engine.job import Sampling, Window
from kronos_rt.model.config import BAR_WIDTH


class Figures(NamedTuple):
    token_agreement: float  # share of the history's bars that both encode alike
    coarse_kl: float  # mean KL(oracle || engine), in nats
    fine_kl: float
    logit_error: float  # the largest, in either head
    forecast_error: float  # the largest, in standard deviations of the history


# The least agreement, and the most of each error. The encoder is float32 in both. TF32 fails the first line.
LIMITS = {
    "float32": Figures(0.98, 1e-7, 1e-7, 1e-3, 1e-3),
    "float16": Figures(0.98, 1e-4, 1e-4, 0.2, 0.1),
    "int16": Figures(0.98, 1e-4, 1e-4, 0.2, 0.1),
    "int8": Figures(0.98, 1e-3, 1e-3, 1.0, 0.25),
}
_TRIES = 3


class Comparison(NamedTuple):
    figures: Figures
    limits: Figures

    @property
    def failures(self) -> list[str]:
        """A phrase for each figure outside its limit. NaN is outside."""
        (agreement, *errors), (least, *most) = self
        within = [agreement >= least, *(error <= limit for error, limit in zip(errors, most, strict=True))]
        rows = zip(Figures._fields, self.figures, self.limits, within, strict=True)
        return [
            f"{name.replace('_', ' ')} is {value:.3g} (limit {limit:g})" for name, value, limit, ok in rows if not ok
        ]


def random_window(lookback: int, horizon: int, seed: int = 0) -> Window:
    """A random walk, for when there are no bars at hand."""
    rng = np.random.default_rng(seed)
    walk = rng.standard_normal((lookback, 1)).cumsum(0) * 2 / np.sqrt(lookback)
    bars = np.clip(walk - walk.mean() + rng.normal(0, 0.3, (lookback, BAR_WIDTH)), -5, 5)
    stamps = rng.integers(0, CALENDAR_SIZES, (lookback + horizon, len(CALENDAR_SIZES)))
    return Window(bars.astype(np.float32), stamps.astype(np.int32))


def compare(
    engine: Engine, oracle: Engine, window: Window, *, horizon: int, paths: int = 4, precision: str = "float32"
) -> Comparison:
    """Score, on both engines, `paths` futures of `window` that the oracle samples."""
    rng = np.random.default_rng(0)
    tokens = oracle.forecast([window], rng.random((1, paths, horizon, 2), np.float32), Sampling()).tokens[0]
    ours, theirs = engine.score(window, tokens), oracle.score(window, tokens)
    same = (ours[0] == theirs[0]).all(axis=1)
    agreement, bars = float(same.mean()), window.bars.copy()
    for _ in range(_TRIES):
        if same.all() or not same.any():
            break
        # A latent within rounding of zero gives either bit, and another token means other logits. Move such a bar.
        bars[~same] += rng.normal(0, 0.01, bars[~same].shape)
        ours, theirs = (each.score(Window(bars, window.stamps), tokens) for each in (engine, oracle))
        same = (ours[0] == theirs[0]).all(axis=1)
    heads = list(zip(ours[1:3], theirs[1:3], strict=True))
    coarse_kl, fine_kl = (_mean_kl(*head) for head in heads)
    logit_error = float(np.max([np.abs(mine - wanted).max() for mine, wanted in heads]))
    forecast_error = float(np.abs(ours[3].bars - theirs[3].bars).max())
    return Comparison(Figures(agreement, coarse_kl, fine_kl, logit_error, forecast_error), LIMITS[precision])


def _mean_kl(logits: np.ndarray, wanted: np.ndarray) -> float:
    with np.errstate(all="ignore"):  # a broken engine gives NaN, which the limits catch
        log_q, log_p = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in np.array([logits, wanted], np.float64))
        return float(np.abs((np.exp(log_p) * (log_p - log_q)).sum(-1).mean()))
