"""What a reduced precision costs in accuracy."""

from kronos_rt.benchmark.case import Case
from kronos_rt.benchmark.feed import OwnBars, as_frame, feed_for
from kronos_rt.engine.compare import compare
from kronos_rt.runtime import Runtime

_HORIZON, _PATHS = 16, 8


def kl_from_float32(reduced: Runtime, exact: Runtime, case: Case, own: OwnBars | None) -> float:
    """Return the mean KL divergence of a model's tokens from its float32 ones, in nats, for the worse of its heads.

    Args:
        reduced: the model in a reduced precision.
        exact: the same model in float32.
        case: its lookback is the length of the history.
        own: the user's bars, whose first symbol is used, or None for random ones.
    """
    horizon = min(_HORIZON, reduced.context // 2)
    bars = as_frame(feed_for(case._replace(series=1), own).histories[:1])
    window = exact.forecast(bars, horizon, samples=1, lookback=case.lookback, progress=False).inputs[0].window()
    figures = compare(reduced.engine, exact.engine, window, horizon=horizon, paths=_PATHS).figures
    return max(figures.coarse_kl, figures.fine_kl)
