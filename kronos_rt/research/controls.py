"""A backtest's rules on signals that need no model, and on the model's signals as other seeds would have given them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from kronos_rt.data.series import CLOSE
from kronos_rt.research.portfolio import Panel, Portfolios, Strategy
from kronos_rt.research.signals import Signals

# A plain signal is a sign times the close's gain on its mean over some bars. None depends on the forecast's options,
# so that recorded signals meet the same controls as the model that made them.
PLAIN_SIGNALS = {"momentum": (1, 90), "reversal": (-1, 90), "short reversal": (-1, 5)}
RANDOM_SIGNALS = 100
_OTHER_SEEDS = 40


class Controls(NamedTuple):
    """What the same rules made of other signals.

    Attributes:
        plain: the equity [bars] of each of `PLAIN_SIGNALS`.
        random: [RANDOM_SIGNALS], the total return of each random signal.
        seed_deviation: the standard deviation of the total return between sampling seeds, or NaN if it is not known.
    """

    plain: dict[str, np.ndarray]
    random: np.ndarray
    seed_deviation: float


def run_controls(signals: Signals, panel: Panel, strategy: Strategy) -> Controls:
    """Trade the controls of `signals` on `panel` by `strategy`. Each has a score just where `signals` has one."""
    scores, errors = signals.scores, signals.errors
    bars, symbols = scores.shape
    plain = np.stack([sign * _gain_on_mean(signals, length) for sign, length in PLAIN_SIGNALS.values()], axis=1)
    # Random signals are as persistent as the real ones, so that they trade about as often and pay similar costs.
    persistence = _persistence(scores)
    random_rng, seed_rng = np.random.default_rng(0).spawn(2)
    random = random_rng.standard_normal((RANDOM_SIGNALS, symbols))
    reseeded = np.zeros((0 if errors is None else _OTHER_SEEDS, symbols))

    portfolios = Portfolios(panel, strategy, len(PLAIN_SIGNALS) + len(random) + len(reseeded))
    plain_equity = np.ones((len(PLAIN_SIGNALS), bars))
    for bar in range(bars - 1):
        has_signal = np.isfinite(scores[bar])
        if has_signal.any():
            random = persistence * random + np.sqrt(1 - persistence**2) * random_rng.standard_normal(random.shape)
            if errors is not None:
                reseeded[:, has_signal] = _as_other_seeds(scores[bar, has_signal], errors[bar, has_signal], seed_rng)
        portfolios.advance(bar + 1, np.where(has_signal, np.vstack([plain[bar], random, reseeded]), np.nan))
        plain_equity[:, bar + 1] = portfolios.equity[: len(PLAIN_SIGNALS)]

    random_returns, seed_returns = np.split(portfolios.equity[len(PLAIN_SIGNALS) :] - 1, [RANDOM_SIGNALS])
    deviation = float(seed_returns.std(ddof=1)) if len(seed_returns) else np.nan
    return Controls(dict(zip(PLAIN_SIGNALS, plain_equity, strict=True)), random_returns, deviation)


def _gain_on_mean(signals: Signals, length: int) -> np.ndarray:
    """Return [bars, symbols]: the latest close's gain on the mean of the symbol's last `length` closes."""
    gains = np.empty(signals.scores.shape)
    for column, symbol in enumerate(signals.market.symbols):
        closes = pd.Series(symbol.outcomes.values()[:, CLOSE])
        own = (closes / closes.rolling(length, min_periods=1).mean() - 1).to_numpy()
        bars_so_far = symbol.outcomes.instants.searchsorted(signals.timeline, "right")
        gains[:, column] = np.insert(own, 0, np.nan)[bars_so_far]
    return gains


def _persistence(scores: np.ndarray) -> float:
    """Return the correlation, from 0 to 1, between the symbols' ranks at one signal and at the next."""
    ranks = pd.DataFrame(scores).dropna(how="all").rank(axis=1)
    centred = ranks.sub(ranks.mean(axis=1), axis=0).to_numpy()
    in_both = np.isfinite(centred[:-1] + centred[1:])
    before, after = centred[:-1][in_both], centred[1:][in_both]
    scale = np.sqrt((before @ before) * (after @ after))
    return float(np.clip(before @ after / scale, 0, 1)) if scale else 0.0


def _as_other_seeds(scores: np.ndarray, errors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return [seeds, symbols]: one bar's scores with new sampling errors.

    The scores hold one seed's errors already. They are first drawn towards their mean, so that with the new errors they
    have the spread that they had, and two sets of them agree as well as two real seeds do.
    """
    mean = scores.mean()
    variance = scores.var(ddof=1) if len(scores) > 1 else 0.0
    shared = max(1 - np.square(errors).mean() / variance, 0.0) if variance else 0.0
    return mean + np.sqrt(shared) * (scores - mean) + errors * rng.standard_normal((_OTHER_SEEDS, len(scores)))
