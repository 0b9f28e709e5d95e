"""The engine: windows in, sampled futures out."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from kronos_kernels.api import CALENDAR_SIZES
from kronos_rt.engine import planning, rollout
from kronos_rt.engine.graph_cache import OutOfMemoryError
from kronos_rt.engine.job import Rollout, Sampling, Window
from kronos_rt.engine.session import Capacity, Session
from kronos_rt.engine.stages import Stages
from kronos_rt.errors import DataError, OptionError
from kronos_rt.model.config import BAR_WIDTH

MAX_LOOKBACK = 65_536  # the encoder attends over the whole history, at a cost that grows with its square
_IDLE_SESSIONS = 4

log = logging.getLogger("kronos_rt")
Result = TypeVar("Result")


class _Warm(NamedTuple):
    """A session with every bucket recorded."""

    jobs: Capacity  # the largest that it serves, if need be in chunks
    session: Session
    turn: threading.Lock


class Engine:
    """Safe to call from many threads and after a fork: each call takes a session of its own, and there is no lock.

    On a GPU, calls within the shapes of a warm-up take turns at its session instead, as they would at the card.
    """

    def __init__(self, stages: Stages, backend: str) -> None:
        self.stages, self.backend, self.model = stages, backend, stages.model
        self.name, self.context, self.label = self.model.name, self.model.context, self.model.label
        self.max_lookback = MAX_LOOKBACK
        self.budget = stages.memory.budget.bytes
        self._idle: deque[Session] = deque(maxlen=_IDLE_SESSIONS)
        self._warm: list[_Warm] = []

    def forecast(
        self,
        windows: Sequence[Window],
        uniforms: np.ndarray,
        sampling: Sampling,
        progress: rollout.Progress | None = None,
    ) -> Rollout:
        """A path for each of uniforms[series, paths, horizon, 2]. `progress` counts the tokens drawn."""
        _, paths, horizon, _ = uniforms.shape

        def run(session: Session, chunk: list[int], at_once: int) -> Rollout:
            return self._run(session, [windows[i] for i in chunk], uniforms[chunk], at_once, sampling, progress)

        return rollout.gather(self._in_chunks(self._checked_lengths(windows, horizon), paths, horizon, run))

    def embed(self, windows: Sequence[Window]) -> np.ndarray:
        """The predictor's last hidden state, float32 [series, width]."""

        def run(session: Session, chunk: list[int], _: int) -> np.ndarray:
            self._read(session, [windows[i] for i in chunk])
            return session.memory.read(session.hidden[: len(chunk)])[:, 0, 0]

        hidden = np.empty((len(windows), self.model.predictor.d_model), np.float32)
        for chunk, rows in self._in_chunks(self._checked_lengths(windows, 0), 1, 1, run):
            hidden[chunk] = rows
        return hidden

    def score(self, window: Window, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, Rollout]:
        """Teacher forcing: follow tokens [paths, horizon, 2] instead of sampling, to compare backends.

        Returns the history's tokens [lookback, 2], the coarse and fine logits [paths, horizon, V], and the rollout.
        """
        paths, horizon, _ = tokens.shape
        (length,) = self._checked_lengths([window], horizon)
        session = Session(self.stages, Capacity(1, paths, int(length), horizon), keep_logits=True)
        # At a boundless temperature all tokens are as likely, so a number picks the token in whose share it lies.
        config = self.model.predictor
        uniforms = ((tokens + 0.5) / [2**config.s1_bits, 2**config.s2_bits]).astype(np.float32)
        result = self._run(session, [window], uniforms[None], paths, Sampling(temperature=1e30), None)
        history, coarse, fine = (session.memory.read(buffer)[0] for buffer in (session.history_tokens, *session.logits))
        return history[0, :length], coarse[:paths, :horizon], fine[:paths, :horizon], result

    def warmup(self, *, series: int, lookback: int, horizon: int, paths: int) -> None:
        """Allocate and record what a forecast of this size needs; on a GPU, any smaller one too, and for good."""
        window = Window(np.zeros((lookback, BAR_WIDTH), np.float32), np.zeros((lookback + horizon, 5), np.int32))
        jobs, lengths = (
            Capacity(series, paths, lookback, horizon),
            self._checked_lengths([window], horizon).repeat(series),
        )
        if self.stages.memory.budget.buckets and not self._warm_for(jobs):
            self._idle.clear()

            def prepare(budget: int) -> Session:
                _, room = next(planning.chunks(self.model, budget, lengths, paths, horizon))
                session = Session(self.stages, room)
                session.record_all(smaller=True, slides=lookback + horizon - 1 > self.context)
                return session

            session = self._shrinking(prepare, lambda: lengths, paths, horizon)
            # One that a larger warm-up covers is let go.
            self._warm = [*(w for w in self._warm if not jobs.holds(w.jobs)), _Warm(jobs, session, threading.Lock())]
        self.forecast([window] * series, np.zeros((series, paths, horizon, 2), np.float32), Sampling())

    def new_session(self, room: Capacity) -> Session:
        """A session for the caller to keep, as a stream does. On a GPU its passes are recorded at once."""
        session = Session(self.stages, room)
        session.record_all(smaller=False, slides=False)
        return session

    def _warm_for(self, job: Capacity) -> _Warm | None:
        return next((warm for warm in self._warm if warm.jobs.holds(job)), None)

    def _in_chunks(
        self, lengths: np.ndarray, paths: int, horizon: int, run: Callable[[Session, list[int], int], Result]
    ) -> list[tuple[list[int], Result]]:
        """run(session, series' positions, paths at once) for groups of series that fit in memory."""
        done: list[tuple[list[int], Result]] = []
        if self._warm and (warm := self._warm_for(Capacity(len(lengths), paths, int(lengths.max(initial=0)), horizon))):
            for chunk, room in planning.chunks_within(warm.session.room, lengths, paths):
                with warm.turn:
                    done.append((chunk.tolist(), run(warm.session, chunk.tolist(), room.paths)))
            return done
        waiting = np.ones(len(lengths), bool)

        def finish(budget: int) -> None:
            (left,) = waiting.nonzero()
            for chunk, room in planning.chunks(self.model, budget, lengths[left], paths, horizon):
                positions = left[chunk].tolist()
                with self._session(room) as session:
                    done.append((positions, run(session, positions, room.paths)))
                del session  # or it would outlive being let go for a larger one
                waiting[positions] = False

        self._shrinking(finish, lambda: lengths[waiting], paths, horizon)
        return done

    def _shrinking(
        self, attempt: Callable[[int], Result], waiting: Callable[[], np.ndarray], paths: int, horizon: int
    ) -> Result:
        """attempt(budget), with ever less of it while memory runs out, down to one path of one series."""
        budget = self.budget
        while True:
            try:
                return attempt(budget)
            except OutOfMemoryError:
                _, room = next(planning.chunks(self.model, budget, waiting(), paths, horizon))
                if room.slots == room.paths == 1 and not self._idle:
                    raise
            # Out here, the traceback has let go of the failed session.
            self._idle.clear()
            budget = min(budget, planning.room_bytes(self.model, room)) // 2
            log.warning("out of memory with %d series and %d paths at once: trying fewer", room.slots, room.paths)

    def _checked_lengths(self, windows: Sequence[Window], horizon: int) -> np.ndarray:
        """Kernels index raw memory, so nothing out of range may reach them."""
        if horizon > self.context:
            raise OptionError(f"horizon {horizon} is more than the context of {self.name}, {self.context} bars")
        for bars, stamps in windows:
            if not 1 <= len(bars) <= self.max_lookback:
                raise OptionError(f"a lookback is from 1 to {self.max_lookback} bars, not {len(bars)}")
            if bars.shape[1:] != (BAR_WIDTH,) or not np.isfinite(bars).all():
                raise DataError(f"each bar must be {BAR_WIDTH} finite numbers")
            if stamps.shape[1:] != (len(CALENDAR_SIZES),) or len(stamps) < len(bars) + horizon:
                raise DataError(f"{len(bars)} bars and a horizon of {horizon} need {len(bars) + horizon} timestamps")
            if stamps.min() < 0 or (stamps >= CALENDAR_SIZES).any():
                raise DataError("a calendar field (minute, hour, weekday, day, month) is out of range")
        return np.array([len(window.bars) for window in windows])

    @contextlib.contextmanager
    def _session(self, room: Capacity) -> Iterator[Session]:
        """An idle session that is large enough, with its programs and warm pages, or else a new one."""
        for session in reversed(self._idle.copy()):
            if session.room.holds(room):
                with contextlib.suppress(ValueError):  # another thread was first
                    self._idle.remove(session)
                    break
        else:
            self._idle.clear()  # all are too small, and a large job shouldn't carry them along
            session = Session(self.stages, room)
        yield session
        self._idle.append(session)

    def _read(self, session: Session, windows: Sequence[Window]) -> tuple[np.ndarray, np.ndarray]:
        slots, lengths = np.arange(len(windows)), np.array([len(window.bars) for window in windows])
        rollout.encode(session, slots, np.zeros_like(slots), [window.bars for window in windows])
        rollout.prefill_window(session, slots, lengths, [window.stamps for window in windows])
        return slots, lengths

    def _run(
        self,
        session: Session,
        windows: Sequence[Window],
        uniforms: np.ndarray,
        at_once: int,
        sampling: Sampling,
        progress: rollout.Progress | None,
    ) -> Rollout:
        slots, lengths = self._read(session, windows)
        decoded = rollout.decoded_lengths(session, lengths, uniforms.shape[2])
        rollout.decode_history(session, slots, lengths - decoded, np.zeros_like(slots), decoded)
        return rollout.sample(session, slots, windows, uniforms, at_once, sampling, progress)
