"""The interface that every kernel set implements.

Activations are [S, N, T, width]: T new positions for each of N paths of each of S series. Operations return new
arrays, and one that writes a cache or a tape returns it too, so a pass over them can be traced. Whatever varies from
call to call (lengths, positions, settings, random numbers) is an array, so a recorded pass can be replayed.
Operations are called only inside a pass that is being recorded.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

# Each kernel set has its own types for these, and its own layout inside a Matrix and a Cache.
Array = Any
Matrix = Any
Cache = Any

Replay = Callable[[], None]
Recorder = Callable[[Callable[[], None]], Replay]

NORM_EPSILON = 1e-5
CALENDAR_SIZES = (60, 24, 7, 32, 13)  # minute, hour, weekday, day, month


class Span(NamedTuple):
    """Where a call's positions lie. Each field is int32 [S]; new position t is number shared + start + t."""

    slots: Array | None  # each series' place in the caches; None for 0, 1, ... (traced passes only)
    prefix_length: Array  # positions of the shared prefix that come first
    start: Array  # positions already in the path's own cache


class Embedding(NamedTuple):
    """Three look-up tables, [rows, width] each."""

    coarse: Array
    fine: Array
    calendar: Array  # the tables of CALENDAR_SIZES, one after another


class Budget(NamedTuple):
    """How much work a kernel set likes at once."""

    bytes: int  # of caches and activations
    rows: int  # of history in one pass
    buckets: bool = False  # recording is dear, so shapes are padded to a few sizes


class Memory(Protocol):
    """Arrays on a device, and recorded work on them. Only `read` waits for the device.

    Running out of memory raises MemoryError.
    """

    budget: Budget

    def zeros(self, shape: tuple[int, ...], dtype: type) -> Array:
        """A contiguous array of np.float32 or np.int32."""

    def constant(self, values: np.ndarray) -> Array:
        """A copy on the device."""

    def view(self, words: Array, dtype: type) -> Array:
        """The same int32 memory, seen as np.float32 or np.int32."""

    def write(self, array: Array, values: np.ndarray) -> None:
        """Copy to the device. `values` may be changed as soon as this returns."""

    def read(self, array: Array) -> np.ndarray:
        """A copy on the host, after all earlier work."""

    def take(self, buffer: Array, slots: Array | None, first: Array, paths: int, count: int) -> Array:
        """tape[slots[s], :paths, first[s] : first[s] + count] for each s. A tape of one path serves all paths."""

    def put(self, buffer: Array, slots: Array, first: Array, values: Array) -> Array:
        """The inverse of `take`, in place."""

    def recorder(self) -> Recorder:
        """A function that turns a pass over the operations into one that replays it.

        The pass must do the same when run twice. What one recorder made shares temporary memory, so it runs one at a
        time. The caller keeps alive the arrays that the pass used but did not make.
        """


class Kernels(Memory, Protocol):
    """The fused operations of the forward pass."""

    def matrix(
        self, weight: np.ndarray, bias: np.ndarray | None = None, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        """Pack [outputs, inputs] weights. `gated`: SwiGLU, gate rows then up rows. `exact`: always float32."""

    def cache(
        self,
        slots: int,
        paths: int,
        heads: int,
        capacity: int,
        size: int,
        *,
        exact: bool = False,
        is_suffix: bool = False,
    ) -> Cache:
        """Room for keys and values. No call may write past `capacity`.

        `follows`: it holds what comes after a shared prefix, and can't serve as a prefix itself.
        """

    def linear(self, x: Array, matrix: Matrix, *, norm: bool = False, residual: Array | None = None) -> Array:
        """residual + matrix(x), after RMSNorm without a gain if `norm`."""

    def norm(self, x: Array, gain: Array) -> Array:
        """RMSNorm."""

    def qkv(self, x: Array, matrix: Matrix, rotary: Array, cache: Cache, span: Span) -> tuple[Array, Cache]:
        """RMSNorm, project to queries, keys and values, rotate the first two, and cache the last two.

        `rotary` is [positions, 2, size / 2]: cosines, then sines. Returns the queries.
        """

    def kv(self, x: Array, matrix: Matrix, cache: Cache, span: Span) -> Cache:
        """As `qkv`, with no queries and no rotation."""

    def attention(self, q: Array, suffix: Cache, prefix: Cache | None, span: Span) -> Array:
        """softmax(q k) v over the series' `shared` positions of `prefix`, then the path's own up to start + t."""

    def fine_attention(self, table: Array, coarse: Array, suffix: Cache, prefix: Cache, span: Span) -> Array:
        """Attention of table[coarse] ([S, N, 1, 1] ids) over `shared` positions of `prefix` and `start` of `own`."""

    def binarise(self, x: Array, matrix: Matrix, coarse_bits: int) -> Array:
        """Project, and pack the signs into int32 [S, N, T, 2], least significant bit first."""

    def unbinarise(self, tokens: Array, matrix: Matrix, coarse_bits: int) -> Array:
        """Unpack to bits of -1 and 1, and project."""

    def embed(self, tokens: Array, stamps: Array, tables: Embedding) -> Array:
        """The sum of seven rows. `stamps` is int32 [S, T, 5], the same for all paths."""

    def sample(self, logits: Array, uniforms: Array, settings: Array, coarse: Array | None = None) -> Array:
        """Draw from [S, N, 1, V] by inverse CDF, in vocabulary order over the kept tokens.

        `settings` is float32 [temperature, top-k or 0, top-p], with at most one filter on. Top-k keeps ties; top-p
        keeps a token if those more likely hold at most p. Without `coarse` it uses uniforms[S, N, 0] and returns
        [S, N, 1, 1]; with it, uniforms[S, N, 1], and returns both subtokens, [S, N, 1, 2].
        """
