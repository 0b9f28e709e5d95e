"""The caches and tokens of some series, and the passes that advance them.

Tokens stay on the device, on tapes of [slots, paths, position, width]. The host supplies only what it knew before the
rollout began, so nothing waits for the device until a tape is read.
"""

from typing import NamedTuple

import numpy as np

from kronos_kernels.api import CALENDAR_SIZES, Array, Span
from kronos_rt.engine import buckets
from kronos_rt.engine.buckets import Buckets, padded
from kronos_rt.engine.graph_cache import GraphCache, out_of_memory_errors
from kronos_rt.engine.job import Sampling
from kronos_rt.engine.stages import Stack, Stages, State
from kronos_rt.model.config import BAR_WIDTH


class Capacity(NamedTuple):
    """The most that a session holds."""

    slots: int  # series
    paths: int
    history: int
    horizon: int

    def holds(self, other: "Capacity") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


class _SessionBuckets(NamedTuple):
    series: Buckets
    paths: Buckets
    history: Buckets
    window: Buckets
    horizon: Buckets


class Session:
    """Each method takes int arrays with an entry for each series of a batch; `slots` says which series those are.

    Histories of uneven length are padded on the right. Attention is causal and lengths are given with every call, so
    what padding leaves in a cache is never seen. Running positions again overwrites them. Where the kernel set asks
    for buckets, each method pads its shapes further, so a call leaves a series nothing live past its last position.
    """

    @out_of_memory_errors()
    def __init__(self, stages: Stages, room: Capacity, keep_logits: bool = False) -> None:
        self.stages, self.room, self.memory = stages, room, stages.memory
        slots, paths, history, horizon = room
        config, zeros = stages.model.predictor, self.memory.zeros
        self.window = min(history, stages.model.context)
        self._ladders, window = None, self.window
        if self.memory.budget.buckets:
            lengths = map(buckets.of_positions, (history, window, horizon))
            self._ladders = _SessionBuckets(buckets.of_series(slots), buckets.of_paths(paths), *lengths)
            # A padded pass may begin anywhere in a history. A path's begins at its first position.
            history, window = history + self._ladders.history.slack, window + self._ladders.window.slack

        def states(stack: Stack) -> tuple[State, State]:
            prefix = stages.state(stack, slots, 1, window)
            return prefix, stages.state(stack, slots, paths, horizon, self.window)._replace(prefix=prefix.suffix)

        self._encoder = stages.state("encoder", slots, 1, history)
        self._predictor, self._predictor_paths = states("predictor")
        self._decoder, self._decoder_paths = states("decoder")
        self.history_tokens = zeros((slots, 1, history, 2), np.int32)
        self.history_bars = zeros((slots, 1, window, BAR_WIDTH), np.float32)
        self.hidden = zeros((slots, 1, 1, config.d_model), np.float32)  # of the last position prefilled
        self.path_tokens = zeros((slots, paths, horizon, 2), np.int32)
        self.path_bars = zeros((slots, paths, horizon, BAR_WIDTH), np.float32)
        vocabularies = (2**config.s1_bits, 2**config.s2_bits) if keep_logits else ()
        self.logits = [zeros((slots, paths, horizon, size), np.float32) for size in vocabularies]
        self._zeros = np.zeros(slots, np.int32)
        self._programs = GraphCache(self.memory)

    def record_all(self, *, smaller: bool, slides: bool) -> None:
        """Record every bucket now. This overwrites the caches, so it is for a new session.

        `smaller`: also for fewer paths and a shorter horizon than the room's. `slides`: also past the context limit.
        Large passes go first, so that the small ones find their temporary memory already there.
        """
        if not (ladders := self._ladders):
            return
        rows, fields, settings = self.memory.budget.rows, len(CALENDAR_SIZES), Sampling().settings()
        path_counts, horizons = (
            ladder.sizes[::-1][: None if smaller else 1] for ladder in (ladders.paths, ladders.horizon)
        )
        for fewest, series in ladders.series.spans():
            slots, zero = np.arange(series), self._zeros[:series]
            for least, count in ladders.history.spans():
                if fewest == 1 or fewest * least <= rows:  # the rollout makes no larger batch
                    self.encode(slots, zero, np.zeros((series, count, BAR_WIDTH), np.float32))
            for least, count in ladders.window.spans():
                if fewest == 1 or fewest * least <= rows:
                    self.prefill(slots, zero, zero, zero + count, np.zeros((series, count, fields), np.int32))
                    self.decode_history(slots, zero, zero, count)
            self._programs.keep()
            for paths in path_counts:
                uniforms = np.zeros((series, paths, 2), np.float32)
                for count in [*(ladders.horizon.sizes[::-1] if slides else [1]), 0]:
                    if (index := min(count, self.room.horizon - 1)) or not count:
                        self.step(
                            slots, zero + 1, index, np.zeros((series, index, fields), np.int32), uniforms, settings
                        )
                for horizon in horizons:
                    self.decode_paths(slots, zero, paths, horizon)
                self._programs.keep()
        self.memory.read(self.hidden)  # the card is done when this returns

    def _series(self, *arrays: np.ndarray) -> list[np.ndarray]:
        assert self._ladders
        series = self._ladders.series.above(len(arrays[0]))
        return [padded(array, series) for array in arrays]

    def encode(self, slots: np.ndarray, start: np.ndarray, bars: np.ndarray) -> None:
        """Bars [S, T, 6] become the history's tokens from `start` on."""
        stages, memory, state, buffer = self.stages, self.memory, self._encoder, self.history_tokens
        if self._ladders:
            slots, start = self._series(slots, start)
            bars = padded(bars, len(slots), self._ladders.history.above(bars.shape[1]))

        def body(slots: Array, zero: Array, start: Array, bars: Array) -> None:
            memory.put(buffer, slots, start, stages.encode(bars, state, Span(slots, zero, start)))

        self._programs.run(("encode", bars.shape), body, slots, self._zeros[: len(slots)], start, bars[:, None])

    def prefill(
        self, slots: np.ndarray, first: np.ndarray, start: np.ndarray, counts: np.ndarray, stamps: np.ndarray
    ) -> None:
        """The predictor reads `counts` history tokens from `first` on, as positions from `start` on."""
        stages, memory, state = self.stages, self.memory, self._predictor
        if self._ladders:
            slots, first, start, counts = self._series(slots, first, start, counts)
            stamps = padded(stamps, len(slots), self._ladders.window.above(stamps.shape[1]))
        buffer, hidden, count = self.history_tokens, self.hidden, stamps.shape[1]

        def body(slots: Array, zero: Array, first: Array, start: Array, last: Array, stamps: Array) -> None:
            tokens, span = memory.take(buffer, slots, first, 1, count), Span(slots, zero, start)
            memory.put(hidden, slots, zero, stages.predict(tokens, stamps, last if count > 1 else None, state, span))

        inputs = slots, self._zeros[: len(slots)], first, start, counts - 1, stamps
        self._programs.run(("prefill", stamps.shape), body, *inputs)

    def decode_history(self, slots: np.ndarray, first: np.ndarray, start: np.ndarray, count: int) -> None:
        """The decoder reads `count` history tokens from `first` on, as positions from `start` on."""
        stages, memory, state = self.stages, self.memory, self._decoder
        buffer, bars = self.history_tokens, self.history_bars
        if self._ladders:
            (slots, first, start), count = self._series(slots, first, start), self._ladders.window.above(count)

        def body(slots: Array, zero: Array, first: Array, start: Array) -> None:
            tokens = memory.take(buffer, slots, first, 1, count)
            memory.put(bars, slots, start, stages.decode(tokens, state, Span(slots, zero, start)))

        self._programs.run(("history", len(slots), count), body, slots, self._zeros[: len(slots)], first, start)

    def step(
        self,
        slots: np.ndarray,
        prefix_length: np.ndarray,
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
        buffer, prefilled, kept = self.path_tokens, self.hidden, self.logits
        before = stamps.shape[1]
        if ladders := self._ladders:
            slots, prefix_length = self._series(slots, prefix_length)
            uniforms = padded(uniforms, len(slots), ladders.paths.above(uniforms.shape[1]))
            fitting = min(ladders.horizon.above(before), self.room.horizon - (index - before))
            stamps = padded(stamps, len(slots), before and fitting)
        (series, paths, _), count = uniforms.shape, stamps.shape[1]

        def body(slots: Array, prefix_length: Array, start: Array, last: Array, index: Array, *rest: Array) -> None:
            stamps, uniforms, settings = rest
            if count:
                tokens, span = memory.take(buffer, slots, start, paths, count), Span(slots, prefix_length, start)
                hidden = stages.predict(tokens, stamps, last if count > 1 else None, state, span)
            else:
                hidden = memory.take(prefilled, slots, start, paths, 1)
            tokens, *logits = stages.draw(hidden, uniforms, settings, state, Span(slots, prefix_length, index))
            for target, values in zip((buffer, *kept), (tokens, *logits), strict=False):
                memory.put(target, slots, index, values)

        zero = self._zeros[:series]
        inputs = (
            slots,
            prefix_length,
            zero + (index - before),
            zero + (before - 1),
            zero + index,
            stamps,
            uniforms,
            settings,
        )
        self._programs.run(("step", series, paths, count), body, *inputs)

    def decode_paths(self, slots: np.ndarray, prefix_length: np.ndarray, paths: int, horizon: int) -> None:
        """The paths' tokens become bars, after `shared` positions of the decoder's history."""
        stages, memory, state = self.stages, self.memory, self._decoder_paths
        buffer, bars = self.path_tokens, self.path_bars
        if self._ladders:
            slots, prefix_length = self._series(slots, prefix_length)
            paths, horizon = self._ladders.paths.above(paths), self._ladders.horizon.above(horizon)

        def body(slots: Array, zero: Array, prefix_length: Array) -> None:
            tokens = memory.take(buffer, slots, zero, paths, horizon)
            memory.put(bars, slots, zero, stages.decode(tokens, state, Span(slots, prefix_length, zero)))

        self._programs.run(("paths", len(slots), paths, horizon), body, slots, self._zeros[: len(slots)], prefix_length)
