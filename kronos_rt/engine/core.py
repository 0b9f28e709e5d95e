"""The engine: windows in, sampled futures out."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from kronos_kernels.api import CALENDAR_SIZES
from kronos_rt.engine import planning, rollout
from kronos_rt.engine.job import Rollout, Sampling, Window
from kronos_rt.engine.session import Room, Session
from kronos_rt.engine.stages import BAR_WIDTH, Stages
from kronos_rt.errors import DataError, OptionError

MAX_LOOKBACK = 65_536  # the encoder attends over the whole history, at a cost that grows with its square
_IDLE_SESSIONS = 4


class Engine:
    """Safe to call from many threads and after a fork: each call takes a session of its own, and there is no lock."""

    def __init__(self, stages: Stages, backend: str) -> None:
        self.stages, self.backend, self.model = stages, backend, stages.model
        self.name, self.context, self.is_demo = self.model.name, self.model.context, self.model.is_demo
        self.max_lookback = MAX_LOOKBACK
        self.budget = stages.memory.budget.bytes
        self._idle: deque[Session] = deque(maxlen=_IDLE_SESSIONS)

    def forecast(
        self,
        windows: Sequence[Window],
        uniforms: np.ndarray,
        sampling: Sampling,
        progress: rollout.Progress | None = None,
    ) -> Rollout:
        """A path for each of uniforms[series, paths, horizon, 2]. `progress` counts the tokens drawn."""
        _, paths, horizon, _ = uniforms.shape
        lengths, parts = self._checked_lengths(windows, horizon), []
        for chunk, room in planning.chunks(self.model, self.budget, lengths, paths, horizon):
            with self._session(room) as session:
                chosen = [windows[i] for i in chunk]
                parts.append(
                    (chunk.tolist(), self._run(session, chosen, uniforms[chunk], room.paths, sampling, progress))
                )
        return rollout.gather(parts)

    def embed(self, windows: Sequence[Window]) -> np.ndarray:
        """The predictor's last hidden state, float32 [series, width]."""
        lengths = self._checked_lengths(windows, 0)
        hidden = np.empty((len(windows), self.model.predictor.d_model), np.float32)
        for chunk, room in planning.chunks(self.model, self.budget, lengths, 1, 1):
            with self._session(room) as session:
                self._read(session, [windows[i] for i in chunk])
                hidden[chunk] = session.memory.read(session.hidden)[: len(chunk), 0, 0]
        return hidden

    def score(self, window: Window, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, Rollout]:
        """Teacher forcing: follow tokens [paths, horizon, 2] instead of sampling, to compare backends.

        Returns the history's tokens [lookback, 2], the coarse and fine logits [paths, horizon, V], and the rollout.
        """
        paths, horizon, _ = tokens.shape
        (length,) = self._checked_lengths([window], horizon)
        session = Session(self.stages, Room(1, paths, int(length), horizon), keep_logits=True)
        # At a boundless temperature all tokens are as likely, so a number picks the token in whose share it lies.
        config = self.model.predictor
        uniforms = ((tokens + 0.5) / [2**config.s1_bits, 2**config.s2_bits]).astype(np.float32)
        result = self._run(session, [window], uniforms[None], paths, Sampling(temperature=1e30), None)
        history, coarse, fine = (session.memory.read(tape)[0] for tape in (session.history_tokens, *session.logits))
        return history[0, :length], coarse[:paths, :horizon], fine[:paths, :horizon], result

    def warmup(self, *, series: int, lookback: int, horizon: int, paths: int) -> None:
        """Allocate and record what a forecast of this size needs."""
        window = Window(np.zeros((lookback, BAR_WIDTH), np.float32), np.zeros((lookback + horizon, 5), np.int32))
        self.forecast([window] * series, np.zeros((series, paths, horizon, 2), np.float32), Sampling())

    def new_session(self, room: Room) -> Session:
        """A session for the caller to keep, as a stream does."""
        return Session(self.stages, room)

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
    def _session(self, room: Room) -> Iterator[Session]:
        """An idle session that is large enough, with its programs and warm pages, or else a new one."""
        for session in reversed(self._idle.copy()):
            if session.room.holds(room):
                with contextlib.suppress(ValueError):  # another thread was first
                    self._idle.remove(session)
                    break
        else:
            self._idle.clear()  # all are too small, and a large job shouldn't carry them along
            session = self.new_session(room)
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
