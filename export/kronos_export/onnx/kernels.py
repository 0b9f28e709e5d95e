"""A kernel set whose operations are ONNX nodes: running the forward pass over it writes the graph.

A graph's caches hold exactly the call's series and paths, so `Span.slots` is not read. Attention is written out,
since TensorRT builds the `Attention` operator neither in float32 nor at a head size of 52.
"""

from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from kronos_export.onnx.values import (
    WEIGHT,
    Operand,
    Value,
    arange,
    concat,
    constant,
    minimum,
    op,
    top_values,
    vector,
    where,
    zeros,
)
from kronos_kernels.api import CALENDAR_SIZES, NORM_EPSILON, Embedding, Span
from kronos_rt.errors import OptionError

_HIDDEN = -1e30  # added to a score that must get no weight


class Matrix(NamedTuple):
    weight: Value  # [inputs, outputs]
    bias: Value | None
    gated: bool
    inputs: int
    outputs: int


class Cache(NamedTuple):
    keys: Value  # [S, heads * N, capacity, size]: all paths of one head lie together
    values: Value
    heads: int
    size: int
    capacity: Value  # [1]: the same value for all of a stack's caches, so that they share their masks


def _positions(first: Value, count: Value) -> Value:
    """int64 [S, count]: first[s], first[s] + 1, ..."""
    return first.cast(np.int64).unsqueeze(1) + arange(count)


def _mask(cache: Cache, visible: Value) -> Value:
    """[S, 1, T, capacity], to add to scores: hides all but the first visible[S, T] keys."""
    return where(arange(cache.capacity) < visible.unsqueeze(1, 3), constant(0, np.float32), _HIDDEN)


def _by_head(x: Value, cache: Cache, count: Value) -> Value:
    """[S, N, T, width] as [S, heads * N, T, size], in the cache's type."""
    heads = x.cast(cache.keys.dtype).reshape(0, -1, cache.heads, cache.size).transpose(0, 2, 1, 3)
    return heads.reshape(0, -1, count, cache.size)


def _scores(q: Value, cache: Cache) -> Value:
    return (q @ cache.keys.transpose(0, 1, 3, 2)).cast(np.float32)


def _laid_out(x: Value, like: Value) -> Value:
    """x with the series, paths and positions of `like`. `Forward` reads those from `shape`."""
    return replace(x, shape=like.shape)


def rows(x: Value) -> Value:
    """x [S, N, T, width], with its S, N and T noted. Asked of one tensor, they are computed once for all layers."""
    return x if x.shape else replace(x, shape=(x.size(0), x.size(1), x.size(2)))


class OnnxKernels:
    """In float16, products and caches are float16; the residual stream, norms, softmax and sampling stay float32."""

    def __init__(self, precision: str = "float32") -> None:
        self._dtype = np.dtype(precision)

    def constant(self, values: np.ndarray) -> Value:
        return constant(values, kind=WEIGHT)

    def take(self, buffer: Value, slots: None, first: Value, paths: Any, count: int) -> Value:
        """Only as a stage uses it: one position of every path."""
        assert slots is None and count == 1
        index = first.cast(np.int64).unsqueeze(1, 2, 3).expand(1, paths, 1, buffer.size(3))
        return op("GatherElements", buffer, index, axis=2)

    def matrix(
        self, weight: np.ndarray, bias: np.ndarray | None = None, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        dtype = np.dtype(np.float32) if exact else self._dtype
        if (largest := np.abs(weight).max()) > np.finfo(dtype).max:
            raise OptionError(f"this model has a weight of {largest:.3g}, too large for {dtype}: export it in float32")
        packed = constant(weight.T, dtype, WEIGHT)
        return Matrix(packed, None if bias is None else self.constant(bias), gated, *weight.T.shape)

    def cache(
        self,
        slots: Operand,
        paths: Operand,
        heads: int,
        capacity: Operand,
        size: int,
        *,
        exact: bool = False,
        is_suffix: bool = False,
    ) -> Cache:
        empty = zeros(np.float32 if exact else self._dtype, slots, paths * heads, capacity, size)
        return Cache(empty, empty, heads, size, vector(capacity))

    def linear(self, x: Value, matrix: Matrix, *, norm: bool = False, residual: Value | None = None) -> Value:
        y = self.norm(x, constant(np.ones(matrix.inputs, np.float32))) if norm else x
        y = (y.cast(matrix.weight.dtype) @ matrix.weight).cast(np.float32)
        if matrix.bias is not None:
            y += matrix.bias
        if matrix.gated:
            gate, up = y.split(3, 2)
            y = gate * op("Sigmoid", gate) * up
        return _laid_out(y if residual is None else residual + y, rows(x))

    def norm(self, x: Value, gain: Value) -> Value:
        return _laid_out(op("RMSNormalization", x, gain, axis=-1, epsilon=NORM_EPSILON), x)

    def qkv(self, x: Value, matrix: Matrix, rotary: Value, cache: Cache, span: Span) -> tuple[Value, Cache]:
        x = rows(x)
        _, paths, count = x.shape
        q, k, v = self.linear(x, matrix, norm=True).reshape(0, -1, matrix.outputs).split(2, 3)
        positions = _positions(span.prefix_length + span.start, count).unsqueeze(1).expand(1, paths, 1).reshape(0, -1)
        cos, sin = (rotary.gather(positions).gather(half, 2) for half in range(2))
        q, k = (op("RotaryEmbedding", part, cos, sin, num_heads=cache.heads) for part in (q, k))
        return _laid_out(q.reshape(0, paths, count, matrix.outputs // 3), x), self._store(cache, k, v, span, count)

    def kv(self, x: Value, matrix: Matrix, cache: Cache, span: Span) -> Cache:
        k, v = self.linear(x, matrix, norm=True).split(3, 2)
        return self._store(cache, k, v, span, rows(x).shape[2])

    def _store(self, cache: Cache, k: Value, v: Value, span: Span, count: Value) -> Cache:
        return self.write(cache, _by_head(k, cache, count), _by_head(v, cache, count), span.start, count)

    def write(self, cache: Cache, keys: Value, values: Value, start: Value, count: Value) -> Cache:
        """In place, where the host binds one buffer as the input and the output."""
        keys, values = (
            op("TensorScatter", old, new, start.cast(np.int64))
            for old, new in ((cache.keys, keys), (cache.values, values))
        )
        return cache._replace(keys=keys, values=values)

    def attention(self, q: Value, suffix: Cache, prefix: Cache | None, span: Span) -> Value:
        return self._attend(rows(q), suffix, prefix, span, span.start + 1)

    def fine_attention(self, table: Value, coarse: Value, suffix: Cache, prefix: Cache, span: Span) -> Value:
        return self._attend(rows(table.gather(coarse.gather(0, 3))), suffix, prefix, span, span.start)

    def _attend(self, q: Value, suffix: Cache, prefix: Cache | None, span: Span, seen: Value) -> Value:
        """The first new position sees `seen` of the path's own, and each later position one more."""
        (_, paths, count), heads, size, dtype = q.shape, suffix.heads, suffix.size, suffix.keys.dtype
        queries = _by_head(q, suffix, count)
        scores, mask = _scores(queries, suffix), _mask(suffix, _positions(seen, count))
        if prefix is None:
            mixed = (op("Softmax", scores + mask).cast(dtype) @ suffix.values).reshape(0, heads, -1, size)
        else:
            # All of a series' paths meet its prefix in one product.
            length = prefix.capacity
            prefix_length = _scores(queries.reshape(0, heads, -1, size), prefix).reshape(0, -1, count, length)
            mask = concat([_mask(prefix, span.prefix_length.cast(np.int64).unsqueeze(1).expand(1, count)), mask], 3)
            weights = op("Softmax", concat([prefix_length, scores], 3) + mask).cast(dtype)
            prefix_length, weights = weights.split(3, [length, suffix.capacity])
            mixed = prefix_length.reshape(0, heads, -1, length) @ prefix.values
            mixed += (weights @ suffix.values).reshape(0, heads, -1, size)
        return _laid_out(mixed.transpose(0, 2, 1, 3).reshape(0, paths, count, heads * size).cast(np.float32), q)

    def binarise(self, x: Value, matrix: Matrix, coarse_bits: int) -> Value:
        bits = (self.linear(x, matrix) > 0).cast(np.int32) * _powers(coarse_bits, matrix.outputs)
        halves = bits.split(3, [coarse_bits, matrix.outputs - coarse_bits])
        return concat([half.reduce("Sum", 3) for half in halves], 3)

    def unbinarise(self, tokens: Value, matrix: Matrix, coarse_bits: int) -> Value:
        # By division, since TensorRT has no bitwise operators.
        shifted = tokens.gather(np.arange(matrix.inputs) >= coarse_bits, 3) / _powers(coarse_bits, matrix.inputs)
        signs = ((shifted - shifted / 2 * 2) * 2 - 1).cast(np.float32)
        return self.linear(_laid_out(signs, rows(tokens)), matrix)

    def embed(self, tokens: Value, stamps: Value, tables: Embedding) -> Value:
        fields = tables.calendar.gather(stamps + list(accumulate(CALENDAR_SIZES[:-1], initial=0)))
        x = tables.coarse.gather(tokens.gather(0, 3)) + tables.fine.gather(tokens.gather(1, 3))
        return _laid_out(x + fields.reduce("Sum", 2, keep=False).unsqueeze(1), rows(tokens))

    def sample(self, logits: Value, uniforms: Value, settings: Value, coarse: Value | None = None) -> Value:
        temperature, top_k, top_p = settings.split(0, 3)
        vocabulary, last_axis = logits.size(3), constant(3, np.int64)
        # Sorting costs more than all the rest, so no more are ranked than the filter needs. More would change nothing.
        everything = vocabulary.cast(np.float32)
        needed = where(top_k > 0, minimum(top_k, everything), where(top_p < 1, everything, 1))
        ranked = top_values(logits, needed.cast(np.int64))
        best = ranked.slice(3, 0, 1)
        mass = op("CumSum", op("Exp", (ranked - best) / temperature), last_axis)
        within_p = (mass <= mass.slice(3, -1) * top_p).cast(np.float32).reduce("Sum", 3)
        last_kept = minimum(where(top_k > 0, top_k - 1, within_p), needed - 1)
        least = op("GatherElements", ranked, last_kept.cast(np.int64), axis=3)
        kept = logits >= where((top_k > 0) | (top_p < 1), least, _HIDDEN)
        weights = op("Exp", (logits - best) / temperature) * kept.cast(np.float32)
        cdf = op("CumSum", weights, last_axis)
        target = uniforms.gather(0 if coarse is None else 1, 2).unsqueeze(2, 3) * cdf.slice(3, -1)
        # The last token with any weight also takes what rounding leaves over.
        ids, possible = arange(vocabulary).cast(np.float32), weights > 0
        last = (ids * possible.cast(np.float32)).reduce("Max", 3)
        drawn = where((cdf > target) & possible, ids, last).reduce("Min", 3).cast(np.int32)
        return drawn if coarse is None else concat([coarse, drawn], 3)


def _powers(coarse_bits: int, bits: int) -> np.ndarray:
    """What each bit is worth in its subtoken."""
    return 2 ** np.concatenate([np.arange(coarse_bits), np.arange(bits - coarse_bits)])
