"""Checking `forecast.onnx` against a bundle's stage graphs.

That graph samples its own tokens, so it can't be made to follow given ones. Instead, the stages' logits show which
draws rounding could change, and every bar before a path's first such draw must agree. More windows are added until
each path has been compared to its end. Only the stages and the modules decide what is compared: no result of
`forecast.onnx` is ever discarded for being wrong.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kronos_export.draws import uncertain_steps
from kronos_export.oracle import ModuleOracle
from kronos_rt.backends.bundle.engine import BundleEngine
from kronos_rt.backends.bundle.layout import FORECAST, GRAPH_FILES
from kronos_rt.backends.bundle.ort import open_session
from kronos_rt.data import scaling
from kronos_rt.data.series import CLOSE, MIN_BARS
from kronos_rt.engine.compare import random_window
from kronos_rt.engine.job import Sampling, Window

_LOOKBACK, _HORIZON, _PATHS = 61, 4, 5
_MAX_WINDOWS = 32
# With few tokens to choose from, few random numbers are close to a boundary of the CDF.
_SAMPLING = Sampling(temperature=0.9, top_k=4)
_FIRST_CALENDAR_VALUES = (0, 0, 0, 1, 1)  # The graph refuses a day or a month of 0.
# A latent that is smaller than this, relative to the usual size, could round to the other sign.
_LATENT_MARGIN = 1e-4


class SingleCallErrors(NamedTuple):
    """The `largest` error in standard deviations, and the number of paths that were never compared to their end."""

    largest: float
    incomplete_paths: int


def measure_single_call(folder: Path, engine: BundleEngine, oracle: ModuleOracle, tolerance: float) -> SingleCallErrors:
    """Compare `forecast.onnx`, on the CPU, with the stages, on random walks.

    Args:
        folder: the bundle.
        engine: runs the bundle's stages. Its context is longer than MIN_BARS.
        oracle: the PyTorch modules that the bundle was exported from.
        tolerance: how far the logits of `forecast.onnx` may be from those of the stages.

    Returns:
        The errors. The largest is NaN if any bar is not finite, or if no bar at all could be compared.

    Raises:
        BackendError: if ONNX Runtime is missing, or can't load the graph.
    """
    session = open_session(folder / GRAPH_FILES[FORECAST], threads=1)
    limits = engine.manifest.limits
    paths = min(_PATHS, limits.paths)
    horizon = min(_HORIZON, limits.horizon, engine.context - MIN_BARS)
    lookback = min(_LOOKBACK, engine.context - horizon)

    compared: list[float] = []
    is_complete = np.zeros(paths, bool)
    for seed in range(_MAX_WINDOWS):
        walk, stamps = random_window(lookback, horizon, seed)
        prices = 100 + walk.astype(np.float64)
        stamps = np.maximum(stamps, _FIRST_CALENDAR_VALUES, dtype=np.int32)
        window = Window(scaling.normalise(prices, scaling.statistics(prices)), stamps)
        latents = np.abs(oracle.latents(window))
        if latents.min() < _LATENT_MARGIN * latents.mean():
            continue  # Rounding could change a token of the history, and with it every path.
        uniforms = np.random.default_rng(seed).random((paths, horizon, 2), np.float32)
        errors, is_certain = _compare_window(session, engine, prices, window, uniforms, tolerance)
        if not np.isfinite(errors).all():
            return SingleCallErrors(np.nan, 0)
        compared += errors[is_certain].tolist()
        is_complete |= is_certain.all(axis=1)
        if is_complete.all():
            break
    return SingleCallErrors(max(compared, default=np.nan), int((~is_complete).sum()))


def _compare_window(
    session: Any, engine: BundleEngine, prices: np.ndarray, window: Window, uniforms: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each bar's largest error, and whether all draws up to that bar are certain, both as [paths, horizon]."""
    rollout, stats = engine.forecast([window], uniforms[None], _SAMPLING), scaling.statistics(prices)
    expected = scaling.finish_paths(rollout.bars[0], stats, prices[-1, CLOSE], rollout.history[0][-1, CLOSE])
    _, coarse_logits, fine_logits, _ = engine.score(window, rollout.tokens[0])
    is_uncertain = uncertain_steps(coarse_logits, fine_logits, uniforms, _SAMPLING, engine.token_order, tolerance)

    inputs = {
        "bars": prices[None],
        "calendar": window.stamps[None],
        "uniforms": uniforms[None],
        "sampling": _SAMPLING.settings(),
    }
    (paths,) = session.run(["paths"], inputs)
    errors = (np.abs(paths[0] - expected) / stats.scale).max(axis=2)
    return errors, is_uncertain.cumsum(axis=1) == 0
