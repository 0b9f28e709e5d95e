"""Sessions that are kept between calls, so that the next call finds its memory allocated and its passes recorded."""

from collections.abc import Sequence
from typing import NamedTuple

from kronos_rt.engine.planning import Planner
from kronos_rt.engine.session import Capacity, PassObserver, Session
from kronos_rt.engine.stages import Stages

MAX_IDLE_SESSIONS = 8  # Recordings take memory that the budget doesn't count, so the number is limited too.


class PoolPolicy(NamedTuple):
    """What the pool must know of a backend's caches. The defaults suit our own kernels.

    Attributes:
        same_lengths: whether a session serves only jobs of its own history and horizon, and no shorter ones.
        min_history: the length that a history's cache has however little is asked for.
        min_horizon: the same for a path's cache.
    """

    same_lengths: bool = False
    min_history: int = 0
    min_horizon: int = 0

    def serves(self, held: Capacity, needed: Capacity) -> bool:
        """Return whether a session of capacity `held` may run a chunk that has `needed`."""
        if self.same_lengths and (held.history, held.horizon) != (needed.history, needed.horizon):
            return False
        return held.holds(needed)

    def allocated(self, capacity: Capacity) -> Capacity:
        """Return what the backend really allocates for `capacity`."""
        history, horizon = max(capacity.history, self.min_history), max(capacity.horizon, self.min_horizon)
        return Capacity(capacity.slots, capacity.paths, history, horizon)


class SessionPool:
    """Idle sessions, of which the least recently used are evicted to keep within a memory budget.

    It is safe for many threads and across a fork. It has no lock, which a child process could inherit while it is
    held. Each change is one atomic operation on a dict instead, and the thread that removes a session owns it.

    Args:
        stages: the model on a backend.
        planner: it estimates the memory of a session.
        policy: what the backend's caches allow.
        observers: they are passed to each session.
    """

    def __init__(self, stages: Stages, planner: Planner, policy: PoolPolicy, observers: Sequence[PassObserver]) -> None:
        self._stages, self._planner, self._policy, self._observers = stages, planner, policy, observers
        self._idle: dict[Session, int] = {}  # the bytes of each session, least recently used first

    @property
    def capacities(self) -> list[Capacity]:
        """The capacities of the idle sessions, least recently used first."""
        return [session.capacity for session in self._idle.copy()]

    def acquire(self, capacity: Capacity, budget: int) -> Session:
        """Take an idle session out of the pool, or else build one.

        Args:
            capacity: what the session must hold.
            budget: the bytes that a new session and the idle ones may take together.

        Returns:
            A session for the caller alone. Give it to `release` afterwards, or drop it if its call failed.

        Raises:
            OutOfMemoryError: if a new session doesn't fit on the device.
        """
        if session := self._take_idle(capacity):
            return session
        # Evict before building, so that the old sessions and the new one never exceed the budget together.
        self._evict_served_by(capacity)
        self._evict_down_to(budget - self._bytes(capacity))
        return Session(self._stages, capacity, observers=self._observers)

    def release(self, session: Session, budget: int) -> None:
        """Put `session` back, and evict others until all fit in `budget` bytes. It stays even if it alone is larger."""
        size = self._bytes(session.capacity)
        self._evict_down_to(budget - size)
        self._idle[session] = size

    def clear(self) -> None:
        """Evict every idle session."""
        self._idle.clear()

    def _bytes(self, capacity: Capacity) -> int:
        return self._planner.session_bytes(self._policy.allocated(capacity))

    def _claim(self, session: Session) -> bool:
        """Remove a session from the pool. This returns False if another thread was first."""
        return self._idle.pop(session, None) is not None

    def _take_idle(self, capacity: Capacity) -> Session | None:
        for session in reversed(self._idle.copy()):
            if self._policy.serves(session.capacity, capacity) and self._claim(session):
                return session
        return None

    def _evict_served_by(self, capacity: Capacity) -> None:
        """Evict the sessions whose every job a session of this capacity can run, as when a history has grown."""
        for session in self._idle.copy():
            if self._policy.serves(capacity, session.capacity):
                self._claim(session)

    def _evict_down_to(self, most_bytes: int) -> None:
        """Evict the least recently used sessions until the rest fit, and there is space for one more."""
        idle = self._idle.copy()
        total, count = sum(idle.values()), len(idle)
        for session, size in idle.items():
            if total <= most_bytes and count < MAX_IDLE_SESSIONS:
                break
            self._claim(session)
            total, count = total - size, count - 1
