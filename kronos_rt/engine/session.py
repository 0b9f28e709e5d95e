"""The caches and tokens of some series, and the passes that advance them.

Tokens stay on the device, in buffers of [slots, paths, position, width]. The host supplies only what it knew before the
rollout began, so nothing waits for the device until a buffer is read.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kronos_kernels.api import Array, Span
from kronos_rt.engine.buckets import PassName, PassShape, SessionBuckets, padded
from kronos_rt.engine.graph_cache import GraphCache, out_of_memory_errors
from kronos_rt.engine.stages import Stack, Stages, State
from kronos_rt.model.config import BAR_WIDTH

# It is called after each pass, with the name of the pass and the seconds that it took.
PassObserver = Callable[[PassName, float], None]


class Capacity(NamedTuple):
    """The most that a session holds."""

    slots: int  # one for each series
    paths: int
    history: int
    horizon: int

    def holds(self, other: "Capacity") -> bool:
        """Return whether this capacity is at least as large as `other` in every field."""
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


class Session:
    """Device memory for some series, with the five passes over it. One thread uses it at a time.

    Each pass takes int arrays with an entry for each series of a batch, and `slots` says which series those are.

    Histories of uneven length are padded on the right. Attention is causal and lengths are given with every call, so
    what padding leaves in a cache is never seen. Running positions again overwrites them. Where the kernel set asks
    for buckets, shapes are padded further, so a pass may overwrite whatever a series had past its last position.

    Args:
        stages: the model on a backend.
        capacity: the most that the session must hold.
        keep_logits: whether to keep the coarse and fine logits of every step, in `logits`.
        observers: who is told of each pass. It is read at every pass, so its owner may change it later.

    Raises:
        OutOfMemoryError: if the device is full. Each pass can raise it too.
    """

    @out_of_memory_errors()
    def __init__(
        self, stages: Stages, capacity: Capacity, keep_logits: bool = False, observers: Sequence[PassObserver] = ()
    ) -> None:
        self.stages, self.capacity, self.memory = stages, capacity, stages.memory
        slots, paths, history, horizon = capacity
        self.window = min(history, stages.model.context)  # the positions that the predictor and the decoder hold
        self.buckets: SessionBuckets | None = None
        padded_history, padded_window = history, self.window
        if self.memory.budget.buckets:
            self.buckets = SessionBuckets(slots, paths, history, self.window, horizon)
            # A padded pass may begin anywhere in a history, so those caches need space for the padding. The caches of
            # paths need none: a pass over several of a path's positions always begins at its first.
            padded_history += self.buckets.history.max_padding
            padded_window += self.buckets.window.max_padding

        def history_and_path_states(stack: Stack) -> tuple[State, State]:
            of_history = stages.state(stack, slots, 1, padded_window)
            of_paths = stages.state(stack, slots, paths, horizon, self.window)
            return of_history, of_paths._replace(prefix=of_history.suffix)

        self._encoder = stages.state("encoder", slots, 1, padded_history)
        self._predictor, self._predictor_paths = history_and_path_states("predictor")
        self._decoder, self._decoder_paths = history_and_path_states("decoder")

        config, zeros = stages.model.predictor, self.memory.zeros
        self.history_tokens = zeros((slots, 1, padded_history, 2), np.int32)
        self.history_bars = zeros((slots, 1, padded_window, BAR_WIDTH), np.float32)
        self.hidden = zeros((slots, 1, 1, config.d_model), np.float32)  # of the last position prefilled
        self.path_tokens = zeros((slots, paths, horizon, 2), np.int32)
        self.path_bars = zeros((slots, paths, horizon, BAR_WIDTH), np.float32)
        vocabularies = (2**config.s1_bits, 2**config.s2_bits) if keep_logits else ()
        self.logits = [zeros((slots, paths, horizon, size), np.float32) for size in vocabularies]
        self.graphs = GraphCache(self.memory)
        self._zeros = np.zeros(slots, np.int32)
        self._observers = observers

    def synchronize(self) -> None:
        """Wait until the device has finished every pass so far."""
        self.memory.read(self.hidden[:1])

    def encode(self, slots: np.ndarray, start: np.ndarray, bars: np.ndarray) -> None:
        """Encode bars [S, T, 6] into the history tokens of `slots`, from position `start` on."""
        stages, memory, state, history_tokens = self.stages, self.memory, self._encoder, self.history_tokens

        def body(shape: PassShape, slots: Array, zero: Array, start: Array, bars: Array) -> None:
            tokens = stages.encode(bars.reshape(*shape, BAR_WIDTH), state, Span(slots, zero, start))
            memory.put(history_tokens, slots, start, tokens)

        shape = PassShape(len(slots), 1, bars.shape[1])
        self._run("encode", body, shape, [slots, self._zeros[: len(slots)], start], per_position=[bars])

    def prefill(
        self, slots: np.ndarray, first: np.ndarray, start: np.ndarray, counts: np.ndarray, stamps: np.ndarray
    ) -> None:
        """Run the predictor over history tokens, and leave the hidden state of each series' last one in `hidden`.

        Args:
            slots: the series.
            first: the first history token to read.
            start: the position that it takes in the predictor's caches.
            counts: how many tokens to read.
            stamps: their calendar fields [S, T, 5], where T is the largest count.
        """
        stages, memory, state = self.stages, self.memory, self._predictor
        history_tokens, last_hidden = self.history_tokens, self.hidden

        def body(
            shape: PassShape, slots: Array, zero: Array, first: Array, start: Array, last: Array, stamps: Array
        ) -> None:
            tokens = memory.take(history_tokens, slots, first, 1, shape.positions)
            span = Span(slots, zero, start)
            hidden = stages.predict(tokens, stamps, last if shape.positions > 1 else None, state, span)
            memory.put(last_hidden, slots, zero, hidden)

        shape = PassShape(len(slots), 1, stamps.shape[1])
        per_series = [slots, self._zeros[: len(slots)], first, start, counts - 1]
        self._run("prefill", body, shape, per_series, per_position=[stamps])

    def decode_history(self, slots: np.ndarray, first: np.ndarray, start: np.ndarray, count: int) -> None:
        """Run the decoder over history tokens, and leave the bars that it rebuilds in `history_bars`.

        Args:
            slots: the series.
            first: the first history token to read.
            start: the position that it takes in the decoder's caches.
            count: how many tokens to read of every series.
        """
        stages, memory, state = self.stages, self.memory, self._decoder
        history_tokens, history_bars = self.history_tokens, self.history_bars

        def body(shape: PassShape, slots: Array, zero: Array, first: Array, start: Array) -> None:
            tokens = memory.take(history_tokens, slots, first, 1, shape.positions)
            memory.put(history_bars, slots, start, stages.decode(tokens, state, Span(slots, zero, start)))

        shape = PassShape(len(slots), 1, count)
        self._run("decode_history", body, shape, [slots, self._zeros[: len(slots)], first, start])

    def step(
        self,
        slots: np.ndarray,
        prefix_length: np.ndarray,
        index: int,
        stamps: np.ndarray,
        uniforms: np.ndarray,
        settings: np.ndarray,
    ) -> None:
        """Draw one token for each path, into `path_tokens`.

        First the predictor reads the T tokens before it: none for the first token, one as a rule, and all of the
        path's tokens once the window slides.

        Args:
            slots: the series.
            prefix_length: how many positions of the predictor's history the paths see.
            index: which token of the path to draw, from 0.
            stamps: the calendar fields [S, T, 5] of the tokens to read.
            uniforms: the random numbers [S, N, 2].
            settings: the result of `Sampling.settings`.
        """
        stages, memory, state = self.stages, self.memory, self._predictor_paths
        path_tokens, last_hidden, kept_logits = self.path_tokens, self.hidden, self.logits

        def body(
            shape: PassShape,
            slots: Array,
            prefix_length: Array,
            start: Array,
            last: Array,
            index: Array,
            stamps: Array,
            uniforms: Array,
            settings: Array,
        ) -> None:
            if shape.positions:
                tokens = memory.take(path_tokens, slots, start, shape.paths, shape.positions)
                span = Span(slots, prefix_length, start)
                hidden = stages.predict(tokens, stamps, last if shape.positions > 1 else None, state, span)
            else:
                hidden = memory.take(last_hidden, slots, start, shape.paths, 1)
            tokens, *logits = stages.draw(hidden, uniforms, settings, state, Span(slots, prefix_length, index))
            memory.put(path_tokens, slots, index, tokens)
            for buffer, values in zip(kept_logits, logits, strict=False):
                memory.put(buffer, slots, index, values)

        count, zero = stamps.shape[1], self._zeros[: len(slots)]
        shape = PassShape(len(slots), uniforms.shape[1], count)
        per_series = [slots, prefix_length, zero + (index - count), zero + (count - 1), zero + index]
        self._run("step", body, shape, per_series, per_position=[stamps], per_path=[uniforms], fixed=[settings])

    def decode_paths(self, slots: np.ndarray, prefix_length: np.ndarray, paths: int, horizon: int) -> None:
        """Decode the paths' tokens into `path_bars`.

        Args:
            slots: the series.
            prefix_length: how many positions of the decoder's history the paths see.
            paths: how many paths of each series to decode.
            horizon: how many tokens each path has.
        """
        stages, memory, state = self.stages, self.memory, self._decoder_paths
        path_tokens, path_bars = self.path_tokens, self.path_bars

        def body(shape: PassShape, slots: Array, zero: Array, prefix_length: Array) -> None:
            tokens = memory.take(path_tokens, slots, zero, shape.paths, shape.positions)
            memory.put(path_bars, slots, zero, stages.decode(tokens, state, Span(slots, prefix_length, zero)))

        shape = PassShape(len(slots), paths, horizon)
        self._run("decode_paths", body, shape, [slots, self._zeros[: len(slots)], prefix_length])

    def _run(
        self,
        name: PassName,
        body: Callable[..., None],
        shape: PassShape,
        per_series: Sequence[np.ndarray],
        per_position: Sequence[np.ndarray] = (),
        per_path: Sequence[np.ndarray] = (),
        fixed: Sequence[np.ndarray] = (),
    ) -> None:
        """Pad a pass to its bucket, if there are buckets, and run it.

        Args:
            name: which pass it is.
            body: it is called with the padded shape, and then with the inputs below on the device, in their order.
                It must not refer to the session: a recording may keep it, and that cycle would keep the session's
                memory until the garbage collector runs.
            shape: the shape before padding.
            per_series: inputs of [S].
            per_position: inputs of [S, T, ...].
            per_path: inputs of [S, N, ...].
            fixed: inputs that are never padded.
        """
        if self.buckets:
            shape = self.buckets.round_up(name, shape)
            per_series = [padded(array, shape.series) for array in per_series]
            per_position = [padded(array, shape.series, shape.positions) for array in per_position]
            per_path = [padded(array, shape.series, shape.paths) for array in per_path]
        started = time.perf_counter()
        self.graphs.run((name, shape), partial(body, shape), *per_series, *per_position, *per_path, *fixed)
        if self._observers:
            self.synchronize()
            seconds = time.perf_counter() - started
            for observer in self._observers:
                observer(name, seconds)
