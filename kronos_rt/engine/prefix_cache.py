"""Histories whose caches stay in memory, so that a forecast pays only for the bars that changed.

Each slot remembers exactly the rows that it was fed. A new window is compared with them and run from the first row that
differs, so appending, replacing, amending and recovering from an interrupt are all one case.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kronos_kernels.api import CALENDAR_SIZES
from kronos_rt.engine import rollout
from kronos_rt.engine.core import Engine
from kronos_rt.engine.job import Rollout, Sampling, Window
from kronos_rt.engine.session import Capacity, Session
from kronos_rt.model.config import BAR_WIDTH

_ROW_WIDTH = BAR_WIDTH + len(CALENDAR_SIZES)
_NO_ROWS = np.empty((0, _ROW_WIDTH), np.float32)


@dataclass(eq=False)
class Slot:
    """One series' part of a session.

    Attributes:
        session: the session.
        index: the slot's number in it.
        rows: what its caches hold. Each row is a bar followed by its calendar fields.
        is_complete: whether its hidden state is that of the last of `rows`.
    """

    session: Session
    index: int
    rows: np.ndarray
    is_complete: bool = False


def _common_prefix(old: np.ndarray, new: np.ndarray) -> int:
    """The number of leading rows that are the same in both."""
    same = (new[: len(old)] == old[: len(new)]).ravel()
    same_values = len(same) if same.all() else int(same.argmin())
    return same_values // _ROW_WIDTH


class PrefixCache:
    """The caches of some histories, each under a key. One thread uses it at a time.

    Args:
        engine: the engine that runs them.
        capacity: the length of the longest history. It and the horizon must fit in the model's context together.
        paths: the number of paths in each forecast.
        horizon: the length of each path.
    """

    def __init__(self, engine: Engine, capacity: int, paths: int, horizon: int) -> None:
        self._engine = engine
        paths_at_once = engine.planner.paths_at_once(engine.budget, capacity, paths, horizon)
        self._capacity = Capacity(0, paths_at_once, capacity, horizon)  # Each session has its own number of slots.
        self._slots: list[Slot] = []
        # It is replaced rather than changed, so that an interrupt can't leave it half updated.
        self._assigned: dict[Hashable, Slot] = {}

    def keep(self, keys: Sequence[Hashable]) -> None:
        """Give each of `keys` a slot, and free the slots of all others. A full device raises OutOfMemoryError."""
        assigned = {key: self._assigned[key] for key in keys if key in self._assigned}
        new_keys = [key for key in keys if key not in assigned]
        free = self._free_slots(assigned)
        missing = len(new_keys) + 1 - len(free)  # One slot stays spare, for `rebuild`.
        if missing > 0:
            # A session can't grow, and each is a batch of its own, so add ever larger ones to keep them few.
            count = max(missing, len(self._slots) // 2)
            session = self._engine.new_session(self._capacity._replace(slots=count))
            added = [Slot(session, index, _NO_ROWS) for index in range(count)]
            self._slots = self._slots + added
            free += added
        self._assigned = assigned | dict(zip(new_keys, free, strict=False))

    def rebuild(self, key: Hashable, window: Window, rows: int) -> Iterator[None]:
        """Read a window into a spare slot piece by piece, and at the end make that slot the key's.

        The key's old slot serves forecasts until then. If a new key takes the spare slot, this ends early.

        Args:
            key: a key that has a slot.
            window: its new history.
            rows: the number of bars in a piece.

        Yields:
            None after each piece, so that the caller can pause.
        """
        current_session = self._assigned[key].session
        # A slot of the same session keeps the key in the same batch.
        spare = min(self._free_slots(self._assigned), key=lambda slot: slot.session is not current_session)
        for end in range(rows, len(window.bars) + rows, rows):
            if spare in self._assigned.values():
                return
            self._read(spare.session, [spare], [Window(window.bars[:end], window.stamps)])
            yield
        if key in self._assigned and spare not in self._assigned.values():
            self._assigned = self._assigned | {key: spare}

    def read(self, keys: Sequence[Hashable], windows: Sequence[Window]) -> None:
        """Bring the caches of `keys` up to date with `windows`. A window past the capacity raises IndexError."""
        for session, members in self._by_session(keys).items():
            self._read(session, [self._assigned[keys[i]] for i in members], [windows[i] for i in members])

    def forecast(
        self, keys: Sequence[Hashable], windows: Sequence[Window], uniforms: np.ndarray, sampling: Sampling
    ) -> Rollout:
        """Do as `Engine.forecast`, with each window in the slot of its entry of `keys`."""
        self.read(keys, windows)
        parts = []
        for session, members in self._by_session(keys).items():
            indices = np.array([self._assigned[keys[i]].index for i in members])
            chosen = [windows[i] for i in members]
            sampled = rollout.sample(session, indices, chosen, uniforms[members], self._capacity.paths, sampling)
            parts.append((members, sampled))
        return rollout.gather(parts)

    def _free_slots(self, assigned: dict[Hashable, Slot]) -> list[Slot]:
        used = set(assigned.values())
        return [slot for slot in self._slots if slot not in used]

    def _by_session(self, keys: Sequence[Hashable]) -> dict[Session, list[int]]:
        """The indices into `keys`, grouped by the session of each key's slot."""
        groups: dict[Session, list[int]] = {}
        for i, key in enumerate(keys):
            groups.setdefault(self._assigned[key].session, []).append(i)
        return groups

    def _read(self, session: Session, slots: Sequence[Slot], windows: Sequence[Window]) -> None:
        """Run the rows of each window that its slot doesn't hold yet."""
        changed, starts, bars, stamps = [], [], [], []
        for slot, window in zip(slots, windows, strict=True):
            length = len(window.bars)
            if length > self._capacity.history:
                raise IndexError(f"a window of {length} bars overruns a cache of {self._capacity.history}")
            rows = np.concatenate([window.bars, window.stamps[:length]], axis=1, dtype=np.float32)
            cached = _common_prefix(slot.rows, rows)
            if slot.is_complete and cached == length == len(slot.rows):
                continue
            start = min(cached, length - 1)  # The last row always runs, to give the hidden state.
            slot.is_complete = False
            slot.rows = rows[:start]  # Only these rows are sure to be left if the passes are interrupted.
            changed.append((slot, rows))
            starts.append(start)
            bars.append(window.bars[start:])
            stamps.append(window.stamps[start:length])
        if not changed:
            return
        indices, first = np.array([slot.index for slot, _ in changed]), np.array(starts)
        rollout.encode(session, indices, first, bars)
        rollout.prefill(session, indices, first, first, stamps)
        rollout.decode_history(session, indices, first, first, np.array([len(part) for part in bars]))
        for slot, rows in changed:
            slot.rows = rows
            slot.is_complete = True
