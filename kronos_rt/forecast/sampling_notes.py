"""The notes that say when a forecast has too few paths for what it is asked."""

import logging
import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from kronos_rt.data.messages import plural
from kronos_rt.forecast.estimates import STABLE_RANKING, RankingNoise, fewest_paths
from kronos_rt.forecast.settings import MAX_SAMPLES, Settings

log = logging.getLogger("kronos_rt")

_NOISY_RANKING = 0.5  # Below this stability, noise decides more of a ranking than the model does.
_LOGGED: WeakKeyDictionary[Settings, set[str]] = WeakKeyDictionary()


def level_note(paths: int, levels: Sequence[float], subject: str | None = None) -> str:
    """Return the note for `levels` that this many `paths` can't support. `subject` names a figure other than these."""
    if subject is None:
        subject = "each quantile at " + ", ".join(f"{100 * level:.10g}%" for level in levels)
    needed = max(map(fewest_paths, levels))
    remedy = f"that needs `samples` of at least {needed:,}" if needed <= MAX_SAMPLES else "no forecast has enough paths"
    return f"with {plural(paths, 'path')}, {subject} is NaN: {remedy}"


def log_once(note: str, settings: Settings) -> None:
    """Log a `note` once for all forecasts with these `settings`, of which a stream or a study makes many."""
    logged = _LOGGED.setdefault(settings, set())
    if note not in logged:
        logged.add(note)
        log.warning("%s", note)


def ranking_note(paths: int, noise: RankingNoise) -> str:
    """Return a note if a ranking from this many `paths` is mostly `noise`, or if that is unknown. Otherwise ""."""
    if math.isnan(noise.stability):
        return f"with {plural(paths, 'path')}, the ranking by expected return may be mostly sampling noise"
    if noise.stability >= _NOISY_RANKING:
        return ""
    needed = float(f"{paths * noise.path_factor:.2g}")
    return (
        "the ranking by expected return is mostly sampling noise: another seed's would have a rank correlation of "
        f"about {noise.stability:.1f} with it, and `samples` of about {needed:,.0f} would make that {STABLE_RANKING}"
    )
