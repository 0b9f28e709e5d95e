"""From forecast inputs to sampled paths in the series' own units."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from kronos_rt.data.scaling import Statistics, denormalise, finish_paths
from kronos_rt.data.series import CLOSE
from kronos_rt.engine.job import Rollout, Sampling, Window, draw_uniforms
from kronos_rt.forecast.inputs import ForecastInput
from kronos_rt.forecast.settings import Settings


class Forecaster(Protocol):
    """An engine, or a stream's prefix cache."""

    def forecast(
        self,
        windows: Sequence[Window],
        uniforms: np.ndarray,
        sampling: Sampling,
        progress: Callable[[int], object] | None,
    ) -> Rollout:
        """See `Engine.forecast`."""


def sample_paths(
    engine: Forecaster,
    inputs: Sequence[ForecastInput],
    settings: Settings,
    progress: Callable[[int], object] | None = None,
    names: Sequence[str | int] | None = None,
) -> np.ndarray:
    """Sample the future of each series.

    Args:
        engine: what runs the model.
        inputs: the series.
        settings: the horizon, the number of paths and how to sample them.
        progress: called with the number of tokens drawn since its last call.
        names: what keys each series' random numbers. By default its symbol, or its position if it has none.

    Returns:
        float64 [series, samples, horizon, 6].
    """
    if names is None:
        names = [i if one.symbol is None else one.symbol for i, one in enumerate(inputs)]
    uniforms = np.empty((len(inputs), settings.samples, settings.horizon, 2), np.float32)
    for numbers, one, name in zip(uniforms, inputs, names, strict=True):
        numbers[:] = draw_uniforms(settings.seed, name, one.history.instants[-1], settings.samples, settings.horizon)
    rollout = engine.forecast([one.window() for one in inputs], uniforms, settings.sampling, progress)
    stats = Statistics(*map(np.array, zip(*(one.stats for one in inputs), strict=True)))
    if settings.raw:
        return denormalise(rollout.bars, stats)
    last_close = np.array([one.last_close for one in inputs])
    return finish_paths(rollout.bars, stats, last_close, np.array([bars[-1, CLOSE] for bars in rollout.history]))
