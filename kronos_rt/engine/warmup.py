"""Recording every bucket ahead of time on a GPU, and keeping the sessions that have been warmed up in this way."""

import threading
from typing import NamedTuple

import numpy as np

from kronos_kernels.api import CALENDAR_SIZES
from kronos_rt.engine.buckets import SessionBuckets
from kronos_rt.engine.job import Sampling
from kronos_rt.engine.session import Capacity, Session
from kronos_rt.model.config import BAR_WIDTH


class WarmSession(NamedTuple):
    """A session with every bucket recorded, and the lock that calls hold while they use it."""

    largest_job: Capacity  # It may be larger than the session, and then runs in chunks.
    session: Session
    lock: threading.Lock


class WarmSessions:
    """The sessions of an engine's warm-ups. They are never evicted, and don't count against the pool's budget."""

    def __init__(self) -> None:
        self._sessions: list[WarmSession] = []

    def find(self, job: Capacity) -> WarmSession | None:
        """Return a session whose warm-up covers `job`, or None."""
        for warm in self._sessions:
            if warm.largest_job.holds(job):
                return warm
        return None

    def add(self, largest_job: Capacity, session: Session) -> None:
        """Keep `session` for jobs up to `largest_job`, and drop the sessions of the warm-ups that it covers."""
        kept = [warm for warm in self._sessions if not largest_job.holds(warm.largest_job)]
        # The list is replaced rather than changed, because other threads may be reading it.
        self._sessions = [*kept, WarmSession(largest_job, session, threading.Lock())]


def record_buckets(session: Session, *, smaller: bool, slides: bool) -> None:
    """Record and pin a pass for every bucket, if the session has buckets.

    Large passes go first, so that the small ones find their temporary memory already there.

    Args:
        session: a new session, since this overwrites its caches.
        smaller: whether to record for fewer paths and a shorter horizon than its capacity too.
        slides: whether to record the steps past the context limit too.

    Raises:
        OutOfMemoryError: if the device is full.
    """
    buckets = session.buckets
    if buckets is None:
        return
    path_counts = buckets.paths.sizes[::-1] if smaller else [session.capacity.paths]
    horizons = buckets.horizon.sizes[::-1] if smaller else [session.capacity.horizon]
    step_positions = buckets.horizon.sizes[::-1] if slides else [1]
    for fewest_series, series in buckets.series.ranges():
        _record_history_passes(session, buckets, fewest_series, series)
        session.graphs.pin()
        for paths in path_counts:
            _record_path_passes(session, series, paths, step_positions, horizons)
            session.graphs.pin()
    session.synchronize()


def _record_history_passes(session: Session, buckets: SessionBuckets, fewest_series: int, series: int) -> None:
    slots, zero = np.arange(series), np.zeros(series, np.int32)

    def occurs(fewest_positions: int) -> bool:
        # The rollout batches several series only while their positions fit in the kernel set's rows.
        return fewest_series == 1 or fewest_series * fewest_positions <= session.memory.budget.rows

    for fewest_positions, count in buckets.history.ranges():
        if occurs(fewest_positions):
            session.encode(slots, zero, np.zeros((series, count, BAR_WIDTH), np.float32))
    for fewest_positions, count in buckets.window.ranges():
        if occurs(fewest_positions):
            session.prefill(slots, zero, zero, zero + count, np.zeros((series, count, len(CALENDAR_SIZES)), np.int32))
            session.decode_history(slots, zero, zero, count)


def _record_path_passes(
    session: Session, series: int, paths: int, step_positions: list[int], horizons: list[int]
) -> None:
    slots, zero = np.arange(series), np.zeros(series, np.int32)
    uniforms, settings = np.zeros((series, paths, 2), np.float32), Sampling().settings()
    # A step reads at most the tokens before the last one, and the first step reads none.
    counts = [min(count, session.capacity.horizon - 1) for count in step_positions]
    for count in sorted({0, *counts}, reverse=True):
        stamps = np.zeros((series, count, len(CALENDAR_SIZES)), np.int32)
        session.step(slots, zero + 1, count, stamps, uniforms, settings)
    for horizon in horizons:
        session.decode_paths(slots, zero, paths, horizon)
