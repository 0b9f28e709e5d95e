"""Recovering from a full device, by trying again with smaller chunks."""

import logging
from collections.abc import Callable
from typing import TypeVar

from kronos_rt.engine.graph_cache import OutOfMemoryError
from kronos_rt.engine.planning import Planner
from kronos_rt.engine.pool import SessionPool
from kronos_rt.engine.session import Capacity

log = logging.getLogger("kronos_rt")
Result = TypeVar("Result")


class ShrinkingBudget:
    """The memory budget of one call, which is halved each time that the device turns out to be full.

    Args:
        budget: the bytes to begin with.
        planner: it chooses the capacity for a budget.
        pool: the idle sessions, which are evicted when the device is full.
    """

    def __init__(self, budget: int, planner: Planner, pool: SessionPool) -> None:
        self._budget, self._planner, self._pool = budget, planner, pool

    def run(self, job: Capacity, attempt: Callable[[Capacity], Result]) -> Result:
        """Call `attempt` with ever smaller capacities until memory no longer runs out.

        Args:
            job: the work that is waiting, as for `Planner.capacity`.
            attempt: it does as much of the work as the capacity that it is given holds.

        Returns:
            What `attempt` returns.

        Raises:
            OutOfMemoryError: if one path of one series doesn't fit, and no idle session is left to evict.
        """
        while True:
            capacity = self._planner.capacity(self._budget, job)
            try:
                return attempt(capacity)
            except OutOfMemoryError:
                if capacity.slots == capacity.paths == 1 and not self._pool.capacities:
                    raise
            # This is outside the `except` block, because the traceback keeps the failed session alive inside it.
            self._pool.clear()
            self._budget = min(self._budget, self._planner.session_bytes(capacity)) // 2
            log.warning(
                "out of memory with %d series and %d paths at once: trying fewer", capacity.slots, capacity.paths
            )
