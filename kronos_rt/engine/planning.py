"""Cutting a job into chunks that fit a memory budget. This changes no result: series and paths never see each other."""

from bisect import bisect_right

import numpy as np

from kronos_kernels.api import CACHE_STEP, SUFFIX_CACHE_STEP
from kronos_rt.engine.session import Capacity
from kronos_rt.engine.stages import Model, Stack
from kronos_rt.model.config import PredictorConfig, TokenizerConfig

_HISTORY_STEP = 64  # A capacity's history is rounded up to this, so that one session serves a growing history.
_FLOAT_BYTES = 4
_SCRATCH_ROUNDING = 2  # Temporary arrays lie in blocks whose sizes are powers of two, so they take up to twice as much.


def _round_up(number: int, step: int) -> int:
    return number + -number % step


def _ceil_div(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor


def even_part(total: int, most: int) -> int:
    """Return the size of a part when `total` is cut into the fewest equal parts of at most `most`, or of 1."""
    parts = _ceil_div(total, max(most, 1))
    return _ceil_div(total, parts)


def longest_first(lengths: np.ndarray) -> list[int]:
    """Return the indices of histories of these `lengths` in the order of chunks, which keeps like lengths together."""
    return np.argsort(-lengths, kind="stable").tolist()


def _cache_bytes(model: Model, stack: Stack) -> int:
    """The bytes of one position's keys and values, in all of a stack's caches."""
    return _FLOAT_BYTES * sum(heads * (size + _round_up(size, CACHE_STEP)) for heads, size in model.caches(stack))


def _activation_bytes(config: PredictorConfig | TokenizerConfig) -> int:
    """The bytes of one position's temporary arrays: about six of the model's width, and the feed-forward layer's."""
    return _SCRATCH_ROUNDING * _FLOAT_BYTES * (6 * config.d_model + config.ff_dim)


class Planner:
    """Estimates the memory of sessions, and chooses their capacity.

    The temporary arrays of different passes are added up, because blocks that are too small for one pass stay allocated
    for the pass that made them.

    Args:
        model: the model that they run.
        rows: the most positions of history in one pass, from the kernel set's `Budget`.
    """

    def __init__(self, model: Model, rows: int) -> None:
        self._context, self._rows = model.context, rows
        # Each of these is in bytes for one position.
        self._path_cache = _cache_bytes(model, "predictor") + _cache_bytes(model, "decoder")
        self._history_cache = _cache_bytes(model, "encoder") + self._path_cache
        self._predictor_activations = _activation_bytes(model.predictor)
        self._tokenizer_activations = _activation_bytes(model.tokenizer)
        self._logits = _SCRATCH_ROUNDING * _FLOAT_BYTES * (2**model.predictor.s1_bits + 2**model.predictor.s2_bits)

    def session_bytes(self, capacity: Capacity) -> int:
        """Return an upper estimate of the caches and temporary arrays of a session of this `capacity`."""
        slots, paths, history, horizon = capacity
        return self._history_bytes(slots, history) + slots * paths * self._path_bytes(history, horizon)

    def paths_at_once(self, budget: int, history: int, paths: int, horizon: int) -> int:
        """Return how many paths of one series to roll out at a time. It is at least 1.

        Args:
            budget: the bytes that the session may take.
            history: the length of the series' history.
            paths: how many paths are wanted in all.
            horizon: the length of each path.
        """
        # A history can't be cut. If it takes most of the budget or more, its paths still get a quarter.
        left = max(budget - self._history_bytes(1, history), budget // 4)
        return even_part(paths, left // self._path_bytes(history, horizon))

    def capacity(self, budget: int, job: Capacity) -> Capacity:
        """Return the capacity of the session for a job's first chunk.

        Args:
            budget: the bytes that the session may take. It gets one path of one series even if that takes more.
            job: the number of series that are waiting, their paths, their longest history and their horizon.
        """
        history = min(_round_up(job.history, _HISTORY_STEP), self._context)
        paths = self.paths_at_once(budget, job.history, job.paths, job.horizon)
        series_bytes = paths * self._path_bytes(job.history, job.horizon)

        def chunk_bytes(slots: int) -> int:
            return self._history_bytes(slots, history) + slots * series_bytes

        most_slots = bisect_right(range(1, job.slots + 1), budget, key=chunk_bytes)
        return Capacity(even_part(job.slots, most_slots), paths, history, job.horizon)

    def _history_bytes(self, slots: int, history: int) -> int:
        """The caches of so many histories, and the temporary arrays of the passes that read them."""
        history = min(_round_up(history, _HISTORY_STEP), _round_up(self._context, CACHE_STEP))
        rows_in_a_pass = min(slots * history, max(self._rows, history))
        activations = self._tokenizer_activations + self._predictor_activations
        return slots * history * self._history_cache + rows_in_a_pass * activations

    def _path_bytes(self, history: int, horizon: int) -> int:
        """The caches of one path, and its temporary arrays in the steps and in the decoder."""
        slides = history + horizon - 1 > self._context
        stepping = self._predictor_activations * (horizon if slides else 1) + self._logits
        decoding = self._tokenizer_activations * horizon
        return _round_up(horizon, SUFFIX_CACHE_STEP) * self._path_cache + stepping + decoding
