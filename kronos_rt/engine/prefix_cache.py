"""Histories whose caches stay in memory, so that a forecast pays only for the bars that changed.

Each place remembers the very rows that it was fed. A new window is compared with them and run from the first row that
differs, so appending, replacing, amending and recovering from an interrupt are all one case.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kronos_rt.engine import planning, rollout
from kronos_rt.engine.core import Engine
from kronos_rt.engine.job import Rollout, Sampling, Window
from kronos_rt.engine.session import Capacity, Session
from kronos_rt.model.config import BAR_WIDTH

_NOTHING = np.empty((0, BAR_WIDTH + 5), np.float32)


@dataclass(eq=False)
class Slot:
    """A slot of a session."""

    session: Session
    slot: int
    rows: np.ndarray  # what its caches hold: each bar beside its stamp
    whole: bool = False  # whether its hidden state is that of the last of `rows`


class PrefixCache:
    """For one thread at a time. No history may be longer than `capacity`, which leaves the horizon its context."""

    def __init__(self, engine: Engine, capacity: int, paths: int, horizon: int) -> None:
        self._engine = engine
        at_once = planning.paths_at_once(engine.model, engine.budget, capacity, paths, horizon)
        self._room = Capacity(0, at_once, capacity, horizon)
        self._places: list[Slot] = []
        self._taken: dict[Hashable, Slot] = {}

    def keep(self, keys: Sequence[Hashable]) -> None:
        """Give each key a place, and free the others'."""
        taken = {key: self._taken[key] for key in keys if key in self._taken}
        used, new = set(taken.values()), [key for key in keys if key not in taken]
        free = [place for place in self._places if place not in used]
        if len(free) <= len(new):
            # Sessions can't grow, and each is a batch of its own, so add ever larger ones. One place stays spare.
            slots = max(len(new) - len(free) + 1, len(self._places) // 2)
            session = self._engine.new_session(self._room._replace(slots=slots))
            added = [Slot(session, slot, _NOTHING) for slot in range(slots)]
            self._places, free = self._places + added, free + added
        self._taken = taken | dict(zip(new, free, strict=False))

    def rebuild(self, key: Hashable, window: Window, rows: int) -> Iterator[None]:
        """Read a window into a spare place, pausing after every `rows`. At the end that place becomes the key's."""
        used, home = set(self._taken.values()), self._taken[key].session
        spare = min((place for place in self._places if place not in used), key=lambda p: p.session is not home)
        for end in range(rows, len(window.bars) + rows, rows):
            if spare in self._taken.values():  # a symbol has joined since
                return
            self._read(spare.session, [spare], [Window(window.bars[:end], window.stamps)])
            yield
        if key in self._taken and spare not in self._taken.values():
            self._taken = self._taken | {key: spare}

    def read(self, keys: Sequence[Hashable], windows: Sequence[Window]) -> None:
        """Bring the keys' caches up to these windows."""
        for session, members in self._by_session(keys).items():
            self._read(session, [self._taken[keys[i]] for i in members], [windows[i] for i in members])

    def forecast(
        self, keys: Sequence[Hashable], windows: Sequence[Window], uniforms: np.ndarray, sampling: Sampling
    ) -> Rollout:
        """As `Engine.forecast`."""
        self.read(keys, windows)
        parts = []
        for session, members in self._by_session(keys).items():
            slots = np.array([self._taken[keys[i]].slot for i in members])
            chosen = [windows[i] for i in members]
            parts.append(
                (members, rollout.sample(session, slots, chosen, uniforms[members], self._room.paths, sampling))
            )
        return rollout.gather(parts)

    def _by_session(self, keys: Sequence[Hashable]) -> dict[Session, list[int]]:
        groups: dict[Session, list[int]] = {}
        for i, key in enumerate(keys):
            groups.setdefault(self._taken[key].session, []).append(i)
        return groups

    def _read(self, session: Session, places: Sequence[Slot], windows: Sequence[Window]) -> None:
        changed, starts, bars, stamps = [], [], [], []
        for place, window in zip(places, windows, strict=True):
            length = len(window.bars)
            if length > self._room.history:
                raise IndexError(f"a window of {length} bars overruns a cache of {self._room.history}")
            rows = np.concatenate([window.bars, window.stamps[:length]], axis=1, dtype=np.float32)
            same = (rows[: len(place.rows)] == place.rows[:length]).ravel()
            agreed = len(same) // rows.shape[1] if same.all() else int(same.argmin()) // rows.shape[1]
            if not (place.whole and agreed == length == len(place.rows)):
                start = min(agreed, length - 1)
                place.whole = False
                place.rows = rows[:start]  # all that is sure to be left if this is interrupted
                changed.append((place, rows))
                starts.append(start)
                bars.append(window.bars[start:])
                stamps.append(window.stamps[start:length])
        if changed:
            slots, first = np.array([place.slot for place, _ in changed]), np.array(starts)
            rollout.encode(session, slots, first, bars)
            rollout.prefill(session, slots, first, first, stamps)
            rollout.decode_history(session, slots, first, first, np.array([len(part) for part in bars]))
            for place, rows in changed:
                place.rows = rows
                place.whole = True
