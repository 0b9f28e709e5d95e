"""The GARCH(1,1) baseline. It is fitted by the `arch` package, which is an extra because it brings SciPy."""

import warnings
from importlib.util import find_spec

import numpy as np

from kronos_rt.errors import needs_extra
from kronos_rt.research.metrics import ewma_walk

FEWEST_BARS = 64  # Three parameters can't be told apart on fewer.


def why_unavailable(lookback: int) -> str | None:
    """Return a note that says why an evaluation with this `lookback` has no GARCH baseline, or None if it has one."""
    if lookback < FEWEST_BARS:
        return f"the GARCH baseline is left out: it needs a `lookback` of at least {FEWEST_BARS}"
    if find_spec("arch") is None:
        return 'the GARCH baseline is left out: for it, run `pip install ".[garch]"` in your clone of kronos-rt'
    return None


def garch_walk(closes: np.ndarray, horizon: int, samples: int, rng: np.random.Generator) -> np.ndarray:
    """Return paths [horizon, samples] from the last of the positive `closes`, by a GARCH(1,1) fitted to them.

    The model has no drift, and `rng` draws its normal innovations. Where the closes are too few or constant, or the fit
    fails, the paths are those of `ewma_walk`, which is close to a GARCH(1,1) with fixed parameters.

    Raises:
        MissingExtraError: if `arch` is not installed.
    """
    with needs_extra("garch", "the GARCH baseline"):
        from arch import arch_model

    returns = np.diff(np.log(closes))
    scale = np.sqrt(np.square(returns).mean())
    if len(closes) < FEWEST_BARS or not scale:
        return ewma_walk(closes, horizon, samples, rng)
    # The optimiser works best on returns of about 1. `fit` changes the process's warning filters, which we put back.
    with warnings.catch_warnings():
        fitted = arch_model(returns / scale, mean="zero", rescale=False).fit(disp="off", show_warning=False)
    if fitted.convergence_flag:
        return ewma_walk(closes, horizon, samples, rng)
    forecast = fitted.forecast(horizon=horizon, method="simulation", simulations=samples, rng=rng.standard_normal)
    return closes[-1] * np.exp(scale * np.asarray(forecast.simulations.values)[0].T.cumsum(0))
