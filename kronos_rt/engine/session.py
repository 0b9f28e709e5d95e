"""The caches and tokens of some series, and the passes that advance them.

Tokens stay on the device, on tapes of [slots, paths, position, width]. The host supplies only what it knew before the
rollout began, so nothing waits for the device until a tape is read.
"""

from typing import NamedTuple

import numpy as np

from kronos_kernels.api import Array, Span
from kronos_rt.engine.programs import Programs
from kronos_rt.engine.stages import BAR_WIDTH, Stack, Stages, State


class Room(NamedTuple):
    """The most that a session holds."""

    slots: int  # series
    paths: int
    history: int
    horizon: int

    def holds(self, other: "Room") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


class Session:
    """Each method takes int arrays with an entry for each series of a batch; `slots` says which series those are.

    Histories of uneven length are padded on the right. Attention is causal and lengths are given with every call, so
    what padding leaves in a cache is never seen. Running positions again overwrites them.
    """

    def __init__(self, stages: Stages, room: Room, keep_logits: bool = False) -> None:
        self.stages, self.room, self.memory = stages, room, stages.memory
        slots, paths, history, horizon = room
        config, zeros = stages.model.predictor, self.memory.zeros
        self.window = min(history, stages.model.context)

        def states(stack: Stack) -> tuple[State, State]:
            prefix = stages.state(stack, slots, 1, self.window)
            return prefix, stages.state(stack, slots, paths, horizon, self.window)._replace(prefix=prefix.own)

        self._encoder = stages.state("encoder", slots, 1, history)
        self._predictor, self._predictor_paths = states("predictor")
        self._decoder, self._decoder_paths = states("decoder")
        self.history_tokens = zeros((slots, 1, history, 2), np.int32)
        self.history_bars = zeros((slots, 1, self.window, BAR_WIDTH), np.float32)
        self.hidden = zeros((slots, 1, 1, config.d_model), np.float32)  # of the last position prefilled
        self.path_tokens = zeros((slots, paths, horizon, 2), np.int32)
        self.path_bars = zeros((slots, paths, horizon, BAR_WIDTH), np.float32)
        vocabularies = (2**config.s1_bits, 2**config.s2_bits) if keep_logits else ()
        self.logits = [zeros((slots, paths, horizon, size), np.float32) for size in vocabularies]
        self._zeros = np.zeros(slots, np.int32)
        self._programs = Programs(self.memory)

    def encode(self, slots: np.ndarray, start: np.ndarray, bars: np.ndarray) -> None:
        """Bars [S, T, 6] become the history's tokens from `start` on."""
        stages, memory, state, tape = self.stages, self.memory, self._encoder, self.history_tokens

        def body(slots: Array, zero: Array, start: Array, bars: Array) -> None:
            memory.put(tape, slots, start, stages.encode(bars, state, Span(slots, zero, start)))

        self._programs.run(("encode", bars.shape), body, slots, self._zeros[: len(slots)], start, bars[:, None])

    def prefill(
        self, slots: np.ndarray, first: np.ndarray, start: np.ndarray, counts: np.ndarray, stamps: np.ndarray
    ) -> None:
        """The predictor reads `counts` history tokens from `first` on, as positions from `start` on."""
        stages, memory, state = self.stages, self.memory, self._predictor
        tape, hidden, count = self.history_tokens, self.hidden, stamps.shape[1]

        def body(slots: Array, zero: Array, first: Array, start: Array, last: Array, stamps: Array) -> None:
            tokens, span = memory.take(tape, slots, first, 1, count), Span(slots, zero, start)
            memory.put(hidden, slots, zero, stages.predict(tokens, stamps, last if count > 1 else None, state, span))

        inputs = slots, self._zeros[: len(slots)], first, start, counts - 1, stamps
        self._programs.run(("prefill", stamps.shape), body, *inputs)

    def decode_history(self, slots: np.ndarray, first: np.ndarray, start: np.ndarray, count: int) -> None:
        """The decoder reads `count` history tokens from `first` on, as positions from `start` on."""
        stages, memory, state = self.stages, self.memory, self._decoder
        tape, bars = self.history_tokens, self.history_bars

        def body(slots: Array, zero: Array, first: Array, start: Array) -> None:
            tokens = memory.take(tape, slots, first, 1, count)
            memory.put(bars, slots, start, stages.decode(tokens, state, Span(slots, zero, start)))

        self._programs.run(("history", len(slots), count), body, slots, self._zeros[: len(slots)], first, start)

    def step(
        self,
        slots: np.ndarray,
        shared: np.ndarray,
        index: int,
        stamps: np.ndarray,
        uniforms: np.ndarray,
        settings: np.ndarray,
    ) -> None:
        """Draw each path's token number `index`, with uniforms [S, N, 2].

        First the predictor reads the T tokens before it, whose stamps are [S, T, 5]: none for the first token, one
        as a rule, and all of them once the window slides.
        """
        stages, memory, state = self.stages, self.memory, self._predictor_paths
        tape, prefilled, kept = self.path_tokens, self.hidden, self.logits
        (series, paths, _), count = uniforms.shape, stamps.shape[1]

        def body(slots: Array, shared: Array, start: Array, last: Array, index: Array, *rest: Array) -> None:
            stamps, uniforms, settings = rest
            if count:
                tokens, span = memory.take(tape, slots, start, paths, count), Span(slots, shared, start)
                hidden = stages.predict(tokens, stamps, last if count > 1 else None, state, span)
            else:
                hidden = memory.take(prefilled, slots, start, paths, 1)
            tokens, *logits = stages.draw(hidden, uniforms, settings, state, Span(slots, shared, index))
            for target, values in zip((tape, *kept), (tokens, *logits), strict=False):
                memory.put(target, slots, index, values)

        zero = self._zeros[:series]
        inputs = slots, shared, zero + (index - count), zero + (count - 1), zero + index, stamps, uniforms, settings
        self._programs.run(("step", series, paths, count), body, *inputs)

    def decode_paths(self, slots: np.ndarray, shared: np.ndarray, paths: int, horizon: int) -> None:
        """The paths' tokens become bars, after `shared` positions of the decoder's history."""
        stages, memory, state = self.stages, self.memory, self._decoder_paths
        tape, bars = self.path_tokens, self.path_bars

        def body(slots: Array, zero: Array, shared: Array) -> None:
            tokens = memory.take(tape, slots, zero, paths, horizon)
            memory.put(bars, slots, zero, stages.decode(tokens, state, Span(slots, shared, zero)))

        self._programs.run(("paths", len(slots), paths, horizon), body, slots, self._zeros[: len(slots)], shared)
